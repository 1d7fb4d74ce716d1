"""The examples that a rule carries. The tests run each one, with fixed and with symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array


@dataclass(frozen=True)
class Fed:
    """A graph input, with values drawn from low to high."""

    dtype: int
    shape: tuple[int, ...]
    low: float
    high: float


def _fed(dtype: int, *shape: int, low: float = -3, high: float = 3) -> Fed:
    return Fed(dtype, shape, low, high)


F16 = functools.partial(_fed, dtypes.FLOAT16)
F32 = functools.partial(_fed, dtypes.FLOAT)
F64 = functools.partial(_fed, dtypes.DOUBLE)
I8 = functools.partial(_fed, dtypes.INT8, low=-128, high=127)
I32 = functools.partial(_fed, dtypes.INT32, low=-50, high=50)
I64 = functools.partial(_fed, dtypes.INT64, low=-50, high=50)
U8 = functools.partial(_fed, dtypes.UINT8, low=0, high=255)
BOOL = functools.partial(_fed, dtypes.BOOL, low=0, high=1)


def const(value: Any, dtype: str = "float32") -> Array:
    return np.asarray(value, dtype)


def weights(*shape: int, dtype: str = "float32") -> Array:
    return const(np.sin(np.arange(1, np.prod(shape) + 1) * 1.7).reshape(shape), dtype)


class Case:
    """One node. An input is Fed, an array or Python literal for a constant, or None where it is left out.

    `static` lists the axes that stay fixed in the symbolic run; True means that the rule needs all of them.
    `declines` is a part of the reason that the rule must give.
    """

    def __init__(
        self,
        *inputs: Any,
        op: str = "",
        opset: int = 0,
        outputs: int = 1,
        static: Sequence[int] | bool = (),
        declines: str = "",
        **attrs: Any,
    ) -> None:
        self.inputs = inputs
        self.attrs = attrs
        self.op = op
        self.opset = opset
        self.outputs = outputs
        self.static = static
        self.declines = declines


@dataclass(frozen=True)
class GraphCase:
    """A whole graph, written as the example of a restriction is. The rule must rewrite some node of it."""

    text: str
    # The same function in other operators, where no runtime has those of the text.
    means: str = ""
    # A part of the reason that the rule must give instead.
    declines: str = ""
