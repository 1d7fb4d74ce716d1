"""The same node on reshaped operands: neighbouring axes that it treats alike are merged, or axes of 1 put in front."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.graph import BROADCASTING, REDUCTIONS, UNARY, Dim, Shape, dtypes, operators, schemas
from onnxfix._toolkit.rules import Builder, Declined, Outputs, Stage, Value, applies, lower

from ...idioms import as_result, expanded, in_shape, static_shape
from .operands import again, as_they_are

_ALONG_ONE_AXIS = operators("ArgMax ArgMin Concat CumSum Gather Hardmax LogSoftmax LpNormalization Softmax Split TopK")
_OPS = (
    UNARY
    | BROADCASTING
    | REDUCTIONS
    | _ALONG_ONE_AXIS
    | operators("LayerNormalization MatMul Pad Slice Tile Transpose")
)
_IMAGE_RANK = 4


@dataclass(frozen=True)
class _Grouping:
    """For each new axis, the old axes that it holds. An empty group is a new axis of 1."""

    groups: list[list[int]]

    def position(self, axis: int) -> int:
        return next(index for index, group in enumerate(self.groups) if axis in group)

    def per_group(self, values: Sequence[int], otherwise: int) -> list[int]:
        """For values by old axis that are equal within each group."""
        return [values[group[0]] if group else otherwise for group in self.groups]


def _data(g: Builder) -> list[Value]:
    """The operands that are reshaped."""
    is_all = g.node.op in (*BROADCASTING, "Concat", "MatMul")
    return [value for value in g.inputs[: None if is_all else 1] if value]


def _aligned(value: Value, rank: int) -> Shape:
    return (1,) * (rank - value.rank) + value.shape


def _axes(g: Builder, rank: int) -> list[int]:
    """The axes that the node names."""
    node = g.operands
    applies(not any(map(node.is_unknown, ("axis", "axes"))))
    if node.get("axis") is not None:
        return [int(np.ravel(node.get("axis"))[0]) % rank]
    if g.node.op == "Slice" and not node.given("axes"):
        bounds = node.input(1).static_shape
        applies(bounds)
        return list(range(math.prod(bounds or ())))
    applies(node.get("axes") or not node.get("noop_with_empty_axes"))
    return [axis % rank for axis in node.get("axes") or range(rank)]


def _constant(g: Builder, name: str) -> list[int]:
    applies(not g.operands.is_unknown(name))
    return list(g.operands.get(name))


def _treatments(g: Builder, rank: int) -> list[Hashable]:
    """Equal for neighbouring axes that can be merged. An axis that must stay alone has its own number."""
    op = g.node.op
    axes = range(rank)
    if op in UNARY:
        return ["any"] * rank
    if op in (*BROADCASTING, "MatMul"):
        shapes = [_aligned(value, rank) for value in _data(g)]
        broadcast: list[Hashable] = [tuple(shape[axis] == 1 for shape in shapes) for axis in axes]
        # A size that is not known could be 1 in one operand alone.
        alone = [axis for axis in axes if len({shape[axis] for shape in shapes} - {1}) > 1]
        alone += [rank - 2, rank - 1] if op == "MatMul" else []
        return [axis if axis in alone else broadcast[axis] for axis in axes]
    if op == "Transpose":
        order = list(g.operands.get("perm") or reversed(axes))
        return [f"moves by {order.index(axis) - axis}" for axis in axes]
    if op in ("Pad", "Tile"):
        applies(not g.operands.given("axes"))
        amounts = _constant(g, "pads") if op == "Pad" else [count - 1 for count in _constant(g, "repeats")]
        return [axis if any(amounts[axis::rank]) else "kept" for axis in axes]
    named = _axes(g, rank)
    if op in REDUCTIONS:
        return ["reduced" if axis in named else "kept" for axis in axes]
    if op == "LayerNormalization":
        applies(all((value.rank <= rank - named[0]) for value in g.inputs[1:] if value))
        return [axis if axis >= named[0] else "kept" for axis in axes]
    return [axis if axis in named else "kept" for axis in axes]


def _grouping(treatments: Sequence[Hashable], rank: int) -> _Grouping:
    """Merge from the front until no more than `rank` axes are left, or nothing else can be merged."""
    groups: list[list[int]] = []
    surplus = len(treatments) - rank
    for axis, treatment in enumerate(treatments):
        if groups and surplus > 0 and treatment == treatments[axis - 1]:
            groups[-1].append(axis)
            surplus -= 1
        else:
            groups.append([axis])
    return _Grouping([[] for _ in range(rank - len(groups))] + groups)


def reshaped(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be unknown. With more, or with a size of 0, Reshape would need arithmetic on shapes."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if sizes.count(-1) > 1 or 0 in sizes:
        raise Declined
    return x if x.fact.shape == tuple(shape) else g.Reshape(x, g.const(sizes, dtypes.INT64))


def _merged(shape: Shape, grouping: _Grouping) -> list[int | None]:
    merged: list[int | None] = []
    for group in grouping.groups:
        sizes = [size for axis in group if isinstance(size := shape[axis], int)]
        merged.append(math.prod(sizes) if len(sizes) == len(group) else None)
    return merged


def _regrouped_operands(g: Builder, grouping: _Grouping, rank: int) -> dict[str, Any]:
    """The operands that name axes, for the new axes."""
    op = g.node.op
    if op == "Transpose":
        order = g.operands.get("perm") or reversed(range(rank))
        added = range(grouping.groups.count([]))
        return {"perm": [*added, *dict.fromkeys(map(grouping.position, order))]}
    if op == "Pad":
        pads = _constant(g, "pads")
        return {"pads": grouping.per_group(pads[:rank], 0) + grouping.per_group(pads[rank:], 0)}
    if op == "Tile":
        return {"repeats": grouping.per_group(_constant(g, "repeats"), 1)}
    if op in (*_ALONG_ONE_AXIS, "LayerNormalization"):
        return {"axis": grouping.position(_axes(g, rank)[0])}
    if op in (*REDUCTIONS, "Slice"):
        axes = list(dict.fromkeys(map(grouping.position, _axes(g, rank))))
        return {"axes": g.const(axes, g.operands.input(1).dtype or dtypes.INT64)}
    return {}


def in_rank(g: Builder, wanted: int) -> Outputs:
    """The node on operands of this rank, or of the lowest above it that merging reaches."""
    data = _data(g)
    rank = max(value.rank for value in data)
    applies(rank and all(g.node.outputs))
    applies(g.node.op != "MatMul" or all(value.rank > 1 for value in data))
    grouping = _grouping(_treatments(g, rank), wanted)
    applies(len(grouping.groups) != rank)
    inputs: list[Any] = [reshaped(g, value, _merged(_aligned(value, rank), grouping)) for value in data]
    inputs += g.inputs[len(data) :]
    if g.node.op == "Gather" and inputs[1].rank > 1:
        inputs[1] = g.Reshape(inputs[1], [-1])
    results = again(g, inputs, **_regrouped_operands(g, grouping, rank))
    return as_they_are(g, [reshaped(g, value, g.result(index).shape) for index, value in enumerate(results)])


_CASES = (
    Case(F32(2, 3, 2, 3, 4), op="Sigmoid", static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), weights(2, 1, 1), op="Add", static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), op="Softmax", axis=2, static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), [-1, -2], op="ReduceMean", keepdims=0, static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), op="Transpose", perm=[0, 3, 4, 1, 2], static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), F32(2, 3, 2, 4, 2), op="MatMul", static=True),
    Case(F32(2, 3, 2, 3, 4), [0, 0, 0, 1, 0, 0, 0, 0, 2, 0], op="Pad", mode="edge", static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), [1], [3], [3], op="Slice", static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), [[0, 2], [1, 1]], op="Gather", axis=3, static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), F32(2, 3, 2, 1, 4), op="Concat", axis=-2, static=True),
    Case(F32(2, 3, 2, 3, 4), weights(4), op="LayerNormalization", static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), [1, 1, 1, 2, 1], op="Tile", static=(1, 2, 3, 4)),
    Case(F32(2, 3, 2, 3, 4), 3, op="CumSum", static=(1, 2, 3, 4)),
)


@lower(_OPS, *_CASES, stage=Stage.SPELLING, ignores="*", priority=10)
def lower_rank(g: Builder) -> Outputs:
    """Merge the axes that the node treats alike, between two Reshapes."""
    applies(max(value.rank for value in _data(g)) > 2)
    return in_rank(g, 2)


@lower(
    _OPS,
    *_CASES,
    Case(F32(3, 4), op="Softmax", axis=0, static=(1,)),
    Case(F32(5), F32(5), op="Mul"),
    Case(F32(2, 3, 4), op="Transpose", perm=[2, 0, 1], static=(1, 2)),
    stage=Stage.SPELLING,
    ignores="*",
)
def rank_four(g: Builder) -> Outputs:
    """Work on four axes, between two Reshapes."""
    return in_rank(g, _IMAGE_RANK)


@lower(UNARY, Case(F32(), op="Erf"), Case(F32(), op="LeakyRelu", alpha=0.3), ignores="*")
def scalar_as_matrix(g: Builder, x: Value) -> Value:
    """Apply an element-wise function to a matrix of one element."""
    applies(x.fact.rank == 0)
    return g.Reshape(g.kept(x=g.Reshape(x, [1, 1])).first, g.const([], dtypes.INT64))


@lower(
    "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Pow Sub Where",
    Case(F32(2, 3, 4), weights(4), op="Mul", static=True),
    Case(F32(3), F32(2, 1), op="Sub", static=True),
    ignores="*",
    priority=10,
)
def in_one_row(g: Builder, inputs: list[Value]) -> Value:
    """Expand the operands of a broadcast, and lay each out as a single row."""
    shape = static_shape(g.result())
    row = [1, math.prod(shape)]
    applies(any(static_shape(value) != row for value in inputs))
    operands = [in_shape(g, expanded(g, value, shape), row) for value in inputs]
    return as_result(g, g.at(schemas.RULE_OPSET, g.node.op, 1, *operands, **g.node.attrs)[0])


@lower(
    "ArgMax ArgMin Hardmax LogSoftmax Softmax",
    Case(F32(5)),
    Case(F32(5), op="Softmax"),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def vector_as_row(g: Builder, x: Value) -> Value:
    """Work on a matrix of one row in place of a vector."""
    applies(x.fact.rank == 1)
    return g.Squeeze(g.kept(x=g.Unsqueeze(x, [0]), axis=1).first, [0])
