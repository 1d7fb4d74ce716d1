"""No output replaces a file that the run uses, or one that the user did not name."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal, parse, run

from onnxfix import InputError, apply_passes

X = normal(2, 80)


def layer(seed):
    return parse("g (float[2,80] x) => (float[2,80] y) { a = MatMul(x, w)  y = Neg(a) }", w=normal(80, 80, seed=seed))


def save_external(seed, path):
    onnx.save(layer(seed), path, save_as_external_data=True, location=f"{path}.data")
    return path


def test_a_copy_of_an_earlier_result_keeps_its_weights(cli):
    for seed in range(3):
        assert cli(save_external(seed, f"epoch{seed}.onnx"), "out.onnx", "--no-verify")[0] == 0
        shutil.copy("out.onnx", f"copy{seed}.onnx")
    apply_passes(layer(3), no_verify=True).save("out.onnx")
    for seed in range(3):
        assert_close(run(Path(f"copy{seed}.onnx"), X), run(layer(seed), X))


def test_a_copy_whose_weights_are_gone_is_not_given_others(cli):
    Path(save_external(0, "out.onnx")).rename("best.onnx")
    Path("out.onnx.data").unlink()
    code, said = cli(save_external(1, "in.onnx"), "out.onnx", "--no-verify")
    (weights,) = Path().glob("out.onnx*.data")
    assert (code, weights.name != "out.onnx.data", weights.name in said) == (0, True, True)
    assert_close(run(Path("out.onnx"), X), run(layer(1), X))


def test_new_weights_get_the_permissions_of_out(cli):
    Path("out.onnx").touch(0o600)
    assert cli(save_external(0, "in.onnx"), "out.onnx", "--no-verify")[0] == 0
    assert [path.stat().st_mode & 0o777 for path in Path().glob("out.onnx*")] == [0o600, 0o600]


@pytest.fixture
def used(cli):
    save_external(0, "in.onnx")
    Path("base.toml").write_text('extends = "onnxruntime"')
    Path("npu.toml").write_text('extends = "base.toml"')
    Path("setup.cfg").write_text("[onnxfix]\nrtol = 0.01")
    Path("tool.sh").write_text("true")
    np.savez("data.npz", x=X)
    Path("link.json").symlink_to("data.npz")
    return contents()


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "words",
    [
        "in.onnx.data",
        "setup.cfg",
        "npu.toml --learn npu.toml",
        "npu.toml --target npu.toml",
        "base.toml --target npu.toml",
        "data.npz --input-data data.npz",
        "r.json --report r.json",
        "tool.sh --runtime-command=sh\ttool.sh",
        "out.onnx --report link.json --input-data data.npz",
        "out.onnx --cut-at a --rest in.onnx",
        "out.onnx --cut-at a --rest out.onnx",
        "out.onnx --cut-at a --rest npu.toml --target npu.toml",
        "out.onnx --cut-at a --rest data.npz --input-data data.npz",
        "rest.onnx.data --cut-at a --rest rest.onnx",
    ],
)
def test_a_clash_is_exit_2_and_changes_nothing(words, used, cli):
    code, said = cli("in.onnx", *words.split(" "))
    assert (code, "Choose another path" in said, contents()) == (2, True, used)


@pytest.mark.parametrize("path", ["in.onnx.data", "data.npz"])
def test_a_result_is_not_saved_over_what_it_was_made_from(path, used):
    with pytest.raises(InputError, match="this run uses"):
        apply_passes("in.onnx", input_data="data.npz", no_verify=True).save(path)
    assert contents() == used
