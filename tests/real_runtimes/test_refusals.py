"""The count of needless refusals, and models that were refused although their runtimes get them right."""

import judge
import numpy as np
import pytest
import refusals
import run_examples
from helpers import assert_close, feed_for, ops, parse, run

from onnxfix import apply_passes
from onnxfix._files.load import load
from onnxfix._targets import examples


@pytest.mark.parametrize(("stand_in", "state"), [("y = Relu(x)", "needless"), ("y = Abs(x)", "refused")])
def test_a_runtime_that_is_right_by_luck_makes_no_refusal_needless(stand_in, state):
    text = "g (float[3] x, bool flip) => (float[3] y) {{ n = Neg(x)  w = Where(flip, n, x)  {} }}"
    model, runtime = (parse(text.format(body.replace("x", "w"))) for body in ("y = Relu(x)", stand_in))
    inputs = [np.float32([1, 2, 3]), np.array(False)]

    def objection(fed, want):
        return judge.difference(judge.run(runtime, fed), want)

    assert objection(inputs, run(model, *inputs)) is None
    assert refusals.verdict("", model, inputs, run(model, *inputs), objection)[0] == state


RUN_UNCHANGED = {
    "openvino": [
        """opset 8 (float[1,2] s, float[1,3,2] x) => (float[1,2] y) { y = Scan<num_scan_inputs = 1,
        body = b (float[2] a, float[2] r) => (float[2] c) { c = Add(a, r) }>("", s, x) }""",
        "opset 11 (float[6] x = {2,1,1,3,4,3}) => (y, i, v) { y, i, v = Unique<sorted = 0>(x) }",
        "opset 17 (float[1,2,n8,n7] x) => (y) { y = MaxPool<kernel_shape = [3,3], strides = [2,2], ceil_mode = 1>(x) }",
    ],
    "opencv": ["opset 26 (float[n3,4] x) => (y) { y = BitCast<to = 6>(x) }"],
}


@pytest.mark.parametrize("target", RUN_UNCHANGED)
def test_what_a_runtime_gets_right_is_left_alone(target):
    with run_examples.judge_for(target) as judged:
        for example in map(examples.build, RUN_UNCHANGED[target]):
            inputs = list(example.inputs.values())
            repaired = apply_passes(example.model, target, no_verify=True, no_confirm=True).model
            answer = judged.runtime.run(load(repaired), [feed_for(repaired, inputs)])
            assert ops(repaired) == ops(example.model)
            assert_close(answer.results[0], run(example.model, *inputs))


def test_an_output_that_is_widened_need_not_overflow():
    model = parse("g (float[4] x) => (float16[4] y) { y = Cast<to = 10>(x) }", opset=21)
    x = np.float32([0.5, -2, 3, 1024])
    repaired = apply_passes(model, "opencv:4.14", no_confirm=True).model
    assert_close(run(repaired, x), [run(model, x)[0].astype(np.float32)])
