"""Confirming in classic TensorRT, against a stand-in that holds the adapter to the rules that NVIDIA documents."""

import ctypes
import sys

import numpy as np
import onnx
import pytest
import tensorrt_stand_in
from helpers import assert_close, normal, parse, run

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
