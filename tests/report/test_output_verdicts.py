"""The report has a verdict for each output."""

import numpy as np
from helpers import normal, parse

from onnxfix import apply_passes


def test_each_output_has_its_verdict():
    def rounded_anew(graph):
        graph.nodes[1].inputs[1].values = graph.nodes[1].inputs[1].values * np.float32(1 + 1e-6)

    text = """g (float[1,8192,16] x) => (float[1,8192,8] logits, int64[1,8192] mask) {
        n = LayerNormalization(x, gain)\n logits = MatMul(n, w)\n mask = ArgMax<axis = 2, keepdims = 0>(logits) }"""
    model = parse(text, gain=1 + normal(16) / 10, w=normal(16, 1) + 1e-5 * normal(16, 8, seed=1))
    check = apply_passes(model, passes=[rounded_anew]).report["check"]
    logits, mask = check["outputs"]
    assert (check["verdict"], logits["name"], logits["reason"], mask["verdict"]) == ("passed", "logits", None, "passed")
    assert "near tie" in mask["reason"] and 0 < mask["changed_share"] < 0.1
