"""The numeric check: wrong passes are caught and named, and right ones go through."""

import os
import signal

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
from helpers import EXPORTS, assert_same, entry, names, normal, ops, parse, run
from small_net import HEADS, net

from onnxfix import InputError, UnsupportedError, VerificationError, apply_passes
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._rewrite.registry import Rule, rules


def find(graph, op):
    for node in graph.nodes:
        if node.op == op:
            return node
        for body in node.attrs.values():
            if isinstance(body, gs.Graph) and (inner := find(body, op)):
                return inner
    return None


def reflect_to_edge(graph):
    find(graph, "Pad").attrs["mode"] = "edge"


def other_softmax_axis(graph):
    find(graph, "Softmax").attrs["axis"] = 2


def slope_off_by_a_tenth(graph):
    find(graph, "LeakyRelu").attrs["alpha"] = 0.22


def one_weight_changed(graph):
    find(graph, "Conv").inputs[1].values[0, 0, 0, 0] += 0.05


def leaky_relu_as_prelu(graph):
    node = find(graph, "LeakyRelu")
    node.op, node.attrs = "PRelu", {}
    node.inputs.append(gs.Constant("slope", np.array([0.2], np.float32)))


def softmax_spelled_out(graph):
    node = find(graph, "Softmax")
    (top,) = graph.layer(op="ReduceMax", inputs=[node.inputs[0]], outputs=["top"], attrs={"axes": [1]})
    (shifted,) = graph.layer(op="Sub", inputs=[node.inputs[0], top], outputs=["shifted"])
    (powers,) = graph.layer(op="Exp", inputs=[shifted], outputs=["powers"])
    (total,) = graph.layer(op="ReduceSum", inputs=[powers, np.array([1])], outputs=["total"])
    node.op, node.attrs, node.inputs = "Div", {}, [powers, total]


def scale_moved_between_nodes(graph):
    """The tensor between the two nodes changes, and what leaves them does not."""
    find(graph, "Conv").inputs[1].values *= 2
    node = find(graph, "LeakyRelu")
    (node.inputs[0],) = graph.layer(op="Mul", inputs=[node.inputs[0], np.array(0.5, np.float32)], outputs=["half"])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("wrong", [reflect_to_edge, other_softmax_axis, slope_off_by_a_tenth, one_weight_changed])
def test_a_wrong_pass_is_caught_and_named(wrong, head):
    with pytest.raises(VerificationError, match=wrong.__name__):
        apply_passes(net(head), passes=[wrong])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("right", [leaky_relu_as_prelu, softmax_spelled_out, scale_moved_between_nodes])
def test_a_right_pass_goes_through(right, head):
    result = apply_passes(net(head), passes=["reflect-pad", right])
    assert entry(result, right.__name__)["check"]["verdict"] == "passed"
    assert_same(net(head), result.model, normal(2, 3, 5, 6))


def test_a_tolerance_that_the_user_sets_counts():
    apply_passes(net(), passes=[slope_off_by_a_tenth], rtol=0.5)
    with pytest.raises(VerificationError):
        apply_passes(net(), passes=[softmax_spelled_out], rtol=0, atol=0)


@pytest.mark.parametrize(
    "control",
    [
        """y = If(never) <then_branch = t () => (float[2,3] a) { s = Sin(x)\n a = LeakyRelu<alpha = 0.2>(s) },
            else_branch = e () => (float[2,3] b) { b = Neg(x) }>""",
        """y = Loop(three, never, x) <body = l (int64 i, bool c, float[2,3] v) => (bool d, float[2,3] w) {
            d = Identity(c)\n w = LeakyRelu<alpha = 0.2>(v) }>""",
    ],
    ids=["if", "loop"],
)
def test_a_wrong_pass_is_caught_where_no_sample_goes(control):
    text = (
        f"g (float[2,3] x) => (float[2,3] y) {{ m = ReduceMax<keepdims = 0>(x)\n never = Greater(m, big)\n {control} }}"
    )
    model = parse(text, big=1e9, three=3)
    with pytest.raises(VerificationError, match="slope_off_by_a_tenth"):
        apply_passes(model, passes=[slope_off_by_a_tenth])
    assert (
        entry(apply_passes(model, passes=[leaky_relu_as_prelu]), "leaky_relu_as_prelu")["check"]["verdict"] == "passed"
    )


def test_probes_reach_values_that_unit_noise_does_not():
    def relu6_to_relu(graph):
        node = find(graph, "Clip")
        node.op, node.inputs = "Relu", node.inputs[:1]

    with pytest.raises(VerificationError, match="relu6_to_relu"):
        apply_passes(
            parse("g (float[2,8] x) => (float[2,8] y) { y = Clip(x, a, b) }", a=0.0, b=6.0), passes=[relu6_to_relu]
        )


def test_a_users_pass_keeps_what_graphsurgeon_drops_and_can_precede_the_pipeline():
    model = net()
    model.metadata_props.add(key="author", value="me")
    model.graph.node[1].doc_string = "first layer"
    result = apply_passes(model, "tensorrt", passes=[leaky_relu_as_prelu, "default"]).model
    assert {"PRelu", "Slice"} <= set(ops(result))
    assert result.metadata_props == model.metadata_props
    assert [node.doc_string for node in result.graph.node if node.op_type == "Conv"] == ["first layer"]


def test_a_users_pass_may_rename_the_interface():
    def rename(graph):
        graph.inputs[0].name, graph.outputs[0].name = "image", "scores"

    result = apply_passes(net(), passes=[rename])
    assert names(result.model.graph.input) + names(result.model.graph.output) == ["image", "scores"]
    assert result.report["check"]["verdict"] == "passed"


def test_a_users_pass_that_raises_or_breaks_the_graph_is_named():
    def raises(graph):
        raise KeyError("oops")

    def unplugs(graph):
        graph.nodes.remove(find(graph, "Conv"))

    with pytest.raises(InputError, match=r"raises raised KeyError\('oops'\)"):
        apply_passes(net(), passes=[raises])
    with pytest.raises(VerificationError, match="unplugs leaves an invalid model"):
        apply_passes(net(), passes=[unplugs])


@pytest.fixture
def wrong_hard_swish(monkeypatch):
    def almost(g, x: "Value"):  # noqa: F821
        return x * g.HardSigmoid(x)

    registry, real = rules(), rules().lowerings_for
    wrong = Rule("almost", ("HardSwish",), almost, (), ignores="*")
    monkeypatch.setattr(
        registry, "lowerings_for", lambda kind: [wrong] * (kind == "HardSwish") + real(kind), raising=False
    )
    return parse("g (float[2,8] x) => (float[2,8] y) { y = HardSwish(x) }")


def test_a_built_in_rule_that_fails_is_undone_and_the_next_is_tried(wrong_hard_swish):
    result = apply_passes(wrong_hard_swish, opset=13)
    assert "almost failed its check" in result.report["warnings"][0]
    assert_same(wrong_hard_swish, result.model, normal(2, 8))


def test_with_no_other_rule_the_node_is_a_blocker(wrong_hard_swish):
    with pytest.raises(UnsupportedError, match="almost was undone"):
        apply_passes(wrong_hard_swish, opset=13, skip="hard-swish")


def test_a_probe_that_kills_onnxruntime_is_one_that_it_does_not_take(monkeypatch):
    real_run = onnxruntime.InferenceSession.run

    def run(session, names, feed, *options):
        is_empty = any(value.shape[:1] == (0,) for value in feed.values())
        has_nan = any(np.isnan(value).any() for value in feed.values())
        if is_empty or (has_nan and b"PRelu" in session._model_bytes):
            os.kill(os.getpid(), signal.SIGKILL)
        return real_run(session, names, feed, *options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    assert (
        entry(apply_passes(net(), passes=[softmax_spelled_out]), "softmax_spelled_out")["check"]["verdict"] == "passed"
    )
    with pytest.raises(VerificationError, match="on NaN, the new nodes fail to run: onnxruntime was killed"):
        apply_passes(net(), passes=[leaky_relu_as_prelu])


QUANTIZED = """g (uint8[64,64] a, uint8[64,64] b) => (uint8[64,64] y) {
    y = QLinearMatMul(a, scale, zero, b, scale, zero, wide, zero) }"""


@pytest.mark.parametrize(("steps", "is_right"), [(1e-3, True), (0.5, False), (2, False)])
def test_a_quantized_operator_may_move_by_one_step_near_ties(steps, is_right):
    constants = {"scale": 0.125, "wide": 64.0, "zero": np.uint8(128)}
    spelled = """g (uint8[64,64] a, uint8[64,64] b) => (uint8[64,64] y) {
        x = DequantizeLinear(a, scale, zero)\n z = DequantizeLinear(b, scale, zero)
        product = MatMul(x, z)\n moved = Add(product, shift)\n y = QuantizeLinear(moved, wide, zero) }"""

    def in_floats(graph):
        return gs.import_onnx(parse(spelled, shift=64.0 * steps, **constants))

    if is_right:
        result = apply_passes(parse(QUANTIZED, **constants), passes=[in_floats])
        assert "within one quantization step" in str(result)
    else:
        with pytest.raises(VerificationError, match="in_floats"):
            apply_passes(parse(QUANTIZED, **constants), passes=[in_floats])


def test_random_operators_draw_the_same_on_both_sides():
    model = parse("g (float[2,8] x) => (float[2,8] y) { r = RandomNormalLike(x)\n y = HardSwish(r) }")
    assert apply_passes(model, opset=13).report["check"]["verdict"] == "passed"


def test_outputs_that_are_all_nan_pass_only_part_by_part():
    result = apply_passes(parse("g (float[2,8] x) => (float[2,8] y) { z = Sub(x, x)\n y = Div(z, z) }"))
    assert result.report["check"]["reason"] == "part by part, since the outputs were empty or all NaN"


def test_a_plugin_is_reported_and_the_rewrites_behind_it_are_still_checked():
    text = 'g (float[2,8] x) => (float[2,10] y) { p = acme.Warp(x)\n y = Pad<mode = "reflect">(p, pads) }'
    model = parse(text, domains=', "acme": 1', pads=[0, 1, 0, 1])
    model.graph.value_info.append(model.graph.input[0])
    model.graph.value_info[0].name = "p"
    with pytest.raises(UnsupportedError, match="--allow-op Warp"):
        apply_passes(model, "tensorrt")
    result = apply_passes(model, "tensorrt", allow_op="Warp")
    assert entry(result, "reflect-pad")["check"]["verdict"] == "passed"
    check = result.report["check"]
    assert (check["verdict"], check["reason"], check["error"]) == ("unchecked", "no evaluator has acme.Warp", None)


def test_no_verify_says_so():
    result = apply_passes(net(), no_verify=True)
    assert {each["check"]["verdict"] for each in result.report["passes"]} == {"unchecked"}
    assert "--no-verify" in str(result) and "passed" not in str(result)


def test_an_opset_that_onnxruntime_lacks_is_checked_in_the_reference():
    result = apply_passes(parse("g (float[2,8] x) => (float[2,8] y) { y = Expm1(x) }", 29, 14), opset=17)
    assert "the ONNX reference evaluator" in result.report["check"]["evaluators"]
    assert "reference evaluator" in " ".join(str(result).split())


def test_a_near_tie_in_top_k_does_not_fail_a_right_pass():
    def sigmoid_by_tanh(graph):
        node, half = find(graph, "Sigmoid"), np.array(0.5, np.float32)
        (y,) = graph.layer(op="Mul", inputs=[node.inputs[0], half], outputs=["a"])
        (y,) = graph.layer(op="Tanh", inputs=[y], outputs=["b"])
        (y,) = graph.layer(op="Mul", inputs=[y, half], outputs=["c"])
        node.op, node.inputs = "Add", [y, gs.Constant("half", half)]

    model = parse("g (float[1,8400] x) => (int64[1,300] i) { s = Sigmoid(x)\n v, i = TopK(s, k) }", k=[300])
    result = apply_passes(model, passes=[sigmoid_by_tanh], input_data={"x": normal(1, 8400) + 12})
    assert entry(result, "sigmoid_by_tanh")["check"]["verdict"] == "passed"
    assert "near tie" in result.report["check"]["reason"]


def test_the_saved_file_is_what_gets_checked(cli, monkeypatch, tmp_path):
    from onnxfix._files import save

    monkeypatch.setattr(save, "_chunks", lambda raw: [raw if isinstance(raw, bytes) else bytes(raw.length)])
    code, said = cli(EXPORTS / "resnet18.onnx", "out.onnx")
    assert (code, "whole model differs" in said, list(tmp_path.iterdir())) == (3, True, [])


@pytest.mark.parametrize(
    ("want", "got", "same"),
    [
        (np.ones((3, 1)), np.ones((3, 4)), False),
        (np.array([100000]), np.array([100050]), False),
        (np.float32([1e-9, 2e-9]), np.float32([1e-9, 2.1e-9]), False),
        (np.float32([-1e9, 1]), np.float32([-1e9, 1.4]), False),
        (np.float32([np.nan, 1]), np.float32([1, np.nan]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.float32([np.nan, 0, 1]), np.float32([np.nan, 1e-6, 1]), True),
        (np.float16([1, 2]), np.float16([1.002, 2]), True),
    ],
)
def test_the_comparison(want, got, same):
    assert Tolerance().compare(want, got).exceeded != same


def chaotic(path):
    """Each layer multiplies a rounding error by about 30."""
    layers = "".join(f"m{i} = Mul(t{i}, gain)\n t{i + 1} = Sin(m{i})\n" for i in range(3))
    text = f"g (float[80,80] x) => (float[80,80] t3) {{ h = Mul(x, w)\n t0 = Mish(h)\n {layers} }}"
    onnx.save(parse(text, 18, gain=30.0, w=normal(80, 80)), path)


def test_an_unstable_model_is_compared_part_by_part(cli, tmp_path, monkeypatch):
    from onnxfix._files import save

    def slightly_larger(graph):
        node = find(graph, "Mish")
        (node.inputs[0],) = graph.layer(
            op="Mul", inputs=[node.inputs[0], np.array(1 + 1e-5, np.float32)], outputs=["up"]
        )

    chaotic(tmp_path / "in.onnx")
    assert "part by part" in apply_passes(tmp_path / "in.onnx", passes=[slightly_larger]).report["check"]["reason"]
    monkeypatch.setattr(save, "_chunks", lambda raw: [raw if isinstance(raw, bytes) else bytes(raw.length)])
    assert cli("in.onnx", "out.onnx")[0] == 3


def test_graphsurgeons_own_folding_sees_the_weights():
    def fold(graph):
        graph.fold_constants(error_ok=False).cleanup()

    model = parse("g (float[2,80] x) => (float[2,80] y) { t = Transpose(w)\n y = MatMul(x, t) }", w=normal(80, 80))
    assert ops(apply_passes(model, passes=[fold]).model) == ["MatMul"]


def test_a_resize_to_computed_sizes_is_checked_in_its_own_region():
    text = """g (float[n,2,h,w] x, float[n,2,a,b] like) => (float[n,2,a,b] y) {
        sizes = Shape(like)
        y = Resize<mode = "linear">(x, "", "", sizes)
    }"""
    assert entry(apply_passes(parse(text, 19, 9), opset=11), "opset")["check"]["verdict"] == "passed"


def test_a_length_that_only_the_rewrite_makes_known_is_no_difference():
    model = parse(
        """g (int64[2] x) => (int64[?,1] y) {
            count = CastLike(one, x)
            rows = Range(zero, count, one)
            y = Reshape(rows, column)
        }""",
        20,
        9,
        zero=np.int64(0),
        one=np.int64(1),
        column=np.array([-1, 1]),
    )
    result = apply_passes(model, opset=13, skip=["fold"])
    assert_same(model, result.model, np.array([3, 4]))
    assert "undone" not in str(result)


def test_uint64_inputs_are_checked():
    model = parse("g (uint64[3] x, uint64[3] z) => (uint64[3] y) { y = Add(x, z) }")
    result = apply_passes(model, opset=11).model
    x, z = np.array([1, 2**40, 7], np.uint64), np.array([2, 1, 0], np.uint64)
    assert run(result, x, z)[0].tolist() == [3, 2**40 + 1, 7]
