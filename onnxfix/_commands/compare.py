"""`onnxfix compare`: do two models compute the same, and if not, how far apart are they?"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfix._commands.divergence import DIVERGED_COSINE, inner_tensors
from onnxfix._commands.similarity import Similarity, cosine
from onnxfix._evaluate.arbiter import NEAR_FLOAT64, Arbiter
from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed, computed_types
from onnxfix._evaluate.near_ties import at_near_ties
from onnxfix._evaluate.tolerance import Difference, Tolerance, worst
from onnxfix._files.arrays import by_port, read_arrays
from onnxfix._files.load import Source, load
from onnxfix._float16.in_graph import rounding_after_each_node
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.facts import shapes_clash
from onnxfix._graph.ir import Model
from onnxfix._inputs.sampler import Sample, Sampler
from onnxfix._inputs.specification import InputSpec
from onnxfix._pipeline.contract import built_in
from onnxfix._pipeline.interface import REMOVED_OUTPUT_PREFIX
from onnxfix._pipeline.options import Options
from onnxfix._report.record import FORMAT_VERSION
from onnxfix._support.errors import VerificationError


def compare(first: Source, second: Source, options: Options) -> dict[str, Any]:
    notes: list[str] = []
    a = _repaired(first, "A", notes)
    b = _repaired(second, "B", notes)
    report = {
        "version": FORMAT_VERSION,
        "same": False,
        "samples": 0,
        "outputs": [],
        "first_difference": None,
        "first_divergence": None,
        "notes": notes,
    }
    inputs = _matched(a.graph.input_names, b.graph.input_names)
    if not _inputs_fit(a, b, inputs):
        notes.append(f"The inputs differ: A has {_listed_inputs(a)}, and B has {_listed_inputs(b)}.")
        return report
    if dtypes.FLOAT16 in computed_types(b) - computed_types(a):
        # Twice, since onnxruntime widens a float16 node that stands alone between two widened ones.
        b = rounding_after_each_node(rounding_after_each_node(b))
    givens = _givens(a, b, inputs, options)
    found = guarded(lambda: _Session(a, b, inputs, options).run(givens), "the two models")
    return report | found | {"notes": notes + found["notes"]}


def _repaired(source: Source, side: str, notes: list[str]) -> Model:
    model, repairs = built_in().repair(load(source))
    if repairs:
        notes.append(f"{side} is invalid as saved, so its repaired form was compared.")
    return model


def _matched(first: list[str], second: list[str]) -> dict[str, str]:
    """By name; the rest by position, if as many are left on each side."""
    matched = {name: name for name in first if name in second}
    ours = [name for name in first if name not in matched]
    theirs = [name for name in second if name not in matched]
    if len(ours) == len(theirs):
        matched.update(zip(ours, theirs, strict=True))
    return matched


def _inputs_fit(a: Model, b: Model, inputs: Mapping[str, str]) -> bool:
    theirs = {port.name: port.fact.shape for port in b.graph.inputs}
    if len(inputs) < max(len(a.graph.inputs), len(theirs)):
        return False
    return not any(shapes_clash(port.fact.shape, theirs[inputs[port.name]]) for port in a.graph.inputs)


def _listed_inputs(model: Model) -> str:
    return ", ".join(f"{port.name} {port.fact}" for port in model.graph.inputs)


def _givens(a: Model, b: Model, inputs: Mapping[str, str], options: Options) -> list[InputSpec]:
    """What is known of the inputs, for each run that the user's data needs."""
    data = {}
    if options.input_data:
        data = by_port(read_arrays(options.input_data, "--input-data"), a.graph.input_names, "input")
    theirs = {port.name: port.fact for port in b.graph.inputs}
    fixed = {name: shape for name, other in inputs.items() if (shape := theirs[other].static_shape) is not None}
    batch_sizes = {}
    for port in a.graph.inputs:
        for declared in (port.fact.shape, theirs[inputs[port.name]].shape):
            if declared and isinstance(declared[0], int):
                batch_sizes[port.name] = declared[0]
    shapes = fixed | dict(options.test_shape)
    givens = [InputSpec(batch, shapes, values=options.value_range) for batch in _batches(data, batch_sizes)]
    for given in givens:
        given.validate(a.graph.inputs)
    return givens


def _batches(data: dict[str, Array], sizes: Mapping[str, int]) -> list[dict[str, Array]]:
    """Arrays that hold several of a model's fixed batches are run one batch at a time."""
    if not all(array.ndim and sizes.get(name) and len(array) % sizes[name] == 0 for name, array in data.items()):
        return [data]
    counts = {len(array) // sizes[name] for name, array in data.items()}
    if len(counts) != 1 or counts == {0}:
        return [data]
    (count,) = counts
    parts = [np.split(array, count) for array in data.values()]
    return [dict(zip(data, batch, strict=True)) for batch in zip(*parts, strict=True)]


@dataclass
class _Output:
    """An output of A, and how B's compares with it."""

    name: str
    counterpart: str | None
    differences: list[Difference] = field(default_factory=list)
    similarity: Similarity = field(default_factory=Similarity)
    # What the comparison had to allow for.
    excuse: str = ""

    def to_dict(self) -> dict[str, Any]:
        difference = worst(self.differences)
        return {
            "a": self.name,
            "b": self.counterpart,
            "same": not difference.exceeded,
            "error": difference.error if math.isfinite(difference.error) else None,
            "tolerance": difference.tolerance,
            "detail": difference.detail or None,
            "reason": None if difference.exceeded else self.excuse or None,
            "informative": difference.informative,
        } | self.similarity.to_dict()


class _Session:
    def __init__(self, a: Model, b: Model, inputs: Mapping[str, str], options: Options) -> None:
        self._a = a
        self._b = b
        self._seconds = options.time_limit
        self._strict = Tolerance(options.rtol, options.atol, retyped=True).after(computed_types(a))
        self._tolerance = self._strict
        if dtypes.FLOAT16 in computed_types(b) - computed_types(a):
            self._tolerance = self._tolerance.computed_in(dtypes.FLOAT16)
        self._recorded = _recorded_outputs(a, b)
        computed = [name for name in a.graph.output_names if name not in self._recorded]
        outputs = _matched(computed, b.graph.output_names)
        self._renamed = {**inputs, **outputs}
        self._outputs = [_Output(name, outputs.get(name)) for name in a.graph.output_names]
        # Of the samples on which the models differ, the one on which they are least alike.
        self._worst_feed: Feed | None = None
        self._worst_cosine = math.inf

    def run(self, givens: list[InputSpec]) -> dict[str, Any]:
        samples = 0
        try:
            evaluator = Evaluator(self._b, self._seconds, takes_hints=True)
            for sample in self._samples(givens):
                self._add(
                    sample, evaluator.outputs({self._renamed[name]: value for name, value in sample.feed.items()})
                )
                samples += 1
        except (CannotRun, RunFailed) as error:
            raise VerificationError(f"The models cannot both be run: {error}") from None
        rows = [output.to_dict() for output in self._outputs]
        agree = all(row["same"] for row in rows)
        if agree and not any(row["informative"] for row in rows):
            raise VerificationError(
                "The outputs were empty or all NaN, which proves nothing. Pass --input-data FILE.npz."
            )
        extra = [name for name in self._b.graph.output_names if name not in {row["b"] for row in rows}]
        notes = [f"Only B has the output {name!r}." for name in extra]
        notes += [f"B has no output {name!r}, but records its value." for name in self._recorded]
        notes += [f"The output {row['a']!r} agrees, {row['reason']}." for row in rows if row["reason"]]
        if not agree and not givens[0].data:
            notes.append("The inputs were made up. Judge a float16 or quantized model on real ones, with --input-data.")
        report = {"same": agree and not extra, "samples": samples, "outputs": rows, "notes": notes}
        try:
            return report | self._inside()
        except (CannotRun, RunFailed) as error:
            notes.append(f"The tensors inside the models could not be compared: {error}")
            return report

    def _samples(self, givens: list[InputSpec]) -> Iterator[Sample]:
        evaluator = Evaluator(self._a, self._seconds, takes_hints=True)
        for given in givens:
            yield from Sampler(self._a, given).find(evaluator.run, len(self._outputs))

    def _add(self, sample: Sample, results: Mapping[str, Any]) -> None:
        wanted = dict(zip(self._a.graph.output_names, sample.results, strict=True))
        computed = {each.name: results[each.counterpart] for each in self._outputs if each.counterpart}
        comparison = Comparison.by_name(wanted, self._recorded | computed, self._tolerance)
        excuses = self._excuses(sample.feed, comparison) if comparison.wrong else {}
        for output in self._outputs:
            if output.name not in comparison.names:
                output.differences.append(Difference(math.inf, 0, "B has no such output"))
                continue
            at = comparison.names.index(output.name)
            want, got, difference = comparison.want[at], comparison.got[at], comparison.differences[at]
            if output.name in excuses:
                output.excuse = excuses[output.name]
                difference = Difference(0.0, difference.tolerance)
            output.differences.append(difference)
            output.similarity.add(want, got)
            if difference.exceeded and (likeness := cosine(want, got) or 0.0) < self._worst_cosine:
                self._worst_feed = sample.feed
                self._worst_cosine = likeness

    def _excuses(self, feed: Feed, missed: Comparison) -> dict[str, str]:
        found = at_near_ties(self._a, feed, missed, self._seconds)
        missed = missed.only([position for position, name in enumerate(missed.names) if name in self._renamed])
        if not self._tolerance.is_explicit and not self._tolerance.overall:
            theirs = with_outputs(self._b, [self._renamed[name] for name in missed.names])
            arbiter = Arbiter(with_outputs(self._a, missed.names), theirs, self._seconds)
            excused = arbiter.excused(feed, {self._renamed[name]: value for name, value in feed.items()}, missed)
            found |= {missed.names[position]: NEAR_FLOAT64 for position in excused}
        return found

    def _inside(self) -> dict[str, Any]:
        if self._worst_feed is None:
            return {}
        found: dict[str, Any] = {}
        for tensor in inner_tensors(self._a, self._b, self._renamed, self._worst_feed, self._strict, self._seconds):
            if tensor.difference.exceeded:
                found.setdefault("first_difference", tensor.to_dict())
                if tensor.has_diverged:
                    return found | {"first_divergence": tensor.to_dict() | {"threshold": DIVERGED_COSINE}}
        return found


def _recorded_outputs(a: Model, b: Model) -> dict[str, Array]:
    """The constant outputs of A that a repair took out of B, with the values that it left in B's metadata."""
    metadata = {entry.key: entry.value for entry in b.header.metadata_props}
    recorded = {}
    for name in a.graph.output_names:
        if name not in b.graph.output_names and REMOVED_OUTPUT_PREFIX + name in metadata:
            try:
                recorded[name] = np.asarray(json.loads(metadata[REMOVED_OUTPUT_PREFIX + name]))
            except ValueError:
                continue  # Edited since, so B simply lacks this output.
    return recorded
