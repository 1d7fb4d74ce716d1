"""The placement that a runtime reports: read from RKNN's log, and kept while its precision is measured."""

from dataclasses import replace

import numpy as np
from helpers import parse

from onnxfix import apply_passes
from onnxfix._runtimes import runtime
from onnxfix._runtimes.adapters import rknn
from onnxfix._runtimes.placed import Placed

LOG = """D RKNN: [05:58:15.058]                Network Layer Information Table
D RKNN: [05:58:15.058] ID   OpType          DataType Target InputShape     OutputShape  Cycles(DDR/NPU/Total) RW(KB) FullName
D RKNN: [05:58:15.058] 0    InputOperator   FLOAT16  CPU    \\             (1,4,8,8)    0/0/0      0   InputOperator:x
D RKNN: [05:58:15.058] 1    Relu            FLOAT16  NPU    (1,4,8,8)      (1,4,8,8)    0/0/0      1   Relu:/a/Relu
D RKNN: [05:58:15.058] 2    Sin             FLOAT16  CPU    (1,4,8,8)      (1,4,8,8)    0/0/0      1   Sin:/my sine#1
D RKNN: [05:58:15.058] 3    Reshape         FLOAT16  CPU    (1,4,8,8),(2)  (4,64)       0/0/0      1   Reshape:y-rs
D RKNN: [05:58:15.058] 4    Transpose       FLOAT16  CPU    (4,64)         (64,4)       0/0/0      1
D RKNN: [05:58:15.058]                Feature Tensor Information Table
D RKNN: [05:58:15.058] 2   Sin    a    CPU   NC1HWC2      (1,4,8,8)
"""


def test_rknns_log_names_the_layers_on_the_cpu():
    assert [(node.name, node.op) for node in rknn.placement_in(LOG).on_cpu] == [("/my sine", "Sin"), ("", "Transpose")]
    assert rknn.placement_in("I rknn building done.") is None


def test_measuring_the_precision_does_not_replace_the_models_placement(monkeypatch, tmp_path):
    real = runtime.Runtime.run

    def in_float16(self, model, feeds, saved=()):
        results = real(self, model, feeds, saved).results
        self.placement = Placed({node: "" for node in model.graph.nodes if node.op == "Erf"}, [], 1)
        rounded = [[np.float32(np.float16(value)) for value in values] for values in results]
        return replace(runtime.Answer(None), results=rounded, placement=self.placement)

    monkeypatch.setattr(runtime.Runtime, "run", in_float16)
    (tmp_path / "npu.toml").write_text('runtime = "onnxruntime"\naccelerator = "NPU"')
    model = parse("g (float[4,8] x) => (float[4,8] y) { y = Erf(x) }")
    report = apply_passes(model, tmp_path / "npu.toml", confirm=True).report
    assert "in float16" in report["confirmation"]["text"]
    assert [each["operator"] for each in report["placement"]["nodes"]] == ["Erf"]
