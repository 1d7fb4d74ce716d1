"""A node's operands by their ONNX names, whether that version keeps them as inputs or as attributes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import AttributeProto

from onnxfix._graph import schemas
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.ir import Node

# Operands that changed their name as they moved from an attribute to an input.
MOVED = {("Pad", "value"): "constant_value"}


class Operands:
    """A node's operands by their ONNX names, whether they are inputs or attributes."""

    def __init__(self, node: Node, facts: Mapping[str, Fact]) -> None:
        self.node = node
        self.facts = facts
        self.schema = schemas.of(node)

    def input(self, index: int) -> Fact:
        return self.facts.get(self.node.inputs[index], UNKNOWN) if index < len(self.node.inputs) else UNKNOWN

    def output(self, index: int = 0) -> Fact:
        return self.facts.get(self.node.outputs[index], UNKNOWN) if index < len(self.node.outputs) else UNKNOWN

    def tensor_name(self, name: str) -> str:
        """The tensor given for an input, or "" if there is none."""
        index = self.schema.positions.get(name.lower()) if self.schema else None
        return self.node.inputs[index] if index is not None and index < len(self.node.inputs) else ""

    def fact(self, name: str) -> Fact | None:
        tensor = self.tensor_name(name)
        return self.facts.get(tensor, UNKNOWN) if tensor else None

    def given(self, name: str) -> bool:
        return name in self.node.attrs or bool(self.tensor_name(name))

    def is_unknown(self, name: str) -> bool:
        fact = self.fact(name)
        return fact is not None and fact.tensor is None

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, its default, or the Python value of an input that is known."""
        if name in self.node.attrs:
            value = self.node.attrs[name]
            return () if isinstance(value, AttributeProto) and value.type in _LISTS else value
        if (fact := self.fact(name)) and fact.tensor:
            return schemas.plain(fact.tensor.array.tolist())
        return self.schema.defaults.get(name, default) if self.schema else default


_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)
