"""The traits that a node can have: the vocabulary in which both `--confirm` and `measure` state restrictions."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxfix._diagnosis.trait import LIKELY, PARTICULAR, PLAUSIBLE, UNLIKELY, Trait
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import CONTROL_FLOW
from onnxfix._graph.schemas import Schema
from onnxfix._targets.subject import Subject

_IMAGE_RANK = 4
_DESCRIBED_INPUTS = 8
_LISTED_VALUES = 16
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
# Nearly every node of its operator has a value of its own for these, so that is not striking.
_ROUTINE = ("axis", "axes", "perm", "kernel_shape", "pads", "epsilon", "keepdims", "num_outputs", "hidden_size")
# Floats that are nearly always constants.
_USUALLY_STORED = ("W", "scales", "min", "max")


def _is(name: str, values: list[Any], words: str, cost: int = LIKELY) -> Trait:
    return Trait(f"any(v in {values} for v in {name})", words, cost, {"is": {name: values}})


def _is_not(name: str, values: list[Any], words: str, cost: int = LIKELY) -> Trait:
    return Trait(f"any(v not in {values} for v in {name})", words, cost, {"is_not": {name: values}})


def _striking(trait: Trait, node: Subject, name: str) -> Trait:
    """For an unusual value. An optional attribute can be left out, to see whether it is to blame."""
    is_removable = name in node.node.attrs and not (node.schema and name in node.schema.required)
    return replace(trait, is_striking=name not in _ROUTINE, operand=name if is_removable else "")


def fed_by(kinds: Sequence[str]) -> Trait:
    words = f"an input from {' after '.join(kinds)}"
    return Trait("", words, keys={"fed_by": list(kinds)}, is_striking=True, is_defining=True)


def of_version(node: Node) -> Trait:
    """The opsets in which the node's operator has this version."""
    schema = schemas.of(node)
    first = schema.version if schema else 1
    later = [version.version for version in schemas.history(node.op) if schema and version.version > first]
    last = later[0] - 1 if later else _LAST_OPSET
    words = f"opset {first} to {last}" if later else f"opset {first} or later"
    return Trait("", words, UNLIKELY if later else PLAUSIBLE, {"opsets": [first, last]})


def candidates(node: Subject, passing: Sequence[Subject] = ()) -> Iterator[Trait]:
    """Traits that the node may have. The nodes that pass supply the bounds for its numbers."""
    schema = node.schema
    inputs = [_called(node, index) for index in range(min(len(node.node.inputs), _DESCRIBED_INPUTS))]
    for owner in sorted(CONTROL_FLOW):
        yield Trait("", f"{owner} around it", keys={"inside": [owner]}, is_striking=True, is_defining=True)
    yield from _of_types(node, inputs)
    yield from (replace(trait, is_defining=True) for trait in _of_presence(node, inputs))
    attributes = schema.attribute_types if schema else node.node.attrs
    for name in filter(_is_word, (*attributes, *_formal_names(node)[1:])):
        yield from _of_values(node, name, passing)
    for index, name in enumerate(inputs):
        yield from _of_shape(node, name, index)
    if schema and len(inputs) > 1 and _takes_two_of_a_kind(schema):
        yield from _of_two_operands(*inputs[:2])
    for form, (ops, words) in _FORMS.items():
        if node.node.kind in ops.split():
            yield Trait("", words, keys={"form": form})
    yield from _of_opsets(node.node)


def _is_word(name: str) -> bool:
    """Whether an expression can name it."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in ("inputs", "outputs")


def _formal_names(node: Subject) -> list[str]:
    return [formal.name for formal in node.schema.inputs if not formal.variadic] if node.schema else []


def _could_be_float(node: Subject, index: int) -> bool:
    return bool(node.schema and node.schema.inputs and dtypes.FLOAT in node.schema.input(index).dtypes)


def _called(node: Subject, index: int) -> str:
    """An input's name, if every version of the operator has it in that place, or else its position."""
    versions = schemas.history(node.node.op) if schemas.is_standard(node.node) else ()
    names = {version.inputs[index].name for version in versions if index < len(version.inputs)}
    return names.pop() if len(names) == 1 and index < len(_formal_names(node)) else f"inputs[{index}]"


def _of_types(node: Subject, inputs: Sequence[str]) -> Iterator[Trait]:
    for index, operand in enumerate(inputs):
        if not (dtype := node.input(index).dtype):
            continue
        name = dtypes.name(dtype)
        clause = f"type({operand}) == '{name}'"
        if index:
            yield Trait(
                clause, f"{name} as {operand}", PLAUSIBLE, {"operand": operand, "types": [name]}, is_defining=True
            )
            continue
        is_striking = dtype != dtypes.FLOAT and _could_be_float(node, 0)
        yield Trait(clause, f"{name} data", LIKELY, {"types": [name]}, is_striking, is_defining=True)
        integers = sorted(map(dtypes.name, dtypes.INTEGERS))
        yield Trait(f"type({operand}) in {integers}", "integer data", PLAUSIBLE, {"types": integers})
    if dtype := node.output().dtype:
        name = dtypes.name(dtype)
        is_striking = "to" in node.node.attrs and dtype != dtypes.FLOAT
        yield Trait(f"type(outputs[0]) == '{name}'", f"a result of type {name}", PLAUSIBLE, is_striking=is_striking)


def _of_presence(node: Subject, inputs: Sequence[str]) -> Iterator[Trait]:
    for index, name in enumerate(inputs):
        is_setting = index > 0 and (not _could_be_float(node, index) or name in _USUALLY_STORED)
        cost = LIKELY if index else UNLIKELY
        yield Trait(
            f"given({name}) and not constant({name})", f"{name} computed", cost, {"computed": [name]}, is_setting, name
        )
        is_data = index == 0 and _could_be_float(node, 0)
        cost = PLAUSIBLE if index else LIKELY
        yield Trait(f"constant({name})", f"{name} constant", cost, {}, is_data, name if is_data else "")
    yield Trait("", "more than one output", LIKELY, {"extra_outputs": True}, node.node.op not in ("Split", "TopK"))
    if not (schema := node.schema):
        return
    optional = [formal.name for formal in schema.inputs if formal.optional]
    for name in filter(
        _is_word, (*optional, *(name for name in schema.attribute_types if name not in schema.required))
    ):
        yield Trait(f"not given({name})", f"{name} left out", LIKELY, {"omitted": [name]})
        yield Trait(f"given({name})", f"{name} given", PLAUSIBLE, {"given": [name]})
    if schema.outputs[-1].variadic or schema.outputs[-1].optional:
        yield Trait("", "one output", PLAUSIBLE, {"extra_outputs": False})
        yield Trait("count(outputs) > 2", "more than two outputs", PLAUSIBLE)
    if schema.inputs and schema.inputs[-1].variadic:
        yield Trait("count(inputs) == 1", "one input")
        for count in range(2, len(inputs)):
            yield Trait(f"count(inputs) > {count}", f"more than {count} inputs")


def _of_values(node: Subject, name: str, passing: Sequence[Subject]) -> Iterator[Trait]:
    fact = node.fact(name)
    if fact is not None and not (fact.tensor and fact.tensor.size <= _LISTED_VALUES):
        return
    values = node.entries(name)
    if not values or not all(
        isinstance(each, str) or (isinstance(each, int | float) and math.isfinite(each)) for each in values
    ):
        return
    if isinstance(values[0], str):
        default = node.schema and node.schema.defaults.get(name)
        usual = sorted(set(default)) if isinstance(default, tuple) else [default]
        for value in sorted(set(values)):
            trait = _is(name, [value], f"{name} {value}")
            yield trait if value in usual else _striking(trait, node, name)
        if default:
            yield _is_not(name, usual, f"{name} other than {' or '.join(map(str, usual))}", PLAUSIBLE)
    elif name in ("axis", "axes"):
        yield from _of_axes(name)
    elif fact is None or name == "scales" or _is_setting(node, name, len(values)):
        yield from _of_numbers(node, name, values, passing)
    else:
        return
    yield Trait(f"{name} == {values}", f"{name} {values}", PARTICULAR, is_defining=True)


def _is_setting(node: Subject, name: str, count: int) -> bool:
    """Whether an input's values steer the operator, unlike weights, whose values say nothing about other models."""
    assert node.schema
    formal = node.schema.input(node.schema.positions[name.lower()])
    if formal.dtypes <= {dtypes.INT32, dtypes.INT64}:
        return True
    return count == 1 and (formal.optional or node.node.op == "Pow")


def _of_axes(name: str) -> Iterator[Trait]:
    rank = "rank(inputs[0])"
    yield Trait(f"min({name}) < 0", "a negative axis")
    yield Trait(f"any(a == 0 or a == -{rank} for a in {name})", "the first axis")
    yield Trait(f"any(a != -1 and a != {rank} - 1 for a in {name})", "an axis other than the last")
    yield Trait(f"any(a == -1 or a == {rank} - 1 for a in {name})", "the last axis", PLAUSIBLE)
    yield Trait(f"any(a % {rank} == 1 for a in {name})", "axis 1", PLAUSIBLE)
    yield Trait(f"any(a % {rank} != 1 for a in {name})", "an axis other than 1", PLAUSIBLE)
    yield Trait(f"any(a % {rank} > 1 for a in {name})", "an axis after 1", PLAUSIBLE)
    yield Trait(f"any(0 < a % {rank} < {rank} - 1 for a in {name})", "an inner axis", UNLIKELY)
    if name == "axes":
        yield Trait("count(axes) > 1", "several axes")
        yield Trait("axes[0] > axes[1]", "axes out of order", PLAUSIBLE)


def _of_numbers(node: Subject, name: str, values: list[Any], passing: Sequence[Subject]) -> Iterator[Trait]:
    default = node.schema.defaults.get(name) if node.schema else None
    if not node.given(name):
        if isinstance(default, int):
            yield _is(name, [default], f"{name}={default}", PLAUSIBLE)
        return
    yield Trait(f"min({name}) < 0", f"negative {name}")
    if name in _SIZES and node.node.op != "LRN":
        yield _is(name, [0], f"a 0 in {name}", PLAUSIBLE)
        yield Trait(f"any(abs(v) > size(inputs[0], 1) for v in {name})", f"large {name}", UNLIKELY + 1)
        yield Trait(f"any(abs(v) >= 2147483647 for v in {name})", f"{name} beyond int32")
        yield Trait(f"min({name}) != max({name})", f"unequal {name}", UNLIKELY)
        return
    if isinstance(default, int | float):
        usual = float(f"{default:.7g}") if isinstance(default, float) else default
        is_flag = isinstance(default, int) and {default, *values} == {0, 1}
        words = f"{name}={values[0]}" if is_flag else f"{name} other than {usual}"
        yield _striking(_is_not(name, [usual], words), node, name)
        yield _is(name, [usual], f"{name}={usual}", PLAUSIBLE)
    else:
        neutral = 1 if name in _FACTORS else 0
        trait = _is_not(name, [neutral], f"{name} other than {neutral}")
        yield _striking(trait, node, name) if name in ("dilations", "output_padding", "steps", "strides") else trait
    others = {value for other in passing if not other.is_unknown(name) for value in other.entries(name) or ()}
    if below := [value for value in others if value < max(values)]:
        yield Trait(f"max({name}) > {max(below)}", f"{name} above {max(below)}", PLAUSIBLE)
    if above := [value for value in others if value > min(values)]:
        yield Trait(f"min({name}) < {min(above)}", f"{name} below {min(above)}", PLAUSIBLE)
    if len(values) == 1:
        yield _is(name, values, f"{name}={values[0]}", UNLIKELY)
    else:
        yield from _of_lists(name, values)


def _of_lists(name: str, values: list[Any]) -> Iterator[Trait]:
    if name == "pads":
        half = "count(pads) // 2"
        yield Trait(f"pads[:{half}] != pads[{half}:]", "other pads at the end than at the start")
        yield Trait(f"max(pads[:{half}]) > 0", "pads at the start", PLAUSIBLE)
        yield Trait(f"max(pads[{half}:]) > 0", "pads at the end", PLAUSIBLE)
    elif name == "perm":
        yield Trait("perm[0] != 0", "the first axis moved")
        yield Trait("perm[-1] != count(perm) - 1", "the last axis moved", PLAUSIBLE)
        yield Trait(f"perm == {values}", f"perm {values}", UNLIKELY)
    elif name in ("scales", "repeats"):
        yield Trait(f"any(v % 1 != 0 for v in {name})", f"fractional {name}")
        yield Trait(f"{name}[0] != 1", f"{name} on the first axis", PLAUSIBLE)
        yield Trait(f"{name}[1] != 1", f"{name} on axis 1", PLAUSIBLE)
    else:
        yield Trait(f"min({name}) != max({name})", f"unequal {name}", PLAUSIBLE)
        yield Trait(f"any(v % 2 == 0 for v in {name})", f"even {name}", PLAUSIBLE)


def _of_shape(node: Subject, name: str, index: int) -> Iterator[Trait]:
    rank = node.input(index).rank
    if rank is None:
        return
    for axis, size in enumerate(node.input(index).shape or ()):
        if isinstance(size, int):
            yield Trait(f"size({name}, {axis}) == {size}", f"size {size} on axis {axis} of {name}", PARTICULAR + 1)
    name = name if index else "inputs[0]"
    noun = name if index else "data"
    cost = PLAUSIBLE if index else LIKELY
    if rank > 0:
        yield Trait(
            f"rank({name}) > {rank - 1}",
            f"{noun} of rank {rank} or more",
            cost,
            is_striking=not index and rank > _IMAGE_RANK,
        )
    yield Trait(f"rank({name}) < {rank + 1}", f"{noun} of rank {rank} or less" if rank else f"scalar {noun}", cost)
    yield Trait(f"rank({name}) == {rank}", f"{noun} of rank {rank}", cost + 1, is_defining=True)
    if index:
        yield Trait(f"elements({name}) == 1", f"one element as {name}", PLAUSIBLE)
        yield Trait(f"elements({name}) > 1", f"several elements as {name}", PLAUSIBLE)
        yield Trait(f"unknown(shape({name}))", f"a dynamic size of {name}", UNLIKELY, is_defining=True)
        return
    yield Trait(f"rank({name}) != 4", "data of a rank other than 4", PLAUSIBLE)
    yield Trait(
        f"unknown(shape({name}))", "a dynamic size", LIKELY, {"dynamic": True}, is_striking=True, is_defining=True
    )
    yield Trait(f"rank({name}) > 1 and unknown(size({name}, 1))", "a dynamic size on axis 1")
    yield Trait(f"unknown(shape({name})[2:])", "a dynamic size after axis 1")
    yield Trait(f"size({name}, 0) > 1", "a batch above 1", UNLIKELY)
    yield Trait(f"size({name}, -1) % 2 == 1", "an odd last size", UNLIKELY)
    if (result := node.output().rank) is not None and result != rank:
        yield Trait(f"rank(outputs[0]) > {result - 1}", f"a result of rank {result} or more", PLAUSIBLE)
        yield Trait(f"rank(outputs[0]) < {result + 1}", f"a result of rank {result} or less", PLAUSIBLE)


def _takes_two_of_a_kind(schema: Schema) -> bool:
    """Whether the second input is data like the first, and not indices, sizes or a region."""
    first = schema.input(0)
    second = schema.input(1)
    return second.parameter == first.parameter or (dtypes.FLOAT in second.dtypes and second.name not in _SETTINGS)


def _of_two_operands(first: str, second: str) -> Iterator[Trait]:
    yield Trait(f"type({first}) != type({second})", "operands of different types", PLAUSIBLE)
    yield Trait(f"rank({first}) != rank({second})", "operands of different ranks")
    yield Trait(f"rank({first}) < rank({second})", "a first operand of lower rank", PLAUSIBLE)
    yield Trait(f"rank({first}) > rank({second})", "a second operand of lower rank", PLAUSIBLE)
    yield Trait(f"shape({first}) != shape({second})", "operands of different shapes", PLAUSIBLE, is_defining=True)
    yield Trait(f"shape({first}) != shape(outputs[0])", "a first operand that is broadcast", PLAUSIBLE)
    yield Trait(f"shape({second}) != shape({first})[axis:]", "weights that are broadcast along the axes", PLAUSIBLE)
    yield Trait(f"shape({first})[:-2] != shape({second})[:-2]", "different leading sizes", UNLIKELY)


def _of_opsets(node: Node) -> Iterator[Trait]:
    version = of_version(node)
    first, last = version.keys["opsets"]
    if last < _LAST_OPSET:
        yield Trait("", f"opset {first} or later", PLAUSIBLE, {"opsets": [first, _LAST_OPSET]})
        yield Trait("", f"an opset before {last + 1}", PLAUSIBLE, {"opsets": [1, last]})
    yield version
