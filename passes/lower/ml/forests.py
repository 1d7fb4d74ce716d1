"""The trees of an ai.onnx.ml ensemble, read into arrays. ONNX has two ways to write them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.graph import Array
from onnxfix._toolkit.passes import UNROLLED_STEPS
from onnxfix._toolkit.rules import Builder, Declined, require

from .scores import listed


class Order(enum.IntEnum):
    """How a feature can compare with a threshold."""

    LESS = 0
    EQUAL = 1
    GREATER = 2
    MISSING = 3


# For each mode, in the order of TreeEnsemble's numbers: whether its test holds, by Order.
_MODES = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
}
_EQUAL_MODE = list(_MODES).index("BRANCH_EQ")
_MEMBER_MODE = len(_MODES)


@dataclass(frozen=True)
class Forest:
    """The trees of an ensemble, as arrays. The nodes of all trees are numbered together. A leaf is its own child."""

    roots: Array
    features: Array
    thresholds: Array
    # For each node and Order, the next node.
    children: Array
    # Each vote has a leaf, a target or class, and a weight.
    vote_leaves: Array
    vote_targets: Array
    vote_weights: Array

    def levels(self) -> list[tuple[Array, Array]]:
        """For each depth, the nodes there and the tree of each."""
        nodes = self.roots
        trees = np.arange(self.roots.size)
        levels: list[tuple[Array, Array]] = []
        while nodes.size:
            require(
                len(levels) <= UNROLLED_STEPS, f"a tree is deeper than the limit of {UNROLLED_STEPS}, or has a cycle"
            )
            levels.append((nodes, trees))
            pairs = self.children[nodes] * self.roots.size + trees[:, None]
            nodes, trees = np.divmod(np.unique(pairs[~self.is_leaf(nodes)]), self.roots.size)
        return levels

    def is_leaf(self, nodes: Array) -> Array:
        return np.asarray((self.children[nodes] == nodes[:, None]).all(axis=1))


def _children(modes: Array, if_true: Array, if_false: Array, missing_is_true: Array) -> Array:
    holds = np.array(list(_MODES.values()))[modes]
    if missing_is_true.size:
        holds[:, Order.MISSING] |= missing_is_true.astype(bool)
    return np.where(holds, if_true[:, None], if_false[:, None])


def _require_equal_lengths(*columns: Array) -> None:
    require(len({column.size for column in columns}) == 1, "the lists that describe its trees differ in length")


def read_numbered(g: Builder, prefix: str) -> Forest:
    """The form of TreeEnsembleClassifier and TreeEnsembleRegressor, whose votes start with `prefix`."""
    trees, ids, features, if_true, if_false = (
        listed(g, f"nodes_{name}", np.int64)
        for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    )
    thresholds = listed(g, "nodes_values", np.float64)
    names = listed(g, "nodes_modes", str)
    missing_is_true = listed(g, "nodes_missing_value_tracks_true", np.int64)
    vote_trees, vote_ids, targets = (listed(g, f"{prefix}_{name}", np.int64) for name in ("treeids", "nodeids", "ids"))
    weights = listed(g, f"{prefix}_weights", np.float64)
    require(trees.size, "it has no trees")
    _require_equal_lengths(trees, ids, features, if_true, if_false, thresholds, names)
    _require_equal_lengths(vote_trees, vote_ids, targets, weights)
    require(missing_is_true.size in (0, trees.size), "the lists that describe its trees differ in length")
    require(set(names.tolist()) <= {*_MODES, "LEAF"}, "a node of its trees has an unknown mode")
    numbers = {key: number for number, key in enumerate(zip(trees.tolist(), ids.tolist(), strict=True))}

    def numbered(of_trees: Array, of_ids: Array) -> Array:
        try:
            return np.array([numbers[key] for key in zip(of_trees.tolist(), of_ids.tolist(), strict=True)], np.int64)
        except KeyError as missing:
            raise Declined("tree {} has no node {}".format(*missing.args[0])) from None

    is_leaf = names == "LEAF"
    modes = np.argmax(names[:, None] == np.array(list(_MODES)), axis=1)
    if_true, if_false = (numbered(trees, np.where(is_leaf, ids, child)) for child in (if_true, if_false))
    return Forest(
        np.sort(np.unique(trees, return_index=True)[1]),
        np.where(is_leaf, 0, features),
        thresholds,
        _children(modes, if_true, if_false, missing_is_true),
        numbered(vote_trees, vote_ids),
        targets,
        weights,
    )


def read_indexed(g: Builder) -> Forest:
    """The form of TreeEnsemble. Its leaves are numbered after its other nodes."""
    features, modes, true_ids, false_ids, true_leaves, false_leaves = (
        listed(g, f"nodes_{name}", np.int64)
        for name in ("featureids", "modes", "truenodeids", "falsenodeids", "trueleafs", "falseleafs")
    )
    thresholds = listed(g, "nodes_splits", np.float64)
    missing_is_true = listed(g, "nodes_missing_value_tracks_true", np.int64)
    missing_is_true = missing_is_true if missing_is_true.size else np.zeros_like(modes)
    targets = listed(g, "leaf_targetids", np.int64)
    weights = listed(g, "leaf_weights", np.float64)
    _require_equal_lengths(features, modes, true_ids, false_ids, true_leaves, false_leaves, thresholds, missing_is_true)
    _require_equal_lengths(targets, weights)
    require(np.isin(modes, range(_MEMBER_MODE + 1)).all(), "a node of its trees has an unknown mode")
    leaves = modes.size + np.arange(weights.size)
    if_true = true_ids + true_leaves * modes.size
    if_false = false_ids + false_leaves * modes.size
    nodes = [
        _Branch(*columns)
        for columns in zip(features, thresholds, modes, if_true, if_false, missing_is_true, strict=True)
    ]
    nodes += [_Branch(0, 0.0, 0, leaf, leaf, 0) for leaf in leaves.tolist()]
    roots = listed(g, "tree_roots", np.int64)
    require(roots.size, "it has no trees")
    require(np.isin([*roots, *if_true, *if_false], range(len(nodes))).all(), "its trees name a node that they lack")
    _chain_members(nodes, listed(g, "membership_values", np.float64))
    features, thresholds, *links = (np.array([getattr(node, name) for node in nodes]) for name in vars(nodes[0]))
    return Forest(roots, features, thresholds, _children(*links), leaves, targets, weights)


@dataclass
class _Branch:
    feature: int
    threshold: float
    mode: int
    if_true: int
    if_false: int
    missing_is_true: int


def _chain_members(nodes: list[_Branch], values: Array) -> None:
    """Turn each test for membership into a chain of tests for equality. A NaN ends each set in `values`."""
    tests = [node for node in nodes if node.mode == _MEMBER_MODE]
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    require(len(sets) >= len(tests), "it has fewer sets of members than tests for them")
    for test, members in zip(tests, sets, strict=False):
        first, *others = members[~np.isnan(members)].tolist() or [np.nan]
        for member in others:
            nodes.append(_Branch(test.feature, member, _EQUAL_MODE, test.if_true, test.if_false, 0))
            test.if_false = len(nodes) - 1
        test.mode = _EQUAL_MODE
        test.threshold = first
