"""The operators of ai.onnx.ml that prepare features."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F32, I32, I64, Case
from onnxfix._toolkit.graph import FLOAT, INT64, Array, Tensor, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Declined, Value, lower, require

from ...idioms import concat, dim, dims, filled, product, reshape, take
from .scores import ML, listed

_STRINGS = "no numeric operator can compare strings: encode them outside the model"


def _for_each_feature(g: Builder, x: Value, numbers: Array) -> Value:
    """One number, or one for each position along the second axis."""
    if numbers.size == 1:
        return g.const(numbers.reshape(()))
    axis = min(1, x.rank - 1)
    require(numbers.size and x.shape[axis:] and x.rank <= 2, "its input is neither a vector nor a matrix")
    require(not x.is_static(axis) or x.size(axis) == numbers.size, "it needs one number, or one for each feature")
    return g.const(numbers)


@lower(
    f"{ML}Scaler",
    Case(F32(4, 3), offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]),
    Case(I64(4, 3), offset=[1.5], scale=[0.5]),
    ignores=["offset", "scale"],
)
def scaler(g: Builder, x: Value) -> Value:
    """Sub and Mul."""
    x = x if x.dtype == dtypes.DOUBLE else x.cast(FLOAT)
    offset, scale = (_for_each_feature(g, x, listed(g, name, dtypes.to_numpy(x.dtype))) for name in ("offset", "scale"))
    return ((x - offset) * scale).cast(FLOAT)


@lower(
    f"{ML}Normalizer",
    *(Case(F32(4, 3), norm=norm) for norm in ("MAX", "L1", "L2")),
    Case(I32(3, low=0, high=0), norm="L1"),
    conditions=[Condition.MODERATE, Condition.NO_NAN],
)
def normalizer(g: Builder, x: Value, norm: str) -> Value:
    """Divide each row by its norm, unless that is zero."""
    x = x.cast(FLOAT)
    last = [x.rank - 1]
    g.exact_for(Condition.MODERATE)
    g.exact_for(Condition.NO_NAN)
    if norm == "MAX":
        size = g.ReduceMax(x, last)
    elif norm == "L1":
        size = g.ReduceSum(g.Abs(x), last)
    elif norm == "L2":
        size = g.Sqrt(g.ReduceSum(x * x, last))
    else:
        raise Declined(f"{norm!r} is no norm")
    return x / g.Where(g.Abs(size) > 0, size, 1)


@lower(f"{ML}Binarizer", Case(F32(4, 3), threshold=0.5))
def binarizer(g: Builder, x: Value, threshold: float) -> Value:
    """Greater and Cast."""
    return ((x if x.dtype in dtypes.FLOATS else x.cast(FLOAT)) > threshold).cast(x.dtype)


@lower(
    f"{ML}Imputer",
    Case(I64(4, 3, low=-1, high=1), imputed_value_int64s=[7, 8, 9], replaced_value_int64=-1, static=[1]),
    Case(F32(4, 3), imputed_value_floats=[7.0], replaced_value_float=math.nan),
    ignores=["imputed_value_floats", "imputed_value_int64s"],
)
def imputer(g: Builder, x: Value, replaced_value_float: float, replaced_value_int64: int) -> Value:
    """Where."""
    if x.dtype in dtypes.FLOATS:
        values = listed(g, "imputed_value_floats", dtypes.to_numpy(x.dtype))
        is_missing = g.IsNaN(x) if math.isnan(replaced_value_float) else g.Equal(x, replaced_value_float)
    else:
        values = listed(g, "imputed_value_int64s", dtypes.to_numpy(x.dtype))
        is_missing = g.Equal(x, replaced_value_int64)
    return g.Where(is_missing, _for_each_feature(g, x, values), x)


@lower(
    f"{ML}OneHotEncoder",
    Case(I64(4, 2, low=0, high=4), cats_int64s=[3, 1, 2]),
    Case(F32(4), cats_int64s=[0, 1, -2]),
    ignores=["cats_strings", "zeros"],
    conditions=[Condition.MODERATE],
)
def one_hot_encoder(g: Builder, x: Value, cats_int64s: list[int] | None) -> Value:
    """Compare with each category. A value of no category gives zeros, also where the original would stop."""
    require(cats_int64s and x.dtype != dtypes.STRING, _STRINGS)
    if x.dtype in dtypes.FLOATS:
        g.exact_for(Condition.MODERATE)
    return g.Equal(g.Unsqueeze(x.cast(INT64), [x.rank]), cats_int64s).cast(FLOAT)


def _encoder_column(g: Builder, side: str) -> Array:
    for suffix, dtype in (("tensor", None), ("int64s", np.int64), ("floats", np.float32), ("strings", object)):
        if (column := listed(g, f"{side}_{suffix}", dtype)).size:
            return column
    raise Declined(_STRINGS)


def _encoder_default(g: Builder, values: Array) -> Array:
    given = g.node.attrs.get("default_tensor")
    name = {"f": "default_float", "O": "default_string"}.get(values.dtype.kind, "default_int64")
    return np.asarray(given.array if isinstance(given, Tensor) else g.operands.get(name), values.dtype).reshape(1)


@lower(
    f"{ML}LabelEncoder",
    Case(I64(2, 3, low=0, high=3), opset=2, keys_int64s=[2, 0], values_floats=[0.5, -4.0], default_float=9.0),
    ignores="*",
)
def label_encoder(g: Builder, x: Value) -> Value:
    """Compare with each key, and Gather the value of the first that matches."""
    keys = _encoder_column(g, "keys")
    values = _encoder_column(g, "values")
    require(keys.dtype != object, _STRINGS)
    require(keys.size == values.size, "it needs one value for each key")
    if g.node.opset >= 4:  # From this version on the last one wins, and onnxruntime still takes the first.
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        is_settled = np.array_equal(values[firsts][groups], values, equal_nan=values.dtype.kind == "f")
        require(is_settled, "runtimes disagree on which value a repeated key has")
    column = g.Unsqueeze(x, [x.rank])
    matches = g.Equal(column, keys)
    if g.node.opset >= 4 and np.isnan(keys).any():  # From this version on, NaN matches NaN.
        matches = matches | (g.IsNaN(column) & np.isnan(keys))
    # The first key gets the highest number, and no match gets 0.
    numbers = g.ReduceMax(matches.cast(FLOAT) * np.arange(keys.size, 0, -1), [x.rank], keepdims=0)
    return g.Gather(g.const(np.concatenate([_encoder_default(g, values), values[::-1]])), numbers.cast(INT64), axis=0)


@lower(f"{ML}ArrayFeatureExtractor", Case(F32(4, 3), [2, 0]), Case(I64(5), I64(2, 3, low=0, high=4)))
def array_feature_extractor(g: Builder, x: Value, y: Value) -> Value:
    """Gather along the last axis."""
    chosen = g.Gather(x, y if y.rank == 1 else reshape(g, y, product(g, dims(g, y))), axis=x.rank - 1)
    return g.Unsqueeze(chosen, [0]) if x.rank == 1 else chosen


@lower(f"{ML}FeatureVectorizer", Case(F32(4, 3), F32(4, 2), F32(4, 1), inputdimensions=[2, 2, 3], static=[1]))
def feature_vectorizer(g: Builder, inputs: list[Value], inputdimensions: list[int] | None) -> Value:
    """Cut or pad each input to its width, and Concat."""
    require(len(inputdimensions or ()) == len(inputs), "it needs a width for each input")
    parts = []
    for x, width in zip(inputs, inputdimensions or (), strict=True):
        rows = g.Flatten(x, axis=min(1, x.rank - 1)).cast(FLOAT)
        parts.append(take(g, rows, 1, 0, width))
        if rows.size(1) < width:
            parts.append(filled(g, 0, FLOAT, dim(g, rows, 0), width - rows.size(1)))
    return concat(g, parts, 1)
