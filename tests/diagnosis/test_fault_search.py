"""--confirm, --learn and shrink against a runtime with planted faults, whose error message says nothing."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass

import faulty_runtime
import numpy as np
import onnx
import pytest
from helpers import ROOT, assert_close, feed_for, nodes, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes

SHAPE = "float[2,4,6,6]"


@pytest.fixture(scope="module")
def command():
    """Gives the --runtime-command that has these faults."""
    with tempfile.TemporaryDirectory() as folder:  # The path of a socket must be short.
        address = f"{folder}/socket"
        words = [sys.executable, ROOT / "tests" / "support" / "faulty_runtime.py", address]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout.readline() == "ready\n"
            client = [sys.executable, "-IS", str(ROOT / "tests" / "support" / "faulty_client.py"), address]
            yield lambda *faults: shlex.join([*client, ",".join(faults)])
            server.kill()


@dataclass
class Planted:
    # Nodes from IN to OUT, both of SHAPE. Names that begin with T are made unique.
    text: str
    # The operators that shrink must find, and the start of the cure.
    culprits: str
    cure: str


LOOP = """OUT = Loop<body = body (int64 Ti, bool Tgo, float[2,4,6,6] Ts) => (bool Tnext, float[2,4,6,6] Tt) {
    Tnext = Identity(Tgo)  Ta = Neg(Ts)  Tb = Abs(Ta)  Tt = Tanh(Tb) }>(three, yes, IN)"""
BRANCH = """Tm = ReduceMean<keepdims = 0>(IN)  Tc = Less(Tm, thousand)  OUT = If<
    then_branch = t () => (float[2,4,6,6] Tu) { Ta = Sub(IN, half)  Tb = Elu(Ta)  Tu = Tanh(Tb) },
    else_branch = e () => (float[2,4,6,6] Tv) { Tv = Neg(IN) }>(Tc)"""
PLANTED = {
    "no-hardswish": Planted("OUT = HardSwish(IN)", "HardSwish", "hard-swish"),
    "no-reflect": Planted(
        'Tp = Pad<mode = "reflect">(IN, pads)  Tq = Pad(Tp, pads)  OUT = AveragePool<kernel_shape = [5, 5]>(Tq)',
        "Pad",
        "reflect-pad",
    ),
    "crashes-on-softplus": Planted("OUT = Softplus(IN)", "Softplus", "softplus"),
    "hangs-on-softsign": Planted("OUT = Softsign(IN)", "Softsign", "softsign"),
    "wrong-leaky-relu": Planted("Ta = Neg(IN)  OUT = LeakyRelu<alpha = 0.2>(Ta)", "LeakyRelu", "leaky-relu"),
    "needs-kernel-shape": Planted("OUT = Conv<pads = [1, 1, 1, 1]>(IN, kernel)", "Conv", "conv-with-kernel-shape"),
    "negative-axis": Planted(
        "Ta, Tb = Split<axis = 3>(IN)  OUT = Concat<axis = -1>(Tb, Ta)", "Concat", "positive-axes"
    ),
    "negative-index": Planted("OUT = Gather<axis = 1>(IN, backwards)", "Gather", "positive-axes"),
    "unequal-ranks": Planted("OUT = Div(IN, row)", "Div", "equal-ranks"),
    "rank-five": Planted(
        "Ta = Reshape(IN, five)  Tb = Softmax<axis = 4>(Ta)  OUT = Reshape(Tb, four)", "Softmax", "lower-rank"
    ),
    "new-sqrt": Planted("Ta = Exp(IN)  OUT = Sqrt(Ta)", "Sqrt", ""),
    "elu-in-if": Planted(BRANCH, "Elu", "elu"),
    "abs-in-loop": Planted(LOOP, "Abs", "abs"),
    "fused-pair": Planted("Ta = Sin(IN)  OUT = Cos(Ta)", "Sin Cos", "lower-rank"),
    "fused-triple": Planted(
        "Ta = Atan(IN)  Tb = Floor(Ta)  Tc = Sinh(Tb)  OUT = Add(Tc, IN)", "Atan Floor Sinh", "lower-rank"
    ),
}
CONSTANTS = {
    "half": 0.5,
    "thousand": 1000.0,
    "three": 3,
    "yes": True,
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "kernel": normal(4, 4, 3, 3) / 6,
    "backwards": [-1, -2, -3, -4],
    "row": [1.0, 2, 3, 4, 5, 6],
    "five": [2, 2, 2, 6, 6],
    "four": [2, 4, 6, 6],
}
HARMLESS = "Ta = Tanh(IN)  Tb = Mul(Ta, row)  Tc = Relu(Tb)  Td = Add(Tc, IN)  OUT = Tanh(Td)"


def chained(*texts, shape=SHAPE, opset=17, ir=8, **constants):
    """The pieces in a row, with harmless nodes around each. Each node is named after its operator and piece."""
    pieces = [piece for text in texts for piece in (HARMLESS, text)] + [HARMLESS]
    lines = []
    for index, piece in enumerate(pieces):
        words = piece.replace("IN", f"x{index}").replace("OUT", f"x{index + 1}")
        lines.append(re.sub(r"\bT([a-z]{1,4})\b(?![(<])", rf"t{index}_\1", words))
    text = f"g ({shape} x0) => ({shape} x{len(pieces)}) {{ {' '.join(lines)} }}"
    model = parse(text, opset, ir, **{name: value for name, value in (CONSTANTS | constants).items() if name in text})
    for node in nodes(model):
        node.name = f"{node.op_type.lower()}_of_{node.output[0]}"
    return model


def in_runtime(faults, model, tmp_path, *arrays):
    """The planted runtime's outputs. It raises where the runtime fails."""
    onnx.save(model, tmp_path / "judged.onnx")
    np.savez(tmp_path / "in.npz", *feed_for(model, arrays).values())
    faulty_runtime.run(",".join(faults), tmp_path / "judged.onnx", tmp_path / "in.npz", tmp_path / "out.npz")
    return list(np.load(tmp_path / "out.npz").values())


def assert_cured(faults, model, repaired, tmp_path, x=None):
    x = normal(2, 4, 6, 6, seed=7) if x is None else x
    with pytest.raises((faulty_runtime.Failure, AssertionError)):
        assert_close(in_runtime(faults, model, tmp_path, x), run(model, x))
    assert_close(in_runtime(faults, repaired, tmp_path, x), run(model, x))


def limit_for(*faults):
    return 3 if "hangs-on-softsign" in faults else None


@pytest.mark.parametrize("name", PLANTED)
def test_a_fault_is_cured_and_learned(name, command, tmp_path):
    model, learned = chained(PLANTED[name].text), tmp_path / "learned.toml"
    result = apply_passes(
        model, "onnxruntime", runtime_command=command(name), learn=learned, time_limit=limit_for(name)
    )
    assert_cured([name], model, result.model, tmp_path)
    fault = next(each for each in result.report["confirmation"]["faults"] if each["nodes"])
    assert [node.split("_")[0] for node in fault["nodes"]] == PLANTED[name].culprits.lower().split()
    assert fault["cure"].startswith(PLANTED[name].cure)
    assert fault["cure"] in " ".join(str(result).split())
    assert apply_passes(model, learned).model == result.model


@pytest.mark.parametrize("name", PLANTED)
def test_shrink_finds_the_nodes(name, command, cli, tmp_path):
    onnx.save(chained(PLANTED[name].text), tmp_path / "in.onnx")
    limit = ["--time-limit", limit_for(name)] if limit_for(name) else []
    code, said = cli("shrink", "in.onnx", "small.onnx", "--runtime-command", command(name), "--json", *limit)
    report = json.loads(said)
    assert (code, [node["operator"] for node in report["nodes"]]) == (0, PLANTED[name].culprits.split())
    small = onnx.load(tmp_path / "small.onnx")
    onnx.checker.check_model(small, full_check=True)
    shell = {"If", "Loop", "Cast", "Identity"} if "-in-" in name else set()
    assert set(ops(small)) - shell == set(PLANTED[name].culprits.split())
    arrays = dict(np.load(tmp_path / "small.npz"))
    inputs, want = ([value for key, value in arrays.items() if key.startswith(side)] for side in ("in:", "out:"))
    assert_close(run(small, *inputs), want)
    with pytest.raises((faulty_runtime.Failure, AssertionError)):
        assert_close(in_runtime([name], small, tmp_path, *inputs), want)


def test_all_faults_together(command, tmp_path):
    faults = [*PLANTED, "opset-ceiling", "ir-ceiling"]
    model = chained(*(each.text for each in PLANTED.values()))
    # A wrong number would fade away along so many Tanh nodes, so the end of each piece is an output too.
    ends = [f"x{2 * index + 2}" for index in range(len(PLANTED))]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(end, 1, [2, 4, 6, 6]) for end in ends)
    result = apply_passes(
        model, "onnxruntime", runtime_command=command(*faults), time_limit=3, learn=tmp_path / "t.toml"
    )
    assert_cured(faults, model, result.model, tmp_path)
    assert apply_passes(model, tmp_path / "t.toml").model == result.model
    found = {fault["operator"] for fault in result.report["confirmation"]["faults"]}
    assert found >= {each.culprits.split()[-1] for each in PLANTED.values()} - {"HardSwish"}  # Opset 12 has none.


@pytest.mark.parametrize("count", range(3))
def test_each_barrier_breaks_a_fused_pair(count, command, tmp_path):
    barriers = ["unfuse", "unfuse-by-product", "unfuse-by-maximum"]
    model = chained(PLANTED["fused-pair"].text)
    result = apply_passes(model, runtime_command=command("fused-pair"), skip=["lower-rank", *barriers[:count]])
    assert [fault["cure"] for fault in result.report["confirmation"]["faults"]] == [barriers[count]]
    assert_cured(["fused-pair"], model, result.model, tmp_path)


def with_output(model, node, kind, **constants):
    """The model with one more output, `extra`."""
    more = parse(f"g ({SHAPE} x0) => ({kind} extra) {{ {node} }}", **constants).graph
    model.graph.node.extend(more.node)
    model.graph.initializer.extend(more.initializer)
    model.graph.output.extend(more.output)
    return model


def with_doubles():
    return chained("Ta = Cast<to = 11>(IN)  Tb = Mul(Ta, Ta)  OUT = Cast<to = 1>(Tb)")


OF_THE_FILE = {
    "opset-ceiling": (chained, "opsets above 14"),
    "ir-ceiling": (chained, "IR versions above 7"),
    "external-weights": (
        lambda: chained("Ta = MatMul(IN, wide)  OUT = MatMul(Ta, tall)", wide=normal(6, 800), tall=normal(800, 6) / 70),
        "external weights",
    ),
    "constant-output": (lambda: with_output(chained(), "", "float[2]", extra=[1.0, 2]), "constant outputs"),
    "int64-output": (lambda: with_output(chained(), "extra = ArgMax<axis = 1>(x0)", "int64[2,1,6,6]"), "int64 outputs"),
    "no-float64": (with_doubles, "float64 tensors"),
}


@pytest.mark.parametrize("name", OF_THE_FILE)
def test_a_fault_of_the_file_is_cured_and_shrunk(name, command, cli, tmp_path):
    make, what = OF_THE_FILE[name]
    model, x = make(), normal(2, 4, 6, 6)
    onnx.save(make(), tmp_path / "in.onnx", save_as_external_data=name == "external-weights")
    keep = ["--keep-output", "extra"] if name == "constant-output" else []
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", command(name), "--learn", "t.toml", *keep)
    assert (code, f"refuses {what}" in " ".join(said.split())) == (0, True), said
    np.savez("x.npz", x)
    faulty_runtime.run(name, "out.onnx", "x.npz", "y.npz")
    assert_close(list(np.load("y.npz").values()), run(model, x))
    assert cli("in.onnx", "again.onnx", "--target", "t.toml", *keep)[0] == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "out.onnx").read_bytes()
    code, said = cli("shrink", "in.onnx", "small.onnx", "--runtime-command", command(name))
    assert code == 0 and len(ops(onnx.load("small.onnx"))) <= 2
    np.savez("x.npz", *(value for key, value in np.load("small.npz").items() if key.startswith("in:")))
    with pytest.raises(faulty_runtime.Failure):
        faulty_runtime.run(name, "small.onnx", "x.npz", "y.npz")


DET = "Ta = Det(IN)  Tb = Unsqueeze(Ta, ends)  Tc = Tanh(Tb)  OUT = Add(IN, Tc)"


@pytest.mark.parametrize("name", ["no-det", "wrong-det"])
def test_what_has_no_cure_is_refused_by_name_with_the_other_faults(name, command, cli, tmp_path):
    onnx.save(chained(DET, PLANTED["wrong-leaky-relu"].text, ends=[2, 3]), tmp_path / "in.onnx")
    flags = ["--runtime-command", command(name, "wrong-leaky-relu"), "--report", "r.json", "--learn", "t.toml"]
    code, said = cli("in.onnx", "out.onnx", *flags)
    assert (code, "det_of_t1_a" in said, (tmp_path / "out.onnx").exists()) == (1, True, False)
    report = json.loads((tmp_path / "r.json").read_text())
    assert [blocker["node"] for blocker in report["blockers"]] == ["det_of_t1_a"]
    assert {fault["operator"]: fault["cure"] for fault in report["confirmation"]["faults"]} == {
        "Det": None,
        "LeakyRelu": "leaky-relu",
    }
    assert cli("in.onnx", "out.onnx", "--target", "t.toml")[0] == 1


def test_a_fault_with_dynamic_sizes_is_cured(command, tmp_path):
    model = chained("OUT = Selu(IN)", shape="float[n,4,6,6]")
    result = apply_passes(model, runtime_command=command("dynamic-selu"), learn=tmp_path / "t.toml")
    assert_cured(["dynamic-selu"], model, result.model, tmp_path)
    assert "Selu" in ops(apply_passes(chained("OUT = Selu(IN)"), tmp_path / "t.toml").model)


def test_a_fault_that_only_static_sizes_cure_gives_the_flag(command, cli, tmp_path):
    onnx.save(chained(DET, shape="float[n,4,6,6]", ends=[2, 3]), tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", command("dynamic-det"))
    flag = re.search(r"--fix-shape \S+\d", said).group().split()
    assert (code, cli("in.onnx", "out.onnx", "--runtime-command", command("dynamic-det"), *flag)[0]) == (1, 0)


def test_no_retry_tries_once_and_writes_nothing(command, cli, tmp_path):
    onnx.save(chained(PLANTED["wrong-leaky-relu"].text), tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", command("wrong-leaky-relu"), "--no-retry")
    assert (code, "gives other outputs" in " ".join(said.split()), (tmp_path / "out.onnx").exists()) == (1, True, False)


RANKED = "g (float[8,400] x) => (float[8,5] y, int64[8,1] best) {{ a = {0}  v, i = TopK(a, five)  y = GatherElements<axis = 1>(x, i)  best = ArgMax<axis = 1>(a) }}"


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("float16", chained(*(PLANTED[each].text for each in ("needs-kernel-shape", "no-hardswish", "unequal-ranks")))),
        ("float16", parse(RANKED.format("Sigmoid(b)").replace("a = ", "b = Mul(x, two)  a = "), five=[5], two=3.0)),
        ("last-of-ties", parse(RANKED.format("Clip(x, low, high)"), five=[5], low=0.0, high=1.0)),
    ],
    ids=["float16", "near ties in float16", "equal values"],
)
def test_rounding_sets_off_no_rewrite(name, model, command):
    result = apply_passes(model, "onnxruntime", runtime_command=command(name))
    assert (result.report["confirmation"]["faults"], ops(result.model)) == ([], ops(model))
    assert result.report["confirmation"]["error"] != 0


def test_a_fault_is_found_in_a_runtime_that_rounds(command, tmp_path):
    model = chained(PLANTED["wrong-leaky-relu"].text)
    confirmation = apply_passes(model, runtime_command=command("wrong-leaky-relu", "float16")).report["confirmation"]
    assert [fault["operator"] for fault in confirmation["faults"]] == ["LeakyRelu"]
    assert "in float16" in confirmation["text"]


def test_a_tipped_tie_hides_no_fault_behind_it(command):
    text = RANKED.format("Sigmoid(b)").replace("a = ", "b = Mul(x, two)  a = ").replace("y = Gather", "z = Gather")
    model = parse(text.replace("best =", "s = Sub(z, two)  y = LeakyRelu<alpha = 0.1>(s)  best ="), five=[5], two=3.0)
    result = apply_passes(model, runtime_command=command("wrong-leaky-relu", "float16"))
    assert [fault["operator"] for fault in result.report["confirmation"]["faults"]] == ["LeakyRelu"]


def test_a_small_error_that_is_no_rounding_is_not_excused(command):
    with pytest.raises(UnsupportedError, match="gives other outputs"):
        apply_passes(chained(), runtime_command=command("slightly-off"))


@pytest.mark.parametrize("name", ["wrong-leaky-relu", "fused-triple"])
def test_one_fault_in_a_thousand_nodes_takes_at_most_25_runs(name, command):
    rng = np.random.default_rng(0)
    gains = {f"gain{index}x": float(rng.uniform(0.99, 1.01)) for index in range(1000)}
    steps = [f"s{index + 1} = {rng.choice(['Mul', 'Div'])}(s{index}, gain{index}x)" for index in range(1000)]
    steps[637] = re.sub(r"\bT([a-c])\b", r"t\1", PLANTED[name].text).replace("IN", "s637").replace("OUT", "s638")
    model = parse(f"g ({SHAPE} s0) => ({SHAPE} s1000) {{ {' '.join(steps)} }}", half=0.5, **gains)
    confirmation = apply_passes(model, runtime_command=command(name)).report["confirmation"]
    assert (len(confirmation["faults"]), confirmation["accepted"]) == (1, True)
    assert confirmation["runs"] <= 25


def test_learning_adds_to_a_file_and_keeps_its_text(command, tmp_path):
    learned = tmp_path / "npu.toml"
    learned.write_text('# Ours.\nname = "NPU"\nmax_opset = 17\n')
    for name in ("no-hardswish", "needs-kernel-shape", "needs-kernel-shape"):
        apply_passes(chained(PLANTED[name].text), learned, runtime_command=command(name), learn=learned)
    assert learned.read_text().startswith('# Ours.\nname = "NPU"\nmax_opset = 17\n')
    assert "faulty_client" not in learned.read_text()
    assert [row["ops"] for row in tomllib.loads(learned.read_text())["restrictions"]] == ["HardSwish", "Conv"]


def test_what_is_learned_is_a_form_and_no_sample(command, tmp_path):
    names = ("wrong-leaky-relu", "no-reflect", "negative-axis")
    model = chained(*(PLANTED[name].text for name in names))
    apply_passes(model, "onnxruntime", runtime_command=command(*names), learn=tmp_path / "t.toml")
    text = """g (float[3,5] x) => (float[6,14] y) { a = LeakyRelu<alpha = 0.3>(x)  b = Pad<mode = "reflect">(a, pads)
        c = Concat<axis = -2>(b, b)  d = Pad<mode = "constant">(c, none)  y = Concat<axis = 1>(d, d) }"""
    other = parse(text, pads=[0, 1, 0, 1], none=[0, 1, 0, -1])
    repaired = apply_passes(other, tmp_path / "t.toml").model
    assert_cured(names, other, repaired, tmp_path, normal(3, 5))
    assert "Pad" in ops(repaired)


def test_shrink_says_whether_the_weights_are_the_users(command, cli, tmp_path):
    onnx.save(chained(PLANTED["needs-kernel-shape"].text), tmp_path / "in.onnx")
    code, said = cli("shrink", "in.onnx", "small.onnx", "--runtime-command", command("needs-kernel-shape"))
    (weights,) = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "small.onnx").graph.initializer)
    assert (code, "none of your weights" in said, np.isin(weights, CONSTANTS["kernel"]).any()) == (0, True, False)
    assert cli("small.onnx", "out.onnx", "--input-data", "small.npz", "--expected", "small.npz")[0] == 0


def test_shrink_writes_nothing_for_a_model_that_works_and_never_over_in(command, cli, tmp_path):
    onnx.save(chained(), tmp_path / "in.onnx")
    assert cli("shrink", "in.onnx", "small.onnx", "--runtime-command", command())[0] == 1
    assert cli("shrink", "in.onnx", "in.onnx", "--runtime-command", command("opset-ceiling"))[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]
