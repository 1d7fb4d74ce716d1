"""The exports in runtimes that live in other Pythons, with their outputs compared. `make test-runtimes` runs this."""

import os
from pathlib import Path

import pytest
import run_examples
from exports import MANIFEST, static_shapes
from helpers import EXPORTS, ops, parse

from onnxfix import UnsupportedError, apply_passes


def python_of(target):
    return Path(os.environ["RUNTIME_ENVS"]) / target.replace(":", "-") / "bin" / "python"


@pytest.mark.parametrize("target", ["onnxruntime:1.1", "onnxruntime:1.10"])
@pytest.mark.parametrize("name", MANIFEST)
def test_an_old_onnxruntime_computes_the_repaired_export(name, target):
    if name.startswith("qdq") and target == "onnxruntime:1.10" and "vnni" not in Path("/proc/cpuinfo").read_text():
        with pytest.raises(UnsupportedError, match="gives other outputs"):
            apply_passes(EXPORTS / name, target, runtime_python=python_of(target), no_retry=True)
        return
    confirmation = apply_passes(EXPORTS / name, target, runtime_python=python_of(target), no_retry=True).report[
        "confirmation"
    ]
    assert confirmation["compared"] and confirmation["runtime"].startswith(target.replace(":", " ") + ".")


NEAR_TIES = [name for name in MANIFEST if name.startswith("stereo")]
REFUSED = {
    "opencv:4.8": {"if_loop_opset17.onnx"},
    "opencv:4.14": {"if_loop_opset17.onnx"},
    "rknn": {"if_loop_opset17.onnx", "qdq_int8_opset17.onnx", "yolo_head_opset17.onnx", *NEAR_TIES},
}


@pytest.mark.parametrize("target", REFUSED)
@pytest.mark.parametrize("name", MANIFEST)
def test_a_runtime_with_static_sizes_computes_the_repaired_export(name, target):
    options = {"fix_shape": static_shapes(name), "runtime_python": python_of(target), "no_retry": True}
    if name in REFUSED[target]:
        with pytest.raises(UnsupportedError) as raised:
            apply_passes(EXPORTS / name, target, **options)
        assert raised.value.report["confirmation"] is None
    else:
        assert apply_passes(EXPORTS / name, target, **options).report["confirmation"]["compared"]


@pytest.mark.parametrize("target", ["opencv:4.6", *REFUSED])
def test_the_examples_of_the_restrictions_fail_until_they_are_repaired(target):
    assert list(run_examples.contradictions(target, python_of(target))) == []
    assert list(run_examples.failed_repairs(target, python_of(target))) == []


def test_what_rknn_simulates_and_cannot_lower_is_a_fault():
    model = parse("g (float[1,4,8,8] x) => (float[1,4,8,8] y) { y = Softsign(x) }")
    with pytest.raises(UnsupportedError, match=r"No\s+lowering\s+found"):
        apply_passes(model, "rknn", allow_op="Softsign", runtime_python=python_of("rknn"), no_retry=True)
    result = apply_passes(model, "rknn", runtime_python=python_of("rknn"), no_retry=True)
    assert "Softsign" not in ops(result.model) and "no board was run" in result.report["confirmation"]["text"]
