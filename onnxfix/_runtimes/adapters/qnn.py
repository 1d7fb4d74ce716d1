"""onnxruntime's QNN provider with the HTP backend: a Snapdragon's NPU, or elsewhere its compiler and its emulator."""

import importlib
import platform
import re
import sys
from typing import Any, List, Optional

from onnxfix._runtimes.adapters._providers import plugin_release, run_on_provider
from onnxfix._runtimes.protocol import Request

TITLE = "QNN"
PACKAGES = ("onnxruntime-qnn",)
BUILT = "compiled it"
RAN = "compiled and ran it"
_PLUGIN = "onnxruntime_qnn"
# A Snapdragon X Elite. Without a chip the emulator computes in float32, which hides every fault of float16.
_EMULATED_CHIP = {"soc_model": "60", "htp_arch": "73"}


def _has_npu() -> bool:
    """The packages for ARM drive the NPU, and those for x86 emulate one."""
    return platform.machine().lower() in ("aarch64", "arm64")


def release() -> str:
    return plugin_release(_PLUGIN) + (" on the NPU" if _has_npu() else " in its emulator")


def run(request: Request) -> Optional[List[List[Any]]]:
    plugin = importlib.import_module(_PLUGIN)
    # By default it leaves the quantizers at the inputs and outputs to the CPU.
    options = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    if not _has_npu():
        options.update(_EMULATED_CHIP)
        # The package for x86 Windows only compiles.
        request = request._replace(runnable=request.runnable and sys.platform != "win32")
    return run_on_provider(request, plugin, options, compiles_partitions=True)


def reason(error: str, log: str) -> str:
    """Without the warnings that every session prints."""
    return error or " ".join(re.findall(r"\[E:onnxruntime[^\]]*\] (.*)", log)[-2:])
