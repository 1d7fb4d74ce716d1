"""How --confirm reaches a runtime: another interpreter, ssh, a command. Nothing may be left behind on either side."""

import ast
import functools
import getpass
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, ROOT, assert_same, normal, ops, parse

from onnxfix import InputError, apply_passes
from onnxfix._pipeline.options import Options
from onnxfix._runtimes import protocol
from onnxfix._runtimes.transports import transport_for

RUNTIMES = ROOT / "onnxfix" / "_runtimes"
MODEL = "g (float[2,4] x) => (float[2,4] y) { h = LeakyRelu<alpha = 0.25>(x)  y = Neg(h) }"
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A model, and a folder that both sides take for their temporary files."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "in.onnx")
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize(
    "path",
    [RUNTIMES / "protocol.py", RUNTIMES / "server.py", *RUNTIMES.glob("adapters/*.py")],
    ids=lambda path: path.name,
)
def test_what_is_sent_is_python_36_and_needs_only_numpy(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 6))
    imported = [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    sent = ("onnxfix._runtimes.protocol", "onnxfix._runtimes.adapters._")
    allowed = sys.stdlib_module_names - {"__future__", "dataclasses"} | {"numpy"}
    assert [name for name in imported if name not in allowed and not name.startswith(sent)] == []


def test_a_command_that_writes_nothing_has_accepted_and_not_run(cli, scratch):
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", "true", "--report", "r.json")
    confirmation = json.loads(Path("r.json").read_text())["confirmation"]
    assert (code, confirmation["accepted"], confirmation["ran"], confirmation["compared"]) == (0, True, False, False)
    assert "built but not run" in said and list(scratch.iterdir()) == []


@pytest.mark.parametrize("more", [[], ["--no-retry"]])
def test_a_command_that_refuses_everything_is_exit_2(more, cli, scratch):
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", "false", *more)
    assert (code, "Not even a one-node model" in said, Path("out.onnx").exists()) == (2, True, False)


def test_a_host_that_ignores_sigchld_still_sees_a_refusal(scratch):
    code = "import signal, onnxfix; signal.signal(signal.SIGCHLD, signal.SIG_IGN); onnxfix.apply_passes('in.onnx', runtime_command='false')"
    assert (
        "Not even a one-node model"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--runtime-command", ""],
        ["--runtime-command", "no-such-program --flag"],
        ["--runtime-command", "true 'unclosed"],
        ["--runtime-command", "true", "--runtime-python", sys.executable],
        ["--runtime-python", "/no/such/python"],
        ["--runtime-python", "x'; touch ran; '"],
        ["--runtime-python", "true"],
        ["--runtime-ssh=-oProxyCommand=touch ran"],
        ["--runtime-ssh", "me@-oProxyCommand=touch${IFS}ran"],
        ["--runtime-ssh", "$(touch ran)"],
        ["--runtime-ssh", ""],
        ["--learn", "found.json"],
        ["--learn", "found.toml", "--no-retry"],
    ],
    ids=" ".join,
)
def test_bad_options_are_exit_2_and_run_nothing(flags, cli, scratch, tmp_path):
    code, said = cli("in.onnx", "out.onnx", *flags)
    assert (code, "Traceback" in said) == (2, False)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in.onnx", "temporary"]


@pytest.mark.parametrize("host", ["me@board:2222", "[::1]:22"])
def test_a_port_gets_the_form_that_ssh_takes(host):
    with pytest.raises(InputError, match=re.escape(f"ssh://{host}")):
        transport_for(Options(runtime_ssh=host))


@pytest.mark.skipif(not shutil.which("ssh"), reason="OpenSSH is not installed")
@pytest.mark.parametrize("host", ["ssh://me@board:2222", "fe80::1"])
def test_a_remote_command_in_the_configuration_is_set_aside(host, tmp_path):
    (tmp_path / "config").write_text("RemoteCommand tmux")
    ssh, *words = transport_for(Options(runtime_ssh=host)).words
    # -G prints the settings, and connects to nothing.
    done = subprocess.run([ssh, "-G", "-F", tmp_path / "config", *words], capture_output=True, text=True)
    assert (done.returncode, "tmux" in done.stdout) == (0, False), done.stderr


def test_openblas_is_told_of_an_arm_processor_before_numpy_is_imported():
    server = "import os\ndef main(modules): print(os.environ['OPENBLAS_CORETYPE'])"
    given = json.dumps({"modules": [["onnxfix._runtimes.server", server]], "arguments": []})
    code = f"import platform; platform.machine = lambda: 'aarch64'; {protocol.BOOTSTRAP}"
    assert subprocess.check_output([sys.executable, "-c", code], input=given, text=True) == "ARMV8\n"


def test_only_the_end_of_a_flood_is_kept():
    tail = protocol.Tail(1000)
    with subprocess.Popen(["sh", "-c", "head -c 5000000 /dev/zero; printf end"], stdout=tail.write_end):
        tail.start()
    assert tail.text() == 997 * "\0" + "end"


def test_a_full_disk_on_the_other_side_is_exit_2_and_teaches_nothing(cli, scratch, tmp_path):
    onnx.save(parse("g (float[2] x) => (float[500000] y) { y = Tile(x, n) }", n=[250_000]), "in.onnx")
    python = script(tmp_path / "python", f'ulimit -f 1000; exec {shlex.quote(sys.executable)} "$@"')
    code, said = cli("in.onnx", "out.onnx", "--target", "onnxruntime", "--runtime-python", python, "--learn", "t.toml")
    assert (code, "File too large" in said, Path("t.toml").exists()) == (2, True, False), said


def test_the_words_of_a_command_meet_no_shell(cli, scratch, tmp_path):
    program = script(tmp_path / "it's a $tool", 'printf "%s\\n" "$@" > arguments')
    assert cli("in.onnx", "out.onnx", "--runtime-command", f'{shlex.quote(str(program))} "a b" $(touch ran) ;')[0] == 0
    words = Path("arguments").read_text().splitlines()
    assert words[:4] == ["a b", "$(touch", "ran)", ";"]
    assert [Path(word).suffix for word in words[4:]] == [".onnx", ".npz", ".npz"]


@pytest.mark.parametrize("key", ["runtime-command", "runtime_python", "runtime-ssh"])
@pytest.mark.parametrize("file", ["setup.cfg", "pyproject.toml", "target.toml"])
def test_a_file_that_names_a_program_starts_nothing(key, file, cli, scratch, tmp_path):
    program = script(tmp_path / "tool", "touch ran")
    section = {"setup.cfg": "[onnxfix]\n", "pyproject.toml": "[tool.onnxfix]\n"}.get(file, "")
    Path(file).write_text(f'{section}{key} = "{program}"\n')
    code, said = cli("in.onnx", "out.onnx", "--confirm", *(["--target", file] if not section else []))
    assert (code, key in said, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_opset = 13", "names no runtime"),
        ('runtime = "_command"', "no runtime '_command'"),
        ('runtime = "./tool"', "no runtime './tool'"),
        ('extends = "onnxruntime:1.1"', r"needs onnxruntime 1\.1,"),
        ('name = "RTX 3090"\nextends = "tensorrt:8.2"', "no stand-in"),
    ],
)
def test_a_target_file_is_never_confirmed_in_another_runtime(text, words, scratch):
    Path("t.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        apply_passes("in.onnx", "t.toml", confirm=True)


def test_a_module_in_the_current_folder_is_not_imported(scratch):
    Path("onnxruntime.py").write_text("open('ran', 'w')")
    assert apply_passes("in.onnx", "onnxruntime", confirm=True).report["confirmation"]["compared"]
    assert not Path("ran").exists()


def test_another_interpreter_gets_external_weights_and_odd_names(scratch, tmp_path):
    model = parse("g (float[n,80] x) => (float[n,80] y) { y = MatMul(x, w) }", w=normal(80, 80))
    model.graph.input[0].name = model.graph.node[0].input[0] = "a'b\"\n$(touch ran)/../é"
    onnx.save(model, "big.onnx", save_as_external_data=True)
    python = script(tmp_path / "my 'python'", f'echo a banner; exec {shlex.quote(sys.executable)} "$@"')
    result = apply_passes("big.onnx", "onnxruntime", runtime_python=python)
    assert (result.report["confirmation"]["compared"], result.report["confirmation"]["runs"]) == (True, 1)
    assert "built and run" in str(result) and list(scratch.iterdir()) == []


def test_sequences_and_strings_travel():
    text = "g (seq(float[2]) s, string[2] t) => (seq(float[2]) u, string[2] v) { a = SequenceAt(s, zero)  u = SequenceInsert(s, a)  v = Gather(t, back) }"
    report = apply_passes(parse(text, zero=0, back=[1, 0]), "onnxruntime", confirm=True).report
    assert report["confirmation"]["compared"]


@pytest.fixture
def stuck(scratch, tmp_path):
    """Starts onnxfix on a command that never ends, and gives it with the command's own process and child."""
    program = script(tmp_path / "stuck", 'mktemp; sleep 600 & echo "$$ $! $PPID" > pids.new; mv pids.new pids; wait')
    words = [sys.executable, "-m", "onnxfix", "in.onnx", "out.onnx", "--runtime-command", program]
    # A shell starts its background jobs with Ctrl-C ignored.
    listening = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=listening
    ) as process:
        assert eventually(Path("pids").exists)
        pids = [int(word) for word in Path("pids").read_text().split()]
        server = int(Path(f"/proc/{pids[-1]}/stat").read_text().rpartition(")")[2].split()[1])
        yield process, server
        process.kill()
    assert eventually(lambda: not any(map(is_running, [*pids, server])) and not list(scratch.iterdir()))
    assert not Path("out.onnx").exists()


def test_ctrl_c_leaves_nothing(stuck):
    process, _ = stuck
    os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(60), process.stderr.read()) == (130, "onnxfix: interrupted.\n")


def test_a_kill_leaves_nothing(stuck):
    process, _ = stuck
    process.kill()
    assert process.wait() == -signal.SIGKILL


def test_a_lost_connection_is_exit_2_and_leaves_nothing(stuck):
    process, server = stuck
    os.kill(server, signal.SIGKILL)
    assert (process.wait(), "connection to the runtime command was lost" in process.stderr.read()) == (2, True)


@pytest.mark.parametrize(("text", "words"), [("sleep 600", "no answer within 2 s"), ("kill -SEGV $$", "SIGSEGV")])
def test_a_hang_or_a_crash_is_a_message(text, words, cli, scratch, tmp_path):
    program = script(tmp_path / "tool", f'if grep -q LeakyRelu "$1"; then {text}; fi')
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", program, "--no-retry", "--time-limit", 2)
    assert (code, words in " ".join(said.split()), Path("out.onnx").exists()) == (1, True, False)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("text", ['echo nonsense > "$3"', 'cp "$2" "$3"'])
def test_a_command_that_writes_something_else_confirms_nothing(text, cli, scratch, tmp_path):
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", script(tmp_path / "tool", text))
    assert (code in (1, 2), "Traceback" in said, Path("out.onnx").exists()) == (True, False, False)


@pytest.fixture
def board(scratch, tmp_path, monkeypatch):
    """A real sshd on the loopback address, with throwaway keys, which `ssh board` reaches. Gives its log."""
    if not SSHD or not shutil.which("ssh"):
        pytest.skip("OpenSSH is not installed")
    (folder := tmp_path / "ssh").mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nSetEnv TMPDIR={scratch}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    script(folder / "ssh", f'echo $$ > {folder}/pid; exec {shutil.which("ssh")} -F {folder}/config "$@"')
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    if os.geteuid() == 0:  # As root, sshd wants this folder, which its service would have made.
        os.makedirs("/run/sshd", exist_ok=True)
    log = folder / "log"
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        assert eventually(lambda: log.exists() and "listening" in log.read_text())
        yield log
        server.terminate()


def test_an_export_confirms_through_ssh(board, cli, scratch):
    flags = ["--target", "onnxruntime", "--runtime-ssh", "board", "--runtime-python", sys.executable, "--json"]
    code, said = cli(EXPORTS / "vit_external_data.onnx", "out.onnx", *flags)
    assert (code, json.loads(said)["confirmation"]["compared"], Path("out.onnx.data").exists()) == (0, True, True)
    assert board.read_text().count("Accepted publickey") == 1
    assert list(scratch.iterdir()) == []


def test_a_path_with_quotes_runs_nothing_on_the_other_side(board, cli, tmp_path):
    path = f"x'; touch {tmp_path}/ran; echo '$(touch {tmp_path}/ran)\""
    code, said = cli("in.onnx", "out.onnx", "--runtime-ssh", "board", "--runtime-python", path)
    assert (code, "cannot be reached" in said, Path("ran").exists()) == (2, True, False)


def test_a_dropped_ssh_connection_leaves_nothing(board, scratch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "onnxruntime.py").write_text(
        "import os, time\n__version__ = '1.1.2'\ndef InferenceSession(*args, **more):\n"
        f"    os.symlink(str(os.getpid()), '{tmp_path}/worker'); time.sleep(600)\n"
    )
    python = script(tmp_path / "python", f'PYTHONPATH={tmp_path}/site exec {sys.executable} "$@"')
    words = ["in.onnx", "out.onnx", "--target", "onnxruntime:1.1", "--runtime-ssh", "board", "--runtime-python", python]
    with subprocess.Popen([sys.executable, "-m", "onnxfix", *words], stderr=subprocess.PIPE, text=True) as process:
        assert eventually(Path("worker").is_symlink)
        os.kill(int((board.parent / "pid").read_text()), signal.SIGKILL)
        assert (process.wait(), "connection to onnxruntime 1.1.2 was lost" in process.stderr.read()) == (2, True)
    assert eventually(lambda: not is_running(os.readlink("worker")) and not list(scratch.iterdir()))


def test_a_runtime_is_one_data_file_and_one_adapter(scratch, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(ROOT / "onnxfix", site / "onnxfix")
    shutil.copytree(ROOT / "passes", site / "onnxfix" / "passes")
    files = re.findall(r'(?s)```\w+ title="(.*?)"\n(.*?)```', (ROOT / "docs" / "architecture.md").read_text())
    assert len(files) == 2
    for name, text in files:
        (site / name).write_text(text)

    def command(*words):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            [sys.executable, "-m", "onnxfix", *words], env=environment, capture_output=True, text=True
        )
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    code, said = command("in.onnx", "out.onnx", "--target", "toy:2.0", "--confirm")
    assert (code, "Toy 2.0.1 interpreted it" in said) == (0, True), said
    assert "LeakyRelu" not in ops(onnx.load("out.onnx"))
    assert_same(onnx.load("in.onnx"), onnx.load("out.onnx"), np.float32([[-1, 2, -3, 4]] * 2))
    code, said = command("in.onnx", "out.onnx", "--target", "toy:1.0", "--confirm")
    assert (code, "needs Toy 1.0, and 2.0.1 is installed" in said) == (2, True)
    assert "toy:2.0" in command("targets")[1]
