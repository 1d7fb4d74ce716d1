"""Bad input, external data, and faults during the save."""

import errno
import io
import os
import pickle
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, ROOT, assert_close, normal, parse, run
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfix import InputError, OnnxFixError, VerificationError, apply_passes
from onnxfix._files import save, wire
from onnxfix._files.load import load
from onnxfix._graph.tensor import MappedFile
from onnxfix._graph.writing import write_model
from onnxfix._support import limits

X = normal(2, 80)


def layer(seed=0):
    """One weight that is large enough to stay in its file."""
    return parse(
        "g (float[2,80] x) => (float[2,80] y) { h = MatMul(x, w)\n y = Gelu(h) }", 20, 9, w=normal(80, 80, seed=seed)
    )


def save_external(model, path, location=None):
    onnx.save(model, path, save_as_external_data=True, location=location or f"{path.name}.data")
    return path


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


BAD_FILES = {
    "empty": b"",
    "truncated": layer().SerializeToString()[:9000],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "PyTorch checkpoint": zipped(),
    "pickle": pickle.dumps({}, 2),
    ".ort format": b"\x14\0\0\0ORTM" + bytes(30),
    "TFLite": b"\x1c\0\0\0TFL3" + bytes(30),
    "TensorRT engine": b"ftrt" + bytes(30),
    "not an ONNX model": b"plain words",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_and_out_is_left_alone(cause, cli, tmp_path):
    (tmp_path / "in.onnx").write_bytes(BAD_FILES[cause])
    (tmp_path / "out.onnx").write_text("earlier")
    code, said = cli("in.onnx", "out.onnx")
    assert (code, cause in said, said.count("\n")) == (2, True, 1)
    assert (tmp_path / "out.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gone.onnx out.onnx", "does not exist"),
        (". out.onnx", "is a directory. Name a file in it: in.onnx"),
        ("in.onnx .", "is a directory"),
        ("in.onnx nowhere/out.onnx", "does not exist"),
        ("in.onnx /proc/out.onnx", "cannot be written"),
        ("in.onnx", "OUT"),
        ("in.onnx out.onnx --target tensorr", "Did you mean 'tensorrt'? Choose from: generic"),
        ("in.onnx out.onnx --target tensorrt:4.0", "tensorrt:5.1"),
        ("in.onnx out.onnx --passes reflectpad", "Did you mean 'reflect-pad'?"),
        ("in.onnx out.onnx --fix-shape z:2,80", "Choose from: x"),
        ("in.onnx out.onnx --fix-shape x:2,81", "float32[2,80]"),
        ("in.onnx out.onnx --test-shape x", "image:1,3,64,64"),
        ("in.onnx out.onnx --rename z=y", "Choose from: x, y"),
        ("in.onnx out.onnx --drop-output z", "Choose from: y"),
        ("in.onnx out.onnx --opset 99", "7 to 29"),
        ("in.onnx out.onnx --opset 17 --target trt:7.0", "7 to 11"),
        ("in.onnx out.onnx --rtol -1", "not negative"),
        ("in.onnx out.onnx --keep-io --rename x=a", "--keep-io forbids"),
        ("in.onnx out.onnx --report r.pdf", ".json or .html"),
        ("in.onnx out.onnx --input-data pickled.npz", "pickles are not read"),
        ("in.onnx out.onnx --input-data in.onnx", "not a readable .npz"),
        ("in.onnx out.onnx --input-data other.npz", "Choose from: x"),
        ("in.onnx out.onnx --input-data small.npy", "shape [3]"),
        ("in.onnx out.onnx --expected other.npz", "needs --input-data"),
    ],
)
def test_bad_usage(words, message, cli, tmp_path):
    onnx.save(layer(), tmp_path / "in.onnx")
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    np.savez(tmp_path / "other.npz", z=X)
    np.save(tmp_path / "small.npy", np.zeros(3))
    code, said = cli(*words.split())
    assert (code, message in said) == (2, True), said
    assert not (tmp_path / "out.onnx").exists()


def test_spaces_accents_upper_case_and_in_place(cli, tmp_path):
    path = tmp_path / "mes modèles" / "RÉSEAU 1.ONNX"
    path.parent.mkdir()
    path.write_bytes(layer().SerializeToString())
    assert cli(path, path, "--target", "TRT:8.6.1.6")[0] == 0
    assert os.listdir(path.parent) == [path.name]
    assert_close(run(onnx.load_from_string(path.read_bytes()), X), run(layer(), X))


def test_a_cache_made_of_symlinks(cli, tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    save_external(layer(), tmp_path / "blobs" / "model.onnx")
    for name, digest in (("model.onnx", "a1"), ("model.onnx.data", "b2")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / digest)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{digest}")
    assert cli("snapshot/model.onnx", "out.onnx", "--opset", 13)[0] == 0
    assert_close(run(tmp_path / "out.onnx", X), run(layer(), X))


def test_external_data_in_and_out_and_in_place(cli, tmp_path):
    source = save_external(layer(), tmp_path / "in.onnx")
    for _ in range(2):
        assert cli(source, "out.onnx", "--target", "tensorrt")[0] == 0
        assert sorted(os.listdir()) == ["in.onnx", "in.onnx.data", "out.onnx", "out.onnx.data"]
    assert cli(source, source, "--opset", 11)[0] == 0
    assert cli(source, "single.onnx", "--target", "tensorrt:7.0")[0] == 0
    assert (tmp_path / "single.onnx").stat().st_size > 80 * 80 * 4 > (tmp_path / "out.onnx").stat().st_size
    for name in ("in.onnx", "out.onnx", "single.onnx"):
        assert_close(run(tmp_path / name, X), run(layer(), X))


def test_new_weights_leave_the_earlier_ones_alone(cli, tmp_path):
    for seed in range(3):
        source = tmp_path / f"in{seed}" / "m.onnx"
        source.parent.mkdir()
        assert cli(save_external(layer(seed), source), "out.onnx")[0] == 0
        assert len(list(tmp_path.glob("*.data"))) == seed + 1
        assert_close(run(tmp_path / "out.onnx", X), run(layer(seed), X))


def test_a_file_that_would_pass_the_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SINGLE_FILE_BYTES", 20_000)
    apply_passes(layer()).save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 80 * 80 * 4


@pytest.mark.parametrize(
    ("damage", "message"), [(os.unlink, "is missing"), (lambda path: os.truncate(path, 100), "too short")]
)
def test_a_damaged_weights_file(damage, message, tmp_path):
    damage(f"{save_external(layer(), tmp_path / 'm.onnx')}.data")
    with pytest.raises(InputError, match=rf"m\.onnx\.data.*{message}"):
        apply_passes(tmp_path / "m.onnx")


@pytest.mark.parametrize("location", ["../secret.bin", "{root}/secret.bin", "link.bin", "..\\secret.bin"])
def test_weights_outside_the_models_folder(location, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "secret.bin").write_bytes(bytes(80 * 80 * 4))
    (folder / "link.bin").symlink_to(tmp_path / "secret.bin")
    model = onnx.load(save_external(layer(), folder / "m.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(root=tmp_path)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        apply_passes(folder / "m.onnx")


def point(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


@pytest.mark.parametrize("length", [{}, {"length": 0}])
@pytest.mark.parametrize("dtype", ["FLOAT", "BFLOAT16", "FLOAT8E4M3FN", "INT4"])
def test_external_data_without_a_length_is_saved_at_page_offsets(dtype, length, tmp_path):
    text = (
        "g (float[16401] x) => (float[16401] y) { p = Cast<to=1>(a)  q = Cast<to=1>(b)  s = Mul(x, p)  y = Sub(s, q) }"
    )
    model, values = parse(text, 21, 10), np.random.default_rng(0).integers(-7, 7, (2, 16401))
    with open(tmp_path / "w.bin", "wb") as file:
        for name, row in zip("ab", values, strict=True):
            typed = row.astype(onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype)))
            model.graph.initializer.append(onnx.numpy_helper.from_array(typed, name))
            offset = file.tell()
            file.write(model.graph.initializer[-1].raw_data)
            point(model.graph.initializer[-1], location="w.bin", offset=offset, **length)
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    apply_passes(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    assert_close(run(tmp_path / "out.onnx", normal(16401)), [normal(16401) * values[0] - values[1]])
    saved = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    assert all(int(e.value) % 4096 == 0 for tensor in saved for e in tensor.external_data if e.key == "offset")


@pytest.mark.parametrize("target", ["generic", "tensorrt:8.2"])
def test_external_data_inside_a_function(target, cli, tmp_path):
    text = """g (float[2,80] x) => (float[2,80] y) { y = l.F(x) }
        <domain: "l", opset_import: ["": 17]> F (a) => (b) { w = Constant<value = float[1] {0}>()  b = MatMul(a, w) }"""
    model = parse(text, domains=', "l": 1')
    tensor = model.functions[0].node[0].attribute[0].t
    tensor.CopyFrom(onnx.numpy_helper.from_array(normal(80, 80)))
    (tmp_path / "w.bin").write_bytes(tensor.raw_data)
    point(tensor, location="w.bin")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "elsewhere").mkdir()
    assert cli("in.onnx", "w.bin", "--target", target)[0] == 2
    assert cli("in.onnx", "elsewhere/out.onnx", "--target", target)[0] == 0
    assert_close(run(tmp_path / "elsewhere" / "out.onnx", X), [X @ normal(80, 80)])


def test_a_sound_model_with_an_unknown_group_that_begins_like_safetensors(tmp_path):
    model = layer()
    model.producer_name = 'tool{"a": 1}'
    # Field 100 as a group, which holds a field with the graph's number.
    group = b"\xa3\x06" + wire.sized_field(wire.MODEL_GRAPH, 20_000) + b"\xff" * 20_000 + b"\xa4\x06"
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString() + group)
    assert (tmp_path / "in.onnx").read_bytes()[8:10] == b'{"'
    assert_close(run(apply_passes(tmp_path / "in.onnx").model, X), run(model, X))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def earlier_out(tmp_path):
    save_external(layer(1), tmp_path / "out.onnx")
    save_external(layer(2), tmp_path / "in.onnx")
    return snapshot(tmp_path)


@pytest.mark.parametrize("out", ["out.onnx", "in.onnx"])
@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("fault", "code"), [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_full_disk_or_ctrl_c_changes_nothing(fault, code, step, out, earlier_out, cli, tmp_path, monkeypatch):
    def fail(*_):
        raise fault

    monkeypatch.setattr(save.os, step, fail)
    assert cli("in.onnx", out, "--opset", 13)[0] == code
    assert snapshot(tmp_path) == earlier_out
    assert len(os.listdir()) == len(earlier_out)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_kill_leaves_the_earlier_files_intact(step, earlier_out, tmp_path):
    script = f"import os, sys; from onnxfix._cli.main import main; os.{step} = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "in.onnx", tmp_path / "out.onnx"], cwd=ROOT, check=False
    )
    assert done.returncode == -signal.SIGKILL
    assert earlier_out.items() <= snapshot(tmp_path).items()


def test_a_crash_in_onnxruntime_becomes_a_message(monkeypatch):
    import onnxruntime

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(VerificationError, match="onnxruntime was killed by SIGKILL"):
        apply_passes(layer())


def test_a_crash_in_onnxsim_skips_the_folding(monkeypatch):
    import onnxsim

    monkeypatch.setattr(onnxsim, "simplify", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    result = apply_passes(parse("g (float[2] x) => (float[2] y) { e = Exp(c)\n y = Mul(x, e) }", c=[1.0, 2]))
    assert result.report["warnings"] == ["Some constants were not folded, as onnxsim was killed by SIGKILL."]


def test_a_hang_becomes_a_message():
    text = """g (float[2] x) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) { d = Identity(c)\n w = Neg(v) }> }"""
    with pytest.raises(VerificationError, match=r"time limit.*--time-limit"):
        apply_passes(parse(text, n=2**62), time_limit=0.3)


def test_huge_made_up_inputs_are_refused():
    with pytest.raises(VerificationError, match="limit of 1 GB"):
        apply_passes(parse("g (float[100000,100000] x) => (float[100000,100000] y) { y = Neg(x) }"))


@pytest.mark.parametrize("depth", [30, 31, 200])
def test_subgraph_nesting(depth, tmp_path):
    def field(number, payload):
        return wire.sized_field(number, len(payload)) + payload

    def graph(level, node):
        result = onnx.helper.make_tensor_value_info(f"r{level}", 1, [2])
        return onnx.GraphProto(name="g", output=[result]).SerializeToString() + field(1, node)

    # Protobuf refuses to build such depths, so the bytes are put together by hand.
    def leaf(level):
        return graph(level, onnx.helper.make_node("Neg", ["x"], [f"r{level}"]).SerializeToString())

    inner = leaf(depth)
    for level in reversed(range(depth)):
        node = onnx.helper.make_node("If", ["c"], [f"r{level}"]).SerializeToString()
        for name, body in (("then_branch", inner), ("else_branch", leaf(f"e{level}"))):
            node += field(5, onnx.AttributeProto(name=name, type=5).SerializeToString() + field(6, body))
        inner = graph(level, node)
    head = parse("g (float[2] x, bool c) => () {}").SerializeToString()
    (tmp_path / "deep.onnx").write_bytes(head + field(7, inner))
    if depth <= limits.SUBGRAPH_DEPTH:
        assert apply_passes(tmp_path / "deep.onnx", no_verify=True).report["status"] == "done"
    else:
        with pytest.raises(InputError, match="more than 30 deep"):
            apply_passes(tmp_path / "deep.onnx")


def test_a_function_that_calls_itself():
    text = 'g (float[2] x) => (float[2] y) { y = l.F(x) }\n<domain: "l", opset_import: ["l": 1]> F (a) => (b) { b = l.F(a) }'
    with pytest.raises(InputError, match="calls itself"):
        apply_passes(parse(text, domains=', "l": 1'))


def test_weights_in_constant_nodes_and_branches_stay_in_the_file(tmp_path):
    model = parse(
        "g (bool c) => (float[80,80] y) { y = If(c) <then_branch = t () => (float[80,80] a) {}, else_branch = e () => (float[80,80] b) {}> }"
    )
    then, otherwise = (attribute.g for attribute in model.graph.node[0].attribute)
    then.node.append(onnx.helper.make_node("Constant", [], ["a"], value=onnx.numpy_helper.from_array(normal(80, 80))))
    otherwise.initializer.append(onnx.numpy_helper.from_array(normal(80, 80, seed=1), "b"))
    onnx.save(model, tmp_path / "m.onnx")
    assert len(wire.without_weights(MappedFile(tmp_path / "m.onnx"))) < 500
    result = apply_passes(tmp_path / "m.onnx").model
    assert_close([run(result, flag)[0] for flag in (True, False)], [normal(80, 80), normal(80, 80, seed=1)])


@pytest.mark.parametrize("name", ["resnet18", "decoder_kv_opset18", "lstm_opset17"])
def test_our_reading_and_writing_agree_with_protobufs(name, tmp_path):
    save.save(load(EXPORTS / f"{name}.onnx"), tmp_path / "streamed.onnx")
    streamed, whole = onnx.load(tmp_path / "streamed.onnx"), write_model(load(onnx.load(EXPORTS / f"{name}.onnx")))
    for model in (streamed, whole):
        model.graph.initializer.sort(key=lambda tensor: tensor.name)
    assert streamed == whole


SOUND = [
    layer().SerializeToString(),
    *((EXPORTS / f"{name}.onnx").read_bytes() for name in ("if_loop_opset17", "pads_dynamic_opset19")),
]


@settings(max_examples=120)
@given(st.data(), st.sampled_from(range(len(SOUND))), st.sampled_from(["tensorrt", "tensorrt:7.0", "tvm"]))
def test_damaged_files_give_success_or_our_own_error(tmp_path_factory, data, which, target):
    content = bytearray(SOUND[which])
    # The structure lies at both ends; the middle is mostly weights.
    places = st.integers(0, min(len(content), 3500) - 1) | st.integers(len(content) - 200, len(content) - 1)
    for place in data.draw(st.lists(places, min_size=1, max_size=3)):
        content[place] ^= 1 << data.draw(st.integers(0, 7))
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content[: data.draw(st.just(None) | st.just(None) | places)])
    try:
        result = apply_passes(path, target, time_limit=5)
    except OnnxFixError as error:
        assert str(error)
    else:
        assert result.model.graph.output
