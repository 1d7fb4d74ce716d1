"""--value-range goes into the made-up inputs."""

import numpy as np
import pytest
from helpers import parse

from onnxfix import InputError, apply_passes
from onnxfix._files.load import load
from onnxfix._inputs.sampler import Sampler
from onnxfix._inputs.specification import InputSpec


def identity(kind):
    return parse(f"g ({kind}[4,8] x) => ({kind}[4,8] y) {{ y = Identity(x) }}")


@pytest.mark.parametrize(
    ("kind", "stated", "ends"),
    [
        ("float", (0, 255), (0, 255)),
        ("float16", (-1e9, 1), (-65504, 1)),
        ("int64", (-3, 2**62 + 1), (-3, 2**62 + 1)),
        ("uint8", (-5, 1000), (0, 255)),
        ("bool", (1, 1), (1, 1)),
    ],
)
def test_the_inputs_span_the_range(kind, stated, ends):
    (sample,) = Sampler(load(identity(kind)), InputSpec(values={"x": stated})).find(lambda feed: [], 0)
    assert (np.min(sample.feed["x"]).item(), np.max(sample.feed["x"]).item()) == ends


@pytest.mark.parametrize(("stated", "words"), [("z:0,1", "'z'"), ("x:0.2,0.8", "values from 0.2 to 0.8")])
def test_a_range_must_fit_an_input(stated, words):
    with pytest.raises(InputError, match=words):
        apply_passes(identity("int32"), value_range=[stated])
