"""--fix-value."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, entry, names, normal, ops, parse, run

from onnxfix import InputError, UnsupportedError, apply_passes


def merged_decoder():
    """As Optimum writes it: the branches reuse the names of the If's results."""
    return parse("""g (float[batch, 3, 8] x, float[batch, 4, 8] cache, bool[1] use_cache) => (float[batch, n, 8] y) {
        y = If (use_cache) <
            then_branch = step () => (float[batch, total, 8] y) { y = Concat <axis = 1> (cache, x) },
            else_branch = prompt () => (float[batch, new, 8] y) { y = Relu (x) }> }""")


def scaled():
    return parse("g (float[n, 3] x, float[3] scales) => (float[n, 3] y) { y = Mul (x, scales) }")


@pytest.mark.parametrize(("value", "inputs"), [("false", ["x"]), ("true", ["x", "cache"]), (True, ["x", "cache"])])
def test_a_switch_gives_the_model_of_one_branch(value, inputs):
    source, arrays = merged_decoder(), [normal(2, 3, 8), normal(2, 4, 8, seed=1)]
    result = apply_passes(source, target="jetpack:5.1", fix_value={"use_cache": value})
    assert names(result.model.graph.input) == inputs
    assert "If" not in ops(result.model)
    assert_close(run(result.model, *arrays[: len(inputs)]), run(source, *arrays, np.array([value != "false"])))
    assert entry(result, "fix-value")["check"]["verdict"] == "passed"


def test_a_merged_decoder_is_the_baseline_of_its_own_repair():
    assert entry(apply_passes(merged_decoder()), "repair")["check"]["verdict"] == "passed"


def test_a_refusal_that_a_value_cures_names_it():
    with pytest.raises(UnsupportedError, match="--fix-value use_cache=false, and then true"):
        apply_passes(merged_decoder(), target="jetpack:5.1")


def test_the_advice_takes_a_rate_from_the_comparison():
    source = parse(
        """g (float[4] x, int64 sr) => (float[m] y) { wide = Equal (sr, rate)
        y = If (wide) <then_branch = a () => (float[k] p) { p = Concat <axis = 0> (x, x) },
                       else_branch = b () => (float[n] q) { q = Neg (x) }> }""",
        rate=16000,
    )
    with pytest.raises(UnsupportedError, match="--fix-value sr=16000"):
        apply_passes(source, target="jetpack:5.1")


@pytest.mark.parametrize(
    ("value", "meant"),
    [("0.667,1,0.8", [0.667, 1, 0.8]), ("2", [2, 2, 2]), ([1, 2, 3], [1, 2, 3]), ("s.npy", [4, 5, 6])],
)
def test_a_value_takes_the_type_and_shape_of_its_input(value, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("s.npy", np.array([4, 5, 6]))
    result = apply_passes(scaled(), fix_value={"scales": value}).model
    onnx.checker.check_model(result, full_check=True)
    assert_close(run(result, normal(2, 3)), run(scaled(), normal(2, 3), np.float32(meant)))


@pytest.mark.parametrize(
    ("source", "entry_", "message"),
    [
        (scaled, "scale=1", "scales"),
        (scaled, "scales", "an input's name and a value"),
        (scaled, "scales=1,2", r"the shape \[2\]"),
        (scaled, "scales=loud", "takes true, false, numbers"),
        (scaled, "scales=1e60", "cannot hold"),
        (scaled, "scales=absent.npy", "does not exist"),
        (merged_decoder, "use_cache=2", "cannot hold"),
    ],
)
def test_a_wrong_value_is_a_clear_error(source, entry_, message):
    with pytest.raises(InputError, match=message):
        apply_passes(source(), fix_value=entry_)
