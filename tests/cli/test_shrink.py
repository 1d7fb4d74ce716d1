"""What `onnxfix shrink` writes is meant to be given away, so it holds only what it says."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
from helpers import normal, parse
from onnx import helper, numpy_helper


def shrink(cli, model, word):
    """The report and the file, for a compiler that refuses any file with this word in it."""
    onnx.save(model, "in.onnx")
    compiler = shlex.join(["sh", "-c", f'! grep -q {word} "$0"'])
    code, said = cli("shrink", "in.onnx", "small.onnx", "--runtime-command", compiler, "--json")
    assert code == 0, said
    return json.loads(said), Path("small.onnx").read_bytes()


def with_nodes(*nodes):
    model = parse("g (float[2,6] x) => (float[2,n] y) { y = Identity(x) }")
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes})
    return model


def test_weights_in_attributes_are_replaced(cli):
    weights = normal(7)
    lists = {"coefficients": weights[:6].tolist(), "intercepts": weights[6:].tolist()}
    model = with_nodes(helper.make_node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", **lists))
    report, content = shrink(cli, model, "LinearRegressor")
    assert not report["holds_weights"] and not any(number.tobytes() in content for number in weights)


def test_packed_weights_are_owned_up_to(cli):
    model = with_nodes(helper.make_node("Packed", ["x"], ["y"], domain="vendor", engine=normal(500).tobytes()))
    assert shrink(cli, model, "Packed")[0]["holds_weights"]


def test_weights_in_functions_are_replaced_or_left_out(cli):
    calls = [("Block", ["x"], ["a"]), ("Head", ["a"], ["y"])]
    model = with_nodes(*(helper.make_node(*call, domain="my") for call in calls))
    for seed, name in enumerate(("Block", "Head")):
        constant = helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(normal(6, 6, seed=seed)))
        nodes = [constant, helper.make_node("MatMul", ["x", "w"], ["y"], doc_string="secret.py")]
        model.functions.append(helper.make_function("my", name, ["x"], ["y"], nodes, model.opset_import[:1]))
    report, content = shrink(cli, model, "Block")
    assert not report["holds_weights"] and b"secret" not in content
    assert not any(normal(6, 6, seed=seed)[0].tobytes() in content for seed in (0, 1))


def test_notes_are_left_out_and_arrays_that_were_there_stay(cli):
    model = parse("g (float[2,6] x) => (float[2,6] y) { a = PRelu(x, w)  y = Neg(a) }", w=normal(6))
    for each in (model, model.graph, *model.graph.node, *model.graph.input, *model.graph.initializer):
        each.doc_string = "secret/net.py(42): forward"
        each.metadata_props.add(key="stack_trace", value="x = secret(x)")
    np.savez("small.npz", calibration=normal(8))
    report, content = shrink(cli, model, "PRelu")
    assert b"secret" not in content and not report["holds_notes"]
    with np.load("small.npz") as earlier, np.load(report["arrays"]) as arrays:
        assert (earlier.files, arrays.files[0][:3]) == (["calibration"], "in:")
