"""Normalizations. The variance is taken in two passes, and half precision is widened for it."""

from __future__ import annotations

import math

from onnxfix._toolkit.cases import F16, F32, Case, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Label, Outputs, Stage, Value, applies, lower, require

from ...idioms import along, dim, dims, reshape, reshape_like, widened

_OLD_TENSORRT_EPSILON = 1e-4


def _root_mean_square(g: Builder, x: Value, axes: list[int], epsilon: float, invites_fusion: bool) -> Value:
    """Runtimes know a layer normalization by its Pow, and some then overlook what makes another one differ."""
    return g.Sqrt(g.ReduceMean(g.Pow(x, g.const(2, x.dtype)) if invites_fusion else x * x, axes) + epsilon)


def _is_per_element(x: Value, axis: int, *parameters: Value | None) -> bool:
    """Whether these are constants with a number for each element of a row, as the runtimes' fused kernels need."""
    row = x.fact.shape and x.shape[axis:]
    return all(each.fact.tensor and each.fact.shape == row for each in parameters if each)


def _standardized(
    g: Builder, x: Value, axes: list[int], epsilon: float, invites_fusion: bool = False
) -> tuple[Value, Value, Value]:
    """The result, the mean and the standard deviation."""
    mean = g.ReduceMean(x, axes)
    centred = x - mean
    deviation = _root_mean_square(g, centred, axes, epsilon, invites_fusion)
    return centred / deviation, mean, deviation


def _from(x: Value, axis: int) -> list[int]:
    return list(range(axis, 0 if axis < 0 else x.rank))


@lower(
    "LayerNormalization",
    Case(F32(2, 3, 4), weights(4), weights(4), outputs=3),
    ignores="*",
    priority=10,
    conditions=[Condition.FINITE],
)
def layer_norm_statistics(g: Builder, x: Value, axis: int, epsilon: float, stash_type: int) -> Outputs:
    """Keep the fused node for the result, and compute the extra outputs beside it."""
    applies(any(g.node.outputs[1:]))
    g.exact_for(Condition.FINITE)  # A kernel's running mean of an infinity is NaN.
    _, mean, deviation = _standardized(g, widened(x), _from(x, axis), epsilon)
    return [g.LayerNormalization(*g.inputs, **g.node.attrs), mean.cast(stash_type), (1 / deviation).cast(stash_type)]


@lower(
    "LayerNormalization",
    Case(F32(2, 3, 4, low=995, high=1005), weights(3, 4), axis=1),
    Case(F16(2, 8, low=-400, high=400), weights(8, dtype="float16"), weights(8, dtype="float16")),
    ignores=["stash_type"],
    labels=[Label.FUSED_AGAIN],
)
def layer_norm(g: Builder, x: Value, scale: Value, b: Value | None, axis: int, epsilon: float) -> Value:
    """Subtract the mean, and divide by the standard deviation, in the form that runtimes fuse again."""
    applies(not any(g.node.outputs[1:]))
    y = (
        _standardized(g, widened(x), _from(x, axis), epsilon, _is_per_element(x, axis, scale, b))[0].cast(x.dtype)
        * scale
    )
    return y + b if b else y


@lower(
    "RMSNormalization",
    Case(F32(2, 3, 4), weights(4)),
    Case(F16(2, 8, low=-400, high=400), weights(8, dtype="float16")),
    ignores=["stash_type"],
    labels=[Label.FUSED_AGAIN],
)
def rms_norm(g: Builder, x: Value, scale: Value, axis: int, epsilon: float) -> Value:
    """Divide by the root of the mean square."""
    y = widened(x)
    return (y / _root_mean_square(g, y, _from(x, axis), epsilon, _is_per_element(x, axis, scale))).cast(
        scale.dtype
    ) * scale


def _per_channel(g: Builder, y: Value, scale: Value, bias: Value, rank: int) -> Value:
    return y * along(g, scale, 1, rank) + along(g, bias, 1, rank)


@lower(
    "GroupNormalization",
    Case(F32(2, 6, 3, 2), weights(6), weights(6), num_groups=3),
    ignores=["stash_type"],
    conditions=[Condition.NOT_EMPTY],
)
def group_norm(g: Builder, x: Value, scale: Value, bias: Value, num_groups: int, epsilon: float) -> Value:
    """Normalize each group as one row."""
    if all(x.is_static(axis) for axis in range(1, x.rank)):
        rows = _standardized(g, reshape(g, widened(x), 0, num_groups, -1), [2], epsilon)[0]
        y = reshape(g, rows, 0, *dims(g, x)[1:])
    else:
        # Dynamic axes stay apart and in place: no cheap Reshape could split them again if one is empty.
        kept = [0] * (x.rank - 2)
        groups = reshape(g, g.Unsqueeze(widened(x), [2]), 0, num_groups, dim(g, x, 1) / num_groups, *kept)
        groups = _standardized(g, groups, _from(groups, 2), epsilon)[0]
        y = g.Squeeze(reshape(g, groups, 0, dim(g, x, 1), 1, *kept), [2])
    return _per_channel(g, y.cast(x.dtype), scale, bias, x.rank)


@lower(
    "InstanceNormalization",
    Case(F32(2, 3, 4, 4, low=-0.01, high=0.01), weights(3), weights(3)),
    ignores="*",
    priority=10,
)
def instance_norm_epsilon(g: Builder, x: Value, epsilon: float) -> Outputs:
    """Scale the input up, and epsilon with it, for TensorRT 7.0 and older, which raise epsilon to 1e-4."""
    applies(1e-8 < epsilon < _OLD_TENSORRT_EPSILON and x.dtype == dtypes.FLOAT)
    factor = 2 ** math.ceil(math.log(_OLD_TENSORRT_EPSILON / epsilon, 4))
    # Old parsers want both operands of one rank.
    return g.same(x=x * reshape(g, g.const([float(factor)]), *[1] * x.rank), epsilon=epsilon * factor**2)


@lower(
    "BatchNormalization InstanceNormalization",
    Case(F32(2, 3, 5), weights(3), weights(3), op="InstanceNormalization", static=True),
    Case(F32(2, 3, 2, 4, 5), weights(3), weights(3), weights(3), weights(3) + 2, static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=90,
    conditions=[Condition.NOT_EMPTY],
)
def normalize_as_image(g: Builder, x: Value) -> Value:
    """Lay the spatial axes out as two, between two Reshapes."""
    applies(x.rank != 4 and x.rank > 1 and not any(g.node.outputs[1:]))
    image = reshape(g, x, 0, 0, 1, -1)
    return reshape_like(g, g.kept(x=image).first, x)


@lower("InstanceNormalization", Case(F32(2, 3, 4, 5), F32(3), weights(3)), conditions=[Condition.FINITE])
def instance_norm(g: Builder, x: Value, scale: Value, b: Value, epsilon: float) -> Value:
    """Normalize over the spatial axes."""
    if scale.known is None:
        g.exact_for(Condition.FINITE)  # A kernel folds the scale into the bias, where an infinite one makes NaN.
    y = _standardized(g, widened(x), list(range(2, x.rank)), epsilon)[0]
    return _per_channel(g, y.cast(x.dtype), scale, b, x.rank)


@lower(
    "BatchNormalization", Case(F32(2, 3, 4), weights(3), weights(3), weights(3), weights(3) + 2), ignores=["momentum"]
)
def batch_norm(g: Builder, inputs: list[Value], epsilon: float) -> Value:
    """One Sub, Mul and Add per channel."""
    require(not any(g.node.outputs[1:]), "it is in training mode")
    x = widened(inputs[0])
    scale, bias, mean, variance = (value.cast(x.dtype) for value in inputs[1:])
    y = _per_channel(g, x - along(g, mean, 1, x.rank), scale / g.Sqrt(variance + epsilon), bias, x.rank)
    return y.cast(inputs[0].dtype)


@lower("MeanVarianceNormalization", Case(F32(2, 3, 4, 2)), Case(F32(2, 3), axes=[1], epsilon=0.5))
def mean_variance_norm(g: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    """Subtract the mean, and divide by the standard deviation plus epsilon."""
    y = widened(x)
    axes = axes or list(range(x.rank))
    # Epsilon is tiny here, so the rounding error of the mean has to go: a constant input must give zeros.
    y = y - g.ReduceMean(y, axes)
    _, mean, deviation = _standardized(g, y, axes, 0)
    return ((y - mean) / (deviation + epsilon)).cast(x.dtype)


@lower("LpNormalization", Case(F32(2, 3)), Case(F32(2, 3), p=1, axis=0))
def lp_norm(g: Builder, x: Value, axis: int, p: int) -> Value:
    """Divide by the norm, where that is not zero."""
    require(p in (1, 2), "its p is neither 1 nor 2")
    y = widened(x)
    norm = g.op(f"ReduceL{p}", y, [axis])
    # Adding 1 turns 0 into a harmless divisor, and keeps NaN.
    return (y / g.Where(norm > 0, norm, norm + 1)).cast(x.dtype)
