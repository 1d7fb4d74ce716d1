"""The zoo's showcases. Each runs the command on a full-size model, and judges the file with none of onnxfix's code."""

from __future__ import annotations

import functools
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import half
import job_inputs
import judge
import language_models
import numpy as np
import onnx
from measuring import measure, program

RTX_SECONDS = 1800
HALF_TOLERANCE = 2e-2
LEAST_COSINE = 0.99
GREEDY_TOKENS = 20
_BOX_FIELDS = 4
# Ġ is the tokenizer's space.
_PROMPT = ("Once", "Ġupon", "Ġa", "Ġtime")


class Fault(Exception):
    """The job did not show what it is there to show."""


def require(condition: object, otherwise: object) -> None:
    if not condition:
        raise Fault(otherwise)


class Trial:
    def __init__(self, cache: Path, folder: Path) -> None:
        self.cache = cache
        self.folder = folder
        self.flags = ""
        self.report: dict[str, Any] = {}

    def repair(self, name: str, flags: str) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The original and the result. In the flags, REST and DATA stand for files."""
        self.flags = flags
        source = self.cache / f"{name}.onnx"
        require(source.exists(), f"{source} is missing: run tools/make_models.py")
        files = {"REST": self.folder / "rest.onnx", "DATA": source.with_suffix(".npz")}
        out = self.folder / "out.onnx"
        report = self.folder / "report.json"
        words = [files.get(word, word) for word in shlex.split(flags)]
        run = measure([program("onnxfix"), source, out, *words, "--no-confirm", "--report", report])
        require(run.code == 0, f"exit {run.code}: {' '.join(run.said.split())[-400:]}")
        self.report = json.loads(report.read_text())
        require(self.report["check"]["verdict"] == "passed", f"not checked: {self.report['check']['reason']}")
        return onnx.load(source), onnx.load(out)


def images(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(7).standard_normal((count, 3, side, side), np.float32)


def cut_detector(trial: Trial) -> str:
    original, front = trial.repair("yolov8n_nms", "--target jetpack:4.6 --cut-blockers --rest REST")
    rest = onnx.load(trial.folder / "rest.onnx")
    require(not any(node.op_type == "NonMaxSuppression" for node in front.graph.node), "NMS is still in the front")
    require(not any(node.op_type == "Conv" for node in rest.graph.node), "a Conv was cut off")
    image = images(1, 640)
    values = judge.feed_for(front, [image])
    values.update(zip((info.name for info in front.graph.output), judge.run(front, [image]), strict=True))
    got = judge.run(rest, [values[info.name] for info in judge.real_inputs(rest)])
    want = judge.run(original, [image])
    boxes = np.count_nonzero(want[0][..., 4])
    require(boxes, "the original finds no box, which proves nothing")
    require(not (wrong := judge.difference(got, want)), wrong)
    return f"{len(front.graph.node)} nodes, and {len(rest.graph.node)} in the rest; in a row, the same {boxes} boxes"


def build_quantized(name: str, arrays: list[np.ndarray], trial: Trial) -> str:
    original, result = trial.repair(name, "--target tensorrt:rtx --dequantize")
    require(judge.isolated(lambda: judge.rtx_refusal(original, arrays), RTX_SECONDS), "the original builds as it is")
    built = judge.isolated(lambda: judge.rtx_refusal(result, arrays) or "built", RTX_SECONDS)
    require(built == "built", f"TensorRT-RTX: {built or 'crashed'}")
    got, want = (judge.run(model, arrays)[0].ravel() for model in (result, original))
    cosine = got @ want / np.linalg.norm(got) / np.linalg.norm(want)
    require(cosine >= LEAST_COSINE, f"the cosine to the original is {cosine:.4f}")
    sizes = f"{original.ByteSize() / 1e6:.0f} to {result.ByteSize() / 1e6:.0f} MB"
    return f"TensorRT-RTX refuses the original and builds the result; cosine {cosine:.4f} in onnxruntime; {sizes}"


def free_batch(name: str, trial: Trial) -> str:
    original, result = trial.repair(name, "--dynamic-batch")
    batch = images(3, 224)
    want = np.concatenate([judge.run(original, [image[None]])[0] for image in batch])
    require(judge.difference([want[0]], [want[1]]), "the original gives the same for every image")
    require(not (wrong := judge.difference(judge.run(result, [batch]), [want])), wrong)
    return "batch 3 gives what the original gives image by image"


def run_in_half(flag: str, trial: Trial) -> str:
    original, result = trial.repair("t5_small_encoder", f"{flag} --input-data DATA")
    feed = dict(np.load(trial.cache / "t5_small_encoder.npz"))
    before = half.error_in_half(original, original, feed)
    after = half.error_in_half(result, original, feed)
    require(before > 10 * HALF_TOLERANCE, "the original is right in float16")
    require(after <= HALF_TOLERANCE, f"the error in float16 is {after:.2g}")
    sizes = f"{original.ByteSize() / 1e6:.0f} to {result.ByteSize() / 1e6:.0f} MB"
    return f"with every float16 tensor rounded, the error is {before:.2g} before and {after:.2g} after; {sizes}"


def detect_in_opencv(name: str, target: str, trial: Trial) -> str:
    require("RUNTIME_ENVS" in os.environ, "RUNTIME_ENVS is not set: see tools/make_environments.sh")
    original, result = trial.repair(name, f"--target {target}")
    image = [images(1, 640)]
    (want,) = judge.run(original, image)

    def objection(model: onnx.ModelProto) -> str | None:
        whole = judge.outside_objection(target, model, image, [want])
        # Beside coordinates of up to 640, the tolerance would hide a wrong score.
        return whole or judge.outside_objection(target, _only_scores(model), image, [want[:, _BOX_FIELDS:]])

    require(not (wrong := objection(result)), wrong)
    before = "OpenCV fails on the original" if objection(original) else "this export needs no repair"
    return f"{before}; the result gives the original's boxes and scores"


def generate(target: str, trial: Trial) -> str:
    from huggingface_hub import hf_hub_download

    original, result = trial.repair("smollm2_whole", f"--target {target}")
    vocabulary = json.loads(Path(hf_hub_download(language_models.SMOLLM, "tokenizer.json")).read_text())["model"][
        "vocab"
    ]
    prompt = [vocabulary[word] for word in _PROMPT]
    want = _greedy_tokens(original, prompt)
    require(len(set(want)) > len(want) / 4, "the original repeats itself, which proves little")
    require((got := _greedy_tokens(result, prompt)) == want, f"the tokens are {got}, and the original's {want}")
    return f"all 30 layers, with its own cache; the same {len(got)} greedy tokens as the original, in onnxruntime"


def _greedy_tokens(decoder: onnx.ModelProto, prompt: list[int]) -> list[int]:
    session = judge.ort.InferenceSession(decoder.SerializeToString())
    tokens, new, cache = [], prompt, job_inputs.empty_cache(decoder, 1)
    while len(tokens) < GREEDY_TOKENS:
        feed = job_inputs.decoder_feed(decoder, np.array([new]), np.ones((1, len(prompt) + len(tokens)), int), cache)
        results = session.run(None, judge.feed_for(decoder, list(feed.values())))
        outputs = dict(zip((info.name for info in decoder.graph.output), results, strict=True))
        new, cache = [int(outputs["logits"][0, -1].argmax())], job_inputs.next_cache(outputs)
        tokens += new
    return tokens


def _only_scores(detector: onnx.ModelProto) -> onnx.ModelProto:
    """The detector without the Concat that joins its boxes and its scores."""
    model = onnx.ModelProto()
    model.CopyFrom(detector)
    last = model.graph.node.pop()
    require(last.op_type == "Concat", f"the detector ends in {last.op_type}")
    model.graph.output[0].name = last.input[1]
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value -= _BOX_FIELDS
    return model


_TOKENS = np.random.default_rng(7).integers(1000, 20000, (2, 16))

JOBS: dict[str, Callable[[Trial], str]] = {
    "yolov8n-nms-cut": cut_detector,
    "yolov8n-opencv-4.6": functools.partial(detect_in_opencv, "yolov8n", "opencv:4.6"),
    "yolo11n-opencv-4.8": functools.partial(detect_in_opencv, "yolo11n", "opencv:4.8"),
    "resnet50-static-int8": functools.partial(build_quantized, "resnet50_static_int8", [images(1, 224)]),
    "minilm-dynamic-int8": functools.partial(
        build_quantized, "minilm_dynamic_int8", [_TOKENS, np.ones_like(_TOKENS), np.zeros_like(_TOKENS)]
    ),
    "vit-b16-batch": functools.partial(free_batch, "vit_b_16"),
    "swin-t-batch": functools.partial(free_batch, "swin_t"),
    "smollm2-greedy": functools.partial(generate, "jetpack:6.2"),
    "t5-small-fp16": functools.partial(run_in_half, "--fp16"),
    "t5-small-converted": functools.partial(run_in_half, "--to-fp16"),
}
