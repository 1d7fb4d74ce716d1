"""Every built-in restriction has an example that it matches, and that the real runtime gets wrong."""

import os
import re

import pytest
import run_examples
from helpers import assert_close, feed_for, run

from onnxfix import apply_passes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.reading import read_model
from onnxfix._pipeline.options import Options
from onnxfix._runtimes.runtime import connect
from onnxfix._targets import catalogue, conditions, examples, families
from onnxfix._targets.settings import restriction_of
from onnxfix._targets.subject import Subject

RELEASES = r"\d[\d.]*(-(\d[\d.]*)?)?(,\d[\d.]*(-(\d[\d.]*)?)?)*"
EVIDENCE = re.compile(rf"read|measured on (RTX|{RELEASES})")
FAMILIES = [family for family in families.all_families() if family.restrictions]
needs_old_onnxruntime = pytest.mark.skipif(
    not os.path.exists(os.environ.get("OLD_ORT_PYTHON", "")), reason="needs OLD_ORT_PYTHON"
)


def matches_its_example(row):
    stated = {key: value for key, value in row.items() if key != "releases"}
    restriction = restriction_of(stated, row["ops"].split())
    model = read_model(examples.build(restriction.example).model)
    nodes = [node for node in model.graph.all_nodes() if {node.kind, "*"} & set(restriction.ops)]
    return any(conditions.hold(Subject(node, facts_of(model), model.graph.index), restriction) for node in nodes)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_each_restriction_matches_its_example(family):
    assert [row["why"] for row in family.restrictions if "example" not in row or not matches_its_example(row)] == []


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_each_restriction_says_how_it_is_known(family):
    kinds = {kind for row in family.restrictions for kind in row.get("evidence", "").split(", ")}
    assert [kind for kind in kinds if not EVIDENCE.fullmatch(kind)] == []


def test_the_examples_fail_in_this_onnxruntime():
    assert list(run_examples.contradictions("onnxruntime")) == []


@needs_old_onnxruntime
def test_the_examples_fail_in_onnxruntime_1_1():
    assert list(run_examples.contradictions("onnxruntime:1.1", os.environ["OLD_ORT_PYTHON"])) == []


@pytest.mark.parametrize(("name", "module"), [("tvm", "tvm"), ("tensorrt:rtx", "tensorrt_rtx")])
def test_the_examples_fail_in_a_compiler(name, module):
    """Each is a compilation, so only those of one operator run here. tools/run_examples.py runs all."""
    pytest.importorskip(module)
    assert any("= TopK" in restriction.example for restriction in catalogue.resolve(name).restrictions)
    assert list(run_examples.contradictions(name, only="= TopK")) == []


def assert_right_after_repair(text, target, **where):
    example = examples.build(text)
    inputs = list(example.inputs.values())
    repaired = apply_passes(example.model, target).model
    with connect(catalogue.resolve(target), Options.parse(where)) as runtime:
        answer = runtime.run(read_model(repaired), [feed_for(repaired, inputs)])
    assert answer.symptom is None, answer.said
    assert_close(answer.results[0], run(example.model, *inputs))


@needs_old_onnxruntime
@pytest.mark.parametrize(
    "text",
    [
        'opset 13 (float[n1,2,3,4,n6] x) => (y) <float[5] s = {1,1,2,2,2}> { y = Resize<mode = "linear">(x, "", s) }',
        'opset 13 (float[1,2,6] x) => (y) <int64[3] s = {1,2,9}> { y = Resize<mode = "linear">(x, "", "", s) }',
        'opset 9 (float[1,2,3,4,6] x) => (y) <float[5] s = {1,1,2,2,2}> { y = Upsample<mode = "linear">(x, s) }',
    ],
)
def test_interpolation_along_one_or_three_axes_in_onnxruntime_1_1(text):
    assert_right_after_repair(text, "onnxruntime:1.1", runtime_python=os.environ["OLD_ORT_PYTHON"])


@pytest.mark.parametrize("scale", ["1,1,8", "3,1"])
def test_a_scale_that_is_broadcast_in_tvm(scale):
    pytest.importorskip("tvm")
    text = f"opset 23 (float[2,3,8] x) => (y) <float[{scale}] w> {{ y = RMSNormalization(x, w) }}"
    assert_right_after_repair(text, "tvm")


@pytest.mark.parametrize(("shape", "axis"), [("8", -1), ("3,8", 0), ("2,3,8", -3)])
def test_a_normalization_over_all_axes_in_tvm(shape, axis):
    pytest.importorskip("tvm")
    text = f"opset 23 (float[{shape}] x) => (y) <float[{shape}] w> {{ y = RMSNormalization<axis = {axis}>(x, w) }}"
    assert_right_after_repair(text, "tvm")


@needs_old_onnxruntime
def test_a_slice_of_a_named_size_in_onnxruntime_1_1():
    text = """opset 11 (float[a,b] x) => (float[a,b] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        f = Slice(x, zero, one, one)  n = Neg(f)  s = Add(x, n)  t = Abs(s)  u = Neg(t)  y = Abs(u) }"""
    assert_right_after_repair(text, "onnxruntime:1.1", runtime_python=os.environ["OLD_ORT_PYTHON"])
