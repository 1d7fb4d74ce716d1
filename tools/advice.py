"""Repair every sample for several targets, and run the command that each refusal prints.

python tools/advice.py [--target T ...] [MODEL ...]

Exits with 1 if a printed command fails.
"""

import argparse
import collections
import contextlib
import io
import json
import shlex
import sys
import tempfile
from pathlib import Path

from onnxfix._cli.main import main as onnxfix

SAMPLES = Path(__file__).parent.parent / "tests" / "data"
TARGETS = ("tensorrt:6.0", "tensorrt:7.0", "jetpack:4.6", "tvm", "onnxruntime:1.1")


def run(words: list[str]) -> tuple[int, str]:
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        return onnxfix(words), said.getvalue()


def outcome(model: Path, target: str, folder: Path) -> tuple[str, str]:
    """What became of the model, and for a failure the details."""
    # The check cannot refuse, so it is left out until there is a refusal.
    words = [str(model), str(folder / "out.onnx"), "--no-config", "--no-confirm", "--target", target]
    if run([*words, "--no-verify"])[0] != 1:
        return "not refused", ""
    run([*words, "--report", str(folder / "report.json")])
    remedy = json.loads((folder / "report.json").read_text())["remedy"]
    if remedy is None:
        return "refused without a command", ""
    code, said = run(shlex.split(remedy["command"])[1:])
    return ("the command works", "") if code == 0 else ("THE COMMAND FAILS", f"{remedy['command']}\n{said}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--target", action="append")
    arguments = parser.parse_args()
    models = arguments.models or sorted([*SAMPLES.glob("exports/*.onnx"), *SAMPLES.glob("cases/*.onnx")])
    counts: collections.Counter[str] = collections.Counter()
    for target in arguments.target or TARGETS:
        for model in models:
            with tempfile.TemporaryDirectory() as folder:
                what, details = outcome(model, target, Path(folder))
            counts[what] += 1
            if what != "not refused":
                print(f"{model.stem} for {target}: {what}\n{details}".rstrip(), flush=True)
    print(", ".join(f"{what}: {count}" for what, count in counts.items()))
    return int("THE COMMAND FAILS" in counts)


if __name__ == "__main__":
    sys.exit(main())
