"""Operators that onnxruntime cannot run on a CPU. Their references are judged by the same function in other operators."""

import pytest
from helpers import assert_close, normal, ops, parse, run

import onnxfix
from onnxfix._evaluate.documented.stages import documented_operators
from onnxfix._evaluate.evaluator import CannotRun, Evaluator
from onnxfix._files.load import load
from onnxfix._rewrite.cases import GraphCase
from onnxfix._rewrite.registry import rules
from onnxfix._targets import examples

MS = ', "com.microsoft": 1'
CASES = [
    pytest.param(case, id=f"{rule.name}-{number}")
    for rule in rules().lowerings
    for number, case in enumerate(rule.cases)
    if isinstance(case, GraphCase) and case.means and "com.microsoft" in case.text
]


@pytest.mark.parametrize("case", CASES)
def test_a_reference_computes_what_the_operator_means(case):
    example = examples.build(case.text)
    model = load(example.model)
    assert documented_operators(model)
    assert_close(Evaluator(model).run(example.inputs), run(examples.build(case.means).model, *example.inputs.values()))


def test_the_check_runs_the_nodes_around_one_and_names_the_reference():
    text = "g (float[n,3,8] x) => (float[n,3,8] y) {{ a = com.microsoft.FastGelu(x)  s = {}(a, b, x)  y = Mul(s, a) }}"
    model, meant = (parse(text.format(op), domains=MS, b=normal(8)) for op in ("com.microsoft.BiasAdd", "Sum"))
    result = onnxfix.apply_passes(model, "tensorrt", no_confirm=True)
    assert "BiasAdd" not in ops(result.model)
    assert_close(run(result.model, normal(2, 3, 8)), run(meant, normal(2, 3, 8)))
    assert result.report["check"]["verdict"] == "passed"
    assert "onnxfix's reference for BiasAdd (written from the documentation)" in result.report["check"]["evaluators"]


def test_one_inside_a_subgraph_cannot_be_run():
    text = """g (bool c, float[1,3,8] x) => (float[1,3,8] y) { y = If(c) <
        then_branch = t () => (float[1,3,8] a) { a = com.microsoft.BiasAdd(x, b, x) },
        else_branch = e () => (float[1,3,8] n) { n = Neg(x) }> }"""
    with pytest.raises(CannotRun, match="BiasAdd inside a subgraph"):
        Evaluator(load(parse(text, domains=MS, b=normal(8)))).run({"c": True, "x": normal(1, 3, 8)})
