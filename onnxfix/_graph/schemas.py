"""ONNX's operator definitions, cached as plain Python."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import defs, helper

from onnxfix._graph import dtypes
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Node

OLDEST_OPSET = 7
NEWEST_OPSET: int = defs.onnx_opset_version()
# The opset that rules write. It moves only when someone has accounted for the boundaries up to it.
RULE_OPSET = 29

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@dataclass(frozen=True)
class Formal:
    """An input or output of an operator."""

    name: str
    parameter: str
    dtypes: frozenset[int]
    containers: frozenset[str]
    optional: bool
    variadic: bool
    # False where the members of a variadic operand may differ in type.
    uniform: bool

    def takes(self, fact: Fact) -> bool:
        if fact.container:
            return str(fact.to_proto().WhichOneof("value"))[:3] in self.containers
        return not fact.dtype or fact.dtype in self.dtypes


@dataclass(frozen=True, eq=False)
class Schema:
    """One version of an operator, as ONNX defines it."""

    op: str
    version: int
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    attribute_types: Mapping[str, int]
    required: frozenset[str]
    defaults: Mapping[str, Any]
    native: Any

    def __str__(self) -> str:
        return f"{self.op}-{self.version}"

    def input(self, index: int) -> Formal:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Formal:
        return self.outputs[min(index, len(self.outputs) - 1)]

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {formal.name.lower(): index for index, formal in enumerate(self.inputs)}

    def typed_operands(self, node: Node) -> Iterator[tuple[Formal, str]]:
        yield from ((self.input(index), name) for index, name in enumerate(node.inputs) if name)
        yield from ((self.output(index), name) for index, name in enumerate(node.outputs) if name)

    def misfit(self, node: Node) -> str | None:
        """Why the node does not have this version's form, types aside."""
        if unknown := [name for name in node.attrs if name not in self.attribute_types and name[:2] != "__"]:
            return f"{self} has no attribute {unknown[0]!r}"
        if absent := self.required - node.attrs.keys():
            return f"{self} needs the attribute {min(absent)!r}"
        for word, names, formals in (("input", node.inputs, self.inputs), ("output", node.outputs, self.outputs)):
            if len(names) > len(formals) and not (formals and formals[-1].variadic):
                return f"{self} has at most {len(formals)} {word}s, not {len(names)}"
            for index, formal in enumerate(formals):
                if not formal.optional and not formal.variadic and not (index < len(names) and names[index]):
                    return f"{self} needs the {word} {formal.name!r}"
        if len(node.inputs) < self.native.min_input and self.op != "Loop":
            return f"{self} needs at least {self.native.min_input} inputs"
        return None


def _formal(native: Any) -> Formal:
    allowed = [text.rstrip(")").split("(", 1) for text in native.types]
    return Formal(
        native.name,
        native.type_str,
        frozenset(dtypes.BY_NAME[inner] for outer, inner in allowed if outer == "tensor"),
        frozenset(outer[:3] for outer, _ in allowed if outer != "tensor"),
        native.option.name == "Optional",
        native.option.name == "Variadic",
        native.is_homogeneous,
    )


def plain(value: Any) -> Any:
    """An attribute's value as nodes hold it."""
    if isinstance(value, list):
        return tuple(map(plain, value))
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def find(op: str, opset: int, domain: str = "") -> Schema | None:
    """One version is always the same object."""
    return _find(op, opset, domain)


@functools.cache
def _find(op: str, opset: int, domain: str) -> Schema | None:
    if not defs.has(op, opset, domain):
        return None
    native: Any = defs.get_schema(op, opset, domain)
    if native.deprecated and op != "GroupNormalization":  # Withdrawn, yet exporters wrote it at opsets 18 to 20.
        return None
    if native.since_version != opset:
        return find(op, native.since_version, domain)
    attributes = native.attributes.items()
    return Schema(
        op,
        native.since_version,
        tuple(map(_formal, native.inputs)),
        tuple(map(_formal, native.outputs)),
        {name: int(a.type) for name, a in attributes},
        frozenset(name for name, a in attributes if a.required),
        {name: plain(helper.get_attribute_value(a.default_value)) for name, a in attributes if a.default_value.type},
        native,
    )


def of(node: Node) -> Schema | None:
    return _find(node.op, node.opset, node.domain)


@functools.cache
def history(op: str) -> tuple[Schema, ...]:
    """Every usable version of a standard operator, oldest first."""
    found = (find(op, opset) for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1))
    return tuple(dict.fromkeys(schema for schema in found if schema))


@functools.cache
def operators() -> frozenset[str]:
    return frozenset(schema.name for schema in defs.get_all_schemas() if not schema.domain)


def is_standard(node: Node) -> bool:
    return not node.domain and bool(history(node.op))


def is_random(node: Node) -> bool:
    return node.op in RANDOM_OPS or (node.op == "Dropout" and any(node.inputs[2:]))


def ir_version_for(opset: int) -> int:
    """The IR version that was current when the opset came out."""
    return int(min(row[1] for row in helper.VERSION_TABLE if row[2] >= min(opset, NEWEST_OPSET)))
