"""The operators of ai.onnx.ml, beyond what a rule's cases can say: random forests, missing values and newer versions."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, assert_same, names, normal, ops, run
from onnx import TensorProto, helper, numpy_helper

from onnxfix import UnsupportedError, apply_passes

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
SAMPLES = np.random.default_rng(0).choice(np.float32([-np.inf, -1, -0.5, 0, 0.5, 1, np.inf, np.nan]), (300, 3))
LABELS = helper.make_tensor_value_info("label", TensorProto.INT64, ["n"])


def floats(name, width):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])


def ml_node(op, source, results, **attrs):
    return helper.make_node(op, [source], results, domain="ai.onnx.ml", **attrs)


def model_of(nodes, outputs, version=3):
    graph = helper.make_graph(nodes, "g", [floats("x", 3)], outputs)
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def random_forest(rng, modes, prefix, targets, weights, trees=6):
    """Lopsided trees, whose nodes are numbered across the forest."""
    nodes, votes = [], []

    def grow(tree, depth):
        number = len(nodes)
        node = {"treeids": tree, "nodeids": number, "featureids": int(rng.integers(3)), "modes": "LEAF"}
        node |= {"values": float(rng.integers(-1, 2)), "missing_value_tracks_true": int(rng.integers(2))}
        node |= {"truenodeids": 0, "falsenodeids": 0}
        nodes.append(node)
        if depth and rng.random() < 0.8:
            node |= {"modes": str(rng.choice(modes)), "falsenodeids": grow(tree, depth - 1)}
            node["truenodeids"] = grow(tree, depth - 1)
        else:
            weight = float(rng.choice(weights))
            votes.append({"treeids": tree, "nodeids": number, "ids": int(rng.integers(targets)), "weights": weight})
        return number

    for tree in range(trees):
        grow(tree, 4)
    attrs = {f"nodes_{key}": [node[key] for node in nodes] for key in nodes[0]}
    return attrs | {f"{prefix}_{key}": [vote[key] for vote in votes] for key in votes[0]}


@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES], ids=[*MODES, "mixed"])
def test_trees_with_ties_infinities_and_missing_values(modes):
    rng = np.random.default_rng(len(str(modes)))
    function = str(rng.choice(["SUM", "AVERAGE", "MIN", "MAX"]))
    attrs = random_forest(rng, modes, "target", 2, normal(9))
    node = ml_node("TreeEnsembleRegressor", "x", ["y"], n_targets=2, aggregate_function=function, **attrs)
    model = model_of([node], [floats("y", 2)])
    assert_same(model, apply_passes(model, "tvm").model, SAMPLES)


def forest_classifier(classes=3, **labels):
    attrs = random_forest(np.random.default_rng(1), MODES[:1], "class", classes, [1 / 30], trees=30)
    return ml_node("TreeEnsembleClassifier", "x", ["label", "scores"], **labels, **attrs)


@pytest.mark.parametrize("target", ["tvm", "tensorrt:8.2"])
def test_tied_votes_give_the_same_label(target):
    model = model_of([forest_classifier(classlabels_int64s=[7, 8, 9])], [LABELS, floats("scores", 3)])
    best_two = np.sort(run(model, SAMPLES)[1])[:, 1:]
    assert (best_two[:, 0] == best_two[:, 1]).any()
    assert_same(model, apply_passes(model, target).model, SAMPLES)


def test_a_zip_map_becomes_a_matrix():
    entry = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    maps = helper.make_value_info("maps", helper.make_sequence_type_proto(entry))
    classes = {"classlabels_int64s": [7, 8, 9]}
    model = model_of([forest_classifier(**classes), ml_node("ZipMap", "scores", ["maps"], **classes)], [LABELS, maps])
    result = apply_passes(model, "tvm")
    assert any("[7, 8, 9]" in warning for warning in result.report["warnings"])
    onnx.checker.check_model(result.model, full_check=True)
    labels, dictionaries = run(model, SAMPLES)
    assert_close(run(result.model, SAMPLES), [labels, np.float32([list(row.values()) for row in dictionaries])])
    with pytest.raises(UnsupportedError, match="ZipMap"):
        apply_passes(model, "tvm", keep_io=True)


def test_labels_that_are_strings_can_be_dropped():
    words = helper.make_tensor_value_info("label", TensorProto.STRING, ["n"])
    model = model_of([forest_classifier(classlabels_strings=["a", "b", "c"])], [words, floats("scores", 3)])
    with pytest.raises(UnsupportedError, match="string"):
        apply_passes(model, "tensorrt")
    result = apply_passes(model, "tensorrt", drop_output=["label"]).model
    assert names(result.graph.output) == ["scores"]
    assert_close(run(result, SAMPLES), run(model, SAMPLES)[1:])


def test_the_newer_ensemble_with_sets_of_members():
    node = ml_node(
        "TreeEnsemble",
        "x",
        ["y"],
        n_targets=2,
        tree_roots=[0, 2],
        nodes_featureids=[0, 1, 2],
        nodes_modes=numpy_helper.from_array(np.uint8([0, 6, 6])),
        nodes_splits=numpy_helper.from_array(np.float32([0, 0, 0])),
        nodes_missing_value_tracks_true=[1, 0, 0],
        nodes_truenodeids=[1, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 4],
        nodes_falseleafs=[1, 1, 1],
        membership_values=numpy_helper.from_array(np.float32([0, 3, 1, np.nan, 1, np.nan])),
        leaf_targetids=[0, 1, 0, 1, 0],
        leaf_weights=numpy_helper.from_array(np.float32([1, 2, 4, 8, 16])),
    )
    model = model_of([node], [floats("y", 2)], version=5)
    assert_same(model, apply_passes(model, "tvm").model, SAMPLES)


@pytest.mark.parametrize("version", [2, 4])
def test_label_encoder(version):
    keys = {
        "keys_floats": [0.5, np.nan, -1.0, 0.5],
        "values_floats": [1.0, 2.0, 3.0, 1.0 if version == 4 else 4.0],
        "default_float": 9.0,
    }
    model = model_of([ml_node("LabelEncoder", "x", ["y"], **keys)], [floats("y", 3)], version)
    result = apply_passes(model, "tvm").model
    assert "LabelEncoder" not in ops(result)
    assert_same(model, result, SAMPLES)


@pytest.mark.parametrize(
    ("op", "width", "attrs"),
    [
        ("LabelEncoder", 3, {"keys_floats": [0.5, 0.5], "values_floats": [10.0, 30.0]}),
        ("LinearRegressor", 1, {"coefficients": [1.0, 2.0, 3.0], "post_transform": "LOGISTIC"}),
    ],
)
def test_a_form_that_onnx_and_onnxruntime_read_differently_is_refused(op, width, attrs):
    model = model_of([ml_node(op, "x", ["y"], **attrs)], [floats("y", width)], 4)
    with pytest.raises(UnsupportedError, match=r"runtimes\s+disagree"):
        apply_passes(model, "tensorrt")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"nodes_truenodeids": [9, 0, 0]}, "has no node 9"),
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_featureids": [3, 0, 0]}, "feature that the input lacks"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"target_ids": [0, 5]}, "does not exist"),
        ({"post_transform": "PROBIT"}, "PROBIT"),
    ],
)
def test_trees_that_cannot_be_rewritten_are_refused_with_the_reason(change, words):
    stump = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [0.25, 0.5],
    }
    model = model_of([ml_node("TreeEnsembleRegressor", "x", ["y"], n_targets=1, **(stump | change))], [floats("y", 1)])
    with pytest.raises(UnsupportedError, match=words):
        apply_passes(model, "tvm", no_verify=True)
