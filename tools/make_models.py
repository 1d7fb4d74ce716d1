"""Export torchvision's resnet50 and vit_b_16, with random weights, into a folder. It needs torch and torchvision."""

import sys
from pathlib import Path

import torch
import torchvision

if __name__ == "__main__":
    for name in ("resnet50", "vit_b_16"):
        torch.manual_seed(0)
        module = getattr(torchvision.models, name)(weights=None).eval()
        if name == "vit_b_16":  # It starts as zeros, which would make every output the same.
            torch.nn.init.normal_(module.heads.head.weight, std=0.02)
        path = Path(sys.argv[1]) / f"{name}.onnx"
        torch.onnx.export(module, (torch.randn(1, 3, 224, 224),), path, opset_version=20, external_data=False)
