"""Move one node across the boundaries between versions of its operator."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from onnxfix._graph import schemas
from onnxfix._graph.ir import Node
from onnxfix._rewrite.binding import call
from onnxfix._rewrite.builder import Builder, Outputs
from onnxfix._rewrite.declining import Declined
from onnxfix._rewrite.registry import Rule, rules
from onnxfix._targets.objections import Objection, type_misfits

# How many inputs these older versions have in the same places as the next one.
_INPUTS_IN_PLACE = {"Resize-10": 1, "Scan-8": 0}


def decline_for(objections: Iterable[Objection]) -> None:
    for objection in objections:
        raise Declined(objection.why, objection.advice, objection)


def is_in_rule_opset(node: Node) -> bool:
    return not schemas.is_standard(node) or schemas.of(node) is schemas.find(node.op, schemas.RULE_OPSET)


def to_rule_opset(g: Builder) -> Outputs:
    rule = _upgrade_rule(g.node, schemas.RULE_OPSET)
    return call(rule, g) if rule else g.in_opset(schemas.RULE_OPSET, {})


def step_toward(g: Builder, opset: int) -> Outputs:
    """Go as far as the next boundary that needs a rule, or across it. The driver takes the result further."""
    if g.node.opset > opset:
        return _step_down(g, opset)
    rule = _upgrade_rule(g.node, opset)
    return call(rule, g) if rule else g.in_opset(opset, {}, final=True)


def _crossed(node: Node, opset: int) -> list[schemas.Schema]:
    """The versions whose boundaries lie between the node and that opset, oldest first."""
    low, high = sorted((node.opset, opset))
    crossed = [schema for schema in schemas.history(node.op) if low < schema.version <= high]
    for schema in crossed:
        if schema is not schemas.history(node.op)[0] and not rules().accounts_for(str(schema)):
            raise Declined(f"this onnxfix does not know what changed in {schema}", "Upgrade onnxfix.")
    return crossed


def _upgrade_rule(node: Node, opset: int) -> Rule | None:
    _crossed(node, opset)
    boundaries = (f"{node.op}-{version}" for version in range(node.opset + 1, opset + 1))
    return next(filter(None, map(rules().upgrades.get, boundaries)), None)


def _step_down(g: Builder, opset: int) -> Outputs:
    node = g.node
    downgrades = rules().downgrades
    crossed = _crossed(node, opset)
    rule = downgrades.get(str(crossed[-1]))
    ruled = [schema.version for schema in crossed if str(schema) in downgrades]
    stop = crossed[-1].version - 1 if rule else max(ruled, default=opset)
    if (older := schemas.find(node.op, stop)) and older.inputs:
        # Inputs past the older version's last become attributes, which have no element type.
        kept = len(node.inputs) if older.inputs[-1].variadic else len(older.inputs)
        inputs = node.inputs[: _INPUTS_IN_PLACE.get(str(older), kept)]
        decline_for(type_misfits(replace(node, inputs=inputs), older, g.facts))
    return call(rule, g) if rule else g.in_opset(stop, {}, final=True)
