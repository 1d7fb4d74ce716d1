"""The summary, the JSON and HTML reports, TensorBoard, progress, and `onnxfix compare`."""

import io
import json
import shlex
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, ROOT, normal, parse
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from onnxfix import apply_passes
from onnxfix._support import progress

HOSTILE = "[bold]\x1b[31m<script>alert(1)</script>'; $(touch x)\n"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += f" {data}"


def test_the_page_is_self_contained_and_complete(cli, tmp_path):
    assert cli(EXPORTS / "unit_opset9.onnx", "out.onnx", "--target", "tensorrt", "--report", "r.html")[0] == 0
    page = Page(tmp_path / "r.html")
    assert not {"script", "link", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 4
    assert all(
        part in page.text for part in ("Done, and checked", "input.1", "input_0", "reflect-pad", "0.0001", "Concat")
    )


def test_the_page_of_a_refusal_lists_the_blockers(cli, tmp_path):
    assert cli(EXPORTS / "if_loop_opset17.onnx", "out.onnx", "--target", "tvm", "--report", "r.html")[0] == 1
    assert all(part in Page(tmp_path / "r.html").text for part in ("Refused", "Remaining blockers", "/Loop"))


def keys(value):
    if isinstance(value, list):
        return {key for item in value for key in keys(item)}
    return set(value) if isinstance(value, dict) else set()


def test_json_on_stdout_and_in_a_file_keep_the_fields_of_version_1(cli, tmp_path):
    printed = json.loads(
        cli(
            EXPORTS / "stereo_shape_int_torch13.onnx",
            "out.onnx",
            "--target",
            "tensorrt",
            "--json",
            "--report",
            "r.json",
        )[1]
    )
    assert printed == json.loads((tmp_path / "r.json").read_text())
    stored = json.loads((ROOT / "tests" / "data" / "released" / "first" / "report.json").read_text())
    assert printed["version"] == stored["version"] == 1
    assert stored.keys() <= printed.keys()
    for name in ("target", "before", "after", "passes", "check"):
        assert keys(stored[name]) <= keys(printed[name])


def test_the_trtexec_line_has_the_range_under_the_final_names():
    model = parse('g (float[n,3,w] "input.1") => (float[n,3,w] y) { y = Relu("input.1") }')
    report = apply_passes(model, "tensorrt", shape_range="input.1:1,3,8:4,3,64").report
    words = shlex.split(report["usage"], comments=True)
    assert {"--minShapes=input_0:1x3x8", "--maxShapes=input_0:4x3x64"} <= set(words)


def test_names_from_the_model_are_escaped_everywhere(cli, tmp_path):
    model = parse('g (float[n,4] x) => (float[n,6] y) { y = Pad<mode = "reflect">(x, pads) }', pads=[0, 1, 0, 1])
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = HOSTILE
    onnx.save(model, tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--target", "tensorrt", "--report", "r.html")
    assert code == 0 and "\x1b" not in said and "[bold]\\x1b[31m" in said
    assert "script" not in Page(tmp_path / "r.html").tags
    words = shlex.split(said.split("Next:\n")[1], comments=True)
    assert len(words) == 7 and all(word.startswith("--") for word in words[1:])
    assert (
        "\x1b"
        not in cli("check", "in.onnx", "--target", "tensorrt:7.0")[1]
        + cli("in.onnx", "o.onnx", "--drop-output", "z", "--fix-shape", "z:1")[1]
    )


def test_tensorboard_reads_both_graphs(cli, tmp_path):
    assert cli(EXPORTS / "if_loop_opset17.onnx", "out.onnx", "--tensorboard", "runs")[0] == 0
    before, after = (EventAccumulator(str(tmp_path / "runs" / run)).Reload().Graph() for run in ("before", "after"))
    assert [node.op for node in before.node].count("Pad") == 2 and "Pad" not in {node.op for node in after.node}
    drawn = {node.name for node in after.node}
    assert len(drawn) == len(after.node)
    assert {source.split(":")[0] for node in after.node for source in node.input} <= drawn


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    with progress.shown_on(stream):
        apply_passes(EXPORTS / "unit_opset9.onnx")
    assert ("checking the whole model" in stream.getvalue()) == is_terminal == bool(stream.getvalue())


def chain(slope):
    return parse(
        f"g (float[n,4] x) => (float[n,4] a, float[n,4] y) {{ a = Sin(x)\n [act] b = LeakyRelu<alpha = {slope}>(a)\n y = Cos(b) }}"
    )


def test_compare_finds_the_first_tensor_that_differs(cli, tmp_path):
    onnx.save(chain(0.2), tmp_path / "a.onnx")
    onnx.save(chain(0.3), tmp_path / "b.onnx")
    code, said = cli("compare", "a.onnx", "b.onnx")
    assert (code, "first part at 'b', the result of LeakyRelu 'act'" in said) == (1, True)
    assert [row["same"] for row in json.loads(cli("compare", "a.onnx", "b.onnx", "--json")[1])["outputs"]] == [
        True,
        False,
    ]
    assert cli("compare", "a.onnx", "b.onnx", "--rtol", 0.5)[0] == 0
    np.save(tmp_path / "x.npy", np.abs(normal(2, 4)) / 3)
    assert cli("compare", "a.onnx", "b.onnx", "--input-data", "x.npy")[0] == 0


def test_compare_follows_renames_and_removed_outputs(cli):
    source = EXPORTS / "stereo_shape_int_torch110.onnx"
    cli(source, "out.onnx", "--target", "tensorrt:7.0")
    code, said = cli("compare", source, "out.onnx")
    assert (code, "143 / output_0" in said) == (0, True)
    code, said = cli("compare", source, EXPORTS / "resnet18.onnx")
    assert (code, "The inputs differ" in said) == (1, True)


def test_a_summary_of_fifty_caches_fits_on_one_screen():
    inputs = ", ".join(f"float[1,n] past_{i}" for i in range(50))
    outputs = ", ".join(f"float[1,n] present_{i}" for i in range(50))
    body = "".join(f"present_{i} = Neg(past_{i}) " for i in range(50))
    summary = str(apply_passes(parse(f"g ({inputs}) => ({outputs}) {{ {body} }}")))
    assert len(summary.splitlines()) < 24
    assert "and 49 more, to present_49" in summary
