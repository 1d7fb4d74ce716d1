"""`onnxfix shrink`: the smallest model that a runtime still gets wrong."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfix._commands.repair import Job
from onnxfix._diagnosis.bisect import Bisector
from onnxfix._diagnosis.file_faults import FileProber
from onnxfix._diagnosis.learning import failing_part
from onnxfix._diagnosis.minimize import Shrunk, shrunk, stripped
from onnxfix._diagnosis.submodels import Submodel
from onnxfix._evaluate.evaluator import computed_types
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._files.save import save, save_beside
from onnxfix._graph import schemas
from onnxfix._graph.ir import Node
from onnxfix._pipeline.options import Options
from onnxfix._report.record import FORMAT_VERSION
from onnxfix._runtimes.candidate import Candidate, Expectation
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.runtime import connect
from onnxfix._support.errors import InputError


@dataclass(frozen=True)
class _Reproducer:
    what: str
    nodes: Sequence[Node]
    shrunk: Shrunk


def shrink(source: Path, destination: Path, options: Options) -> dict[str, Any]:
    """The report has no `output` if the runtime gets the model right."""
    job = Job(source, options)
    if destination.suffix.lower() == ".npz":
        raise InputError(f"{destination} is where the arrays would go. Name a file that ends in .onnx.")
    # Unlike a repair, a small model is no replacement for IN.
    job.files.require_free(destination, in_place=False)
    with connect(job.target, options) as runtime:
        judge = Judge(runtime, options)
        candidate = _as_given(job)
        judgement = _judged_as_saved(judge, candidate, source, job)
        judge.activity = "finding the fault"
        found = _smallest(judge, candidate, judgement, job) if judgement.symptom else None
    report = {"version": FORMAT_VERSION, "source": os.fspath(source), "runtime": runtime.title, "runs": runtime.runs}
    if found is None:
        return report | {"output": None, "ran": judgement.has_run}
    small = found.shrunk
    assert small.judgement.symptom
    right = judge.with_right_outputs(small.part.model, small.part.feeds[:1])
    want = right.examples[0].want if right else None
    arrays = save_beside(destination, ".npz", _packed(small.part, want))
    save(small.part.model, destination)
    return report | {
        "output": os.fspath(destination),
        "arrays": os.fspath(arrays),
        "has_outputs": want is not None,
        "symptom": small.judgement.symptom.value,
        "what": found.what,
        "said": small.judgement.said,
        "nodes": [{"node": node.label, "operator": node.kind} for node in found.nodes],
        "size": sum(1 for _ in small.part.model.graph.all_nodes()),
        "holds_weights": small.holds_weights,
        "holds_values": small.holds_values,
        "holds_notes": small.holds_notes,
    }


def _as_given(job: Job) -> Candidate:
    model = job.original.model
    baseline = job.original.checker.baseline
    is_known = not baseline.obstacle and not any(map(schemas.is_random, model.graph.all_nodes()))
    examples = [Expectation(sample.feed, sample.results if is_known else None) for sample in baseline.samples]
    tolerance = Tolerance(job.options.rtol, job.options.atol, retyped=True).after(computed_types(model))
    return Candidate(model, examples, tolerance)


def _judged_as_saved(judge: Judge, candidate: Candidate, source: Path, job: Job) -> Judgement:
    """The user's own bytes, since onnxfix writes some things differently, such as Constant nodes."""
    real = source.resolve()
    weights = job.loaded.data_files - {real}
    # Weights that it reaches through links have other names than it calls them by.
    is_linked = source.is_symlink() or not all(path.is_relative_to(real.parent) for path in weights)
    if job.original.edits or (weights and is_linked):
        return judge.judge(candidate)
    feeds = [example.feed for example in candidate.examples]
    return judge.weigh(candidate, judge.runtime.run(candidate.model, feeds, [real, *weights]))


def _smallest(judge: Judge, candidate: Candidate, judgement: Judgement, job: Job) -> _Reproducer:
    prober = FileProber(judge)
    model = candidate.model
    fault = prober.fault_of_versions(model) or next(prober.faults_of_interface(model), None)
    if fault:
        return _Reproducer(fault.what, [], Shrunk(fault.part, fault.judgement, False, False))
    whole = failing_part(judge, candidate)
    if culprit := Bisector(judge, prober).locate(whole, judgement):
        what = " and ".join(node.kind for node in culprit.nodes) if len(culprit.nodes) < 6 else "these nodes together"
        return _Reproducer(what, culprit.nodes, shrunk(judge, culprit.part, culprit.judgement))

    def retry(attempt: Submodel) -> Judgement:
        return judge.judge(replace(candidate, model=attempt.model))

    for each in (model, job.loaded):
        second = retry(Submodel(each, whole.feeds))
        if second.symptom:
            what = "the whole model, and no part of it"
            if each is not model and job.repairs:
                what = f"the file, which is invalid as saved (the repair: {job.repairs[0]})"
            return _Reproducer(what, [], stripped(retry, Submodel(each, whole.feeds), second))
    raise InputError(
        f"{judge.runtime.title} fails on the file as it is saved ({judgement.said}), but not on the same model as "
        "onnxfix writes it, so there is nothing to shrink. A repair with the same options cures it."
    )


def _packed(part: Submodel, want: Sequence[Any] | None) -> bytes:
    """The arrays, in the form that --input-data and --expected read."""
    graph = part.model.graph
    values = {f"in:{name}": part.feeds[0][name] for name in graph.input_names}
    values |= {f"out:{name}": value for name, value in zip(graph.output_names, want or (), strict=False)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    plain: dict[str, Any] = {name: each.astype(str) if each.dtype == object else each for name, each in arrays.items()}
    packed = io.BytesIO()
    np.savez(packed, **plain)
    return packed.getvalue()
