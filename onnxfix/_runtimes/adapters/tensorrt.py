"""Classic TensorRT, 7.1 and later. It needs a GPU even to parse."""

from typing import Any, List, Optional

from onnxfix._runtimes.adapters._engines import build, flags_of, reason, run_engine
from onnxfix._runtimes.protocol import Request

__all__ = ["reason"]

TITLE = "TensorRT"
PACKAGES = ()
PROGRAM = "trtexec"
NOTE = "It needs a GPU, and TensorRT-RTX is no stand-in for it."
BUILT = "parsed it and built an engine"
RAN = "built an engine and ran it"


def release() -> str:
    import tensorrt

    return str(tensorrt.__version__)


def run(request: Request) -> Optional[List[List[Any]]]:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    # The parser builds some standard operators from plugins.
    tensorrt.init_libnvinfer_plugins(logger, "")
    flags = flags_of(request)
    major = int(tensorrt.__version__.split(".")[0])
    network_flags = 0
    if major < 10:
        network_flags = 1 << int(tensorrt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    elif major == 10 and "--stronglyTyped" in flags:
        network_flags = 1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    plan = build(tensorrt, logger, network_flags, request, flags)
    return run_engine(tensorrt, logger, plan, request) if request.runnable else None
