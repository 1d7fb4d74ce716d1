"""What a command leaves undone, so that it starts quickly."""

import subprocess
import sys

from helpers import EXPORTS

LISTING = "import sys; from onnxfix._cli.main import main; main(sys.argv[1:]); print(*sys.modules)"


def imported_by(*words):
    done = subprocess.run([sys.executable, "-c", LISTING, *words], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_a_plain_repair_imports_only_what_it_uses(tmp_path):
    imported = imported_by(EXPORTS / "unit_opset9.onnx", tmp_path / "out.onnx", "--target", "tensorrt")
    assert (tmp_path / "out.onnx").exists() and "onnxruntime" in imported
    unused = {
        "onnx.reference",
        "onnx_graphsurgeon",
        "onnxsim",
        "tomlkit",
        "onnxfix._runtimes.runtime",
        "onnxfix._float16.lockstep",
        "onnxfix.passes.sizes.data_dependent.flow",
    }
    assert not unused & imported


def test_the_help_and_explain_import_no_numpy():
    assert "numpy" not in imported_by("explain", "Unsupported model IR version: 11") | imported_by("targets", "--help")
