"""Count the runs of the runtime that --confirm takes to find and cure faults. A run can be a build of a minute.

    search_runs.py                    the planted faults, and then the exports
    search_runs.py fused-pair resnet  only the cases whose names start with one of these

The exports are repaired with no target, at fixed sizes, with OpenCV 4.14 behind --runtime-command. Its environment must
be in RUNTIME_ENVS.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import corpus
import onnx

from onnxfix._cli.main import main as onnxfix

TOOLS = Path(__file__).resolve().parent
sys.path.append(str(TOOLS.parent / "tests" / "support"))

import faulty_models  # noqa: E402
from faulty_models import DET, OF_THE_FILE, PLANTED, chained  # noqa: E402

# A name, the model's file, and the flags.
Case = tuple[str, Path, list[str]]


def planted_models() -> Iterator[tuple[str, onnx.ModelProto, list[str]]]:
    """Each with the faults that the runtime has for it."""
    for name, planted in PLANTED.items():
        yield name, chained(planted.text), [name]
    for name, (make, _) in OF_THE_FILE.items():
        yield name, make(), [name]
    for name in ("no-det", "wrong-det"):
        yield name, chained(DET, PLANTED["wrong-leaky-relu"].text, ends=[2, 3]), [name, "wrong-leaky-relu"]
    for name, text in (("dynamic-selu", "OUT = Selu(IN)"), ("dynamic-det", DET)):
        yield name, chained(text, shape="float[n,4,6,6]", ends=[2, 3]), [name]
    yield "in-float16", chained(PLANTED["wrong-leaky-relu"].text), ["wrong-leaky-relu", "float16"]
    for name in ("wrong-leaky-relu", "fused-triple"):
        yield f"thousand-{name}", faulty_models.among_a_thousand(name), [name]
    yield "together", faulty_models.all_together(), [*PLANTED, "opset-ceiling", "ir-ceiling"]


def planted_cases(folder: Path, command: Callable[..., str]) -> Iterator[Case]:
    for name, model, faults in planted_models():
        onnx.save(model, folder / f"{name}.onnx", save_as_external_data=name == "external-weights")
        flags = ["--runtime-command", command(*faults)]
        flags += ["--target", "onnxruntime"] if name == "no-reflect" else []  # Or the Pad is rewritten unasked.
        flags += ["--time-limit", "3"] if "hangs-on-softsign" in faults else []
        flags += ["--keep-output", "extra"] if name == "constant-output" else []
        yield name, folder / f"{name}.onnx", flags


def export_cases() -> Iterator[Case]:
    python = Path(os.environ["RUNTIME_ENVS"], "opencv-4.14", "bin", "python")
    command = shlex.join([str(python), str(TOOLS / "runtimes.py"), "opencv"])
    for job in corpus.jobs_in(TOOLS.parent / "tests" / "data" / "exports", "generic"):
        job.make_static()
        yield job.path.stem, job.path, [*job.flags, "--runtime-command", command]


def runs_of(case: Case, folder: Path) -> int:
    name, path, flags = case
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        code = onnxfix([str(path), str(folder / "out.onnx"), *flags, "--json", "--no-config"])
    confirmation = json.loads(printed.getvalue())["confirmation"]
    faults = "; ".join(f"{fault['what']}: {fault['cure']}" for fault in confirmation["faults"])
    print(f"{name:28} exit {code} {confirmation['runs']:4} runs  {faults}", flush=True)
    return int(confirmation["runs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--trace", action="store_true", help="show each run")
    args = parser.parse_args()
    if args.trace:
        log = logging.getLogger("onnxfix._runtimes.judging")
        log.setLevel(logging.DEBUG)
        log.addHandler(logging.StreamHandler(sys.stdout))
    totals = {}
    with tempfile.TemporaryDirectory() as name, faulty_models.serving() as command:
        folder = Path(name)
        for title, cases in (("planted faults", planted_cases(folder, command)), ("exports", export_cases())):
            totals[title] = sum(runs_of(case, folder) for case in cases if case[0].startswith(tuple(args.names)))
    print(f"{sum(totals.values())} runs:", ", ".join(f"{runs} for the {title}" for title, runs in totals.items()))


if __name__ == "__main__":
    main()
