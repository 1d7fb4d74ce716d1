"""Rockchip's RKNN-Toolkit2: its compiler for the target's chip, and then its simulator. No board is used."""

import os
import re
from typing import Any, List, Optional

import numpy as np

from onnxfix._runtimes.adapters._ranks import with_rank
from onnxfix._runtimes.protocol import CpuNode, Placement, Request

TITLE = "RKNN-Toolkit2"
PACKAGES = ()
NOTE = "It needs an environment of its own, with rknn-toolkit2 and PyTorch 2.4 or older."
BUILT = "compiled it"
RAN = "compiled it and ran it in its simulator (no board was run)"
# The build succeeds and the simulator runs such an operator, but a board aborts on it.
REFUSAL_IN_LOG = r"No lowering found[^\n]*"
_INT8_CHIPS = ("rv1103", "rv1103b", "rv1106", "rv1106b")
_LAYER_TABLE = "Network Layer Information Table"
# The compiler puts a Reshape wherever a tensor enters or leaves the NPU's four axes, and no rewrite avoids those.
_PLUMBING = ("InputOperator", "OutputOperator", "Reshape")
# A row has a number, an operator, a type, a place and further figures, and ends with the operator and the node's name.
_CPU_LAYER = r"(?m)\] \d+ +(\w+) +\w+ +CPU .*?(?: \1:(.*?))? *$"


def release() -> str:
    from importlib.metadata import version

    import rknn.api  # noqa: F401

    return version("rknn-toolkit2")


def run(request: Request) -> Optional[List[List[Any]]]:
    from rknn.api import RKNN

    os.chdir(os.path.dirname(request.model))  # It writes its working files there.
    toolkit = RKNN(verbose=True)  # Only then does it print where each layer runs.
    chip = request.settings["chip"] or "rk3588"
    _require("config", toolkit.config(target_platform=chip))
    _require("load_onnx", toolkit.load_onnx(request.model))
    if chip in _INT8_CHIPS:  # The error of a quantized model would say nothing about the repair.
        _require("build", toolkit.build(do_quantization=True, dataset=_dataset(request)))
        return None
    _require("build", toolkit.build(do_quantization=False))
    if not request.runnable:
        return None
    # With a target, it would look for a board.
    _require("init_runtime", toolkit.init_runtime(target=None))
    results = []
    for feed in request.feeds:
        values = toolkit.inference(list(feed.values()), data_format=["nchw"] * len(feed))
        _require("inference", values is None)
        ranks = [output.rank for output in request.outputs] + [None] * len(values)
        results.append([with_rank(value, rank) for value, rank in zip(values, ranks)])
    return results


def _dataset(request: Request) -> str:
    """The file that lists the feeds for calibration."""
    with open("dataset.txt", "w") as file:
        for row, feed in enumerate(request.feeds):
            names = [f"feed{row}_{column}.npy" for column in range(len(feed))]
            for name, value in zip(names, feed.values()):
                np.save(name, value)
            print(*names, file=file)
    return file.name


def _require(step: str, failure: object) -> None:
    if failure:
        raise RuntimeError(f"{step} failed")


def placement_in(log: str) -> Optional[Placement]:
    _, heading, table = log.rpartition(_LAYER_TABLE)
    layers = re.findall(_CPU_LAYER, table.partition("Feature Tensor")[0])
    # The compiler numbers the layers that it makes of one node.
    nodes = [CpuNode(re.sub(r"(#\d+)+$", "", name), op) for op, name in layers if op not in _PLUMBING]
    return Placement(nodes) if heading else None


def reason(error: str, log: str) -> str:
    """Its errors are the lines of the log that begin with E."""
    lines = re.findall(r"(?m)^(?:\x1b\[[0-9;]*m)*E\b.*", log)
    return " ".join([error, *[line for line in lines if "Traceback" not in line][:2]])
