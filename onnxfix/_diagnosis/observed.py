"""The traits of a node that a restriction can name, from the most general to the most particular."""

from __future__ import annotations

import functools
import json
import keyword
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._targets import conditions, settings
from onnxfix._targets.subject import Subject
from onnxfix._targets.target import Restriction, Target

Row = dict[str, Any]

_OWNERS = ("If", "Loop", "Scan")
_IMAGE_RANK = 4
_LISTED_VALUES = 16
_DESCRIBED_INPUTS = 8
# Nearly every node of its operator has a value of its own for these, so that says nothing.
_ROUTINE = frozenset({"axis", "axes", "perm", "kernel_shape", "epsilon", "keepdims", "num_outputs", "hidden_size"})
# Lists that mean nothing special while all their entries are this.
_NEUTRAL_ENTRY = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0, "steps": 1}


@dataclass(frozen=True)
class Trait:
    # A key of a restriction, and its value there. The clauses of `when` are joined with "and".
    key: str
    value: Any
    # The same in a sentence, after "where".
    words: str
    # Whether it is unusual enough to be suspected without evidence.
    is_striking: bool = False
    # The attribute, or the computed input, without which the node would not have it.
    operand: str = ""


def _when(clause: str, words: str, is_striking: bool = False, operand: str = "") -> Trait:
    return Trait("when", clause, words, is_striking, operand)


def conditions_of(traits: Iterable[Trait]) -> Row:
    row: Row = {}
    for trait in traits:
        if trait.key == "when":
            row["when"] = f"{row['when']} and {trait.value}" if "when" in row else trait.value
        else:
            row[trait.key] = list(trait.value) if isinstance(trait.value, tuple) else trait.value
    return row


@functools.cache
def _restriction(trait: Trait) -> Restriction:
    row = {"ops": "*", "why": "", **conditions_of([trait])}
    return settings.applied(Target("", "", ""), {"restrictions": [row]}).restrictions[0]


class ObservedNode:
    """A node as it stood in a model that a runtime was given."""

    def __init__(self, model: Model, node: Node, fed_by: Sequence[str] = ()) -> None:
        self.node = node
        # The operators before it, nearest first, without which the runtime gets it right.
        self.fed_by = tuple(fed_by)
        self._subject = Subject(node, facts_of(model), model.graph.index)
        self._known: dict[Trait, bool] = {}

    def has(self, trait: Trait) -> bool:
        if trait not in self._known:
            self._known[trait] = conditions.hold(self._subject, _restriction(trait))
        return self._known[trait]

    def tensor_name(self, operand: str) -> str:
        return self._subject.tensor_name(operand)

    def has_all(self, traits: Iterable[Trait]) -> bool:
        return all(map(self.has, traits))

    @functools.cached_property
    def form(self) -> list[Trait]:
        """Its traits, but for its sizes. Any other spelling of it lacks one of these."""
        found = [*self._place(), *self._types(), *self._settings(), *self._operands(), *self._particulars()]
        return [trait for trait in dict.fromkeys(found) if self.has(trait)]

    @functools.cached_property
    def traits(self) -> list[Trait]:
        return [*self.form, self.version, *self._sizes()]

    @functools.cached_property
    def version(self) -> Trait:
        """The opsets in which its operator has this version."""
        schema = schemas.of(self.node)
        same = [n for n in range(1, schemas.NEWEST_OPSET + 1) if schema and schemas.find(self.node.op, n) is schema]
        span = (min(same, default=1), max(same, default=schemas.NEWEST_OPSET))
        return Trait("opsets", span, f"the opset is {span[0]} to {span[1]}")

    @functools.cached_property
    def _inputs(self) -> dict[str, str]:
        """Each tensor that it reads, by what a condition calls it."""
        schema = self._subject.schema
        named = {}
        for index, tensor in enumerate(self.node.inputs[:_DESCRIBED_INPUTS]):
            formal = schema.input(index) if schema and schema.inputs else None
            has_name = formal and not formal.variadic and _is_word(formal.name)
            if tensor:
                named[formal.name if formal and has_name else f"inputs[{index}]"] = tensor
        return named

    def _place(self) -> Iterator[Trait]:
        if self.fed_by:
            yield Trait("fed_by", self.fed_by, f"it follows {' after '.join(self.fed_by)}", True)
        for owner in _OWNERS:
            yield Trait("inside", (owner,), f"it is inside {owner}", True)

    def _types(self) -> Iterator[Trait]:
        for index, (name, tensor) in enumerate(self._inputs.items()):
            dtype = self._subject.facts[tensor].dtype
            text = dtypes.name(dtype)
            if dtype and index == 0:  # This key makes the driver try casting around the node.
                is_usual = dtype == (dtypes.BOOL if self.node.op == "Where" else dtypes.FLOAT)
                yield Trait("types", (text,), f"{name} is {text}", not is_usual and self._could_be_float(0))
            elif dtype:
                yield _when(f'type({name}) == "{text}"', f"{name} is {text}")

    def _could_be_float(self, index: int) -> bool:
        schema = self._subject.schema
        return bool(schema and schema.inputs and dtypes.FLOAT in schema.input(index).dtypes)

    def _settings(self) -> Iterator[Trait]:
        """Attributes, and small constants, by the kind of their value."""
        schema = self._subject.schema
        defaults = schema.defaults if schema else {}
        for name, value in self._values().items():
            attribute = name if name in self.node.attrs and not (schema and name in schema.required) else ""
            numbers = np.ravel(value) if not isinstance(value, str) else None
            if numbers is None or (numbers.size and numbers.dtype.kind == "U"):
                is_striking = value != defaults.get(name)
                yield _when(f"{name} == {json.dumps(value)}", f"{name} is {value}", is_striking, attribute)
                continue
            if numbers.min(initial=0) < 0:
                yield _when(f"min({name}) < 0", f"{name} is negative")
            if name in _NEUTRAL_ENTRY:
                neutral = _NEUTRAL_ENTRY[name]
                yield _when(f"max({name}) > {neutral}", f"{name} is above {neutral}", name != "pads", attribute)
            elif name in defaults and value != defaults[name] and np.ndim(value) == 0:
                default = _literal(defaults[name])
                yield _when(f"{name} != {default}", f"{name} is not {default}", name not in _ROUTINE, attribute)
            elif name == "to":
                yield _when(f"to == {value}", f"it casts to {dtypes.name(value)}", value != dtypes.FLOAT)

    def _values(self) -> dict[str, Any]:
        schema = self._subject.schema
        values = {}
        for name in (*self.node.attrs, *(schema.defaults if schema else ()), *list(self._inputs)[1:]):
            fact = self._subject.fact(name)
            is_setting = fact is None or (fact.tensor is not None and fact.tensor.size <= _LISTED_VALUES)
            is_data = fact is not None and fact.dtype == self._subject.input(0).dtype and fact.rank != 0
            if is_setting and not is_data and _is_word(name):
                value = self._subject.get(name)
                if isinstance(value, str | int | float | tuple) and np.asarray(value).dtype.kind in "Uiuf":
                    values[name] = value
        return values

    def _operands(self) -> Iterator[Trait]:
        schema = self._subject.schema
        names = list(self._inputs)
        if not names:
            return
        yield Trait("dynamic", True, "a size is dynamic", True)
        for name in names:
            yield _when(f"rank({name}) > {_IMAGE_RANK}", f"{name} has more than {_IMAGE_RANK} axes", name == names[0])
        for index, name in enumerate(names):
            is_setting = index > 0 and (not self._could_be_float(index) or name in ("W", "scales", "min", "max"))
            yield _when(f"not constant({name})", f"{name} is computed", is_setting, name)
        yield Trait("extra_outputs", True, "it has more than one output", self.node.op not in ("Split", "TopK"))
        optional = [*schema.attribute_types, *(f.name for f in schema.inputs if f.optional)] if schema else []
        optional = [name for name in optional if _is_word(name)]
        yield from (_when(f"not given({name})", f"{name} is left out") for name in optional)
        for other in names[1:3]:
            yield _when(f"rank({names[0]}) != rank({other})", f"{names[0]} and {other} differ in rank")
        for other in names[1:3]:
            yield _when(f"shape({names[0]}) != shape({other})", f"{names[0]} and {other} differ in shape")
        yield _when("count(inputs) > 2", "it has more than two inputs")
        yield from (_when(f"constant({name})", f"{name} is a constant") for name in names)
        yield from (_when(f"given({name})", f"{name} is given") for name in optional)
        yield from (_when(f"unknown(shape({name}))", f"a size of {name} is dynamic") for name in names[1:])
        for name in names:
            rank = self._subject.facts[self._inputs[name]].rank
            if rank is not None:
                yield _when(f"rank({name}) >= {rank}", f"{name} has {rank} or more axes")
                yield _when(f"rank({name}) <= {rank}", f"{name} has {rank} or fewer axes")

    def _particulars(self) -> Iterator[Trait]:
        values = self._values()
        names = list(self._inputs)
        if "axis" in values and names:
            yield _when(f"axis % rank({names[0]}) != rank({names[0]}) - 1", "the axis is not the last")
            yield _when(f"axis % rank({names[0]}) == 0", "the axis is the first")
        for name, value in values.items():
            if isinstance(value, tuple):
                yield _when(f"count({name}) > 1", f"{name} has several entries")
                yield _when(f"min({name}) != max({name})", f"the entries of {name} differ")
        for name, value in values.items():
            if np.asarray(value).dtype.kind != "U" and np.isfinite(value).all() and np.ndim(value) < 2:
                yield _when(f"{name} == {_literal(value)}", f"{name} is {_literal(value)}")

    def _sizes(self) -> Iterator[Trait]:
        for name, tensor in self._inputs.items():
            for axis, size in enumerate(self._subject.facts[tensor].shape or ()):
                if isinstance(size, int):
                    yield _when(f"size({name}, {axis}) == {size}", f"axis {axis} of {name} has size {size}")


def _is_word(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in ("inputs", "outputs")


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return str(np.float32(value)) if isinstance(value, float) and math.isfinite(value) else json.dumps(value)
