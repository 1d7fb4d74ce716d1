"""Repaired models in the newest OpenCV. It runs behind its adapter, since some models crash it."""

import shlex

import building_blocks
import cv2
import numpy as np
import onnx
import pytest
import random_graphs
import run_examples
from exports import MANIFEST, inputs_for, right_answers, static_shapes
from helpers import EXPORTS, assert_close, assert_same, feed_for, normal, ops, parse, run
from rule_cases import build, declare_outputs, in_rule_opset, lowering_opset, operator_of

from onnxfix import UnsupportedError, apply_passes
from onnxfix._files.load import load
from onnxfix._graph import schemas
from onnxfix._graph.writing import write_model
from onnxfix._pipeline.options import Options
from onnxfix._rewrite.cases import Case
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import rules
from onnxfix._runtimes.runtime import connect
from onnxfix._targets import catalogue, examples

NEWEST = catalogue.resolve("opencv")
GENERIC = catalogue.resolve("generic")
FIRST_CASES = {
    rule.name: rule
    for rule in sorted(rules().lowerings, key=lambda rule: rule.priority)
    if rule.cases and isinstance(rule.cases[0], Case) and not rule.cases[0].declines
}
# Their cases have activations, and a random operator, that OpenCV lacks.
REFUSED_RULES = {"recurrent-by-direction", "seeded-draws"}


@pytest.fixture(scope="module")
def opencv():
    with connect(NEWEST, Options()) as runtime:

        def outputs(model, inputs):
            answer = runtime.run(load(model), [feed_for(model, inputs)])
            assert answer.symptom is None, answer.said
            return answer.results[0]

        yield outputs


@pytest.mark.parametrize("name", sorted(MANIFEST.keys() - {"if_loop_opset17.onnx"}))
def test_opencv_computes_the_repaired_export(name, opencv):
    result = apply_passes(EXPORTS / name, "opencv", fix_shape=static_shapes(name), no_verify=True)
    inputs, want = right_answers(name, result.report)
    is_half = name.startswith("fp16")  # Its output is float32, with float16's error.
    assert_close(opencv(result.model, inputs), [value.astype("float16") if is_half else value for value in want])


@pytest.mark.parametrize("name", FIRST_CASES)
def test_opencv_computes_what_a_rule_writes(name, opencv):
    rule = FIRST_CASES[name]
    case = rule.cases[0]
    original, (inputs, _) = build(operator_of(rule, case), case, lowering_opset(rule, case), symbolic=False)
    want = run(original, *inputs)
    declare_outputs(original, want)
    lowered = legalize(in_rule_opset(load(original)), Goal(schemas.RULE_OPSET, GENERIC, forced=rule)).model
    written = write_model(legalize(lowered, Goal(21, GENERIC)).model)
    if name in REFUSED_RULES:
        with pytest.raises(UnsupportedError):
            apply_passes(written, "opencv", no_verify=True)
        return
    result = apply_passes(written, "opencv", no_verify=True)
    kept = [port.name not in result.report["removed_outputs"] for port in original.graph.output]
    assert_close(opencv(result.model, inputs), [value for value, is_kept in zip(want, kept, strict=True) if is_kept])


@pytest.mark.long
def test_the_examples_fail_in_opencv():
    assert list(run_examples.contradictions("opencv")) == []


@pytest.mark.parametrize("fusion", [each for each in NEWEST.restrictions if "fed_by" in each.conditions])
def test_a_run_of_nodes_that_opencv_fuses_wrongly_is_broken_up(fusion, opencv):
    example = examples.build(fusion.example)
    inputs = list(example.inputs.values())
    repaired = apply_passes(example.model, "opencv", no_verify=True).model
    assert_close(opencv(repaired, inputs), run(example.model, *inputs))


@pytest.mark.long
def test_no_repaired_example_fails_in_opencv():
    assert list(run_examples.failed_repairs("opencv")) == []


def test_opencv_computes_repaired_random_graphs(opencv):
    texts = [random_graphs.example(random_graphs.steps_of(seed, 8)) for seed in range(30)]
    texts += [random_graphs.example(*building_blocks.graph_of(seed, 2)) for seed in range(10)]
    for example in map(examples.build, texts):
        inputs = list(example.inputs.values())
        repaired = apply_passes(example.model, "opencv", no_verify=True).model
        assert_close(opencv(repaired, inputs), run(example.model, *inputs))


@pytest.mark.parametrize(
    "body",
    [
        "a = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x)  y = Mul(x, a)",
        "a = Softplus(x)  t = Tanh(a)  y = Mul(x, t)",
        """m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean<axes = [-1]>(p)
        a = Add(v, two)  s = Sqrt(a)  d = Div(c, s)  u = Mul(d, row)  y = Add(u, row)""",
        """r = Reshape(x, groups)  n = InstanceNormalization(r, pair, pair)  t = Reshape(n, back)
        u = Mul(t, channels)  y = Add(u, channels)""",
    ],
)
def test_a_run_that_opencv_fuses_rightly_is_left_alone(body, opencv):
    weights = {"two": np.float32(2), "row": normal(5), "pair": np.ones(2, np.float32), "channels": normal(4, 1, 1)}
    weights |= {"groups": [1, 2, 30], "back": [1, 4, 3, 5]}
    model = parse(f"g (float[1,4,3,5] x) => (float[1,4,3,5] y) {{ {body} }}", opset=13, **weights)
    repaired = apply_passes(model, "opencv").model
    assert ops(repaired) == ops(model)
    assert_close(opencv(repaired, [normal(1, 4, 3, 5)]), run(model, normal(1, 4, 3, 5)))


def test_the_printed_usage_runs(cli):
    name = "classifier_argmax_opset18.onnx"
    code, said = cli(EXPORTS / name, "out.onnx", "--target", "opencv")
    usage = [line.removeprefix("  ") for line in said[said.index("  net = cv2") :].splitlines()[:4]]
    inputs = inputs_for(name)
    variables = {"cv2": cv2, **feed_for(onnx.load("out.onnx"), inputs)}
    exec("\n".join(usage), variables)
    assert code == 0
    assert_close(variables["outputs"], run(EXPORTS / name, *inputs))


def test_the_flags_for_static_sizes_can_be_pasted(cli):
    source = EXPORTS / "decoder_kv_opset23.onnx"
    code, said = cli(source, "out.onnx", "--target", "opencv:4.14")
    (command,) = (line for line in said.splitlines() if line.startswith("  onnxfix "))
    assert code == 1 and "--fix-shape" in command and "--cut" not in command
    assert cli(*shlex.split(command)[1:])[0] == 0


def test_a_release_without_top_k_offers_the_cut(cli):
    code, said = cli(EXPORTS / "yolo_head_opset17.onnx", "out.onnx", "--target", "opencv:4.6")
    (command,) = (line for line in said.splitlines() if line.startswith("  onnxfix "))
    assert code == 1 and "--cut" in command
    assert cli(*shlex.split(command)[1:])[0] == 0
    assert "TopK" not in ops(onnx.load("out.onnx"))


def test_each_reader_gets_its_own_constant_but_products_share_their_weights():
    body = "a = MatMul(x, w)  b = MatMul(a, w)  c = Add(b, bias)  y = Mul(c, bias)"
    model = parse(f"g (float[2,3] x) => (float[2,3] y) {{ {body} }}", opset=11, w=normal(3, 3), bias=normal(3))
    repaired = apply_passes(model, "opencv:4.8").model
    first, second, added, multiplied = (node.input[1] for node in repaired.graph.node)
    assert first == second and added != multiplied
    assert_same(model, repaired, normal(2, 3))


def test_an_unread_input_gets_a_reader():
    model = parse("g (float[2,3] x, float[2,3] spare) => (float[2,3] y) { y = Abs(x) }", opset=11)
    repaired = apply_passes(model, "opencv:4.14").model
    assert [list(node.input) for node in repaired.graph.node] == [["spare"], ["x"]]
    assert_same(model, repaired, normal(2, 3), np.zeros((2, 3), np.float32))
