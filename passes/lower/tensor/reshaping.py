"""Reshape and its kin. Without allowzero, a size that turns out to be 0 copies the input's size on that axis."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case, GraphCase
from onnxfix._toolkit.graph import Dim, dtypes, listed, symbolic, zero_hazards
from onnxfix._toolkit.rules import Builder, Condition, Declined, Outputs, Value, applies, lower, require

from ...idioms import Length, as_result, dims, needs_elements, product, reshape, take, vector

# No target that lacks allowzero takes tensors of a higher rank.
_MAX_RANK = 8
_EVERY_RESHAPE = "Reshape Squeeze Unsqueeze Flatten"


@lower("Squeeze", Case(F32(2, 1, 3), static=True), ignores="*", priority=50)
def squeeze_with_axes(g: Builder, x: Value, axes: Value | None) -> Value:
    """Name the axes of size 1."""
    applies(axes is None)
    ones = [axis for axis, size in enumerate(x.sizes) if size == 1]
    return g.Squeeze(x, ones) if ones else x


def _constant_shape(g: Builder, x: Value) -> list[int]:
    old = x.fact.shape or ()
    wanted = g.result().shape
    applies(0 not in wanted)
    sizes = []
    for axis, size in enumerate(wanted):
        if isinstance(size, int):
            sizes.append(size)
        else:
            sizes.append(0 if old[axis : axis + 1] == (size,) else -1)
    require(sizes.count(-1) < 2, "more than one size of the result is not static")
    return sizes


@lower(
    _EVERY_RESHAPE,
    Case(F32(2, 3, 4), [2], op="Unsqueeze", static=[2]),
    Case(F32(2, 3, 4), axis=2, op="Flatten", static=[2]),
    ignores="*",
    priority=40,
)
def reshape_to_constant(g: Builder, x: Value) -> Value:
    """Reshape to a constant shape, with 0 for a size that stays or -1 for the one that is left."""
    sizes = _constant_shape(g, x)
    applies(0 not in sizes or -1 not in sizes)
    return g.Reshape(x, vector(g, *sizes))


@lower(
    "Squeeze Unsqueeze Flatten",
    Case(F32(2, 1, 4), [1], op="Squeeze"),
    Case(F32(2, 4), [0, -1], op="Unsqueeze"),
    Case(F32(2, 3, 4), axis=-1, op="Flatten"),
    priority=10,
)
def reshape_to_computed(g: Builder, x: Value, axes: list[int] | None, axis: int | None) -> Value:
    """Reshape to a shape that is computed from the input's."""
    sizes: list[Length] = [*dims(g, x)]
    if axis is not None:
        return reshape(g, x, product(g, sizes[:axis]), product(g, sizes[axis:]))
    if not axes:
        raise Declined
    if g.node.op == "Squeeze":
        removed = [x.axis(each) for each in axes]
        return reshape(g, x, *(size for index, size in enumerate(sizes) if index not in removed))
    for position in sorted(each % (x.rank + len(axes)) for each in axes):
        sizes.insert(position, 1)
    return reshape(g, x, *sizes)


def _sizes_that_may_be_zero(g: Builder, x: Value, allowzero: int) -> list[Dim]:
    wanted = listed(g.operands, "shape")
    if not allowzero or wanted is None:
        raise Declined
    applies(zero_hazards(x.fact.shape, wanted) and -1 not in wanted)
    return wanted


_SHIFTED_SIZES = GraphCase("""opset 14 (float[n,t,6] x) => (y)
        <int64[1] two = {2}, int64[1] three = {3}, int64[2] axes = {0, 1}> {
        s = Shape(x)  both = Gather(s, axes)
        wanted = Concat<axis = 0>(two, both, three)  y = Reshape<allowzero = 1>(x, wanted) }""")


@lower("Reshape", _SHIFTED_SIZES, name="reshape-without-allowzero", avoids=["reshape-to-computed"], priority=30)
def reshape_aligned(g: Builder, x: Value, shape: Value, allowzero: int) -> Value:
    """Line each dynamic size up with an axis of the input that is empty whenever that size is 0."""
    wanted = _sizes_that_may_be_zero(g, x, allowzero)
    old = list(x.shape)
    sizes: list[Length] = []
    added_to_input: list[int] = []
    added_to_result: list[int] = []
    first_free = 0
    for index, size in enumerate(wanted):
        if isinstance(size, int):
            sizes.append(size)
            continue
        axis = next((a for a in range(first_free, len(old)) if symbolic.vanishes_with(size, old[a])), None)
        if axis is None:
            raise Declined
        while len(sizes) < axis:
            added_to_result.append(len(sizes))
            sizes.append(1)
        while axis < len(sizes):
            added_to_input.append(axis)
            old.insert(axis, 1)
            axis += 1
        sizes.append(0 if old[axis] == size else take(g, shape, 0, index, index + 1))
        first_free = axis + 1
    applies(max(len(old), len(sizes)) <= _MAX_RANK)
    if added_to_input:
        x = g.Unsqueeze(x, added_to_input)
    y = g.Reshape(x, vector(g, *sizes))
    return g.Squeeze(y, added_to_result) if added_to_result else y


@lower("Reshape", _SHIFTED_SIZES, name="reshape-without-allowzero", priority=20)
def reshape_emptied(g: Builder, x: Value, shape: Value, allowzero: int) -> Value:
    """Failing that, use Tile to empty each axis of the input on which the result is empty."""
    wanted = _sizes_that_may_be_zero(g, x, allowzero)
    rank = len(wanted)
    if x.rank < rank:
        x = g.Reshape(x, [0] * x.rank + [1] * (rank - x.rank))
    # A size that only the run gives may be -1.
    repeats = g.Min(g.Abs(shape) if None in wanted else shape, 1)
    return g.Reshape(g.Tile(x, vector(g, repeats, *[1] * (x.rank - rank))), shape)


@lower(
    "Reshape",
    _SHIFTED_SIZES,
    name="reshape-without-allowzero",
    ignores="*",
    priority=10,
    conditions=[Condition.NOT_EMPTY],
)
def reshape_unless_empty(g: Builder, x: Value, allowzero: int) -> Outputs:
    """Failing that too, leave allowzero out, which is exact for inputs that are not empty."""
    applies(allowzero)
    needs_elements(g, x)
    return g.same(allowzero=None)


@lower(
    _EVERY_RESHAPE,
    Case(F32(2, 3, 4), axis=1, op="Flatten"),
    name="reshape-to-constant",
    ignores="*",
    conditions=[Condition.NOT_EMPTY],
)
def reshape_to_constant_unless_empty(g: Builder, x: Value) -> Value:
    """As a last resort use both, which is exact for inputs that are not empty."""
    sizes = _constant_shape(g, x)
    if g.node.op != "Reshape" or -1 not in (listed(g.operands, "shape") or ()):
        needs_elements(g, x)
    return g.Reshape(x, vector(g, *sizes))


@lower("Reshape Squeeze", Case(F32(1, 1), [0, 1], op="Squeeze", static=True), ignores="*", priority=60)
def scalar_by_reduction(g: Builder, x: Value) -> Value:
    """Make a scalar of a single element with ReduceMean, which needs no empty shape."""
    applies(g.result().fact.rank == 0)
    if x.dtype in dtypes.FLOATS:
        return g.ReduceMean(x, keepdims=0)
    if x.dtype == dtypes.BOOL:
        return g.ReduceMean(x.cast(dtypes.FLOAT), keepdims=0) > 0.5
    return g.ReduceMax(x, keepdims=0)


@lower("Reshape", Case(F32(), [1, 1, 1], static=True), ignores="*", priority=50)
def scalar_by_broadcast(g: Builder, x: Value) -> Value:
    """Give a scalar its axes by multiplying with a matrix of a single 1."""
    applies(x.fact.rank == 0 and x.dtype in dtypes.FLOATS | dtypes.INTEGERS)
    return as_result(g, g.Mul(x, g.const([[1]], x.dtype)))
