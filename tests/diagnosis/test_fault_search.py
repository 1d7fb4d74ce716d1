"""--confirm, --learn and shrink against a runtime with planted faults, whose error message says nothing."""

import json
import re
import tomllib

import faulty_runtime
import numpy as np
import onnx
import pytest
from faulty_models import CONSTANTS, DET, OF_THE_FILE, PLANTED, all_together, among_a_thousand, chained, serving
from helpers import assert_close, feed_for, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes


@pytest.fixture(scope="module")
def command():
    with serving() as command_with:
        yield command_with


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


# Each is one refused node, which `shrink` finds as it finds no-hardswish.
ALIKE = {"negative-axis", "unequal-ranks", "new-sqrt", "needs-kernel-shape"}


@pytest.mark.parametrize("name", [name for name in PLANTED if name not in ALIKE])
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


@pytest.mark.long
def test_all_faults_together(command, tmp_path):
    """All but the hang, each run of which is a wait. `make search-runs` includes it."""
    planted = [name for name in PLANTED if limit_for(name) is None]
    faults = [*planted, "opset-ceiling", "ir-ceiling"]
    model = all_together()
    result = apply_passes(model, "onnxruntime", runtime_command=command(*faults), learn=tmp_path / "t.toml")
    assert_cured(faults, model, result.model, tmp_path)
    assert apply_passes(model, tmp_path / "t.toml").model == result.model
    found = {fault["operator"] for fault in result.report["confirmation"]["faults"]}
    assert found >= {PLANTED[name].culprits.split()[-1] for name in planted} - {"HardSwish"}  # Opset 12 has none.


@pytest.mark.parametrize("count", range(4))
def test_each_barrier_breaks_a_fused_pair(count, command, tmp_path):
    barriers = ["unfuse", "unfuse-by-product", "unfuse-behind-constant", "unfuse-by-maximum"]
    model = chained(PLANTED["fused-pair"].text)
    result = apply_passes(model, runtime_command=command("fused-pair"), skip=["lower-rank", *barriers[:count]])
    assert [fault["cure"] for fault in result.report["confirmation"]["faults"]] == [barriers[count]]
    assert_cured(["fused-pair"], model, result.model, tmp_path)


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


@pytest.mark.long
@pytest.mark.parametrize("name", ["wrong-leaky-relu", "fused-triple"])
def test_one_fault_in_a_thousand_nodes_takes_at_most_12_runs(name, command):
    model = among_a_thousand(name)
    confirmation = apply_passes(model, runtime_command=command(name)).report["confirmation"]
    assert (len(confirmation["faults"]), confirmation["accepted"]) == (1, True)
    assert confirmation["runs"] <= 12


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
