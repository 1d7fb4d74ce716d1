"""What the models of ai.onnx.ml share: their input as a matrix, their class labels, and the transform of their scores.

Where ONNX leaves the meaning open, as it does for two classes, it is that of onnxruntime.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._toolkit.graph import Array, Tensor, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Declined, Value, require

from ...idioms import concat

ML = "ai.onnx.ml."
# SOFTMAX_ZERO takes a score for absent up to this size.
_ZERO_SCORE = 1e-7
_DISPUTED = "runtimes disagree on whether its post_transform counts for a single score"


def listed(g: Builder, name: str, dtype: Any = None) -> Array:
    """An attribute as a vector, whether it is given as a list or as a tensor. Empty if it is absent."""
    value = g.operands.get(f"{name}_as_tensor") or g.operands.get(name, ())
    return np.asarray(value.array if isinstance(value, Tensor) else value, dtype).ravel()


def as_matrix(g: Builder, x: Value) -> Value:
    """One row for each sample."""
    require(x.rank in (1, 2), "its input is neither a vector nor a matrix")
    return x if x.rank == 2 else g.Unsqueeze(x, [0])


def class_labels(g: Builder) -> Array:
    if (names := listed(g, "classlabels_strings", object)).size:
        return names
    numbers = np.concatenate([listed(g, name, np.int64) for name in ("classlabels_int64s", "classlabels_ints")])
    require(numbers.size, "it has no class labels")
    return numbers


def label_of(g: Builder, labels: Array, index: Value) -> Value:
    """`index` is a vector of class numbers, or of booleans for two classes."""
    index = index.cast(dtypes.INT64)
    if labels.dtype != object and np.array_equal(labels, np.arange(labels.size)):
        return index
    return g.Gather(g.const(labels), index, axis=0)


def transformed(g: Builder, scores: Value, transform: str) -> Value:
    """The post_transform of a matrix of scores."""
    require(transform != "PROBIT", "its PROBIT transform needs the inverse of Erf, which runtimes only approximate")
    if transform == "NONE":
        return scores
    require(scores.size(1) > 1, _DISPUTED)
    if transform == "LOGISTIC":
        return g.Sigmoid(scores)
    g.exact_for(Condition.FINITE)
    if transform == "SOFTMAX":
        return g.Softmax(scores, axis=1)
    if transform == "SOFTMAX_ZERO":
        powers = g.Exp(scores - g.ReduceMax(scores, [1]))
        powers = g.Where(g.Abs(scores) > _ZERO_SCORE, powers, 0)
        return powers / g.ReduceSum(powers, [1])
    raise Declined(f"{transform!r} is no post_transform")


def two_scores(g: Builder, score: Value, transform: str, is_probability: bool) -> Value:
    """The scores of two classes, from a column with that of the second."""
    require(transform != "PROBIT", "its PROBIT transform needs the inverse of Erf, which runtimes only approximate")
    if transform == "LOGISTIC":
        return g.Sigmoid(concat(g, [-score, score], 1))
    require(transform == "NONE", _DISPUTED)
    return concat(g, [1 - score if is_probability else -score, score], 1)
