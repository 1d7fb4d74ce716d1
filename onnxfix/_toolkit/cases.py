"""The examples that a rule carries."""

from onnxfix._rewrite.cases import BOOL, F16, F32, F64, I8, I32, I64, U8, Case, GraphCase, const, weights

__all__ = [
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I8",
    "I32",
    "I64",
    "U8",
    "Case",
    "GraphCase",
    "const",
    "weights",
]  # fmt: skip
