"""The linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

import itertools

import numpy as np

from onnxfix._toolkit.cases import F32, I64, Case, weights
from onnxfix._toolkit.graph import Array, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Declined, Outputs, Value, lower, require

from ...idioms import concat
from ..contrib.fused import MS
from .scores import ML, as_matrix, class_labels, label_of, listed, transformed, two_scores

_SAMPLES = F32(5, 3)


def _numbers(count: int) -> list[float]:
    return [float(number) for number in weights(count)]


def _rows(numbers: Array, count: int, x: Value) -> Array:
    """A flat attribute as a matrix with a column for each feature."""
    fits = count > 0 and numbers.size and numbers.size % count == 0
    require(fits and (not x.is_static(1) or x.size(1) * count == numbers.size), "its coefficients do not fit its input")
    return numbers.reshape(count, -1)


def _linear(g: Builder, x: Value, count: int, intercepts: Array) -> Value:
    x = as_matrix(g, x).cast(dtypes.FLOAT)
    scores = x @ g.weights(_rows(listed(g, "coefficients", np.float32), count, x).T.copy())
    return scores + intercepts if intercepts.size in (1, count) else scores


@lower(
    f"{ML}LinearRegressor",
    Case(_SAMPLES, coefficients=_numbers(3), intercepts=[0.5], static=[1]),
    Case(_SAMPLES, coefficients=_numbers(6), targets=2, post_transform="LOGISTIC", static=[1]),
    ignores=["coefficients", "intercepts"],
    conditions=[Condition.FINITE],
)
def linear_regressor(g: Builder, x: Value, targets: int, post_transform: str) -> Value:
    """MatMul and Add."""
    return transformed(g, _linear(g, x, targets, listed(g, "intercepts", np.float32)), post_transform)


@lower(
    f"{ML}LinearClassifier",
    *(
        Case(
            _SAMPLES,
            coefficients=_numbers(9),
            intercepts=_numbers(3),
            classlabels_ints=[4, 2, 9],
            post_transform=transform,
            outputs=2,
            static=[1],
        )
        for transform in ("SOFTMAX", "SOFTMAX_ZERO")
    ),
    Case(I64(5, 3), coefficients=_numbers(3), intercepts=[0.5], classlabels_ints=[4, 2], outputs=2, static=[1]),
    ignores="*",
    conditions=[Condition.FINITE],
)
def linear_classifier(g: Builder, x: Value, post_transform: str) -> Outputs:
    """MatMul, Add and ArgMax."""
    labels = class_labels(g)
    intercepts = listed(g, "intercepts", np.float32)
    scores = _linear(g, x, intercepts.size, intercepts)
    if intercepts.size == 1:
        require(labels.size == 2, "it has one score, and not two classes")
        return [label_of(g, labels, g.Squeeze(scores, [1]) > 0), two_scores(g, scores, post_transform, True)]
    require(labels.size == intercepts.size, "it needs one label for each score")
    g.exact_for(Condition.FINITE)
    return [label_of(g, labels, g.ArgMax(scores, axis=1, keepdims=0)), transformed(g, scores, post_transform)]


def _squared_distances(g: Builder, first: Value, second: Value) -> Value:
    """From differences, since the expanded square loses its digits for near points."""
    difference = g.Unsqueeze(first, [1]) - second
    return g.ReduceSum(difference * difference, [2], keepdims=0)


@lower(
    f"{MS}CDist",
    Case(F32(4, 3), F32(5, 3), metric="sqeuclidean"),
    Case(F32(4, 3), F32(5, 3), metric="euclidean"),
    conditions=[Condition.MODERATE],
)
def contrib_distances(g: Builder, inputs: list[Value], metric: str = "sqeuclidean") -> Value:
    """The sum of squared differences, for each pair of rows."""
    require(metric in ("sqeuclidean", "euclidean") and len(inputs) == 2, f"its metric is {metric}")
    g.exact_for(Condition.MODERATE)
    squares = _squared_distances(g, *inputs)
    return g.Sqrt(squares) if metric == "euclidean" else squares


def _kernel(g: Builder, x: Value, count: int) -> Value:
    """Each sample against each support vector."""
    x = as_matrix(g, x).cast(dtypes.FLOAT)
    vectors = _rows(listed(g, "support_vectors", np.float32), count, x)
    gamma, offset, degree = [*listed(g, "kernel_params").tolist(), 0.0, 0.0, 0.0][:3]
    kind = g.operands.get("kernel_type")
    g.exact_for(Condition.MODERATE)
    if kind == "RBF":
        return g.Exp(_squared_distances(g, x, g.weights(vectors)) * -gamma)
    products = x @ g.weights(vectors.T.copy())
    if kind == "LINEAR":
        return products
    if kind == "POLY":
        return g.Pow(products * gamma + offset, g.const(degree, dtypes.FLOAT))
    if kind == "SIGMOID":
        return g.Tanh(products * gamma + offset)
    raise Declined(f"{kind!r} is no kernel_type")


def _svm_case(kernel: str, **attrs: object) -> Case:
    case = Case(_SAMPLES, support_vectors=_numbers(12), kernel_type=kernel, kernel_params=[0.3, 0.5, 3.0])
    case.attrs.update(attrs)
    case.outputs = 2 if "classlabels_ints" in attrs else 1
    return case


@lower(
    f"{ML}SVMRegressor",
    *(_svm_case(kernel, coefficients=_numbers(4), rho=[0.1], n_supports=4) for kernel in ("RBF", "POLY", "SIGMOID")),
    Case(_SAMPLES, coefficients=_numbers(3), rho=[0.1], kernel_params=[0.0, 0.0, 0.0], one_class=1),
    ignores="*",
    conditions=[Condition.MODERATE],
)
def svm_regressor(g: Builder, x: Value, n_supports: int, one_class: int, post_transform: str) -> Value:
    """The kernel of the samples and the support vectors, then MatMul and Add."""
    require(post_transform == "NONE", "runtimes disagree on whether its post_transform counts")
    rho = listed(g, "rho", np.float32)[:1]
    y = _linear(g, _kernel(g, x, n_supports) if n_supports else x, 1, rho)
    return g.Where(y > 0, g.const(1.0), -1) if one_class else y


def _pair_weights(coefficients: Array, counts: Array, pairs: list[tuple[int, int]]) -> Array:
    """For each pair of classes, the weight of each support vector. A vector has a row for each other class."""
    owner = np.repeat(np.arange(counts.size), counts)
    require(coefficients.size == (counts.size - 1) * owner.size, "its coefficients do not fit its support vectors")
    rows = coefficients.reshape(counts.size - 1, -1)
    return np.stack(
        [rows[second - 1] * (owner == first) + rows[first] * (owner == second) for first, second in pairs], 1
    )


@lower(
    f"{ML}SVMClassifier",
    _svm_case(
        "RBF", coefficients=_numbers(8), rho=_numbers(3), vectors_per_class=[1, 2, 1], classlabels_ints=[4, 2, 9]
    ),
    _svm_case("LINEAR", coefficients=_numbers(4), rho=[0.1], vectors_per_class=[2, 2], classlabels_ints=[4, 2]),
    ignores="*",
    conditions=[Condition.FINITE, Condition.MODERATE],
)
def svm_classifier(g: Builder, x: Value, post_transform: str) -> Outputs:
    """The kernel against the support vectors, a score for each pair of classes, and a vote among the pairs."""
    labels = class_labels(g)
    counts = listed(g, "vectors_per_class", np.int64)
    require(counts.size == labels.size > 1 and counts.min() >= 0, "it needs support vectors for each class")
    require(
        not listed(g, "prob_a").size,
        "its probabilities come from a search whose length depends on the data: train it with probability=False",
    )
    pairs = list(itertools.combinations(range(labels.size), 2))
    rho = listed(g, "rho", np.float32)
    require(rho.size == len(pairs), "it needs a rho for each pair of classes")
    weights_by_pair = _pair_weights(listed(g, "coefficients", np.float32), counts, pairs)
    scores = _kernel(g, x, int(counts.sum())) @ g.weights(weights_by_pair) + rho
    firsts, seconds = (np.eye(labels.size, dtype=np.float32)[list(side)] for side in zip(*pairs, strict=True))
    votes = (scores > 0).cast(dtypes.FLOAT) @ (firsts - seconds) + seconds.sum(axis=0)
    label = label_of(g, labels, g.ArgMax(votes, axis=1, keepdims=0))
    if len(pairs) > 1:
        return [label, transformed(g, scores, post_transform)]
    if post_transform == "NONE":
        return [label, concat(g, [-scores, scores], 1)]
    return [label, two_scores(g, scores, post_transform, True)]
