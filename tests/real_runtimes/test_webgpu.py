"""WebGPU in its plugin and in Chromium, both on software drivers. `make test-browser` runs this."""

import contextlib
import functools
import http.server
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import judge
import numpy as np
import onnx
import pytest
import run_examples
from helpers import ROOT, assert_close, normal, parse, run

from onnxfix import apply_passes
from onnxfix._targets import catalogue, examples

ENVIRONMENTS = Path(os.environ.get("RUNTIME_ENVS", "")).absolute()
PYTHON = str(ENVIRONMENTS / "webgpu" / "bin" / "python")
PAGE = re.search(r"(?s)```html\n(.*?)```", (ROOT / "docs" / "providers.md").read_text())[1]
FLAGS = shlex.split(
    """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
    --disable-component-update --enable-unsafe-webgpu --enable-unsafe-swiftshader --enable-logging=stderr
    '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'"""
)
SECONDS = 300


@contextlib.contextmanager
def served(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def first_row_in_chromium(url, profile):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Put Chromium on PATH."
    words = [program, *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={profile}", url]
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, text=True, errors="replace", start_new_session=True
    ) as browser:
        close = functools.partial(os.killpg, browser.pid, signal.SIGKILL)
        timer = threading.Timer(SECONDS, close)
        timer.start()
        try:
            line = next((line for line in browser.stderr if re.search("first row: |Uncaught", line)), "no answer")
        finally:
            timer.cancel()
            with contextlib.suppress(ProcessLookupError):
                close()
    assert "first row" in line, line
    return np.float32(json.loads(re.search(r"first row: (\[.*?\])", line)[1]))


def test_the_documented_page_gives_the_originals_numbers_in_chromium(cli, tmp_path):
    original = ROOT / "models" / "generator.onnx"
    code, said = cli(original, "generator.web.onnx", "--target", "webgpu", "--no-confirm", "--json")
    assert code == 0
    assert all(line in PAGE for line in json.JSONDecoder().raw_decode(said)[0]["usage"].splitlines())
    (tmp_path / "index.html").write_text(PAGE)
    (tmp_path / "node_modules").symlink_to(ENVIRONMENTS / "browser" / "node_modules")
    (want,) = run(original, np.sin(np.arange(3 * 64 * 64) / 9).reshape(1, 3, 64, 64))
    with served(tmp_path) as url:
        assert_close([first_row_in_chromium(url, tmp_path / "first")], [want[0, 0, 0]])
        # With only its ports renamed the model is wrong there, so the page does run WebGPU's kernels.
        onnx.save(apply_passes(original, passes="names").model, "generator.web.onnx")
        assert judge.difference([first_row_in_chromium(url, tmp_path / "second")], [want[0, 0, 0]])


def test_the_examples_of_the_faults_fail_until_they_are_repaired():
    inherited = {each.example for each in catalogue.resolve("onnxruntime:1.31").restrictions}
    rows = [each for each in catalogue.resolve("webgpu").restrictions if each.example not in inherited]
    texts = [each.example for each in rows if not each.falls_back]
    with run_examples.judge_for("webgpu", PYTHON) as real:
        right = [text for text in texts if not real.judge(run_examples.candidate_of(real, text)).symptom]
        assert [text for text in right if "AffineGrid" not in text] == []  # That takes a second session.
        repairs = {text: run_examples.judged_repair(real, "webgpu", text) for text in texts}
        assert [text for text, judgement in repairs.items() if judgement and judgement.symptom] == []
        refused = {each.id for each in rows if not each.falls_back and not repairs[each.example]}
        assert refused <= {"conv-rank", "empty-product", "lstm-activations"}
        for text in (each.example for each in rows if each.falls_back):
            assert real.runtime.run(run_examples.candidate_of(real, text).model, []).placement.count, text


def test_the_real_placement_names_unnamed_nodes_and_spares_shapes():
    text = """g (float[n,4,3,3] x) => (int64[4,m] y) <float[4] w = {1, 2, 3, 4}> {
        h = GroupNormalization<num_groups = 2>(x, w, w)  y = NonZero(h) }"""
    placement = apply_passes(parse(text, 21, 10), "webgpu", runtime_python=PYTHON).report["placement"]
    assert (placement["source"], [each["node"] for each in placement["nodes"]]) == ("runtime", ["-> y"])


@pytest.mark.parametrize("sizes", ["1,6,5,5", "n,18,h,k", "2,9,7"])
def test_a_conv_is_right_by_the_independent_judge(sizes):
    shape = [int(size) if size.isdigit() else 4 for size in sizes.split(",")]
    kernel = ",".join("3" * (len(shape) - 2))
    model = examples.build(
        f"opset 17 (float[{sizes}] x) => (y) <float[8,{shape[1]},{kernel}] w> {{ y = Conv(x, w) }}"
    ).model
    x = normal(*shape)
    assert (
        judge.outside_objection("webgpu", apply_passes(model, "webgpu", no_confirm=True).model, [x], run(model, x))
        is None
    )
