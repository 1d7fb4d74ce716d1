"""Element types. Everywhere in onnxfix a type is its ONNX number."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array = NDArray[Any]

FLOAT: int = TensorProto.FLOAT
FLOAT16: int = TensorProto.FLOAT16
BFLOAT16: int = TensorProto.BFLOAT16
DOUBLE: int = TensorProto.DOUBLE
INT8: int = TensorProto.INT8
INT4: int = TensorProto.INT4
UINT4: int = TensorProto.UINT4
INT16: int = TensorProto.INT16
INT32: int = TensorProto.INT32
INT64: int = TensorProto.INT64
UINT8: int = TensorProto.UINT8
UINT16: int = TensorProto.UINT16
UINT32: int = TensorProto.UINT32
UINT64: int = TensorProto.UINT64
BOOL: int = TensorProto.BOOL
STRING: int = TensorProto.STRING

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT, DOUBLE}
SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
# The types that numpy and onnxruntime exchange without help.
PLAIN = INTEGERS | {FLOAT16, FLOAT, DOUBLE, BOOL}

_SCHEMA_NAMES = {number: text.lower() for text, number in TensorProto.DataType.items()}
_NAMES = _SCHEMA_NAMES | {FLOAT: "float32", DOUBLE: "float64", 0: "unknown"}
BY_NAME = {text: number for names in (_SCHEMA_NAMES, _NAMES) for number, text in names.items() if number}
KNOWN = frozenset(BY_NAME.values())


def name(dtype: int) -> str:
    return _NAMES.get(dtype, f"type {dtype}")


def schema_name(dtype: int) -> str:
    return _SCHEMA_NAMES[dtype]


@functools.cache
def to_numpy(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> int:
    return STRING if dtype.kind in "OUS" else int(helper.np_dtype_to_tensor_dtype(dtype))


def bits(dtype: int) -> int:
    return to_numpy(dtype).itemsize * 8


def is_floating(dtype: int) -> bool:
    return "float" in name(dtype)
