"""The printed command or call is one that the target's release, or chip, takes."""

import shlex

import pytest
from helpers import parse

from onnxfix import InputError, apply_passes
from onnxfix._files.load import load
from onnxfix._targets import catalogue
from onnxfix._targets.use import Use

RELU = "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("7.0", "--explicitBatch --workspace=512 --fp16"),
        ("8.2", "--workspace=512 --noTF32 --fp16"),
        ("8.6", "--noTF32 --fp16"),
        ("11.1", "--noTF32"),
    ],
)
def test_trtexec_gets_only_the_flags_of_its_release(release, flags):
    usage = apply_passes(parse(RELU), f"tensorrt:{release}", fp16=True).report["usage"]
    assert shlex.split(usage, comments=True)[3:] == flags.split()
    assert ("--to-fp16" in usage) == (release == "11.1")


def test_the_command_for_several_releases_says_which_reject_it():
    assert "TensorRT 11 rejects" in apply_passes(parse(RELU), "tensorrt", fp16=True).report["usage"]


def test_only_results_that_are_floats_get_an_output_type():
    model = parse(
        """g (float[8] x) => (float[2] y) <int64[1] k = {2}> {
            [top] v, p = TopK(x, k)  [cast] i = Cast<to = 7>(v)  [add] j = Add(i, p)  [gather] y = Gather(x, j) }"""
    )
    target = catalogue.resolve("tensorrt:8.5")
    words = Use(fp16=True, kept=["top", "cast", "add", "gather"]).words(target, load(model), {})
    assert words[-2:] == [
        "--layerPrecisions=top:fp32,cast:fp32,gather:fp32",
        "--layerOutputTypes=top:fp32+int32,gather:fp32",
    ]
    assert Use(fp16=True, kept=["cast"]).words(target, load(model), {})[-1] == "--layerPrecisions=cast:fp32"


@pytest.mark.parametrize(("target", "chip"), [("rknn", "rk3588"), ("rknn:rk3566", "rk3566"), ("rknn:rv1106", "rv1106")])
def test_the_call_names_the_chip(target, chip):
    usage = apply_passes(parse(RELU), target, no_confirm=True).report["usage"]
    assert f"target_platform={chip!r}" in usage
    assert f"do_quantization={chip == 'rv1106'}" in usage


def test_an_unknown_chip_is_an_error():
    with pytest.raises(InputError, match="rknn:rk35"):
        apply_passes(parse(RELU), "rknn:rk3567")
