"""The next command for a model with many inputs: short, and the same as the one that is written out."""

import shlex
import shutil
import subprocess

import onnx
import pytest
from helpers import assert_close, normal, parse, run

from onnxfix import apply_passes

NAMES = [
    "a b",
    *(f"past.{layer}.{kind}" for layer in range(25) for kind in ("key", "value")),
    "$(x)1",
    "$(x)2",
    "$(x)3",
]


def summing(names=NAMES):
    inputs = ", ".join(f'float[n,4] "{name}"' for name in names)
    return parse(f"""g ({inputs}) => (float[n,4] y) {{ y = Sum({", ".join(f'"{name}"' for name in names)}) }}""")


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
@pytest.mark.parametrize("options", [{}, {"size_range": {"n": (1, 8)}}])
def test_bash_makes_the_same_words_of_the_short_command(options):
    report = apply_passes(summing(), "tensorrt:10.3", keep_io=True, **options).report
    short, whole = (report[key].splitlines()[-1] for key in ("short_usage", "usage"))
    said = subprocess.run(["bash", "-c", f"printf '%s\\n' {short}"], capture_output=True, text=True, check=True).stdout

    def flags(words):
        return [sorted(word.replace("=", ",").split(",")) for word in words]

    assert flags(said.splitlines()) == flags(shlex.split(whole, comments=True))
    assert len(short) < len(whole) / 4


def test_the_short_python_runs_the_model(cli, tmp_path):
    (tmp_path / "t.toml").write_text('[usage]\nlanguage = "python"\ntext = "outputs = run($model, $arguments)"')
    onnx.save(summing(NAMES[1:21]), "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--target", "t.toml")
    inputs = {name: normal(2, 4, seed=seed) for seed, name in enumerate(NAMES[1:21])}
    scope = {"run": run, "inputs": inputs}
    exec("\n".join(line[2:] for line in said.partition("Next:\n")[2].splitlines() if line.startswith("  ")), scope)
    assert code == 0
    assert_close(scope["outputs"], run("in.onnx", *inputs.values()))
