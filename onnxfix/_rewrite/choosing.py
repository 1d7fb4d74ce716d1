"""Choosing among the legal patches for one node: the cheapest that gives up nothing which the first one keeps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.work import COSTLY, NOTICED_NANOSECONDS, Meter
from onnxfix._rewrite.patch import Patch

# What a byte in the file counts for. It is over ten times the time to read one, since users also ship and store it.
_NANOSECONDS_PER_BYTE = 1
# The estimates are rough, so a later rule must save a good part to win over the rules' own order.
_CLEARLY_CHEAPER = 0.8
# Their results can leave float16's range although their operands, and the result of the whole patch, lie within it.
_MAY_OVERFLOW = (op_classes.PRODUCTS | op_classes.REDUCTIONS | {"Cast", "Div", "Exp", "Reciprocal"}) - op_classes.SELECT


class Choice:
    """The best patch so far for one node."""

    def __init__(self, node: Node, first: Patch, facts: Mapping[str, Fact]) -> None:
        self.best = first
        self._node = node
        self._facts = facts
        self._meter = Meter(facts)
        self._own_price = self._meter.nanoseconds([node])
        self._price = self._price_of(first)

    @property
    def is_settled(self) -> bool:
        """Whether no other patch could save enough to be worth the search."""
        if self._own_price is None or self._price is None:
            return True
        return self._price <= max(COSTLY * self._own_price, self._own_price + NOTICED_NANOSECONDS)

    def offer(self, patch: Patch) -> bool:
        """Whether the patch is the new best."""
        price = self._price_of(patch)
        if price is None or price > _CLEARLY_CHEAPER * (self._price or 0) or not self._is_as_good(patch):
            return False
        self.best = patch
        self._price = price
        return True

    def _price_of(self, patch: Patch) -> float | None:
        time = self._meter.nanoseconds(patch.nodes)
        read = {name for node in patch.nodes for name in node.inputs}.union(self._node.outputs)
        # A constant that only restates an operand takes that one's place in the file.
        old = (self._facts[name].tensor for name in set(self._node.inputs) - read)
        stored = sum(tensor.nbytes for name, tensor in patch.constants.items() if name in read)
        stored -= sum(tensor.nbytes for tensor in old if tensor)
        return None if time is None else time + _NANOSECONDS_PER_BYTE * max(stored, 0)

    def _is_as_good(self, patch: Patch) -> bool:
        best = self.best
        return (
            patch.conditions <= best.conditions
            and patch.narrowed_to <= best.narrowed_to
            and {*patch.warnings} <= {*best.warnings}
            and {cost.burden for cost in patch.costs} <= {cost.burden for cost in best.costs}
            and self._hazards(patch.nodes) <= self._hazards(best.nodes)
        )

    def _hazards(self, nodes: list[Node]) -> set[Hashable]:
        """With their types, so that a patch which widens float16 is not the same as one which does not."""
        typed = ((node.op, self._facts[node.result].dtype) for node in nodes if node.op in _MAY_OVERFLOW)
        return {(op, dtype) for op, dtype in typed if dtype in dtypes.FLOATS}
