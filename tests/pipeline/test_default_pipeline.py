"""What the default pipeline changes and what it leaves, and choosing its passes."""

import onnx
import pytest
from helpers import EXPORTS, dims, names, ops, parse

from onnxfix import apply_passes


def test_tensorrt_6_gets_every_weight_as_an_input():
    result = apply_passes(EXPORTS / "unit_opset9.onnx", "tensorrt:6.0").model
    assert result.ir_version == 3
    assert set(names(result.graph.input)) == {"input_0", *names(result.graph.initializer)}
    onnx.checker.check_model(result, full_check=True)


def test_nothing_else_changes():
    model = parse(
        'g (float[batch,5] x) => (float[?,?] y) { y = Pad<mode = "reflect">(x, pads) }', 19, 9, pads=[0, 1, 0, 1]
    )
    model.doc_string, model.model_version, model.graph.node[0].name = "about", 7, "border"
    model.graph.node[0].doc_string, model.graph.input[0].doc_string = "why", "image"
    model.metadata_props.add(key="licence", value="none")
    before = model.SerializeToString()
    result = apply_passes(model, "tensorrt").model
    assert model.SerializeToString() == before
    assert (result.doc_string, result.model_version, result.metadata_props) == ("about", 7, model.metadata_props)
    assert (dims(result.graph.input[0]), result.graph.input[0].doc_string) == (["batch", 5], "image")
    assert (result.graph.node[-1].name, result.graph.node[-1].doc_string) == ("border", "why")


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt:7.0", "tvm"])
@pytest.mark.parametrize("name", ["unit_opset11", "decoder_kv_opset23", "stereo_tensor_int_dynamo", "qdq_int8_opset17"])
def test_the_same_bytes_every_time_and_a_second_run_changes_nothing(name, target, tmp_path):
    for source, out in ((EXPORTS / f"{name}.onnx", "a"), (EXPORTS / f"{name}.onnx", "b"), (tmp_path / "a", "c")):
        apply_passes(source, target, no_verify=True).save(tmp_path / out)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == (tmp_path / "c").read_bytes()


def test_passes_and_skip_choose():
    model = parse('g (float[4] "1") => (float[6] y) { y = Pad<mode = "reflect">("1", pads) }', pads=[1, 1])
    only_pad = apply_passes(model, "tensorrt:8.6", passes=["reflect-pad"]).model
    assert ("Pad" in ops(only_pad), names(only_pad.graph.input)) == (False, ["1"])
    skipped = apply_passes(model, skip="reflect-pad").model
    assert (ops(skipped), names(skipped.graph.input)) == (["Pad"], ["input_0"])


def test_fix_shape_reaches_the_other_inputs_and_the_outputs():
    model = parse("g (float[n,3] a, float[n,3] b) => (float[n,3] y) { y = Add(a, b) }")
    result = apply_passes(model, fix_shape="a:5,3").model
    assert [dims(info) for info in (*result.graph.input, *result.graph.output)] == [[5, 3]] * 3
