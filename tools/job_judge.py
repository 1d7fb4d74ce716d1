"""Judges of a real job's result: in the real runtime where one runs here, and with none of onnxfix's code."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence

import judge
import numpy as np
import onnx
import tensorrt_lint
from job_inputs import Feed

Arrays = Sequence[np.ndarray]
# What differs between some outputs and the right ones, given how many times the usual tolerance is allowed.
Comparison = Callable[[Arrays, Arrays, float], "str | None"]

FLOAT16_SLACK = 100
_LEAST_COSINE = 0.99
_LEAST_AGREEING_PIXELS = 0.99
_LEAST_FOUND_DETECTIONS = 0.9
_RUNTIME_SECONDS = 1800
_TIMED_ROUNDS = 7
# From NVIDIA's release pages. Plain `tensorrt` stands for every release from 8.6 on.
_CLASSIC_RELEASES = {
    "jetpack:4.6": ["8.0"],
    "jetpack:5.1": ["8.5"],
    "jetpack:6.2": ["10.3"],
    "tensorrt": ["8.6", "11.5"],
}


def with_mask(got: Arrays, want: Arrays, slack: float) -> str | None:
    """Logits, and their ArgMax, which tips at the pixels where two classes are nearly tied."""
    share = np.mean(np.asarray(got[1]).reshape(want[1].shape) == want[1])
    if share < _LEAST_AGREEING_PIXELS:
        return f"{share:.1%} of the mask's pixels agree"
    return judge.difference(got[:1], want[:1], slack)


def detections(got: Arrays, want: Arrays, slack: float) -> str | None:
    """One row for each detection. Near ties change their order, and which of the last ones are kept."""

    def rows(arrays: Arrays) -> np.ndarray:
        count = arrays[0].size // arrays[0].shape[-1]
        return np.hstack([np.asarray(array, np.float64).reshape(count, -1) for array in arrays])

    if [array.shape for array in got] != [array.shape for array in want] or not want[0].size:
        return f"shapes {[array.shape for array in got]}, and the original's {[array.shape for array in want]}"
    found, wanted = rows(got), rows(want)
    allowed = slack * 1e-3 * (np.abs(wanted) + 0.1 * np.abs(wanted).max(0))
    share = np.mean([(np.abs(found - row) <= room).all(1).any() for row, room in zip(wanted, allowed, strict=True)])
    return None if share >= _LEAST_FOUND_DETECTIONS else f"{share:.0%} of the detections are found"


def by_cosine(got: Arrays, want: Arrays, slack: float) -> str | None:
    """For activations in int8, where one rounding that tips moves all that follows."""
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        cosine = np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) if a.shape == b.shape else 0.0
        if not cosine >= _LEAST_COSINE:
            return f"output {index}: the cosine is {cosine:.4f}"
    return None


def evidence(target: str) -> str:
    if target in _CLASSIC_RELEASES:
        return "lint"
    return "built" if target == "tensorrt:rtx" else "run"


def target_outputs(target: str, model: onnx.ModelProto, arrays: Arrays) -> Arrays | str:
    """The outputs, or the target's objection. TensorRT needs a GPU to run, so onnxruntime stands in for it."""

    def run() -> Arrays | str:
        if target in _CLASSIC_RELEASES:
            whys = (why for release in _CLASSIC_RELEASES[target] for why in tensorrt_lint.objections(model, release))
            return next(whys, None) or judge.run(model, arrays)
        if target == "tensorrt:rtx":
            return judge.rtx_refusal(model, arrays) or judge.run(model, arrays)
        if target == "tvm":
            return judge.tvm_outputs(model, arrays)
        if target.startswith("onnxruntime:"):
            python = f"{os.environ['RUNTIME_ENVS']}/{target.replace(':', '-')}/bin/python"
            return judge.old_onnxruntime_outputs(python, model, arrays)
        return judge.outside_outputs(target, model, arrays)

    def guarded() -> Arrays | str:
        try:
            return run()
        except Exception as error:
            return repr(error)

    return judge.isolated(guarded, _RUNTIME_SECONDS) or "the runtime died or hung"


def seconds_in_onnxruntime(calls: Sequence[tuple[onnx.ModelProto, Feed]]) -> list[float]:
    """The least CPU time of each model on one thread, with the default optimizations. The models take turns."""
    options = judge.ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    runs = []
    for model, feed in calls:
        session = judge.ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        runs.append((session, judge.feed_for(model, [feed[info.name] for info in judge.real_inputs(model)])))
    least = [math.inf] * len(runs)
    for _ in range(_TIMED_ROUNDS):
        for index, (session, feed) in enumerate(runs):
            start = time.process_time()
            session.run(None, feed)
            least[index] = min(least[index], time.process_time() - start)
    return least
