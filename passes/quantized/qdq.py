"""QOperators become QDQ in a pass of their own.

The lowering lands a rewrite only if the target takes all of it, and here the next two passes may still have to mend
the quantizers. It also keeps the one step that the check allows apart from every other change.
"""

from __future__ import annotations

from onnxfix._toolkit.graph import Model, Node, facts_of
from onnxfix._toolkit.passes import CONVERSION, Context, Goal, Outcome, legalize, tally
from onnxfix._toolkit.rules import Label, rules
from onnxfix._toolkit.targets import Target, catalogue, is_allowed

_PER_AXIS_OPSET = 13
# Where the operators that may have a scale for each channel have it.
_SCALE_POSITIONS = {"QLinearConv": 4, "QLinearMatMul": 4, "QGemm": 4, "QuantizeLinear": 1, "DequantizeLinear": 1}


def restate_as_qdq(model: Model, context: Context) -> Outcome | None:
    """Restate the quantized operators that the target lacks, such as QLinearConv, in the QDQ format."""
    target = context.target
    lacking = [
        node
        for node in model.graph.all_nodes()
        if _is_lacking(node, target) and not is_allowed(node, context.options.allow_op)
    ]
    names = {rule.name for node in lacking for rule in rules().lowerings_for(node.kind) if Label.TO_QDQ in rule.labels}
    if not names:
        return None
    opset = model.opset
    if target.max_opset >= _PER_AXIS_OPSET and any(_is_per_axis(node, model) for node in lacking):
        opset = max(opset, _PER_AXIS_OPSET)
    goal = Goal(
        opset,
        catalogue.resolve("generic"),
        allowed_ops=context.options.allow_op,
        preferred=names,
        skipped=context.skipped,
        only=names,
        undone=context.undone,
    )
    result = legalize(model, goal)
    restated = {node: patch.rule for node, patch in result.rewrites if patch.rule != CONVERSION}
    if not restated or not result.uniform:
        return None
    summary = f"{tally(node.op for node in restated)} -> QDQ"
    if opset != model.opset:
        summary += f" at opset {opset}, for the scales per channel"
    return Outcome(result.model, f"{summary}; each may round the other way, by one quantization step")


def _is_lacking(node: Node, target: Target) -> bool:
    """Whether the target has no such operator, or gets every form of it wrong."""
    if target.operators is not None and node.kind not in target.operators:
        return True
    return any(not restriction.conditions for restriction in target.restrictions_for(node.kind))


def _is_per_axis(node: Node, model: Model) -> bool:
    index = _SCALE_POSITIONS.get(node.op)
    if index is None or index >= len(node.inputs):
        return False
    return any(size != 1 for size in facts_of(model)[node.inputs[index]].shape or ())
