"""Writing a rule: the decorators, the builder, and how to decline."""

from onnxfix._graph.caveats import Burden, Condition
from onnxfix._graph.patterns import Match, Pattern
from onnxfix._rewrite.builder import Builder, Outputs
from onnxfix._rewrite.declining import Declined, applies, require
from onnxfix._rewrite.registry import Label, Stage, downgrade, lower, refuse, rewrite, rules, unchanged, upgrade
from onnxfix._rewrite.value import Value

__all__ = [
    "Builder", "Burden", "Condition", "Declined", "Label", "Match", "Outputs", "Pattern", "Stage", "Value", "applies",
    "downgrade", "lower", "refuse", "require", "rewrite", "rules", "unchanged", "upgrade",
]  # fmt: skip
