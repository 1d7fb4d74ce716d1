"""The next call for a browser."""

import json
import shutil
import subprocess

import onnx
import pytest
from helpers import normal, parse

NAMES = ['a"); process.exit(3); ("', "__proto__", "session", "class", "</script>\u2028", "k.0", "k_0"]
STAND_IN = """const ort = { Tensor: class { constructor(type, data, dims) { this.dims = dims; } },
    InferenceSession: { create: (url) => ({ run: (feed) => console.log(JSON.stringify([url, Object.keys(feed)])) }) } };
    var input_0, __proto__, session_1, class_1, input_4, k_0, k_0_1, n = 2;"""


def usage_of(cli, path):
    code, said = cli("in.onnx", path, "--target", "webgpu", "--no-confirm", "--keep-io", "--no-verify", "--json")
    assert code == 0, said
    return json.JSONDecoder().raw_decode(said)[0]["usage"]


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_names_stay_text(cli):
    infos = [onnx.helper.make_tensor_value_info(name, 1, ["n"]) for name in (*NAMES, "y")]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Max", NAMES, ["y"])], "g", infos[:-1], infos[-1:])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), "in.onnx")
    usage = usage_of(cli, "a #1.onnx")
    assert "</script>" not in usage
    script = STAND_IN + usage.partition("\n")[2]
    done = subprocess.run(["node", "--input-type=module"], input=script, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == ["a%20%231.onnx", NAMES]


def test_a_file_of_weights_is_named(cli):
    model = parse("g (float[1,128] x) => (float[1,128] y) { y = MatMul(x, w) }", w=normal(128, 128))
    onnx.save(model, "in.onnx", save_as_external_data=True, location="weights")
    assert 'externalData: [{ path: "out.onnx.data", data: "out.onnx.data" }]' in usage_of(cli, "out.onnx")
