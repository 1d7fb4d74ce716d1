"""Tree ensembles, as scikit-learn, XGBoost and LightGBM export them. All trees are walked at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._toolkit.cases import F32, I64, Case, const
from onnxfix._toolkit.graph import INT32, Array, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Value, lower, require

from ...idioms import dim, take, vector
from .forests import Forest, Order, read_indexed, read_numbered
from .scores import ML, as_matrix, class_labels, label_of, listed, transformed, two_scores

_ORDERS = {
    "Less": [Order.LESS],
    "Equal": [Order.EQUAL],
    "Greater": [Order.GREATER],
    "LessOrEqual": [Order.LESS, Order.EQUAL],
    "GreaterOrEqual": [Order.GREATER, Order.EQUAL],
}
# Comparisons that exclude each other, the fewest first. The last row tells all orders apart.
_TESTS = (
    ("Greater",),
    ("Less",),
    ("LessOrEqual",),
    ("Greater", "LessOrEqual"),
    ("Less", "GreaterOrEqual"),
    ("Less", "Equal", "Greater"),
)
_SLOW_DEPTH = 16


def _tests_for(forest: Forest) -> tuple[tuple[str, ...], Array]:
    """The fewest comparisons that decide every node. For each node, its child if none holds, then for each of them."""
    for tests in _TESTS:
        groups = [_ORDERS[test] for test in tests]
        groups.insert(0, [order for order in Order if not any(order in group for group in groups)])
        if all((forest.children[:, group] == forest.children[:, group[:1]]).all() for group in groups):
            break
    return tests, forest.children[:, [group[0] for group in groups]]


def _leaves(g: Builder, x: Value, forest: Forest) -> Value:
    """The leaf that each sample reaches in each tree, as [samples, trees]."""
    x = as_matrix(g, x)
    x = x if x.dtype == dtypes.DOUBLE else x.cast(dtypes.FLOAT)
    width = x.size(1) if x.is_static(1) else np.inf
    require(forest.features.min() >= 0 and forest.features.max() < width, "a tree reads a feature that the input lacks")
    depth = len(forest.levels()) - 1
    if depth > _SLOW_DEPTH:
        g.makes(Burden.SLOWER, f"Every sample now takes {depth} steps through every tree, the depth of the deepest.")
    tests, children = _tests_for(forest)
    features = g.weights(forest.features.astype(np.int32))
    thresholds = g.weights(forest.thresholds.astype(dtypes.to_numpy(x.dtype)))
    following = g.weights(children.astype(np.int32).ravel())
    nodes = g.Expand(g.const(forest.roots[None], INT32), vector(g, dim(g, x, 0), forest.roots.size))
    for _ in range(depth):
        values = g.GatherElements(x, g.Gather(features, nodes, axis=0), axis=1)
        limits = g.Gather(thresholds, nodes, axis=0)
        place = nodes * children.shape[1]
        for number, test in enumerate(tests, 1):
            place = place + g.op(test, values, limits).cast(INT32) * number
        nodes = g.Gather(following, place, axis=0)
    return nodes


def _table(forest: Forest, count: int, weights: Any, combine: np.ufunc = np.add, start: float = 0.0) -> Array:
    """What each node gives each target."""
    targets = forest.vote_targets
    require(((targets >= 0) & (targets < count)).all(), "a leaf votes for a target or class that does not exist")
    table = np.full((len(forest.children), count), start)
    combine.at(table, (forest.vote_leaves, targets), weights)
    return table


def _target_of_each_tree(forest: Forest, table: Array) -> Array | None:
    """A matrix of ones from trees to targets, if no tree serves more than one, as in boosting."""
    serves = np.zeros((forest.roots.size, table.shape[1]), bool)
    for nodes, trees in forest.levels():
        np.logical_or.at(serves, trees, table[nodes] != 0)
    return serves if table.shape[1] > 1 and serves.sum(axis=1).max() <= 1 else None


def _summed(g: Builder, leaves: Value, forest: Forest, table: Array, dtype: int) -> Value:
    """The sum over the trees, as [samples, targets]."""
    kind = dtypes.to_numpy(dtype)
    if (serves := _target_of_each_tree(forest, table)) is not None:
        return g.Gather(g.weights(table.sum(axis=1).astype(kind)), leaves, axis=0) @ g.weights(serves.astype(kind))
    return g.ReduceSum(g.Gather(g.weights(table.astype(kind)), leaves, axis=0), [1], keepdims=0)


def _total(g: Builder, leaves: Value, forest: Forest, count: int, dtype: int) -> Value:
    table = _table(forest, count, forest.vote_weights)
    weights = np.unique(table[table != 0])
    if weights.size != 1 or weights[0] == 1:
        return _summed(g, leaves, forest, table, dtype)
    # A forest of pure leaves has exact ties, which the order of a sum would break. So count the votes.
    votes = _summed(g, leaves, forest, table != 0, dtypes.FLOAT).cast(INT32)
    totals = np.cumsum([0, *[weights[0]] * forest.roots.size], dtype=dtypes.to_numpy(dtype))
    return g.Gather(totals, votes, axis=0)


def _is_voted_for(g: Builder, leaves: Value, forest: Forest, count: int) -> Value | None:
    """Whether some tree gives each target a vote, or None if that always holds."""
    table = _table(forest, count, 1.0, np.maximum)
    always = np.ones((forest.roots.size, count), bool)
    for nodes, trees in forest.levels():
        is_leaf = forest.is_leaf(nodes)
        np.logical_and.at(always, trees[is_leaf], table[nodes[is_leaf]] != 0)
    return None if always.any(axis=0).all() else _summed(g, leaves, forest, table, dtypes.FLOAT) > 0


def _aggregated(g: Builder, x: Value, forest: Forest, count: int, function: str) -> Value:
    require(function in ("SUM", "AVERAGE", "MIN", "MAX"), f"{function!r} is no aggregate_function")
    require(count > 0, "it has no targets")
    dtype = x.dtype if x.dtype == dtypes.DOUBLE else dtypes.FLOAT
    leaves = _leaves(g, x, forest)
    if function in ("SUM", "AVERAGE"):
        total = _total(g, leaves, forest, count, dtype)
        return total / forest.roots.size if function == "AVERAGE" else total
    combine, start = (np.minimum, np.inf) if function == "MIN" else (np.maximum, -np.inf)
    table = g.weights(_table(forest, count, forest.vote_weights, combine, start).astype(dtypes.to_numpy(dtype)))
    extreme = g.op(f"Reduce{function.capitalize()}", g.Gather(table, leaves, axis=0), [1], keepdims=0)
    is_voted_for = _is_voted_for(g, leaves, forest, count)
    return g.Where(is_voted_for, extreme, 0) if is_voted_for else extreme


def _case(x: Any, prefix: str, targets: list[int], weights: list[float], **attrs: Any) -> Case:
    """Two trees. Their five leaves vote for these targets."""
    nodes: dict[str, Any] = {
        "nodes_treeids": [0, 0, 0, 0, 0, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2, 3, 4, 0, 1, 2],
        "nodes_featureids": [0, 2, 0, 0, 0, 1, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_LEQ", "LEAF", "LEAF", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [1.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 3, 0, 0, 0, 1, 0, 0],
        "nodes_falsenodeids": [2, 4, 0, 0, 0, 2, 0, 0],
        f"{prefix}_treeids": [0, 0, 0, 1, 1],
        f"{prefix}_nodeids": [2, 3, 4, 1, 2],
        f"{prefix}_ids": targets,
        f"{prefix}_weights": weights,
    }
    return Case(x, outputs=2 if prefix == "class" else 1, **(nodes | attrs))


_SAMPLES = F32(9, 3)
_WEIGHTS = [0.5, -0.25, 0.75, 0.125, -1.0]
_MIXED_MODES = ["BRANCH_GT", "BRANCH_NEQ", "LEAF", "LEAF", "LEAF", "BRANCH_GTE", "LEAF", "LEAF"]


@lower(
    f"{ML}TreeEnsembleRegressor",
    _case(_SAMPLES, "target", [0] * 5, _WEIGHTS, n_targets=1, base_values=[0.5]),
    _case(_SAMPLES, "target", [0, 0, 0, 1, 1], _WEIGHTS, n_targets=2, aggregate_function="AVERAGE"),
    _case(_SAMPLES, "target", [0, 1, 0, 1, 0], _WEIGHTS, n_targets=2, aggregate_function="MAX"),
    _case(F32(9, 3, low=-2, high=2), "target", [0] * 5, _WEIGHTS, n_targets=1, nodes_modes=_MIXED_MODES),
    ignores="*",
    conditions=[Condition.FINITE],
    burdens=[Burden.SLOWER],
)
def tree_regressor(
    g: Builder, x: Value, aggregate_function: str = "SUM", post_transform: str = "NONE", n_targets: int = 1
) -> Value:
    """Walk the trees with Gather, one level at a time, and combine their leaves."""
    y = _aggregated(g, x, read_numbered(g, "target"), n_targets, aggregate_function)
    if (base := listed(g, "base_values")).size:
        require(base.size == n_targets, "it needs one base value for each target")
        y = y + base
    return transformed(g, y, post_transform).cast(dtypes.FLOAT)


@lower(
    f"{ML}TreeEnsembleClassifier",
    _case(_SAMPLES, "class", [0, 1, 2, 1, 0], _WEIGHTS, classlabels_int64s=[3, 5, 7], post_transform="SOFTMAX"),
    _case(_SAMPLES, "class", [0, 1, 2, 1, 0], [0.5] * 5, classlabels_int64s=[0, 1, 2]),
    _case(_SAMPLES, "class", [0] * 5, [0.5, 0.0, 0.1, 0.5, 0.2], classlabels_int64s=[3, 5]),
    _case(_SAMPLES, "class", [1] * 5, _WEIGHTS, classlabels_int64s=[3, 5], post_transform="SOFTMAX"),
    _case(
        I64(9, 3, low=-2, high=2),
        "class",
        [0] * 5,
        _WEIGHTS,
        classlabels_int64s=[0, 1],
        base_values=[0.1],
        post_transform="LOGISTIC",
    ),
    ignores="*",
    conditions=[Condition.FINITE],
    burdens=[Burden.SLOWER],
)
def tree_classifier(g: Builder, x: Value, post_transform: str = "NONE") -> Outputs:
    """Walk the trees with Gather, one level at a time, add the votes of their leaves, and take the best class."""
    forest = read_numbered(g, "class")
    labels = class_labels(g)
    base = listed(g, "base_values")
    require(labels.size > 1, "it has only one class")
    dtype = x.dtype if x.dtype == dtypes.DOUBLE else dtypes.FLOAT
    leaves = _leaves(g, x, forest)
    if labels.size == 2:
        label, scores = _two_classes(g, leaves, forest, dtype, post_transform)
        return [label, scores.cast(dtypes.FLOAT)]
    scores = _total(g, leaves, forest, labels.size, dtype)
    if base.size:
        require(base.size == labels.size, "it needs one base value for each class")
        scores = scores + base
    is_voted_for = None if base.size else _is_voted_for(g, leaves, forest, labels.size)
    best = g.ArgMax(g.Where(is_voted_for, scores, -np.inf) if is_voted_for else scores, axis=1, keepdims=0)
    return [label_of(g, labels, best), transformed(g, scores, post_transform).cast(dtypes.FLOAT)]


def _two_classes(g: Builder, leaves: Value, forest: Forest, dtype: int, transform: str) -> tuple[Value, Value]:
    """Converters write only the second class's score. Without negative weights it is a probability."""
    labels = class_labels(g)
    base = listed(g, "base_values")
    classes = np.unique(forest.vote_targets).tolist()
    require(base.size <= (classes == [0]), "runtimes disagree on what its base values mean for two classes")
    is_probability = len(classes) == 1 and bool((forest.vote_weights >= 0).all())
    if classes == [0]:
        score = _total(g, leaves, forest, 1, dtype)
        score = score + base if base.size else score
        scores = two_scores(g, score, transform, is_probability)
    else:
        require(len(classes) == 1 or labels.tolist() == [0, 1], "onnxruntime ignores its labels, as both classes vote")
        both = _total(g, leaves, forest, 2, dtype)
        score = take(g, both, 1, 1, 2)
        scores = transformed(g, both, transform)
    return label_of(g, labels, g.Squeeze(score, [1]) > (0.5 if is_probability else 0.0)), scores


_FUNCTIONS = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


@lower(
    f"{ML}TreeEnsemble",
    Case(
        F32(5, 2),
        opset=5,
        static=(1,),
        n_targets=1,
        tree_roots=[0],
        nodes_featureids=[1],
        nodes_splits=const([0.5]),
        nodes_modes=const([0], "uint8"),
        nodes_truenodeids=[0],
        nodes_trueleafs=[1],
        nodes_falsenodeids=[1],
        nodes_falseleafs=[1],
        leaf_targetids=[0, 0],
        leaf_weights=const([2, -3]),
    ),
    ignores="*",
    conditions=[Condition.FINITE],
    burdens=[Burden.SLOWER],
)
def tree_ensemble(g: Builder, x: Value, aggregate_function: int, post_transform: int, n_targets: int = 1) -> Value:
    """Walk the trees with Gather, one level at a time, and combine their leaves."""
    require(aggregate_function in range(len(_FUNCTIONS)), f"{aggregate_function} is no aggregate_function")
    require(post_transform in range(len(_TRANSFORMS)), f"{post_transform} is no post_transform")
    y = _aggregated(g, x, read_indexed(g), n_targets, _FUNCTIONS[aggregate_function])
    return transformed(g, y, _TRANSFORMS[post_transform]).cast(x.dtype)
