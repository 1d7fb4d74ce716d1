"""The traits of a node: single conditions that hold for it, any of which could be why a runtime gets it wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.schemas import Schema
from onnxfix._targets.subject import Subject

# How unlikely a trait is as a cause.
LIKELY, PLAUSIBLE, UNLIKELY = 2, 3, 5
_LAST_OPSET = 99
_FORMS = {
    "changes-more-than-last-two-axes": ("Pad Resize", "a change of more than the last two axes"),
    "changes-more-than-last-three-axes": ("Pad Resize", "a change of more than the last three axes"),
    "resizes-batch-or-channels": ("Resize Upsample", "a change of the batch or the channels"),
    "inexact-scales": ("Resize Upsample", "scales that give no whole size"),
    "resizes-to-one": ("Resize", "a result of size 1"),
    "wide-pads": ("Pad", "a border wider than its axis"),
    "reverse-slice-out-of-range": ("Slice", "a backward slice whose bounds are out of range"),
    "slice-without-axes": ("Slice", "fewer bounds than axes"),
    "irregular-einsum": ("Einsum", "an ellipsis or a diagonal"),
    "capital-labels": ("Einsum", "capital letters"),
    "window-starts-in-padding": ("AveragePool LpPool MaxPool", "a last window that starts in the padding"),
    "branches-differ-in-shape": ("If", "branches of different shapes"),
    "has-scan-outputs": ("Loop", "scan outputs"),
    "empty-tensor": ("Concat Slice Split", "an empty tensor"),
    "empty-operand": ("Concat Resize Reshape", "an empty constant"),
}
# Operands that are lists of sizes, where only special values say anything about other models.
_SIZES = ("shape", "sizes", "size", "split", "output_shape", "image_shape", "starts", "ends", "indices", "hidden_size")
_FACTORS = ("strides", "dilations", "steps", "kernel_shape", "scales", "repeats")
_SETTINGS = ("roi", "scales", "ratio", "depth")


@dataclass(frozen=True, eq=False)
class Trait:
    # A part of a restriction, as a file states it.
    conditions: Mapping[str, Any]
    # What follows "with" in a sentence.
    words: str
    cost: int = LIKELY


def _when(expression: str, words: str, cost: int = LIKELY) -> Trait:
    return Trait({"when": expression}, words, cost)


def candidates(node: Subject, passing: Sequence[Subject]) -> Iterator[Trait]:
    """Traits that the node may have. The nodes that pass supply the bounds for its numbers."""
    schema = node.schema
    assert schema
    yield from _of_types(node, schema)
    yield from _of_presence(node, schema)
    for name in (*schema.attribute_types, *(formal.name for formal in schema.inputs[1:] if not formal.variadic)):
        yield from _of_values(node, name, passing)
    for index in range(len(node.node.inputs)):
        yield from _of_shape(node, schema, index)
    if len(node.node.inputs) > 1 and _takes_two_of_a_kind(schema):
        yield from _of_two_operands(_called(schema, 0), _called(schema, 1))
    for form, (ops, words) in _FORMS.items():
        if node.node.op in ops.split():
            yield Trait({"form": form}, words)
    yield from _of_version(schema)


def _called(schema: Schema, index: int) -> str:
    """An input's name, if every version of the operator has it in that place, or else its position."""
    names = {version.inputs[index].name for version in schemas.history(schema.op) if index < len(version.inputs)}
    is_named = len(names) == 1 and index < len(schema.inputs) and not schema.inputs[index].variadic
    return names.pop() if is_named else f"inputs[{index}]"


def _of_types(node: Subject, schema: Schema) -> Iterator[Trait]:
    for index in range(len(node.node.inputs)):
        if not node.input(index).dtype:
            continue
        name = dtypes.name(node.input(index).dtype)
        if index == 0:
            yield Trait({"types": [name]}, f"{name} data")
            yield Trait({"types": sorted(map(dtypes.name, dtypes.INTEGERS))}, "integer data", PLAUSIBLE)
        else:
            operand = _called(schema, index)
            yield Trait({"operand": operand, "types": [name]}, f"{name} as {operand}", PLAUSIBLE)
    if node.output().dtype:
        name = dtypes.name(node.output().dtype)
        yield _when(f"type(outputs[0]) == '{name}'", f"a result of type {name}", PLAUSIBLE)


def _of_presence(node: Subject, schema: Schema) -> Iterator[Trait]:
    for index in range(max(len(schema.inputs), len(node.node.inputs))):
        name = _called(schema, index)
        yield Trait({"computed": [name]}, f"{name} computed", LIKELY if index else UNLIKELY)
        yield _when(f"constant({name})", f"{name} constant", PLAUSIBLE if index else LIKELY)
    optional = [formal.name for formal in schema.inputs if formal.optional]
    for name in (*optional, *(name for name in schema.attribute_types if name not in schema.required)):
        yield Trait({"omitted": [name]}, f"{name} left out")
        yield Trait({"given": [name]}, f"{name} given", PLAUSIBLE)
    yield Trait({"extra_outputs": True}, "more than one output")
    if schema.outputs[-1].variadic or schema.outputs[-1].optional:
        yield Trait({"extra_outputs": False}, "one output", PLAUSIBLE)
        yield _when("count(outputs) > 2", "more than two outputs", PLAUSIBLE)
    if schema.inputs and schema.inputs[-1].variadic:
        yield _when("count(inputs) == 1", "one input")
        for count in range(2, len(node.node.inputs)):
            yield _when(f"count(inputs) > {count}", f"more than {count} inputs")


def _of_values(node: Subject, name: str, passing: Sequence[Subject]) -> Iterator[Trait]:
    fact = node.fact(name)
    values = None if node.is_unknown(name) else node.entries(name)
    if not values or not isinstance(values[0], int | float | str):
        return
    if isinstance(values[0], str):
        for value in sorted(set(values)):
            yield Trait({"is": {name: [value]}}, f"{name} {value}")
        if default := node.schema and node.schema.defaults.get(name):
            usual = sorted(set(default)) if isinstance(default, tuple) else [default]
            yield Trait({"is_not": {name: usual}}, f"{name} other than {' or '.join(usual)}", PLAUSIBLE)
    elif name in ("axis", "axes"):
        yield from _of_axes(name)
    elif fact is None or name == "scales" or _is_setting(node, name, len(values)):
        yield from _of_numbers(node, name, values, passing)


def _is_setting(node: Subject, name: str, count: int) -> bool:
    """Whether an input's values steer the operator, unlike weights, whose values say nothing about other models."""
    assert node.schema
    formal = node.schema.input(node.schema.positions[name.lower()])
    if formal.dtypes <= {dtypes.INT32, dtypes.INT64}:
        return True
    return count == 1 and (formal.optional or node.node.op == "Pow")


def _of_axes(name: str) -> Iterator[Trait]:
    rank = "rank(inputs[0])"
    yield _when(f"min({name}) < 0", "a negative axis")
    yield _when(f"any(a == 0 or a == -{rank} for a in {name})", "the first axis")
    yield _when(f"any(a != -1 and a != {rank} - 1 for a in {name})", "an axis other than the last")
    yield _when(f"any(a == -1 or a == {rank} - 1 for a in {name})", "the last axis", PLAUSIBLE)
    yield _when(f"any(a % {rank} == 1 for a in {name})", "axis 1", PLAUSIBLE)
    yield _when(f"any(a % {rank} != 1 for a in {name})", "an axis other than 1", PLAUSIBLE)
    yield _when(f"any(a % {rank} > 1 for a in {name})", "an axis after 1", PLAUSIBLE)
    yield _when(f"any(0 < a % {rank} < {rank} - 1 for a in {name})", "an inner axis", UNLIKELY)
    if name == "axes":
        yield _when("count(axes) > 1", "several axes")
        yield _when("axes[0] > axes[1]", "axes out of order", PLAUSIBLE)


def _of_numbers(node: Subject, name: str, values: list[Any], passing: Sequence[Subject]) -> Iterator[Trait]:
    default = node.schema.defaults.get(name) if node.schema else None
    if not node.given(name):
        if isinstance(default, int):
            yield Trait({"is": {name: [default]}}, f"{name}={default}", PLAUSIBLE)
        return
    yield _when(f"min({name}) < 0", f"negative {name}")
    if name in _SIZES and node.node.op != "LRN":
        yield Trait({"is": {name: [0]}}, f"a 0 in {name}", PLAUSIBLE)
        yield _when(f"any(abs(v) > size(inputs[0], 1) for v in {name})", f"large {name}", UNLIKELY + 1)
        yield _when(f"any(abs(v) >= 2147483647 for v in {name})", f"{name} beyond int32")
        yield _when(f"min({name}) != max({name})", f"unequal {name}", UNLIKELY)
        return
    if isinstance(default, int | float):
        usual = float(f"{default:.7g}") if isinstance(default, float) else default
        is_flag = isinstance(default, int) and {default, *values} == {0, 1}
        words = f"{name}={values[0]}" if is_flag else f"{name} other than {usual}"
        yield Trait({"is_not": {name: [usual]}}, words)
        yield Trait({"is": {name: [usual]}}, f"{name}={usual}", PLAUSIBLE)
    else:
        neutral = 1 if name in _FACTORS else 0
        yield Trait({"is_not": {name: [neutral]}}, f"{name} other than {neutral}")
    others = {value for other in passing if not other.is_unknown(name) for value in other.entries(name) or ()}
    if below := [value for value in others if value < max(values)]:
        yield _when(f"max({name}) > {max(below)}", f"{name} above {max(below)}", PLAUSIBLE)
    if above := [value for value in others if value > min(values)]:
        yield _when(f"min({name}) < {min(above)}", f"{name} below {min(above)}", PLAUSIBLE)
    if len(values) == 1:
        yield Trait({"is": {name: values}}, f"{name}={values[0]}", UNLIKELY)
    else:
        yield from _of_lists(name, values)


def _of_lists(name: str, values: list[Any]) -> Iterator[Trait]:
    if name == "pads":
        half = "count(pads) // 2"
        yield _when(f"pads[:{half}] != pads[{half}:]", "other pads at the end than at the start")
        yield _when(f"max(pads[:{half}]) > 0", "pads at the start", PLAUSIBLE)
        yield _when(f"max(pads[{half}:]) > 0", "pads at the end", PLAUSIBLE)
    elif name == "perm":
        yield _when("perm[0] != 0", "the first axis moved")
        yield _when("perm[-1] != count(perm) - 1", "the last axis moved", PLAUSIBLE)
        yield _when(f"perm == {values}", f"perm {values}", UNLIKELY)
    elif name in ("scales", "repeats"):
        yield _when(f"any(v % 1 != 0 for v in {name})", f"fractional {name}")
        yield _when(f"{name}[0] != 1", f"{name} on the first axis", PLAUSIBLE)
        yield _when(f"{name}[1] != 1", f"{name} on axis 1", PLAUSIBLE)
    else:
        yield _when(f"min({name}) != max({name})", f"unequal {name}", PLAUSIBLE)
        yield _when(f"any(v % 2 == 0 for v in {name})", f"even {name}", PLAUSIBLE)


def _of_shape(node: Subject, schema: Schema, index: int) -> Iterator[Trait]:
    rank = node.input(index).rank
    if rank is None:
        return
    name = _called(schema, index) if index else "inputs[0]"
    noun = name if index else "data"
    cost = PLAUSIBLE if index else LIKELY
    if rank > 0:
        yield _when(f"rank({name}) > {rank - 1}", f"{noun} of rank {rank} or more", cost)
    yield _when(f"rank({name}) < {rank + 1}", f"{noun} of rank {rank} or less" if rank else f"scalar {noun}", cost)
    yield _when(f"rank({name}) == {rank}", f"{noun} of rank {rank}", cost + 1)
    if index:
        yield _when(f"elements({name}) == 1", f"one element as {name}", PLAUSIBLE)
        yield _when(f"elements({name}) > 1", f"several elements as {name}", PLAUSIBLE)
        return
    yield _when(f"rank({name}) != 4", "data of a rank other than 4", PLAUSIBLE)
    yield Trait({"dynamic": True}, "a dynamic size")
    yield _when(f"rank({name}) > 1 and unknown(size({name}, 1))", "a dynamic size on axis 1")
    yield Trait({"form": "dynamic-spatial-sizes"}, "a dynamic size after axis 1")
    yield _when(f"size({name}, 0) > 1", "a batch above 1", UNLIKELY)
    yield _when(f"size({name}, -1) % 2 == 1", "an odd last size", UNLIKELY)
    if (result := node.output().rank) is not None and result != rank:
        yield _when(f"rank(outputs[0]) > {result - 1}", f"a result of rank {result} or more", PLAUSIBLE)
        yield _when(f"rank(outputs[0]) < {result + 1}", f"a result of rank {result} or less", PLAUSIBLE)


def _takes_two_of_a_kind(schema: Schema) -> bool:
    """Whether the second input is data like the first, and not indices, sizes or a region."""
    first = schema.input(0)
    second = schema.input(1)
    return second.parameter == first.parameter or (dtypes.FLOAT in second.dtypes and second.name not in _SETTINGS)


def _of_two_operands(first: str, second: str) -> Iterator[Trait]:
    yield _when(f"type({first}) != type({second})", "operands of different types", PLAUSIBLE)
    yield _when(f"rank({first}) != rank({second})", "operands of different ranks")
    yield _when(f"rank({first}) < rank({second})", "a first operand of lower rank", PLAUSIBLE)
    yield _when(f"rank({first}) > rank({second})", "a second operand of lower rank", PLAUSIBLE)
    yield _when(f"shape({first}) != shape({second})", "operands of different shapes", PLAUSIBLE)
    yield _when(f"shape({first}) != shape(outputs[0])", "a first operand that is broadcast", PLAUSIBLE)
    yield _when(f"shape({second}) != shape({first})[axis:]", "weights that are broadcast along the axes", PLAUSIBLE)
    yield _when(f"shape({first})[:-2] != shape({second})[:-2]", "different leading sizes", UNLIKELY)


def _of_version(schema: Schema) -> Iterator[Trait]:
    later = [version.version for version in schemas.history(schema.op) if version.version > schema.version]
    yield Trait({"opsets": [schema.version, _LAST_OPSET]}, f"opset {schema.version} or later", PLAUSIBLE)
    if later:
        yield Trait({"opsets": [1, later[0] - 1]}, f"an opset before {later[0]}", PLAUSIBLE)
        yield Trait({"opsets": [schema.version, later[0] - 1]}, f"opset {schema.version} to {later[0] - 1}", UNLIKELY)
