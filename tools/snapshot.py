"""Record what onnxfix does to every sample, so that a refactoring can show that it changed nothing.

    snapshot.py record before.json [--groups rules,examples]
    snapshot.py record after.json
    snapshot.py compare before.json after.json

Each job gives its exit code, its JSON report, and two hashes of its output: of the bytes, and of the graph with its
inner names numbered. The models are built once and kept in .cache/snapshot, so that both runs see the same ones.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import hashlib
import io
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import conformance
import corpus
import onnx

from onnxfix._cli.main import main as run_onnxfix
from onnxfix._targets import catalogue, examples

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache" / "snapshot"
DATA = ROOT / "tests" / "data"
DYNAMIC_TARGETS = ("tensorrt", "tensorrt:rtx", "tensorrt:8.2", "tensorrt:7.0", "tvm", "onnxruntime:1.1", "openvino")
STATIC_TARGETS = ("opencv:4.6", "opencv:5.1", "rknn")
EDITS = ("--opset 11", "--fp16", "--to-fp16", "--dynamic-batch", "--target jetpack:4.6 --cut-blockers --dequantize")
RULE_GOALS = ("--opset 9", "--target tensorrt:7.1", "--target opencv:4.8", "--target rknn", "--target tvm")

# A name, and the command's arguments without OUT.
Job = tuple[str, list[str]]


def export_jobs() -> Iterator[Job]:
    for job in corpus.jobs_in(DATA / "exports", "generic"):
        path = str(job.path)
        for flags in (*(f"--target {target}" for target in DYNAMIC_TARGETS), *EDITS):
            yield f"{job.path.stem} {flags}", [path, *flags.split()]
        if job.input_specs:
            job.make_static()
        for target in STATIC_TARGETS:
            yield f"{job.path.stem} {target}", [path, "--target", target, *job.flags]


def case_jobs() -> Iterator[Job]:
    for job in corpus.jobs_in(DATA / "cases", None):
        opset = ["--opset", str(job.opset)] if job.opset else []
        yield job.path.stem, [str(job.path), "--target", job.target, *opset, *job.flags]


def example_jobs() -> Iterator[Job]:
    """The example of each restriction, for the oldest and the newest target that has it."""
    targets = collections.defaultdict(list)
    for name in catalogue.names():
        for restriction in catalogue.resolve(name).restrictions:
            targets[name.partition(":")[0], restriction.example].append(name)
    for (_, text), names in targets.items():
        path = CACHE / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.onnx"
        if not path.exists():
            onnx.save(examples.build(text).model, path)
        for name in dict.fromkeys((names[0], names[-1])):
            yield f"{path.stem} {name}", [str(path), "--target", name, "--no-verify"]


def rule_jobs() -> Iterator[Job]:
    """ONNX's operator tests, which show which rule wins."""
    for case in conformance.load_cases():
        path = CACHE / f"{case.name}.onnx"
        if not path.exists():
            onnx.save(case.model, path)
        for flags in RULE_GOALS:
            yield f"{case.name} {flags}", [str(path), *flags.split(), "--no-verify"]


GROUPS = {"exports": export_jobs, "cases": case_jobs, "examples": example_jobs, "rules": rule_jobs}


def with_numbered_names(model: onnx.ModelProto) -> bytes:
    numbered = {"": ""} | {port.name: port.name for port in (*model.graph.input, *model.graph.output)}

    def number(name: str) -> str:
        return numbered.setdefault(name, f"#{len(numbered)}")

    def visit(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            node.name = ""
            node.input[:] = map(number, node.input)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g)
            node.output[:] = map(number, node.output)
        for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            named.name = number(named.name)
        graph.initializer.sort(key=lambda tensor: tensor.name)

    visit(model.graph)
    return model.SerializeToString()


def outcome(arguments: list[str]) -> dict[str, Any]:
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
            code = run_onnxfix([arguments[0], "out.onnx", *arguments[1:], "--json", "--no-config", "--no-confirm"])
        found = {"exit": code, "report": json.loads(printed.getvalue() or "{}")}
        found["report"].pop("onnxfix", None)
        for side in ("before", "after") if found["report"].get("cost") else ():
            del found["report"]["cost"][side]["seconds"]
        if code == 0:
            model = onnx.load("out.onnx")
            found["bytes"] = hashlib.sha256(model.SerializeToString()).hexdigest()
            found["graph"] = hashlib.sha256(with_numbered_names(model)).hexdigest()
    return found


def record(path: Path, groups: list[str], only: str, processes: int) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    jobs = {f"{group}: {name}": words for group in groups for name, words in GROUPS[group]() if only in name}
    with ProcessPoolExecutor(processes) as pool:
        path.write_text(json.dumps(dict(zip(jobs, pool.map(outcome, jobs.values(), chunksize=8), strict=True))))


def compare(first: Path, second: Path) -> int:
    before, after = (json.loads(path.read_text()) for path in (first, second))
    counts = collections.Counter[str]()
    for name in (name for name in before if name in after):
        keys = ("exit", "graph", "bytes", "report")
        change = next((key for key in keys if before[name].get(key) != after[name].get(key)), "nothing")
        counts[change] += 1
        if change != "nothing":
            print(f"{change:7}{name} (exit {before[name]['exit']} -> {after[name]['exit']})")
    print("Changed:", ", ".join(f"{change} in {count}" for change, count in counts.most_common()))
    return int(counts.keys() != {"nothing"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--groups", default=",".join(GROUPS))
    parser.add_argument("--only", default="", help="only jobs with this text in their names")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    if args.action == "compare":
        return compare(*args.files)
    record(args.files[0], args.groups.split(","), args.only, args.jobs)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
