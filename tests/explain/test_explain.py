"""From error text to cause and command."""

import dataclasses
import io
import json
import shlex
import subprocess
import sys
import tomllib

import onnx
import pytest
from helpers import CASES, ROOT
from helpers import parse as parse_model

from onnxfix._cli.arguments import parse
from onnxfix._explain import knowledge
from onnxfix._explain.diagnose import Diagnosis
from onnxfix._targets import catalogue, families

MESSAGES = tomllib.loads((ROOT / "tests" / "data" / "messages.toml").read_text())


def diagnose(log):
    return Diagnosis(log).findings()


def require_usable(command):
    _, arguments = parse(shlex.split(command)[1:])
    assert arguments.get("opset", 7) <= catalogue.resolve(arguments.get("target")).max_opset


def test_each_entry_has_a_message_here():
    assert sorted(error.id for error in knowledge.known_errors()) == sorted(MESSAGES)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_finds_its_entry_and_a_command_that_parses(name, monkeypatch):
    monkeypatch.setattr(knowledge, "restrictions_quoted_in", lambda log: ())
    (finding,) = diagnose(MESSAGES[name])
    assert finding.id == name
    if finding.command and finding.command.startswith("onnxfix "):
        require_usable(finding.command)
    else:
        assert finding.rewrite == "no"


def test_the_message_of_every_restriction_is_explained():
    rows = {str(each.row["message"]): each for each in knowledge.restrictions() if "message" in each.row}
    for restriction in rows.values():
        messages = restriction.row["message"]
        for message in [messages] if isinstance(messages, str) else messages:
            findings = diagnose(f"{restriction.family.title}: {message.replace('...', ' 2 ')}")
            assert len(findings) == 1, message
            if findings[0].command:
                require_usable(findings[0].command)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            'isInt32() && "For range operator with dynamic inputs, this version of TensorRT only supports INT32!"',
            "Range: ",
        ),
        ('inputs.at(1).is_weights() && "The window must be known."', "wants an operand of a node as a constant"),
        ("TopK: K exceeds the maximum value allowed (3840)", "at most 3840"),
        ('!isDynamic(shape) && "Cannot infer squeeze dimensions from a dynamic shape!"', "Squeeze without axes"),
        ("In node 2 (importTopK): UNSUPPORTED_NODE: Found invalid input type of INT32", "no integer TopK"),
        ("In node 2 (importEinsum): UNSUPPORTED_NODE: Found invalid input type of INT32", "no integer Einsum"),
    ],
)
def test_a_restriction_outweighs_a_family_of_messages_where_it_fits(message, cause):
    (finding,) = diagnose(message)
    assert cause in finding.cause and " Or " not in finding.cause


@pytest.fixture
def new_family(monkeypatch):
    row = {"message": "cannot tile ... lanes", "releases": "1.0-2.0"}
    rows = [row | {"ops": "Pad", "why": "pads only even widths"}, row | {"ops": "Tile", "why": "tiles only rows"}]
    releases = {"1.0": {}, "2.0": {}, "3.0": {}}
    family = families.Family("acme", {"title": "Acme"}, releases=releases, restrictions=rows)
    known = (*families.all_families(), family)
    monkeypatch.setattr(families, "all_families", lambda: known)


def test_a_new_family_needs_only_its_own_data(new_family):
    (finding,) = diagnose("fatal: Cannot  tile 17\nlanes!")
    assert finding.cause == "Pad: Acme 1.0 to 2.0 pads only even widths. Or Tile: Acme 1.0 to 2.0 tiles only rows."
    assert finding.command == "onnxfix model.onnx model.fixed.onnx --target acme:2.0"


def test_a_missing_operator_is_looked_up_in_the_targets_data():
    log = "No importer registered for op: GridSample.\nNo importer registered for op: Acme. Attempting to import"
    known, foreign = diagnose(log)
    assert "It is in TensorRT 8.5 to " in known.cause and known.target == "tensorrt:8.4"
    assert "No release that onnxfix knows has it" in foreign.cause
    assert diagnose(f"TensorRT version: 7.2.3\n{log}")[0].target == "tensorrt:7.2"
    assert diagnose(f"TensorRT version: 4.0.1\n{log}")[0].target == "tensorrt:5.1"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("INetworkDefinition::addGridsample: Error Code 3: ApI Usage Error", "only tensors of rank 4"),
        ("Conv_90: two inputs (data and weights) are allowed only in explicit-quantization mode.", "8.0 to 8.4"),
        ("The following operators are not supported for frontend ONNX\uff1aLSTM", "operator LSTM"),
        ("Could not find an implementation for DeformConv(19) node", "to 1.24 has no kernel for this DeformConv"),
        ("Could not find an implementation for Conv(11) node", "for its element type"),
    ],
)
def test_the_cause_is_the_right_one(message, cause):
    (finding,) = diagnose(message)
    assert cause in finding.cause


def test_each_error_of_a_log_gets_its_own_node():
    log = """[TRT] In node 3 with name: /a/Tile and operator: Tile (importTile): UNSUPPORTED_NODE: repeats.is_weights()
        [TRT] In node 9 with name: /b/Det and operator: Det (checkDet): UNSUPPORTED_NODE: false"""
    assert [(each.line, each.to_dict()["node"]) for each in diagnose(log)] == [(1, "/a/Tile"), (2, "/b/Det")]


def test_an_error_deep_in_a_verbose_log():
    chatter = "[V] [TRT] Tactic: 0x0000000000000001 Time: 0.01\n" * 20_000
    (finding,) = diagnose(f"{chatter}[E] {MESSAGES['no-profile']}\n{chatter}")
    assert (finding.id, finding.line) == ("no-profile", 20_001)


@pytest.fixture
def padded(tmp_path):
    text = """g (float[1,1,4,4] x) => (float[1,1,8,8] y) {
        [zeros] h = Pad(x, p)  [mirror] m = Pad<mode="reflect">(h, p)  [act] y = Relu(m) }"""
    onnx.save(parse_model(text, 11, 6, p=[0, 0, 1, 1, 0, 0, 1, 1]), tmp_path / "my model.onnx")
    return "my model.onnx"


def test_with_the_model_the_node_is_named_and_the_command_works(padded, cli):
    message = "This version of TensorRT only supports constant 0 padding!"
    (error,) = json.loads(cli("explain", message, padded, "--json")[1])["errors"]
    assert [(row["node"], row["repairable"]) for row in error["nodes"]] == [("mirror", True)]
    code, said = cli("explain", padded, message, "--target", "jetpack:4.4")
    assert (code, "Node:   Pad 'mirror'" in said) == (0, True)
    assert cli(*shlex.split(said.partition("Run:    onnxfix ")[2].splitlines()[0]))[0] == 0
    assert "has no such node" in cli("explain", padded, MESSAGES["top-k"])[1]


@pytest.mark.parametrize(
    ("case", "message", "named"),
    [
        ("layernorm_trt82", MESSAGES["missing-plugin"], "Node:   LayerNormalization"),
        ("double_conv", "Could not find an implementation for Conv", "Node:   Conv"),
        ("duplicate_node_names", "two nodes with same node name", "/head/Linear"),
        ("weights_file_missing", MESSAGES["weights-file"], "model.onnx.data is missing"),
    ],
)
def test_the_model_supplies_what_the_message_leaves_out(case, message, named, cli):
    code, said = cli("explain", message, CASES / f"{case}.onnx")
    assert (code, named in said) == (0, True)


def test_an_unknown_error_gets_its_node_and_the_next_steps(padded, cli):
    log = 'While parsing node number 1 [Pad -> "m"]:\n[8] Assertion failed: frobnicate(x)'
    code, said = cli("explain", log, padded, "--json")
    unknown = json.loads(said)["unknown"]
    assert (code, [row["node"] for row in unknown["nodes"]]) == (1, ["mirror"])
    assert any("pads only with zeros" in suspect for suspect in unknown["suspects"])
    assert [parse(shlex.split(step)[1:])[0].name for step in unknown["next"]] == ["check", "repair", "shrink"]
    assert all(word in cli("explain", "all is well")[1] for word in ("onnxfix check", "--confirm", "onnxfix shrink"))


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_whole_log_as_people_save_it(encoding, cli, tmp_path, monkeypatch):
    content = LOG.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "build.log").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for code, said in (cli("explain", "build.log"), cli("explain", "-")):
        assert code == 0
        assert "onnxfix nets/gen.onnx nets/gen.fixed.onnx --target tensorrt:8.0" in said
        assert said.index("cannot reflect") < said.index("Ignore: [E] Network must have")
        assert "NoneType" in said and "\x1b" not in said


def test_one_stray_byte_spoils_nothing_and_an_unreadable_log_says_so(cli, tmp_path):
    (tmp_path / "a.log").write_bytes(LOG.encode() + b"tail \xff\n")
    assert "cannot reflect" in cli("explain", "a.log")[1]
    (tmp_path / "a.log").write_bytes(LOG.encode("utf-16-le"))
    code, said = cli("explain", "a.log")
    assert (code, "Save it as UTF-8" in said) == (2, True)


def test_a_missing_argument_is_not_blamed_on_the_name(cli):
    said = " ".join(cli("explain", "KeyError: 'input.1'")[1].split())
    assert "No rewrite of the file can help. Pass every input. A rename alone does not cure it" in said


def test_an_onnxruntime_ceiling_picks_the_release():
    assert diagnose(MESSAGES["ir-version"])[0].command.endswith("--target onnxruntime:1.15")


def test_unknown_text_and_a_missing_file(cli):
    assert cli("explain", "all is well")[0] == 1
    assert cli("explain", "gone.log")[0] == 2
    assert cli("explain", "gone.onnx", MESSAGES["top-k"])[0] == 2
    assert "onnxfix check" in cli("explain", CASES / "double_conv.onnx")[1]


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


def test_every_key_of_the_data_is_described():
    page = (ROOT / "docs" / "contributing.md").read_text()
    keys = {key.name for kind in (knowledge.KnownError, knowledge.Reporter) for key in dataclasses.fields(kind)}
    assert [key for key in keys - {"reporter"} if f"`{key}`" not in page] == []
