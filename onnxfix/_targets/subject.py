"""A node as conditions see it: its operands by name or by position, and its place in the graph."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import defs

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Node
from onnxfix._graph.operands import MOVED, Operands
from onnxfix._graph.patterns import Match, Pattern
from onnxfix._graph.shapes import listed
from onnxfix._graph.tensor import Tensor

POSITION = re.compile(r"(inputs|outputs)\[(-?\d+)\]")
_FORMER_NAMES = {(op, new): old for (op, old), new in MOVED.items()}


class Subject(Operands):
    """A node as a restriction's conditions see it: its operands, and its place in the graph."""

    def __init__(self, node: Node, facts: Mapping[str, Fact], index: GraphIndex) -> None:
        super().__init__(node, facts)
        self.index = index

    def matches(self, pattern: Pattern) -> Iterator[Match]:
        return pattern.matches(self.node, self.facts, self.index.producer)

    def tensor_name(self, name: str) -> str:
        """The tensor given for an input or output, such as "X" or "inputs[1]"; "" if there is none."""
        if position := POSITION.fullmatch(name):
            tensors = self.node.inputs if position[1] == "inputs" else self.node.outputs
            index = int(position[2])
            return tensors[index] if -len(tensors) <= index < len(tensors) else ""
        if not self.schema or name in self.schema.attribute_types:
            return ""
        if name.lower() in self.schema.positions:
            return super().tensor_name(name)
        written = zip(self.schema.outputs, self.node.outputs, strict=False)
        return next((tensor for formal, tensor in written if formal.name.lower() == name.lower()), "")

    def extremes(self, name: str) -> list[Any] | None:
        """Entries with the least and the largest among them. For a weight, no list of all is made."""
        fact = self.fact(name)
        if fact and fact.tensor and fact.tensor.is_weight and fact.tensor.array.dtype.kind in "iuf":
            return [fact.tensor.array.min().item(), fact.tensor.array.max().item()]
        return self.entries(name)

    def entries(self, name: str) -> list[Any] | None:
        """An operand's values as a flat list, with None for each that the run decides; None if it has none."""
        fact = self.fact(name)
        if fact is not None and fact.tensor is None:
            known = listed(self, name)
            return None if known is None else [size if isinstance(size, int) else None for size in known]
        value = fact.tensor if fact else self.get(name)
        if value is None and (former := _FORMER_NAMES.get((self.node.op, name))):
            value = self.get(former)
        if value is None:
            return None
        if isinstance(value, Tensor):
            values = value.array.ravel().tolist()
            is_short = value.dtype == dtypes.FLOAT and not value.is_weight
            return [_as_typed(entry) for entry in values] if is_short else list(schemas.plain(values))
        return [_as_typed(entry) for entry in (value if isinstance(value, tuple) else (value,))]


def _as_typed(value: Any) -> Any:
    """A float32 as people write it, so that an epsilon of 1e-4 is not below 1e-4."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def operand_names(ops: Iterable[str]) -> frozenset[str] | None:
    """The names of these operators' inputs, outputs and attributes in any opset; None if ONNX does not define one."""
    found: set[str] = set()
    for op in ops:
        if op not in _names_by_operator():
            return None
        found |= _names_by_operator()[op]
    return frozenset(found)


@functools.cache
def _names_by_operator() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for schema in defs.get_all_schemas_with_history():
        names = found.setdefault(f"{schema.domain}.{schema.name}" if schema.domain else schema.name, set())
        names.update(schema.attributes, (formal.name for formal in (*schema.inputs, *schema.outputs)))
    return found
