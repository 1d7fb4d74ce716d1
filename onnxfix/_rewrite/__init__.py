"""What a rule needs: the decorators that register it, the builder that it writes with, and its cases."""

from onnxfix._graph.caveats import Burden, Condition
from onnxfix._rewrite.builder import Builder, Outputs, Value
from onnxfix._rewrite.cases import BOOL, F16, F32, F64, I8, I32, I64, U8, Case, Fed, const, weights
from onnxfix._rewrite.declining import Declined, applies, require
from onnxfix._rewrite.registry import Label, Stage, downgrade, lower, refuse, unchanged, upgrade

__all__ = [
    "BOOL", "F16", "F32", "F64", "I8", "I32", "I64", "U8", "Builder", "Burden", "Case", "Condition", "Declined", "Fed",
    "Label", "Outputs", "Stage", "Value", "applies", "const", "downgrade", "lower", "refuse", "require", "unchanged",
    "upgrade", "weights",
]  # fmt: skip
