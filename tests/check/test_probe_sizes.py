"""What the probes of sizes may cost."""

from helpers import parse

from onnxfix import apply_passes
from onnxfix._evaluate.evaluator import Evaluator


def test_no_probe_fills_a_tensor_with_the_product_of_two_long_sizes(monkeypatch):
    real = Evaluator.run

    def run(self, feed):
        results = real(self, feed)
        assert max(result.size for result in results) < 1 << 24
        return results

    monkeypatch.setattr(Evaluator, "run", run)
    text = """g (float[n] x) => (bool[?] y) {
        s = Shape(x)  count = Mul(s, s)  all = Identity(count)
        y = ConstantOfShape<value = bool[1] {0}>(all) }"""
    assert apply_passes(parse(text), passes=["identity"]).report["check"]["verdict"] == "passed"
