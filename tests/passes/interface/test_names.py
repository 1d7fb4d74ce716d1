"""Stable names for inputs and outputs."""

import pytest
from helpers import assert_same, names, normal, parse

from onnxfix import InputError, apply_passes

NAMED = """g (float[2] "input.1", float[2] "past.0.key", float[2] "1", float[2] input_0)
    => (float[2] "135", float[2] logits, float[2] "onnx::Add_0") {
    output_0 = Add("input.1", "past.0.key")
    "135" = Mul(output_0, "1")
    logits = Sub("135", input_0)
    "onnx::Add_0" = Neg(logits)
}"""


def test_generated_names_go_by_position_without_collisions():
    result = apply_passes(parse(NAMED)).model
    assert names(result.graph.input) == ["input_0_1", "past.0.key", "input_2", "input_0"]
    assert names(result.graph.output) == ["output_0", "logits", "output_2"]
    assert_same(parse(NAMED), result, *(normal(2, seed=seed) for seed in range(4)))


def test_a_chosen_name_changes_only_if_the_target_cannot_bind_it():
    assert names(apply_passes(parse(NAMED), "tvm").model.graph.input)[1] == "past_0_key"


def test_rename_can_swap_and_keep_io_forbids_all():
    swapped = apply_passes(parse(NAMED), rename={"input_0": "past.0.key", "past.0.key": "input_0"}).model
    assert names(swapped.graph.input)[1::2] == ["input_0", "past.0.key"]
    assert apply_passes(parse(NAMED), keep_io=True).model.graph.input == parse(NAMED).graph.input
    with pytest.raises(InputError, match="two inputs or outputs"):
        apply_passes(parse(NAMED), rename="1=logits")
