"""The same node, written another way. Each counts only if the target then takes the node as it is."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._toolkit.cases import BOOL, F32, I32, Case, const, weights
from onnxfix._toolkit.graph import BROADCASTING, dtypes, schemas
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

_WINDOWED = ("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool")

Changes = dict[str, Any]


def _kept_with(g: Builder, changes: Changes) -> Outputs:
    applies(changes)
    return g.kept(**changes)


def _is_respellable(g: Builder) -> bool:
    return schemas.is_standard(g.node) and bool(g.node.inputs) and not g.node.bodies


def _defaults(g: Builder) -> Changes:
    """What each attribute and list of axes means when it is left out."""
    node = g.operands
    assert node.schema
    found = {name: value for name, value in node.schema.defaults.items() if name != "auto_pad"}
    rank = node.input(0).rank
    op = g.node.op
    if op in _WINDOWED and rank:
        found |= {"strides": [1] * (rank - 2), "dilations": [1] * (rank - 2)}
        if node.get("auto_pad") == "NOTSET" and not node.given("output_shape"):
            found["pads"] = [0] * (2 * rank - 4)
        if op.startswith("Conv") and (kernel := node.input(1).static_shape):
            found["kernel_shape"] = list(kernel[2:])
    elif op == "Transpose" and rank:
        found["perm"] = list(reversed(range(rank)))
    elif op == "Slice" and (bounds := node.input(1).static_shape):
        found["axes"] = np.arange(bounds[0]).astype(dtypes.to_numpy(node.input(1).dtype))
        found["steps"] = np.ones_like(found["axes"])
    elif op == "Squeeze" and 1 in (shape := node.input(0).static_shape or ()):
        found["axes"] = [axis for axis, size in enumerate(shape) if size == 1]
    elif op.startswith("Reduce") and rank and not node.get("noop_with_empty_axes"):
        found["axes"] = list(range(rank))
    return found


def _left_out(g: Builder) -> Changes:
    return {name: value for name, value in _defaults(g).items() if not g.operands.given(name)}


@lower(
    "*",
    Case(F32(1, 2, 5, 5), weights(3, 2, 3, 3), op="Conv", static=(1,)),
    Case(F32(2, 3, 4), op="Transpose"),
    Case(F32(2, 5), [0], [1], op="Slice"),
    Case(F32(2, 3), op="ReduceMean"),
    Case(F32(2, 3), op="Softmax"),
    stage=Stage.SPELLING,
    ignores="*",
    priority=80,
)
def explicit_defaults(g: Builder) -> Outputs:
    """Write out each attribute and list of axes that was left to its default."""
    applies(_is_respellable(g))
    return _kept_with(g, _left_out(g))


def _from_the_front(g: Builder) -> Changes:
    node = g.operands
    op = g.node.op
    rank = node.output().rank if op in ("Unsqueeze", "OneHot") else node.input(0).rank
    changes: Changes = {}
    for name in ("axis", "axes"):
        value = node.get(name)
        if rank and value is not None and np.min(value, initial=0) < 0:
            fact = node.fact(name)
            positive = np.where(np.less(value, 0), np.add(value, rank), value)
            changes[name] = positive.astype(dtypes.to_numpy(fact.dtype)) if fact else positive.tolist()
    if op in ("Gather", "GatherElements", "ScatterElements"):
        changes |= _positive_indices(g)
    elif op == "Slice":
        changes |= _bounds_in_range(g)
    elif op == "Reshape" and min(node.get("shape") or (1,)) < 1:
        sizes = node.output().static_shape
        if sizes and 0 not in sizes:
            changes["shape"] = list(sizes)
    return changes


def _positive_indices(g: Builder) -> Changes:
    x, indices = g.inputs[:2]
    assert x and indices
    axis = g.operands.get("axis")
    known = indices.known
    if known is None or known.min(initial=0) >= 0 or not x.is_static(axis):
        return {}
    return {"indices": np.where(known < 0, known + x.size(axis), known).astype(known.dtype)}


def _bounds_in_range(g: Builder) -> Changes:
    """For a forward Slice of static axes: bounds from 0 to the size."""
    node = g.operands
    shape = node.input(0).shape
    if shape is None or any(map(node.is_unknown, ("starts", "ends", "axes", "steps"))):
        return {}
    count = len(node.get("starts"))
    sizes = [shape[axis] for axis in node.get("axes") or range(count)]
    static = [size for size in sizes if isinstance(size, int)]
    if len(static) < count or min(node.get("steps") or (1,)) < 0:
        return {}
    changes = {}
    for name in ("starts", "ends"):
        bounds = zip(node.get(name), static, strict=True)
        clamped = tuple(slice(bound).indices(size)[1] for bound, size in bounds)
        if clamped != node.get(name):
            changes[name] = np.array(clamped, dtypes.to_numpy(node.input(1).dtype))
    return changes


@lower(
    "*",
    Case(F32(2, 3, 4), op="Softmax", axis=-2),
    Case(F32(2, 3), [-1, 0], op="Unsqueeze"),
    Case(F32(2, 3, 4), [-1, 1], op="Gather", axis=-1, static=(2,)),
    Case(F32(2, 5), [-4], [2**62], [-1], op="Slice", static=(1,)),
    Case(F32(2, 3, 4), [0, -1], op="Reshape", static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=70,
)
def positive_axes(g: Builder) -> Outputs:
    """Count axes, constant indices and bounds from the front, and write out the sizes of a Reshape."""
    applies(_is_respellable(g))
    return _kept_with(g, _from_the_front(g))


def _with_equal_ranks(g: Builder) -> list[Value]:
    operands = [value for value in g.inputs if value]
    rank = max(value.rank for value in operands)
    applies(any(value.rank < rank for value in operands))
    # A vector operand of MatMul is not broadcast.
    applies(g.node.op != "MatMul" or all(value.rank > 1 for value in operands))
    return [_raised(g, value, rank) for value in operands]


def _raised(g: Builder, x: Value, rank: int) -> Value:
    if x.rank == rank:
        return x
    shape = x.fact.static_shape
    if shape and 0 not in shape:  # More runtimes take this than an Unsqueeze of several axes.
        return g.Reshape(x, [1] * (rank - x.rank) + list(shape))
    return g.Unsqueeze(x, list(range(rank - x.rank)))


def again(g: Builder, inputs: list[Any], **changes: Any) -> list[Value]:
    """This operator on other inputs, for the target to take as it is."""
    results = g.at(schemas.RULE_OPSET, g.node.op, len(g.node.outputs), *inputs, **{**g.node.attrs, **changes})
    return as_they_are(g, results)


def as_they_are(g: Builder, results: list[Value]) -> list[Value]:
    """The nodes around a spelling get no lowering either: that would be no small change, and a search without end."""
    g.final.update(node.result for node in g.nodes)
    return results


@lower(
    BROADCASTING | {"MatMul"},
    Case(F32(2, 3, 4), F32(4), op="Add"),
    Case(BOOL(3), F32(2, 3), const(1.5), op="Where"),
    Case(F32(2, 3, 4), weights(4, 5), op="MatMul", static=(2,)),
    stage=Stage.SPELLING,
    ignores="*",
    priority=60,
)
def equal_ranks(g: Builder) -> Outputs:
    """Give the operands of a broadcast the same rank."""
    return again(g, _with_equal_ranks(g))


@lower(
    "*",
    Case(F32(2, 3, 4), op="ReduceMax", keepdims=1),
    Case(F32(2, 3), [-1], op="ReduceSum"),
    stage=Stage.SPELLING,
    ignores="*",
    priority=50,
)
def explicit_and_positive(g: Builder) -> Outputs:
    """Write out the defaults and count from the front, both at once."""
    applies(_is_respellable(g))
    return _kept_with(g, _left_out(g) | _from_the_front(g))


def _neutral_inputs(g: Builder) -> Changes:
    """For each optional input, a value that changes nothing."""
    node = g.operands
    op = g.node.op
    x = g.inputs[0]
    assert x
    if op in ("Conv", "ConvTranspose") and g.result().is_static(1):
        return {"B": g.const(np.zeros(g.result().size(1)), x.dtype)}
    if op == "Gemm" and g.result().is_static(1):
        return {"C": g.const(np.zeros(g.result().size(1)), x.dtype)}
    if op == "LayerNormalization" and (shape := node.input(1).static_shape) is not None:
        return {"B": g.const(np.zeros(shape), x.dtype)}
    if op == "Pad" and node.get("mode") == "constant":
        return {"constant_value": g.const(0, x.dtype)}
    return {}


@lower(
    "Conv ConvTranspose Gemm LayerNormalization Pad",
    Case(F32(1, 2, 5, 5), weights(3, 2, 3, 3), op="Conv", static=(1,)),
    Case(F32(2, 3), weights(3, 4), op="Gemm", static=(1,)),
    Case(F32(2, 3), [0, 1, 0, 1], op="Pad"),
    stage=Stage.SPELLING,
    ignores="*",
    priority=40,
)
def explicit_inputs(g: Builder) -> Outputs:
    """Supply a bias or a fill value of zero, and write out the defaults."""
    missing = {name: value for name, value in _neutral_inputs(g).items() if not g.operands.given(name)}
    applies(missing)
    return g.kept(**_left_out(g), **missing)


@lower(
    "*",
    Case(F32(2, 3), op="LeakyRelu", alpha=0.01),
    Case(F32(1, 2, 4), op="MaxPool", kernel_shape=[2], strides=[1]),
    stage=Stage.SPELLING,
    ignores="*",
    priority=30,
)
def implicit_defaults(g: Builder) -> Outputs:
    """Leave out each attribute that has its default value."""
    applies(_is_respellable(g))
    schema = g.operands.schema
    assert schema
    defaults = {**schema.defaults, **_defaults(g)}
    optional = [name for name in g.node.attrs if name in defaults and name not in schema.required]
    return _kept_with(g, {name: None for name in optional if np.array_equal(g.node.attrs[name], defaults[name])})


@lower(
    BROADCASTING,
    Case(F32(2, 3, 4), F32(3, 1), op="Mul", static=True),
    Case(I32(2, 3), const(2, "int32"), op="Sub", static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=20,
)
def equal_shapes(g: Builder) -> Outputs:
    """Expand the operands of a broadcast to the shape of its result."""
    shape = g.result().fact.static_shape
    operands = [value for value in g.inputs if value]
    applies(shape and any(value.fact.static_shape != shape for value in operands))
    expanded = [value if value.fact.static_shape == shape else g.Expand(value, shape) for value in operands]
    # A runtime that cannot broadcast often lacks Expand too, so that may be lowered.
    return g.at(schemas.RULE_OPSET, g.node.op, 1, *expanded, **g.node.attrs)


def negated_twice(g: Builder, x: Value) -> Value | None:
    if x.fact.dtype == dtypes.BOOL:
        return g.Not(g.Not(x))
    return g.Neg(g.Neg(x)) if x.fact.dtype in dtypes.FLOATS | dtypes.SIGNED else None


def times_minus_one_twice(g: Builder, x: Value) -> Value | None:
    return g.Mul(g.Mul(x, -1), -1) if x.fact.dtype in dtypes.FLOATS | dtypes.SIGNED else None
