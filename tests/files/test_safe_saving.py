"""Nothing unchecked is saved: files that change, runs that collide, and hosts that are unusual."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import pytest
from helpers import ROOT, assert_close, normal, parse, run

from onnxfix import InputError, apply_passes
from onnxfix._files import save
from onnxfix._files.load import load
from onnxfix._support.isolation import Crashed, isolated, time_limit

X = normal(2, 80)


def layer(seed):
    return parse("g (float[2,80] x) => (float[2,80] y) { y = MatMul(x, w) }", w=normal(80, 80, seed=seed))


def save_external(model, path):
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


@pytest.mark.parametrize("keeps_time", [False, True])
@pytest.mark.parametrize("changed", ["in.onnx", "in.onnx.data"])
def test_weights_that_changed_after_the_check_are_not_saved(changed, keeps_time, tmp_path):
    source = tmp_path / "in.onnx"
    (onnx.save if changed == "in.onnx" else save_external)(layer(0), source)
    result = apply_passes(source)
    before = (tmp_path / changed).stat()
    time.sleep(0.02)  # Longer than a tick of the file system's clock.
    with open(tmp_path / changed, "r+b") as file:
        file.seek(9000)
        file.write(bytes(8))
    if keeps_time:
        os.utime(tmp_path / changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    for use in (lambda: result.save(tmp_path / "out.onnx"), lambda: result.model):
        with pytest.raises(InputError, match="changed while it was in use"):
            use()
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    "harmless",
    [
        os.unlink,
        lambda path: path.chmod(0o400),
        lambda path: path.rename(path.with_name("backup")),
        lambda path: os.link(path, path.with_name("link")),
        lambda path: apply_passes(layer(1)).save(path),
    ],
)
def test_a_source_that_was_moved_or_replaced_still_gives_the_checked_weights(harmless, tmp_path):
    onnx.save(layer(0), tmp_path / "in.onnx")
    result = apply_passes(tmp_path / "in.onnx")
    harmless(tmp_path / "in.onnx")
    result.save(tmp_path / "out.onnx")
    assert_close(run(tmp_path / "out.onnx", X), run(layer(0), X))


def test_editing_the_proto_after_the_check_changes_nothing(tmp_path):
    source = layer(0)
    result = apply_passes(source)
    source.graph.initializer[0].raw_data = layer(1).graph.initializer[0].raw_data
    source.graph.input[0].doc_string = "edited"
    result.save(tmp_path / "out.onnx")
    assert_close(run(tmp_path / "out.onnx", X), run(layer(0), X))
    assert not result.model.graph.input[0].doc_string


def test_a_pickled_result_needs_no_file(tmp_path):
    pickled = pickle.dumps(apply_passes(save_external(layer(0), tmp_path / "in.onnx")))
    (tmp_path / "in.onnx.data").unlink()
    pickle.loads(pickled).save(tmp_path / "out.onnx")
    assert_close(run(tmp_path / "out.onnx", X), run(layer(0), X))


def test_a_run_that_another_overtakes_keeps_its_own_weights(tmp_path):
    slow, quick = (load(save_external(layer(seed), tmp_path / f"in{seed}.onnx")) for seed in (0, 1))
    out = tmp_path / "out.onnx"
    checked = []

    def overtaken_in_its_check(staged):
        checked.append(staged.read_bytes())
        if not out.exists():
            save.save(quick, out)

    save.save(slow, out, accept=overtaken_in_its_check)
    assert_close(run(out, X), run(layer(0), X))
    assert out.read_bytes() == checked[-1]
    assert len(list(tmp_path.glob("out.onnx*.data"))) == 2


def test_many_runs_on_one_out_leave_one_whole_model(tmp_path):
    models = [load(save_external(layer(seed), tmp_path / f"in{seed}.onnx")) for seed in range(4)]
    models = [model.with_metadata("seed", str(seed)) for seed, model in enumerate(models)]
    out = tmp_path / "out.onnx"
    for _ in range(5):
        threads = [threading.Thread(target=save.save, args=(model, out)) for model in models]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert_close(run(out, X), run(layer(int(onnx.load(out).metadata_props[0].value)), X))
        assert len(list(tmp_path.glob("out.onnx*.data"))) == len(models)


def hang():
    with time_limit(0.05):
        time.sleep(20)


def test_a_host_may_ignore_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert apply_passes(layer(0)).report["check"]["verdict"] == "passed"
        with pytest.raises(Crashed, match="crashed or went past the time limit"):
            isolated(hang)
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_host_may_block_sigalrm():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    try:
        with pytest.raises(Crashed, match=r"^went past the time limit"):
            isolated(hang)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def python(script, **options):
    prelude = "import os, sys, time; from onnxfix._support.isolation import isolated\n"
    return subprocess.Popen([sys.executable, "-c", prelude + script], cwd=ROOT, **options)


def test_a_host_may_close_its_standard_streams():
    assert python("os.closerange(0, 3); os._exit(isolated(lambda: 7))").wait() == 7


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_no_child_outlives_a_kill():
    script = "out = os.dup(1); isolated(lambda: (os.write(out, b'started'), time.sleep(20), os.write(out, b'alive')))"
    with python(script, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(7) == b"started"
        parent.kill()
        assert parent.stdout.read() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_is_a_message():
    model = parse("g (float[1,20000] x) => (float[1,20000] y) { y = MatMul(x, w) }")
    values, places = onnx.helper.make_tensor("w", 1, [1], [1.0]), onnx.helper.make_tensor("i", 7, [1], [3])
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [20000, 20000]))

    def with_little_memory():
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (1 << 28)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        apply_passes(model)

    with pytest.raises(InputError, match="not enough memory"):
        isolated(with_little_memory)
