"""Which rewrites are costly. That is worked out from the sizes of the tensors, so no noisy run can change it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from onnxfix._graph import op_classes
from onnxfix._graph.caveats import Burden, Caveats, Cost
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.work import COSTLY, NOTICED_BYTES, NOTICED_NANOSECONDS, Meter
from onnxfix._pipeline.attempt import Applied, Attempt
from onnxfix._pipeline.contract import Part
from onnxfix._rewrite.registry import Label, rules
from onnxfix._support.wording import in_units

# A part matters if it adds this share to the whole model.
_MATTERS = 0.2
# Any other operator comes from a further rule, and spoils the form that runtimes know.
_FUSABLE = op_classes.ELEMENTWISE | {"ReduceMean"}


def with_costs(attempt: Attempt) -> Attempt:
    """With a cost on each part that is costly and has not said so itself."""
    whole_time = functools.cache(lambda: _nanoseconds(attempt.original))
    # A later pass may take back what folding or a rule has added.
    before = attempt.original.graph.weight_bytes
    has_grown = attempt.model.graph.weight_bytes - before > max(NOTICED_BYTES, _MATTERS * before)
    return replace(attempt, applied=[_with_costs(applied, whole_time, has_grown) for applied in attempt.applied])


def _nanoseconds(model: Model) -> float:
    """An estimate, which leaves out the nodes that have none."""
    meter = Meter(facts_of(model))
    return sum(meter.nanoseconds([node]) or 0 for node in model.graph.all_nodes())


def _with_costs(applied: Applied, whole_time: Callable[[], float], has_grown: bool) -> Applied:
    if applied.outcome.model.graph is applied.before.graph or applied.outcome.samples.renamed:
        return applied
    old = _Side(applied.before, applied.outcome.model, applied.parts)
    new = _Side(applied.outcome.model, applied.before, applied.parts)
    parts = []
    for part in applied.parts:
        stated = {cost.burden for cost in part.caveats.costs}
        found = (_slower(part, old, new, whole_time), _larger(part, old, new) if has_grown else None)
        costs = tuple(cost for cost in found if cost and cost.burden not in stated)
        parts.append(replace(part, caveats=part.caveats | Caveats(costs=costs)))
    return replace(applied, outcome=replace(applied.outcome, parts=tuple(parts)))


class _Side:
    """What the model before or after a pass has, and the other one lacks."""

    def __init__(self, model: Model, other: Model, parts: Sequence[Part]) -> None:
        self.model = model
        kept = set(map(_wiring, other.graph.all_nodes()))
        self._changed = GraphIndex(node for node in model.graph.all_nodes() if _wiring(node) not in kept)
        shared = other.graph.all_constants()
        self._bytes = {
            name: tensor.nbytes for name, tensor in model.graph.all_constants().items() if name not in shared
        }
        self._ends = {name for part in parts for name in part.tensors}

    def nodes(self, part: Part) -> list[Node]:
        """A pass that names no tensors has one part, which did it all."""
        if not self._ends:
            return self._changed.nodes
        return self._changed.upstream(part.tensors, lambda node, _: set(node.reads) - self._ends)

    def constant_bytes(self, part: Part) -> int:
        if not self._ends:
            return sum(self._bytes.values())
        names = {name for node in self.nodes(part) for name in node.reads} | part.tensors
        return sum(self._bytes.get(name, 0) for name in names)


def _wiring(node: Node) -> Hashable:
    return node.kind, node.inputs, node.outputs


def _slower(part: Part, old: _Side, new: _Side, whole_time: Callable[[], float]) -> Cost | None:
    is_fusable = any(rule.name == part.name and Label.FUSED_AGAIN in rule.labels for rule in rules().lowerings)
    if is_fusable and all(node.op in _FUSABLE for node in new.nodes(part)):
        return None
    before, after = (Meter(facts_of(side.model)).nanoseconds(side.nodes(part)) for side in (old, new))
    if before is None or after is None or after <= max(COSTLY * before, before + NOTICED_NANOSECONDS):
        return None
    ratio = 1 + (after - before) / (whole_time() or after)
    if ratio < 1 + _MATTERS:
        return None
    longer = f"{ratio:,.1f} times as long" if ratio >= COSTLY else f"{ratio - 1:.0%} longer"
    return Cost(Burden.SLOWER, f"{part.name} is slow: by an estimate from its sizes, the model takes {longer}.")


def _larger(part: Part, old: _Side, new: _Side) -> Cost | None:
    before = old.constant_bytes(part)
    after = new.constant_bytes(part)
    if after <= max(COSTLY * before, before + NOTICED_BYTES):
        return None
    if after - before < _MATTERS * old.model.graph.weight_bytes:
        return None
    return Cost(Burden.LARGER, f"{part.name} adds {in_units(after - before, 'B')} of constants to the model.")
