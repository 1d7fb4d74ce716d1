"""From error text to cause and command."""

import io
import json
import subprocess
import sys
import tomllib

import pytest
from helpers import CASES, ROOT

from onnxfix._cli.arguments import parse
from onnxfix._explain.diagnose import diagnose
from onnxfix._targets import catalogue

MESSAGES = {
    "engine-is-none": "AttributeError: 'NoneType' object has no attribute 'create_execution_context'",
    "no-output": "[TensorRT] ERROR: Network must have at least one output",
    "parse-failed": "[E] Failed to parse onnx file",
    "pad-mode": '[8] Assertion failed: mode == "constant" && value == 0',
    "pad-amounts": "In function importPad:\n[8] Assertion failed: inputs.at(1).is_weights()",
    "negative-pad": "Assertion failed: convertOnnxPadding(...) && Failed to convert padding!",
    "weights-not-inputs": "WARNING: ONNX model has a newer ir_version (0.0.4)\n[5] Assertion failed: tensors.count(input_name)",
    "empty-operand": "Assertion failed: ctx->tensors().count(inputName)",
    "resize-mode": "This version of TensorRT only supports asymmetric resize!",
    "constant-output": "Assertion failed: _importer_ctx.tensors().at(output.name()).is_tensor()",
    "uint8": "Unsupported ONNX data type: UINT8 (2)",
    "non-zero": "No importer registered for op: NonZero. Attempting to import as plugin.\nPlugin not found, are the plugin name",
    "missing-operator": "No importer registered for op: LayerNormalization.\nPlugin not found, are the plugin name, version",
    "missing-plugin": "Plugin not found, are the plugin name, version, and namespace correct?",
    "sequence": "(checkSplitToSequence): UNSUPPORTED_NODE: false",
    "if-shapes": "IIfConditionalOutputLayer inputs must have the same shape",
    "top-k": "This version of TensorRT only supports input K as an initializer.",
    "clip-bound": "Clip max value must be an initializer!",
    "scatter-reduction": "Attribute reduction is not supported.",
    "int32-bias": "only activation types allowed as input to this layer",
    "asymmetric-quantization": "Assertion failed: shiftIsAllZeros(zeroPoint)",
    "ir-version": "Unsupported model IR version: 10, max supported IR version: 9",
    "opset-too-new": "Opset 21 is under development and support for this is limited",
    "missing-opset": "Missing opset in the model",
    "old-form": "Unrecognized attribute: axes for operator ReduceMean",
    "upsample": "Op registered for Upsample is deprecated in domain_version of 13",
    "empty-required-input": "Node (Resize_1)'s input 1 is marked single but has an empty string in the graph",
    "attribute-type": "Mismatched attribute type in 'a : alpha'",
    "duplicate-node": "This is an invalid model. Error: two nodes with same node name (n).",
    "duplicate-tensor": "Graph must be in single static assignment (SSA) form",
    "stale-shapes": "[ShapeInferenceError] Incompatible dimensions",
    "float16-cast": "Type (tensor(float16)) of output arg (m) of node (c) does not match expected type (tensor(float)).",
    "mixed-types": "Type parameter (T) of Optype (Mul) bound to different types",
    "type-not-allowed": "Type 'tensor(bool)' of input parameter (m) of operator (CumSum) is invalid.",
    "missing-kernel": "Could not find an implementation for Conv(11)",
    "prelu-slope": "while running PRelu node. Attempting to broadcast an axis by a dimension other than 1. 3 by 5",
    "custom-operator": "acme:Warp(-1) is not a registered function/op",
    "weights-file": "External data path does not exist",
    "missing-argument": "File \"tvm/relay/backend/interpreter.py\", line 194, in _convert_args\nKeyError: 'input.1'",
    "renamed-input": "UserWarning: Renaming name input.1 to input_1",
    "unsorted": "KeyError: 'gate'",
    "not-topological": "Nodes in a graph must be topologically sorted",
    "minus-one": 'Reshape accepts at most one "-1" in the new shape',
    "tvm-operator": "The following operators are not supported for frontend ONNX: LSTM",
    "no-adapter": "No Adapter From Version $13 for Softmax",
    "no-previous-version": "No Previous Version of Gelu exists",
    "not-a-module": "AttributeError: 'dict' object has no attribute 'training'",
    "literal-output": "output 1 (4) of traced region did not have observable data dependence with trace inputs",
    "add-graph": "RuntimeError: required keyword attribute 'name' has the wrong type",
}


def test_each_entry_has_a_message_here():
    entries = tomllib.loads((ROOT / "onnxfix" / "_explain" / "errors.toml").read_text())["error"]
    assert [entry["id"] for entry in entries] == list(MESSAGES)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_finds_its_entry_and_a_command_that_parses(name):
    (finding,) = diagnose(MESSAGES[name])
    assert finding.id == name
    if finding.command and finding.command.startswith("onnxfix "):
        catalogue.resolve(parse(finding.command.replace(" N", " 13").split()[1:])[1].get("target"))
    else:
        assert finding.rewrite == "no"


def test_the_short_form_of_the_add_graph_error_is_known():
    assert [finding.id for finding in diagnose("attribute 'name' has the wrong type")] == ["add-graph"]


@pytest.mark.parametrize("case", json.loads((CASES / "cases.json").read_text()), ids=lambda case: case["name"])
def test_the_error_of_each_case_is_known(case):
    assert diagnose(case["consumer_error"])


LOG = """&&&& RUNNING TensorRT.trtexec [TensorRT v8001] # trtexec --onnx=nets/gen.onnx
\x1b[31m[E] Network must have at least one output\x1b[0m
\x1b[31m[8] Assertion failed: mode == \u201cconstant\u201d &&
    value == 0\x1b[0m
AttributeError: \u2018NoneType\u2019 object has no attribute \u2018create_execution_context\u2019
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_whole_log_as_people_save_it(encoding, cli, tmp_path, monkeypatch):
    content = LOG.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "build.log").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for code, said in (cli("explain", "build.log"), cli("explain", "-")):
        assert code == 0
        assert "onnxfix nets/gen.onnx nets/gen.fixed.onnx --target tensorrt:8.0" in said
        assert said.index("cannot reflect") < said.index("Ignore: [E] Network must have")
        assert "NoneType" in said and "\x1b" not in said


def test_a_missing_argument_is_not_blamed_on_the_name(cli):
    said = " ".join(cli("explain", "KeyError: 'input.1'")[1].split())
    assert "No rewrite of the file can help. Pass every input. A rename alone does not cure it" in said


def test_an_onnxruntime_ceiling_picks_the_release():
    assert diagnose(MESSAGES["ir-version"])[0].command.endswith("--target onnxruntime:1.15")


def test_unknown_text_and_a_missing_file(cli):
    assert cli("explain", "all is well")[0] == 1
    assert cli("explain", "gone.log")[0] == 2


@pytest.mark.parametrize("words", [["--help"], ["explain", "Missing opset in the model"]])
def test_the_light_commands_import_no_heavy_package(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnxfix", *words],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"numpy", "onnx", "onnxruntime"}
