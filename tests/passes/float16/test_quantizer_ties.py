"""Quantizers on a target that computes in float16, where some values tip to the next step in every run."""

import pytest
from exports import static_shapes
from helpers import EXPORTS

from onnxfix import UnsupportedError, apply_passes


def test_a_model_that_magnifies_single_steps_needs_a_wider_tolerance():
    name = "qdq_int8_opset17.onnx"
    options = {"fix_shape": static_shapes(name), "no_confirm": True}
    with pytest.raises(UnsupportedError, match=r"next\s+step[^$]*--rtol"):
        apply_passes(EXPORTS / name, "qnn", **options)
    assert apply_passes(EXPORTS / name, "qnn", rtol=0.1, **options).report["float16"]["hazards"] == []
