"""Real jobs: a full-size model as its usual tool writes it, and a target, tried as a new user would.

The user runs one command, and follows the advice if it is refused. Each file that comes out is then judged.
"""

from __future__ import annotations

import enum
import functools
import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import job_inputs as inputs
import job_judge
import judge
import numpy as np
import onnx
from job_inputs import Feed, outputs_of
from measuring import measure, program

_BATCH = 3


@dataclass(frozen=True)
class Job:
    model: str
    target: str
    flags: str
    feeds: Callable[[onnx.ModelProto], list[Feed]]
    compare: job_judge.Comparison
    slack: float

    @property
    def name(self) -> str:
        return f"{self.model} {self.target} {self.flags}".strip()


def _jobs(
    model: str,
    goals: str,
    feeds: Callable[[onnx.ModelProto], list[Feed]] = inputs.noise,
    compare: job_judge.Comparison = judge.difference,
    slack: float = 1,
) -> Iterator[Job]:
    """`goals` are targets, each with its flags, and commas between them."""
    for goal in goals.split(", "):
        target, _, flags = goal.partition(" ")
        yield Job(model, target, flags, feeds, compare, slack)


_BUILDER_GOALS = "openvino, tensorrt:rtx, jetpack:6.2, tvm"
GROUPS = {
    "vision": [
        *_jobs("detr", "jetpack:4.6, jetpack:4.6 --fp16, opencv:4.14"),
        *_jobs("dinov2", "jetpack:4.6, jetpack:4.6 --fp16, rknn"),
        *_jobs("efficientvit", "openvino, rknn"),
        *_jobs("rt_detr", "jetpack:4.6, opencv:4.8", compare=job_judge.detections),
        *_jobs("segformer", "opencv:4.8, rknn", compare=job_judge.with_mask),
        *_jobs("ssdlite", "openvino, tensorrt:rtx", inputs.pixels, job_judge.detections),
        *_jobs("yolo11n_seg", "opencv:4.6"),
        *_jobs("yolo26n", "opencv:4.8, rknn, tensorrt:rtx --dynamic-batch", compare=job_judge.detections),
    ],
    "language": [
        *_jobs("distilbert_o3", "tensorrt:rtx, onnxruntime:1.10", inputs.sentences),
        *_jobs("log_mel", "tensorrt, opencv:5.1"),
        *_jobs("whisper_encoder", "openvino, tensorrt:rtx, jetpack:5.1", inputs.spectrogram),
        *_jobs("whisper_merged", "openvino, tensorrt:rtx, jetpack:5.1", inputs.merged_decoding),
        *_jobs("minilm_optimized", "openvino, opencv:5.1, tensorrt:rtx", inputs.sentences),
        *_jobs("minilm_float16", "openvino, opencv:5.1, tensorrt:rtx", inputs.sentences, slack=job_judge.FLOAT16_SLACK),
        *_jobs("minilm_int4", "openvino, opencv:5.1, tensorrt:rtx", inputs.sentences),
        *_jobs("minilm_int8", "openvino, tensorrt:rtx --dequantize", inputs.sentences, job_judge.by_cosine),
        *_jobs("smollm2_optimum", "opencv:5.1, tensorrt", inputs.decoding),
        *_jobs("smollm2_builder", _BUILDER_GOALS, inputs.decoding),
        *_jobs("smollm2_builder_int4", _BUILDER_GOALS, inputs.decoding),
        *_jobs("qwen3", "tensorrt:rtx, jetpack:5.1, openvino", inputs.decoding),
        *_jobs("piper", "openvino, onnxruntime:1.10", inputs.phonemes),
    ],
    "providers": [
        *_jobs("minilm", "webgpu, qnn --fix-size batch_size=3 --fix-size sequence_length=24", inputs.sentences),
        *_jobs("yolo11n_seg", "webgpu, qnn"),
    ],
}


class State(enum.Enum):
    ONE_COMMAND = "one command"
    BY_ADVICE = "by the advice"
    STUCK = "stuck"
    FALSE = "FALSE EXIT 0"


@dataclass
class Outcome:
    state: State
    remark: str = ""
    # Of the commands, and then of the original and of the result.
    command_seconds: list[float] = field(default_factory=list)
    seconds: tuple[float, float] | None = None
    sizes: tuple[int, int] | None = None


class Wrong(Exception):
    """A file that onnxfix wrote does not do its job."""


@dataclass
class Written:
    """The files of one command."""

    report: dict[str, Any]
    model: onnx.ModelProto
    rest: onnx.ModelProto | None

    def feed(self, original: Feed) -> Feed:
        return {self.report["renamed"].get(name, name): array for name, array in original.items()}

    def arrays(self, original: Feed) -> list[np.ndarray]:
        feed = self.feed(original)
        return [feed[info.name] for info in judge.real_inputs(self.model)]


def _without_int8_activations(model: onnx.ModelProto) -> onnx.ModelProto:
    """With `accuracy_level` 4, onnxruntime may round the activations to int8. That is a choice of its kernel."""
    exact = onnx.ModelProto()
    exact.CopyFrom(model)
    for node in exact.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return exact


class Attempt:
    """One job, from the first command to the verdict."""

    def __init__(self, job: Job, cache: Path, folder: Path) -> None:
        self._job = job
        self._source = cache / f"{job.model}.onnx"
        self._folder = folder
        self._original = onnx.load(self._source)
        self._exact = _without_int8_activations(self._original)
        self._seconds: list[float] = []

    def outcome(self) -> Outcome:
        feeds = self._job.feeds(self._original)
        first = self._command("--target", self._job.target, *shlex.split(self._job.flags))
        if isinstance(first, Written):
            state, remark, results = State.ONE_COMMAND, "", [(first, feed) for feed in feeds]
        elif remedy := first["remedy"]:
            given = {"--target", "--no-confirm", "--report", *self._job.flags.split()}
            added = (word for word in remedy["options"] if word.startswith("--") and word not in given)
            state, remark = (
                State.BY_ADVICE,
                " ".join(f"`{word}`" for word in dict.fromkeys(added)),
            )
            once = functools.cache(self._command)
            results = [(once(*self._followed(remedy["options"], feed)), feed) for feed in feeds]
        else:
            return Outcome(State.STUCK, _reason(first), self._seconds)
        try:
            for written, feed in results:
                if not isinstance(written, Written):
                    return Outcome(State.STUCK, f"after the advice: {_reason(written)}", self._seconds)
                self._require_right(written, feed)
        except Wrong as wrong:
            return Outcome(State.FALSE, " ".join(str(wrong).split())[-300:], self._seconds)
        if self._job.target in judge.PROVIDERS:
            on_cpu = ", ".join(f"{op} {name}" for op, name in judge.fallbacks(self._job.target, results[-1][0].model))
            remark = f"{remark} {f'on the CPU: {on_cpu}' if on_cpu else 'whole'}".strip()
        return Outcome(state, remark, self._seconds, *self._cost(*results[-1]))

    def _command(self, *flags: str) -> Written | dict[str, Any]:
        """The report alone if there is no file."""
        out, report = self._folder / "out.onnx", self._folder / "report.json"
        report.unlink(missing_ok=True)
        quiet = [] if "--no-confirm" in flags else ["--no-confirm"]
        run = measure([program("onnxfix"), self._source, out, *flags, *quiet, "--report", report])
        self._seconds.append(run.cpu_seconds)
        (self._folder / f"said-{len(self._seconds)}.txt").write_text(run.said)
        said = json.loads(report.read_text()) if report.exists() else {"remedy": None, "error": run.said}
        if run.code:
            return said
        return Written(said, onnx.load(out), said["rest"] and onnx.load(said["rest"]["output"]))

    def _followed(self, advised: list[str], feed: Feed) -> list[str]:
        """The advised flags, with the user's own sizes and values where the advice leaves those to the user."""
        words = []
        for flag, word in zip(["", *advised], advised, strict=False):
            if flag == "--fix-shape":
                name, _, sizes = word.rpartition(":")
                own = (
                    size if size == "-1" else str(n) for size, n in zip(sizes.split(","), feed[name].shape, strict=True)
                )
                words.append(f"{name}:{','.join(own)}")
            elif flag == "--fix-value":
                name = word.partition("=")[0]
                words.append(f"{name}={str(feed[name].item()).lower()}")
            elif "--report" not in (flag, word):
                words.append(word)
        return words + (["--rest", str(self._folder / "rest.onnx")] if "--cut-at" in words else [])

    def _require_right(self, written: Written, feed: Feed) -> None:
        job = self._job
        if written.report["check"]["verdict"] != "passed":
            raise Wrong(f"not checked: {written.report['check']['reason']}")
        feeds = [feed]
        if "--dynamic-batch" in job.flags:
            feeds = [{name: np.roll(array, 40 * shift, -1) for name, array in feed.items()} for shift in range(_BATCH)]
        batch = {name: np.concatenate([each[name] for each in feeds]) for name in feed}
        got = job_judge.target_outputs(job.target, written.model, written.arrays(batch))
        if isinstance(got, str):
            raise Wrong(got)
        slack = job_judge.FLOAT16_SLACK if job.target in judge.IN_FLOAT16 else job.slack
        if written.rest:
            # The rest magnifies the runtime's rounding, so the first part is judged by itself, and the pair exactly.
            handed = outputs_of(written.model, written.feed(batch))
            if wrong := judge.difference(got, list(handed.values()), slack):
                raise Wrong(f"the first part: {wrong}")
            runs = [
                list(outputs_of(written.rest, values | outputs_of(written.model, values)).values())
                for values in map(written.feed, feeds)
            ]
            slack = job.slack
        else:
            runs = [[part[index] for part in (np.split(a, len(feeds)) for a in got)] for index in range(len(feeds))]
        for each, results in zip(feeds, runs, strict=True):
            right = outputs_of(self._exact, each)
            want = [array for name, array in right.items() if name not in written.report["removed_outputs"]]
            if wrong := job.compare(results, want, slack):
                raise Wrong(wrong)

    def _cost(self, written: Written, feed: Feed) -> tuple[tuple[float, float], tuple[int, int]]:
        values = written.feed(feed)
        parts = [(written.model, values)]
        if written.rest:
            parts.append((written.rest, values | outputs_of(written.model, values)))
        before, *after = job_judge.seconds_in_onnxruntime([(self._original, feed), *parts])
        return (before, sum(after)), (self._original.ByteSize(), sum(model.ByteSize() for model, _ in parts))


def _reason(report: dict[str, Any]) -> str:
    causes = dict.fromkeys(f"{each['topic']}: {each['why']}" for each in report.get("blockers", ()))
    return " ".join(("; ".join(causes) or report["error"]).split())[:300]
