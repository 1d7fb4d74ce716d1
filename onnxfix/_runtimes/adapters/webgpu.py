"""onnxruntime's native WebGPU provider, as a plugin. It is the code that onnxruntime-web/webgpu runs in a browser."""

import glob
import importlib
import os
import sys
from typing import Any, List, Optional

from onnxfix._runtimes.adapters._providers import plugin_release, run_on_provider
from onnxfix._runtimes.protocol import Request

TITLE = "WebGPU plugin"
PACKAGES = ("onnx", "onnxruntime", "onnxruntime-ep-webgpu")
NOTE = "On Linux it also needs the Vulkan loader and a driver, such as Mesa's lavapipe."
BUILT = "loaded it"
RAN = "ran it (no speed was measured)"
_PLUGIN = "onnxruntime_ep_webgpu"


def release() -> str:
    # Without a GPU, a software driver gives the same placement and runs the same shaders.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    drivers = glob.glob(os.path.join(glob.escape(sys.prefix), "vulkan", "share", "vulkan", "icd.d", "*.json"))
    if drivers:
        os.environ.setdefault("VK_ICD_FILENAMES", os.pathsep.join(drivers))
    return plugin_release(_PLUGIN)


def run(request: Request) -> Optional[List[List[Any]]]:
    return run_on_provider(request, importlib.import_module(_PLUGIN), {})
