"""Inputs that only one branch reads, in NVIDIA's real builder."""

import judge
from helpers import assert_same, dims, normal, parse

from onnxfix import apply_passes

MERGED = """g (float[batch,frames] hidden, float[batch,frames] cache, bool[1] has_cache) => (float[batch,?] y) {
    y = If(has_cache) <
        then_branch = later () => (float[batch,?] kept) { kept = Neg(cache) },
        else_branch = first () => (float[batch,?] made) { made = Relu(hidden) }>
}"""


def test_the_first_call_of_a_merged_decoder_may_pass_an_empty_cache():
    model = parse(MERGED)
    first_call = normal(2, 5), normal(2, 0), [False]
    assert "frames" in judge.isolated(lambda: judge.rtx_refusal(model, first_call))
    result = apply_passes(model, "tensorrt:rtx", no_confirm=True).model
    assert judge.isolated(lambda: judge.rtx_refusal(result, first_call) or "built") == "built"
    assert [dims(info)[0] for info in result.graph.input[:2]] == ["batch", "batch"]
    assert_same(model, result, *first_call)
