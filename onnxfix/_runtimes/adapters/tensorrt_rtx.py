"""TensorRT-RTX. It builds without a GPU, and runs the engine where there is one."""

from typing import Any, List, Optional

from onnxfix._runtimes.adapters._cuda import compute_capability
from onnxfix._runtimes.adapters._engines import build, reason, run_engine
from onnxfix._runtimes.protocol import Request

__all__ = ["reason"]

TITLE = "TensorRT-RTX"
PACKAGES = ("tensorrt-rtx",)
BUILT = "parsed it and built an engine"
RAN = "built an engine and ran it"


def release() -> str:
    import tensorrt_rtx

    return str(tensorrt_rtx.__version__)


def run(request: Request) -> Optional[List[List[Any]]]:
    import tensorrt_rtx

    logger = tensorrt_rtx.Logger(tensorrt_rtx.Logger.ERROR)
    # Its bindings list the GPUs that its engines run on. Some of those are built for only when they are named.
    capability = getattr(tensorrt_rtx.ComputeCapability, f"SM{compute_capability()}", None)
    plan = build(tensorrt_rtx, logger, 0, request, {"--noTF32": ""}, capability)
    return run_engine(tensorrt_rtx, logger, plan, request) if request.runnable and capability is not None else None
