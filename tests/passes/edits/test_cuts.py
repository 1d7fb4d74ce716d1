"""--cut-at, --start-at, --cut-blockers and --rest."""

import textwrap

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import EXPORTS, assert_close, dims, entry, names, normal, ops, parse, run

from onnxfix import InputError, UnsupportedError, VerificationError, apply_passes
from onnxfix._pipeline import rest as rest_module

NET = """g (float[n,4] x, float[1] gain) => (float[n,4] y) {
    "/first/MatMul_output_0" = MatMul(x, w1)
    hidden = Relu("/first/MatMul_output_0")
    [second] wide = MatMul(hidden, w2)
    joined = Add(wide, hidden)
    y = Mul(joined, gain)
}"""
DETECTOR = """g (float[1,6,5] "input.1", float[1] scale) => (float[1,6,5] raw, float[?,4] found) {
    raw = Sigmoid("input.1")
    boxes, best = Split<axis = 2>(raw, parts)
    scores = Transpose<perm = [0,2,1]>(best)
    picked = NonMaxSuppression(boxes, scores, most, overlap)
    rows = Gather<axis = 1>(picked, two)
    flat = Reshape(boxes, table)
    kept = Gather(flat, rows)
    found = Mul(kept, scale)
}"""


def net():
    return parse(NET, w1=normal(4, 4), w2=normal(4, 4, seed=1))


def detector():
    return parse(DETECTOR, 13, 7, parts=[4, 1], most=[3], overlap=[0.5], two=2, table=[6, 4])


def in_a_row(first, second, *arrays):
    first, second = (onnx.load(each) if not isinstance(each, onnx.ModelProto) else each for each in (first, second))
    values = dict(zip(names(first.graph.input), arrays, strict=True))
    values.update(zip(names(first.graph.output), run(first, *arrays), strict=True))
    return run(second, *(values[name] for name in names(second.graph.input)))


def test_the_ends_keep_the_given_names_and_order_and_get_types_and_shapes():
    result = apply_passes(net(), cut_at=["hidden", "/first/MatMul_output_0"])
    graph, x = result.model.graph, normal(3, 4)
    assert names(graph.output) == ["hidden", "/first/MatMul_output_0"]
    assert [dims(info) for info in graph.output] == [["n", 4], ["n", 4]]
    assert (names(graph.initializer), names(graph.input)) == (["w1"], ["x"])
    assert_close(run(result.model, x), [np.maximum(x @ normal(4, 4), 0), x @ normal(4, 4)])
    assert entry(result, "cut")["check"]["verdict"] == "passed"
    onnx.checker.check_model(result.model, full_check=True)


def test_a_new_start_replaces_the_inputs_that_only_led_to_it():
    result, hidden = apply_passes(net(), start_at="hidden"), normal(2, 4)
    assert names(result.model.graph.input) == ["hidden", "gain"]
    assert names(result.model.graph.initializer) == ["w2"]
    assert_close(run(result.model, hidden, [2]), [(hidden @ normal(4, 4, seed=1) + hidden) * 2])


def test_a_start_that_a_skip_connection_bypasses_says_so():
    result = apply_passes(net(), start_at="wide", cut_at="joined")
    assert names(result.model.graph.input) == ["wide", "x"]
    assert "still needs the input 'x'" in result.report["warnings"][0]


def test_a_start_needs_neither_a_static_shape_from_before_it_nor_the_other_result_of_its_node():
    text = """g (float[2,4] x) => (float[2,4] y) { s = Shape(x)\n a, b = Split<axis = 1>(x)\n c = Concat<axis = 0>(a, b)
        y = Reshape(c, s) }"""
    assert names(apply_passes(parse(text), start_at="c").model.graph.input) == ["c"]
    half, x, a = apply_passes(parse(text), start_at="a").model, normal(2, 4), normal(2, 2, seed=1)
    assert_close(run(half, a, x), [np.concatenate([a, x[:, 2:]]).reshape(2, 4)])


def test_indices_as_a_start_are_checked_with_the_values_that_they_had():
    result = apply_passes(detector(), start_at=["rows", "flat"], cut_at="kept")
    assert (entry(result, "cut")["check"]["verdict"], result.report["check"]["verdict"]) == ("passed", "passed")


def test_input_data_may_be_for_the_old_inputs_or_the_new():
    for data in ({"x": normal(7, 4), "gain": np.ones(1)}, {"hidden": normal(7, 4)}):
        report = apply_passes(net(), start_at="hidden", input_data=data).report
        assert report["checked_shapes"][0]["hidden"] == [7, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cut_at": "hiden"}, "nearest names are 'hidden'"),
        ({"start_at": "MatMul"}, "'/first/MatMul_output_0'"),
        ({"cut_at": "second"}, "is a node. Its result is 'wide'"),
        ({"cut_at": "w1"}, "a constant"),
        ({"start_at": "joined", "cut_at": "hidden"}, "none of the outputs is computed from it"),
        ({"start_at": "y"}, "No output comes after"),
        ({"rest": "rest.onnx"}, "needs --cut-at"),
        ({"cut_at": "hidden", "keep_io": True}, "--keep-io forbids"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        apply_passes(net(), **options)


def test_a_tensor_inside_a_subgraph_points_to_its_node():
    source = onnx.load(EXPORTS / "if_loop_opset17.onnx")
    loop = next(node for node in source.graph.node if node.op_type == "Loop")
    with pytest.raises(InputError, match="inside Loop"):
        apply_passes(source, cut_at=loop.attribute[0].g.node[-2].output[0])


def test_behind_an_operator_without_inference_a_run_gives_the_type_and_rank():
    text = "g (float[2,3] x) => (float[2,2] y) { m = com.microsoft.FusedMatMul<transB = 1>(x, x)\n y = Relu(m) }"
    (output,) = apply_passes(parse(text, domains=', "com.microsoft": 1'), cut_at="m").model.graph.output
    assert (output.type.tensor_type.elem_type, len(dims(output))) == (onnx.TensorProto.FLOAT, 2)


def test_a_plugin_can_be_cut_off():
    text = "g (float[2] x) => (float[2] y) { h = HardSwish(x)\n y = acme.Decode(h) }"
    result = apply_passes(parse(text, domains=', "acme": 1'), "tensorrt:8.0", cut_blockers=True)
    assert (names(result.model.graph.output), result.report["check"]["verdict"]) == (["h"], "passed")
    assert [each.domain for each in result.model.opset_import] == [""]


def test_blockers_are_cut_off_and_the_rest_finishes_the_work(cli, tmp_path):
    onnx.save(detector(), tmp_path / "in.onnx")
    (tmp_path / "t.toml").write_text('[[restrictions]]\nops = "NonMaxSuppression"\nwhy = "lacks it"\nrewrite = false')
    code, said = cli("in.onnx", "out.onnx", "--target", "t.toml", "--cut-blockers", "--rest", "rest.onnx")
    assert (code, "the two in a row" in said, "Unchecked" in said) == (0, True, False)
    first = onnx.load(tmp_path / "out.onnx")
    assert names(first.graph.output) == ["raw", "boxes", "scores", "flat"]
    assert names(first.graph.input) == ["input_0", "scale"]
    assert "Sigmoid" not in ops(onnx.load(tmp_path / "rest.onnx"))
    arrays = normal(1, 6, 5, seed=3), np.float32([2])
    assert_close(in_a_row(first, tmp_path / "rest.onnx", *arrays), run(detector(), *arrays))


def for_each_class(front):
    steps = (
        f"s{c} = Gather<axis = 1>(scores, c{c})  g{c} = Greater(s{c}, least)  n{c} = NonZero(g{c})" for c in range(6)
    )
    joined = ", ".join(f"n{c}" for c in range(6))
    text = f"g (float[9,6] x) => (int64[1,?] y) {{ {front} {' '.join(steps)}  y = Concat<axis = 1>({joined}) }}"
    return parse(text, 13, 7, least=0.1, w=normal(6, 6), **{f"c{c}": c for c in range(6)})


@pytest.mark.parametrize("front", ["scores = Softmax(x)", "a = Relu(x)  b = MatMul(a, w)  scores = Softmax(b)"])
def test_a_cut_moves_back_to_hand_over_few_tensors(front, tmp_path):
    model = for_each_class(front)
    result = apply_passes(model, "jetpack:4.6", cut_blockers=True, rest=tmp_path / "rest.onnx")
    assert names(result.model.graph.output) == ["scores"]
    assert_close(in_a_row(result.model, tmp_path / "rest.onnx", normal(9, 6)), run(model, normal(9, 6)))


def test_a_refusal_has_few_notes():
    with pytest.raises(UnsupportedError, match="warnings have 3 more") as refusal:
        apply_passes(for_each_class("scores = Softmax(x)"), "jetpack:4.6")
    assert sum("NonZero" in warning for warning in refusal.value.report["warnings"]) == 6


def test_the_summary_has_lines_that_run_the_rest(cli):
    model = for_each_class("scores = Softmax(x)")
    onnx.save(model, "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--cut-at", "scores", "--rest", "it's.onnx")
    scope = {"onnxruntime": onnxruntime, "values": {"scores": run("out.onnx", normal(9, 6))[0]}}
    exec(textwrap.dedent(said.partition("Then, for the rest:\n")[2]), scope)
    assert code == 0
    assert_close(scope["outputs"], run(model, normal(9, 6)))


def test_the_ends_get_the_sizes_that_only_folding_shows(tmp_path):
    text = """g (float[3,4] x) => (float[?,?] y) {
        halves = Floor(wanted)  grid = Reshape(halves, square)  turned = Transpose(grid)  flat = Reshape(turned, row)
        bent = Erf(flat)  up = Ceil(bent)  pads = Cast<to = 7>(up)  padded = Pad(x, pads)  y = Neg(padded) }"""
    model = parse(text, wanted=[0.0, 1.5, 0.0, 1.5], square=[2, 2], row=[4])
    result = apply_passes(model, cut_at=["padded"], rest=tmp_path / "rest.onnx")
    assert dims(result.model.graph.output[0]) == dims(onnx.load(tmp_path / "rest.onnx").graph.input[0]) == [4, 5]


def test_a_refusal_with_many_causes_fits_one_screen(tmp_path):
    operators = "Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Neg Relu Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
    steps = " ".join(f"t{index + 1} = {op}(t{index})" for index, op in enumerate(operators.split()))
    (tmp_path / "t.toml").write_text(f'[[restrictions]]\nops = "{operators}"\nwhy = "no"\nrewrite = false')
    with pytest.raises(UnsupportedError, match=r"And 1 Sin, .* 1 Tanh") as refusal:
        apply_passes(parse(f"g (float[2] t0) => (float[2] t20) {{ {steps} }}"), tmp_path / "t.toml")
    assert len(str(refusal.value).splitlines()) <= 35
    assert len(refusal.value.report["blockers"]) == 20


def test_the_rest_follows_new_names_and_types_and_recomputes_what_the_cut_left_out(tmp_path):
    text = "g (double[3] x) => (double[3] y) { a = Neg(x)\n b = Abs(a)\n y = Add(a, b) }"
    result = apply_passes(parse(text), "tensorrt:7.0", cut_at="b", rename="b=a", rest=tmp_path / "rest.onnx")
    assert result.report["rest"]["check"]["verdict"] == "passed"
    assert any("also needs 'a'" in warning for warning in result.report["warnings"])
    x = np.array([-1.0, 2, -3])
    assert_close(in_a_row(result.model, tmp_path / "rest.onnx", x), [np.abs(x) - x])


def test_without_blockers_nothing_is_cut_and_the_rest_hands_on(tmp_path):
    result = apply_passes(net(), cut_blockers=True, rest=tmp_path / "rest.onnx")
    arrays = normal(2, 4), np.float32([3])
    assert_close(in_a_row(result.model, tmp_path / "rest.onnx", *arrays), run(net(), *arrays))


def test_a_tensor_without_elements_is_no_output(tmp_path):
    text = """g (float[2,3] x) => (float[2,3] y) { h = Relu(x)\n none = Slice(h, three, three, one)
        d = acme.Decode(h)\n y = Concat<axis = 1>(d, none) }"""
    source = parse(text, domains=', "acme": 1', three=[3], one=[1])
    result = apply_passes(source, "tensorrt", cut_blockers=True, rest=tmp_path / "rest.onnx")
    assert names(result.model.graph.output) == ["h"]
    assert any("rest will not load" in warning and "Decode" in warning for warning in result.report["warnings"])


def test_a_blocker_at_the_start_stays_a_refusal():
    with pytest.raises(UnsupportedError, match="Decode"):
        source = parse("g (float[2] x) => (float[2] y) { h = acme.Decode(x)\n y = Neg(h) }", domains=', "acme": 1')
        apply_passes(source, "tensorrt", cut_blockers=True)


def test_a_wrong_rest_writes_neither_file(cli, tmp_path, monkeypatch):
    real = rest_module.trial

    def with_a_fault(original, target):
        original.model = original.model.with_graph(
            original.model.graph.with_nodes(
                [
                    rest_module.replace(node, op="Sub") if node.op == "Add" else node
                    for node in original.model.graph.nodes
                ]
            )
        )
        return real(original, target)

    monkeypatch.setattr(rest_module, "trial", with_a_fault)
    onnx.save(net(), tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--cut-at", "hidden", "--rest", "rest.onnx")
    assert (code, "in a row differ" in said) == (VerificationError.exit_code, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


@pytest.mark.parametrize("path", ["in.onnx", "out.onnx"])
def test_the_rest_overwrites_neither_model(path, cli, tmp_path):
    onnx.save(net(), tmp_path / "in.onnx")
    assert cli("in.onnx", "out.onnx", "--cut-at", "hidden", "--rest", path)[0] == 2
    assert onnx.load(tmp_path / "in.onnx") == net()


def test_a_batch_is_freed_once_the_cut_has_removed_what_mixes_it():
    result = apply_passes(detector(), cut_at=["boxes", "scores"], dynamic_batch=True)
    assert [dims(info) for info in result.model.graph.output] == [["batch", 6, 4], ["batch", 1, 6]]


def test_a_new_input_can_be_given_another_batch():
    source = parse("g (float[1,2,3] x) => (float[1,6] y) { h = Relu(x)\n y = Reshape(h, s) }", s=[1, 6])
    result, h = apply_passes(source, start_at="h", fix_shape="h:4,2,3").model, normal(4, 2, 3)
    assert_close(run(result, h), [h.reshape(4, 6)])


def test_a_constant_output_does_not_stand_in_the_way_of_a_cut(tmp_path):
    text = "g (float[3] x) => (int64 width, float[3] y) { h = Relu(x)\n y = Sin(h) }"
    (tmp_path / "t.toml").write_text('[[restrictions]]\nops = "Sin"\nwhy = "lacks it"\nrewrite = false')
    result = apply_passes(parse(text, width=3), tmp_path / "t.toml", cut_blockers=True, rest=tmp_path / "rest.onnx")
    assert (names(result.model.graph.output), result.report["removed_outputs"]) == (["h"], {"width": 3})
    x = normal(3)
    assert_close(in_a_row(result.model, tmp_path / "rest.onnx", x), [np.array(3), np.sin(np.maximum(x, 0))])
