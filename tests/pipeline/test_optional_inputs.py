"""Initializers that are listed as inputs, so that a caller may feed other values."""

import numpy as np
import onnxruntime
from helpers import names, normal, parse

from onnxfix import apply_passes


def test_an_output_that_follows_an_optional_input_stays():
    text = "g (float[2] x, int64[1] step) => (float[2] y, int64[1] next) { y = Neg(x)  next = Add(step, one) }"
    result = apply_passes(parse(text, step=[0], one=[1])).model
    assert names(result.graph.output) == ["y", "next"]
    session = onnxruntime.InferenceSession(result.SerializeToString())
    assert session.run(["next"], {"x": normal(2), "step": np.array([5])})[0] == 6
