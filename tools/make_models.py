"""Make the full-size models of the benchmark and the zoo: make_models.py FOLDER [NAME ...]

It needs the environments that `make zoo` sets up. A model that is in the folder is left alone. Those that are named
after a repository have its published weights, and the others seeded random ones.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import language_models as language
import vision_models as vision

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Maker = Callable[[Path], None]


def derived(source: str, tool: Callable[[Path, Path], None]) -> Maker:
    return lambda path: tool(made(source, path.parent), path)


_whisper = partial(language.by_optimum, "openai/whisper-tiny", "--task automatic-speech-recognition-with-past")
MAKERS: dict[str, Maker] = {
    "yolov8n": partial(vision.yolo, "yolov8n"),
    "yolov8n_nms": partial(vision.yolo, "yolov8n", nms=True),
    "yolo11n": partial(vision.yolo, "yolo11n"),
    "yolo11n_seg": partial(vision.yolo, "yolo11n-seg", side=320),
    "yolo26n": partial(vision.yolo, "yolo26n", side=320, nms=False),
    "resnet50": partial(vision.classifier, "resnet50"),
    "resnet50_static_int8": derived("resnet50", vision.statically_quantized),
    "vit_b_16": partial(vision.classifier, "vit_b_16"),
    "swin_t": partial(vision.classifier, "swin_t"),
    "detr": vision.detr,
    "dinov2": vision.dinov2,
    "efficientvit": vision.efficientvit,
    "rt_detr": vision.rt_detr,
    "segformer": vision.segformer,
    "ssdlite": vision.ssdlite,
    "t5_small_encoder": partial(language.t5_encoder, "google-t5/t5-small"),
    "distilbert_o3": partial(
        language.by_optimum, "distilbert/distilbert-base-uncased", "--task feature-extraction --optimize O3", n_layers=2
    ),
    "log_mel": language.log_mel,
    "whisper_encoder": partial(_whisper, file="encoder_model.onnx", encoder_layers=2, decoder_layers=1),
    "whisper_merged": partial(_whisper, file="decoder_model_merged.onnx", encoder_layers=1, decoder_layers=2),
    "minilm": partial(language.published, language.MINILM, "onnx/model.onnx"),
    "minilm_int8": partial(language.published, language.MINILM, "onnx/model_quantized.onnx"),
    "minilm_dynamic_int8": derived("minilm", language.dynamically_quantized),
    "minilm_optimized": derived("minilm", language.optimized),
    "minilm_float16": derived("minilm", partial(language.optimized, in_float16=True)),
    "minilm_int4": derived("minilm", language.in_four_bits),
    "smollm2_optimum": partial(
        language.by_optimum, language.SMOLLM, "--task text-generation-with-past", num_hidden_layers=2
    ),
    "smollm2_builder": partial(language.by_builder, "fp32", num_hidden_layers=2),
    "smollm2_builder_int4": partial(language.by_builder, "int4", num_hidden_layers=2),
    "smollm2_whole": partial(language.by_builder, "fp32"),
    "qwen3": language.qwen3,
    "piper": partial(language.published, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def made(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        MAKERS[name](path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"The default is all: {', '.join(MAKERS)}.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MAKERS.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MAKERS:
        print(made(name, arguments.folder.resolve()), flush=True)


if __name__ == "__main__":
    main()
