"""The one-node models that are tried, from probes.toml. Each is written as the example of a restriction is."""

from __future__ import annotations

import functools
import math
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import AttributeProto

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.schemas import Formal, Schema

TYPES = (
    dtypes.FLOAT,
    dtypes.INT32,
    dtypes.INT64,
    dtypes.BOOL,
    dtypes.UINT8,
    dtypes.INT8,
    dtypes.FLOAT16,
    dtypes.DOUBLE,
)
# A version of an operator is tried in the opset that is nearest to this one, which exporters often write.
_USUAL_OPSET = 17
_TENSOR = re.compile(r"(?P<weight>w?)(?P<type>\w*)\[(?P<shape>[\d,]*)\](?::(?P<values>.+))?")
_CHOICE = re.compile(r"\{([^{}]*)\}")
# Resize-11 takes these empty, but not left out.
_EMPTY_IF_ABSENT = ("roi", "scales")

Form = Mapping[str, str]


@dataclass(frozen=True)
class ProbeOperand:
    """One input of a probe's node."""

    dtype: int
    shape: tuple[int, ...]
    # Repeated to fill the shape. Without any, it holds noise.
    values: tuple[float, ...] = ()
    is_fed: bool = False
    dynamic_axes: tuple[int, ...] = ()

    def declaration(self, name: str) -> str:
        sizes = [f"n{size}" if axis in self.dynamic_axes else str(size) for axis, size in enumerate(self.shape)]
        text = dtypes.schema_name(self.dtype)
        if sizes:
            text += f"[{','.join(sizes)}]"
        if not self.values and 0 not in self.shape:
            return f"{text} {name}"
        return f"{text} {name} = {{{','.join(_literal(value, self.dtype) for value in self.values)}}}"


def _literal(value: float, dtype: int) -> str:
    if dtypes.is_floating(dtype):
        return repr(float(value)) if dtype == dtypes.FLOAT16 else f"{value:.7g}"
    if not math.isfinite(value):
        return "0"
    whole = math.ceil(value)
    if dtype == dtypes.BOOL:
        return str(whole % 2)
    return str(abs(whole) if dtype in dtypes.UNSIGNED else whole)


@dataclass(frozen=True)
class OperatorProbe:
    """One way to use an operator, to be tried as a model of one node."""

    op: str
    opset: int
    inputs: tuple[ProbeOperand | None, ...] = ()
    attributes: tuple[str, ...] = ()
    # The type of each output, where it has to be declared.
    outputs: tuple[str, ...] = ("",)
    # A whole example, for what needs more than one node.
    stated: str = ""
    # True if it tries special values, such as ties, in a form that other probes have too.
    is_edge: bool = False
    # The inputs and outputs, by name, that cross the model's boundary as float32.
    cast: frozenset[str] = frozenset()

    @property
    def input_names(self) -> list[str]:
        return [f"x{index}" if operand else '""' for index, operand in enumerate(self.inputs)]

    @property
    def output_names(self) -> list[str]:
        return [f"y{index}" for index in range(len(self.outputs))]

    @functools.cached_property
    def text(self) -> str:
        if self.stated:
            return f"opset {self.opset} {self.stated}"
        fed = []
        constants = []
        before = []
        for name, operand in zip(self.input_names, self.inputs, strict=True):
            if operand and name in self.cast:
                values = tuple(float(_literal(value, operand.dtype)) for value in operand.values or (1, 2, 0, 3, 1))
                fed.append(replace(operand, dtype=dtypes.FLOAT, values=values).declaration(f"{name}f"))
                before.append(f"{name} = Cast<to = {operand.dtype}>({name}f)")
            elif operand and operand.is_fed:
                fed.append(operand.declaration(name))
            elif operand:
                constants.append(operand.declaration(name))
        results = []
        after = []
        for name, declared in zip(self.output_names, self.outputs, strict=True):
            if name in self.cast:
                after.append(f"{name}f = Cast<to = {dtypes.FLOAT}>({name})")
                results.append(f"{re.sub(r'^[a-z0-9]+', 'float', declared)} {name}f".strip())
            else:
                results.append(f"{declared} {name}".strip())
        attributes = f"<{', '.join(self.attributes)}>" if self.attributes else ""
        node = f"{', '.join(self.output_names)} = {self.op}{attributes}({', '.join(self.input_names)})"
        weights = f" <{', '.join(constants)}>" if constants else ""
        body = "  ".join([*before, node, *after])
        return f"opset {self.opset} ({', '.join(fed)}) => ({', '.join(results)}){weights} {{ {body} }}"

    def with_input(self, index: int, operand: ProbeOperand) -> OperatorProbe:
        return replace(self, inputs=(*self.inputs[:index], operand, *self.inputs[index + 1 :]))


@functools.cache
def _catalogue() -> dict[str, list[str]]:
    forms: dict[str, list[str]] = {}
    for ops, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")).items():
        for op in ops.split():
            forms.setdefault(op, []).extend(form for stated in table["forms"] for form in _expanded(stated))
    return forms


def _expanded(form: str) -> list[str]:
    choice = None if form.startswith("(") else _CHOICE.search(form)
    if not choice:
        return [form]
    rests = _expanded(form[choice.end() :])
    return [form[: choice.start()] + option + rest for option in choice[1].split("|") for rest in rests]


def operators() -> list[str]:
    return sorted(_catalogue())


def probes_of(op: str, opsets: Collection[int]) -> list[OperatorProbe]:
    """The ordinary form in the newest version comes first. An older version gets all forms if its operands differ."""
    versions: dict[Schema, list[int]] = {}
    for opset in sorted(opsets, reverse=True):
        if schema := schemas.find(op, opset):
            versions.setdefault(schema, []).append(opset)
    found: list[OperatorProbe] = []
    signatures = []
    for schema, own in versions.items():
        opset = min(own, key=lambda opset: abs(opset - _USUAL_OPSET))
        probes = list(_in_version(schema, opset))
        signature = ([formal.name for formal in schema.inputs], set(schema.attribute_types), schema.defaults)
        found += probes[:1] if signature in signatures else probes
        signatures.append(signature)
    return list({probe.text: probe for probe in found}.values())


def _in_version(schema: Schema, opset: int) -> Iterator[OperatorProbe]:
    first, *others = _catalogue()[schema.op]
    if first.startswith("("):
        yield from (OperatorProbe(schema.op, opset, stated=form.replace("$op", schema.op)) for form in (first, *others))
        return
    base = {name: value for name, value in _parsed(first).items() if _has(schema, name)}
    changes = [{}, *map(_parsed, others), *({"type": dtypes.name(dtype)} for dtype in TYPES)]
    stated = [probe for change in changes if (probe := _probe(schema, opset, base | change))]
    yield from stated
    yield from _with_other_constants(stated)
    if stated:
        yield from _with_dynamic_sizes(stated[0])


def _parsed(form: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in form.split())


def _position(schema: Schema, name: str) -> int | None:
    if not name.isdigit():
        return schema.positions.get(name)
    return int(name) if int(name) < len(schema.inputs) or schema.inputs[-1].variadic else None


def _has(schema: Schema, name: str) -> bool:
    return name in ("type", "outputs", "edge") or name in schema.attribute_types or _position(schema, name) is not None


def _probe(schema: Schema, opset: int, form: Form) -> OperatorProbe | None:
    """None if this version of the operator has no such form."""
    given = {name: value for name, value in form.items() if value != "-"}
    if not all(_has(schema, name) for name in given):
        return None
    if any("[" in value for name, value in given.items() if name in schema.attribute_types):
        return None
    # Where's first input is its condition.
    main = schema.input(1 if schema.op == "Where" else 0)
    dtype = dtypes.BY_NAME[given.pop("type")] if "type" in given else _first_taken(main, TYPES)
    if dtype not in main.dtypes:
        return None
    outputs = ("",) * int(given.pop("outputs", 1))
    attributes = [
        f"{name} = {_attribute(value, schema.attribute_types[name])}"
        for name, value in given.items()
        if name in schema.attribute_types
    ]
    operands = {
        index: _operand(value, schema.input(index), main, dtype)
        for name, value in given.items()
        if (index := _position(schema, name)) is not None
    }
    for index, formal in enumerate(schema.inputs):
        if formal.name in _EMPTY_IF_ABSENT and not formal.optional:
            operands.setdefault(index, ProbeOperand(dtypes.FLOAT, (0,)))
    inputs = tuple(operands.get(index) for index in range(max(operands) + 1))
    return OperatorProbe(schema.op, opset, inputs, tuple(attributes), outputs, is_edge="edge" in given)


def _first_taken(formal: Formal, types: tuple[int, ...]) -> int:
    return next((dtype for dtype in types if dtype in formal.dtypes), dtypes.FLOAT)


def _attribute(value: str, kind: int) -> str:
    if kind == AttributeProto.STRING:
        return f'"{value}"'
    words = value.rstrip(",").split(",")
    if kind == AttributeProto.STRINGS:
        words = [f'"{word}"' for word in words]
    elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        words = [repr(float(word)) for word in words]
    return words[0] if kind in (AttributeProto.INT, AttributeProto.FLOAT) else f"[{','.join(words)}]"


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(int(word) if word.lstrip("-").isdigit() else float(word) for word in text.split(",") if word)


def _operand(value: str, formal: Formal, main: Formal, main_type: int) -> ProbeOperand:
    tensor = _TENSOR.fullmatch(value)
    if not tensor:
        values = _numbers(value)
        dtype = main_type if formal.parameter == main.parameter else _first_taken(formal, (dtypes.INT64,))
        return ProbeOperand(dtype, (len(values),) if "," in value else (), values)
    dtype = dtypes.BY_NAME[tensor["type"]] if tensor["type"] else _first_taken(formal, (main_type, *TYPES))
    shape = tuple(int(size) for size in _numbers(tensor["shape"]))
    return ProbeOperand(dtype, shape, _numbers(tensor["values"] or "")[: math.prod(shape)], is_fed=not tensor["weight"])


def _with_other_constants(probes: list[OperatorProbe]) -> Iterator[OperatorProbe]:
    """For each input, the first form that has it, with a constant there computed or a computed one constant."""
    seen = set()
    for probe in probes:
        fed = [operand for operand in probe.inputs if operand and operand.is_fed]
        for index, operand in enumerate(probe.inputs):
            if operand and index not in seen and 0 not in operand.shape:
                seen.add(index)
                if not operand.is_fed or len(fed) > 1:
                    yield probe.with_input(index, replace(operand, is_fed=not operand.is_fed))


def _with_dynamic_sizes(probe: OperatorProbe) -> Iterator[OperatorProbe]:
    """A dynamic batch; all sizes but the channels; all sizes. Other inputs follow where they have the same size."""
    shape = probe.inputs[0].shape if probe.inputs[0] else ()
    every = range(len(shape))
    for axes in (every[:1], [axis for axis in every if axis != 1], every):
        dynamic = probe
        for index, operand in enumerate(probe.inputs):
            if operand and operand.is_fed and len(operand.shape) == len(shape):
                same = tuple(axis for axis in axes if operand.shape[axis] == shape[axis])
                dynamic = dynamic.with_input(index, replace(operand, dynamic_axes=same))
        yield dynamic
