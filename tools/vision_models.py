"""Makers of full-size vision models. Each exports as the model's own tool does by default, to the path it is given."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

# ultralytics would otherwise probe the network, report its use and install packages.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=tempfile.gettempdir())
# A check in RT-DETR depends on values, which torch.export cannot trace.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"


def settle_batch_norms(module: Any, images: Any) -> None:
    """With random weights and fresh statistics, values fade or swell from layer to layer, and hide a wrong rewrite.

    With PyTorch's first scale and shift, the network would then magnify rounding thousands of times.
    """
    import torch

    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.constant_(layer.weight, 0.5)
            torch.nn.init.constant_(layer.bias, 0.5)
    with torch.no_grad():
        module.train()(images)
    module.eval()


def classifier(name: str, path: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    module = getattr(torchvision.models, name)(weights=None).eval()
    if name == "vit_b_16":  # It starts as zeros, which would make every output the same.
        torch.nn.init.normal_(module.heads.head.weight, std=0.02)
    if name == "resnet50":
        settle_batch_norms(module, torch.randn(2, 3, 224, 224))
    torch.onnx.export(module, (torch.randn(1, 3, 224, 224),), path, opset_version=20, external_data=False)


def yolo(name: str, path: Path, side: int = 640, **settings: Any) -> None:
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(f"{name}.yaml")
    settle_batch_norms(model.model, torch.randn(2, 3, 320, 320))
    # The scores start so low that no box would reach NMS.
    head = model.model.model[-1]
    for branch in (*head.cv3, *getattr(head, "one2one_cv3", ())):
        torch.nn.init.normal_(branch[-1].weight, std=0.2)
        torch.nn.init.constant_(branch[-1].bias, -4.5)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        path.write_bytes(Path(model.export(format="onnx", imgsz=side, simplify=False, **settings)).read_bytes())


def _export(module: Any, side: int, path: Path, **outputs: Any) -> None:
    """`outputs` has a function for each output, which takes it from what the module returns."""
    import torch

    class Picking(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, images: Any) -> tuple[Any, ...]:
            result = self.model(images)
            return tuple(pick(result) for pick in outputs.values())

    images = torch.randn(1, 3, side, side)
    torch.onnx.export(Picking().eval(), (images,), path, output_names=list(outputs), external_data=False)


def _export_detr(module: Any, path: Path) -> None:
    _export(module, 320, path, logits=lambda result: result.logits, boxes=lambda result: result.pred_boxes)


def detr(path: Path) -> None:
    import transformers

    _export_detr(transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"), path)


def rt_detr(path: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    module = transformers.RTDetrV2ForObjectDetection(
        transformers.RTDetrV2Config(freeze_backbone_batch_norms=False, num_labels=80)
    )
    # They start as zeros, which would leave the sampling the same for every image.
    for weight in module.parameters():
        if weight.ndim == 2 and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    settle_batch_norms(module, torch.randn(2, 3, 320, 320))
    _export_detr(module, path)


def dinov2(path: Path) -> None:
    import transformers

    module = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    _export(module, 224, path, hidden=lambda result: result.last_hidden_state)


def efficientvit(path: Path) -> None:
    import timm
    import torch

    torch.manual_seed(0)
    module = timm.create_model("efficientvit_b0")
    settle_batch_norms(module, torch.randn(4, 3, 224, 224))
    _export(module, 224, path, logits=lambda result: result)


def segformer(path: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    module = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19))
    settle_batch_norms(module, torch.randn(2, 3, 256, 256))
    _export(module, 256, path, logits=lambda result: result.logits, mask=lambda result: result.logits.argmax(1))


def ssdlite(path: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    settle_batch_norms(torch.nn.Sequential(module.backbone, _values(), module.head), torch.randn(4, 3, 320, 320))
    names = {"input_names": ["images"], "output_names": ["boxes", "scores", "labels"]}
    torch.onnx.export(module.eval(), (torch.rand(1, 3, 320, 320),), path, dynamo=False, **names)


def _values() -> Any:
    """A layer that turns the backbone's dictionary into the list that the head takes."""
    import torch

    class Values(torch.nn.Module):
        def forward(self, features: dict[str, Any]) -> list[Any]:
            return list(features.values())

    return Values()


def statically_quantized(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime import quantization

    name = onnx.load(source).graph.input[0].name
    images = np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32)
    feeds = ({name: image} for image in images)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quantize_static(source, path, Reader())
