"""Confirming in classic TensorRT, against a stand-in that holds the adapter to the rules that NVIDIA documents."""

import ctypes
import json
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorrt_stand_in
from helpers import ROOT, assert_close, normal, parse, run

from onnxfix import InputError, apply_passes
from onnxfix._runtimes.adapters import tensorrt as adapter
from onnxfix._runtimes.protocol import Output, Request

TEXT = """g (float[n,6] x, int64[2] sizes) => (float[?,?] y, int64[2] shape, int64[2,?] where) {
    y = Reshape(x, sizes)  shape = Shape(y)  r = Relu(x)  where = NonZero(r) }"""
DYNAMIC = "g (float[n,6] x) => (float[n,6] y) { a = Mul(x, x)  y = Tanh(a) }"
MODULE = """import ctypes, sys, tensorrt_stand_in
driver, load = tensorrt_stand_in.Driver(), ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **more: driver if name == "libcuda.so.1" else load(name, *rest, **more)
sys.modules[__name__] = tensorrt_stand_in.module({release}, driver, {log!r})
"""


@pytest.mark.parametrize("release", [(7, 1), (8, 2), (8, 4), (8, 6), (10, 3), (11, 0)], ids=str)
def test_an_engine_runs_on_two_feeds(release, tmp_path, monkeypatch):
    model, driver = parse(TEXT), tensorrt_stand_in.Driver()
    if release < (8, 5):  # No size may depend on the data.
        del model.graph.output[2]
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_stand_in.module(release, driver, "builds.log"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    feeds = [{"x": normal(2, 6), "sizes": np.array([3, 4])}, {"x": normal(5, 6), "sizes": np.array([15, 2])}]
    outputs = [Output(info.name, None) for info in model.graph.output]
    results = adapter.run(Request(str(tmp_path / "model.onnx"), feeds, outputs, True, {"words": [], "ranges": {}}))
    for feed, got in zip(feeds, results, strict=True):
        assert_close(got, run(model, *feed.values()))


@pytest.fixture
def on_board(tmp_path):
    """Repairs with another Python that has this release. Gives the report, its command and the settings of each build."""

    def repair(release, model, target, **options):
        log = tmp_path / "builds.log"
        (tmp_path / "tensorrt.py").write_text(MODULE.format(release=release, log=str(log)))
        path = shlex.quote(f"{tmp_path}:{Path(tensorrt_stand_in.__file__).parent}:{ROOT / 'tools'}")
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH={path}:$PYTHONPATH exec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)
        report = apply_passes(model, target, runtime_python=python, no_retry=True, **options).report
        assert report["confirmation"]["ran"]
        return report, shlex.split(report["usage"], comments=True), list(map(json.loads, log.read_text().splitlines()))

    return repair


def test_the_release_of_a_board_is_found_and_the_printed_engine_is_built(on_board):
    ranges = {"x": ((1, 6), (64, 6))}
    report, words, builds = on_board((8, 2), parse(DYNAMIC), "tensorrt", shape_range=ranges)
    assert report["target"]["name"] == "tensorrt:8.2"
    assert {"--workspace=512", "--noTF32", "--minShapes=x:1x6", "--optShapes=x:64x6"} <= set(words)
    profile = {"x": [[1, 6], [64, 6], [64, 6]]}
    assert builds == [{"flags": [], "workspace": 512, "shapes": profile, "pinned": [], "typed": False}]


def test_a_wrong_jetpack_gets_the_right_one_named(on_board):
    with pytest.raises(InputError, match=r"tensorrt:8\.2 or jetpack:4\.6\.1"):
        on_board((8, 2), parse(DYNAMIC), "jetpack:4.6")


def test_the_kept_layers_are_pinned_in_the_confirmed_engine(on_board):
    model = parse("g (float[4,6] x) => (float[4,6] y) <float k = {3000}> { a = Mul(x, k)  y = Sin(a) }")
    report, words, builds = on_board((8, 5), model, "jetpack:5.1", fp16=True, input_data={"x": normal(4, 6)})
    kept = report["float16"]["kept_in_float32"]
    assert words[0] == "/usr/src/tensorrt/bin/trtexec"
    assert kept and f"--layerPrecisions={','.join(f'{name}:fp32' for name in kept)}" in words
    assert builds[0]["flags"] == ["FP16", "OBEY_PRECISION_CONSTRAINTS"]
    assert sorted(builds[0]["pinned"]) == sorted(kept)
    assert report["confirmation"]["error"] < 1e-2


def test_a_file_with_float16_is_built_strongly_typed_by_tensorrt_10(on_board):
    _, words, builds = on_board((10, 3), parse(DYNAMIC), "tensorrt:10.3", to_fp16=True)
    assert "--stronglyTyped" in words and "--fp16" not in words
    assert builds[0]["typed"]
