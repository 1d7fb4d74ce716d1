"""Check an edited model against the one before the edit, in the way that the edit's relation calls for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check.checker import Checker
from onnxfix._evaluate.compare import verify
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import Evaluator, RunFailed, computed_types
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._evaluate.verdict import FAILED, PASSED, Verdict, unchecked
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.extract import front_of, with_outputs
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Model
from onnxfix._inputs.specification import InputSpec
from onnxfix._pipeline.edit_contract import BatchAxis, Batched
from onnxfix._pipeline.input_specs import given_for
from onnxfix._support.errors import InputError, VerificationError

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Reference:
    """Tensors of a model, its inputs among them, for each of a few samples."""

    samples: Sequence[Values] = ()
    evaluator: str = ""
    # Why there are none, if there are none.
    obstacle: str = ""


def reference(model: Model, names: Sequence[str], given: InputSpec, seconds: float | None) -> Reference:
    wanted = list(dict.fromkeys(names))
    try:
        baseline = Checker(with_outputs(model, wanted), given, seconds).baseline
    except (InputError, VerificationError) as error:
        return Reference(obstacle=str(error).rstrip("."))
    if baseline.obstacle:
        return Reference(obstacle=baseline.obstacle)
    samples = [{**sample.feed, **dict(zip(wanted, sample.results, strict=True))} for sample in baseline.samples]
    return Reference(samples, baseline.evaluator)


def measure(model: Model, names: Sequence[str], given: InputSpec, seconds: float | None) -> dict[str, Fact]:
    """Types and ranks. A run cannot tell which sizes would be the same for other inputs."""
    found = {}
    for values in reference(front_of(model, names), names, given, seconds).samples[:1]:
        for name in names:
            if isinstance(value := values[name], np.ndarray):
                found[name] = Fact(dtypes.from_numpy(value.dtype), (None,) * value.ndim)
    return found


def check_against(model: Model, known: Reference, tolerance: Tolerance, seconds: float | None) -> Verdict:
    """Feed a model its inputs from the reference, which has the right outputs too."""
    if known.obstacle:
        return unchecked(known.obstacle)
    return guarded(lambda: _compare(model, known, tolerance, seconds), "an edit")


def _compare(model: Model, known: Reference, tolerance: Tolerance, seconds: float | None) -> Verdict:
    runs = [(values, values) for values in known.samples]
    verdict = verify(model, runs, tolerance.after(computed_types(model)), seconds, checks_declared_shapes=True)
    return replace(verdict, evaluators=verdict.evaluators | {known.evaluator}) if verdict.state is PASSED else verdict


def check_batched(
    before: Model, after: Model, batched: Batched, given: InputSpec, tolerance: Tolerance, seconds: float | None
) -> Verdict:
    """The new model on several samples at once, against the old one run on its own number of them at a time."""
    if any(map(schemas.is_random, before.graph.all_nodes())):
        return unchecked("random operators draw other numbers for another batch")
    static = _with_batch(before, batched)
    first = reference(static, before.graph.output_names, given_for(static, given), seconds)
    if first.obstacle:
        return unchecked(first.obstacle)

    def check() -> Verdict:
        try:
            samples = _single_samples(before, first.samples[0], batched, seconds)
        except ValueError as error:
            return Verdict(FAILED, str(error))
        # Another order than the old model saw, so that a sample's place cannot matter.
        groups = [samples[:count][::-1] for count in _batches_to_try(batched.size)]
        known = replace(first, samples=[_joined(group, batched) for group in groups])
        return _compare(after, known, tolerance, seconds)

    return guarded(check, "the new batch")


def _batches_to_try(old: int) -> list[int]:
    return [3] if old == 1 else [2 if old == 3 else 3, 1]


def _with_batch(model: Model, batched: Batched) -> Model:
    """For a model that only declared its batch dynamic."""
    inputs = []
    for port in model.graph.inputs:
        if port.name in batched.axes and port.fact.shape:
            shape = list(port.fact.shape)
            shape[batched.axes[port.name].axis] = batched.size
            port = replace(port, fact=replace(port.fact, shape=tuple(shape)))
        inputs.append(port)
    return model.with_graph(replace(model.graph, inputs=tuple(inputs)))


def _single_samples(model: Model, first: Values, batched: Batched, seconds: float | None) -> list[Values]:
    """The inputs and outputs of as many samples as the largest batch to try."""
    runs = [first]
    needed = math.ceil(max(_batches_to_try(batched.size)) / batched.size)
    if needed > 1:
        evaluator = Evaluator(model, seconds)
        runs += itertools.islice(_other_runs(evaluator, model, first, batched), needed - 1)
    return [_sample(values, index, batched) for values in runs for index in range(batched.size)]


def _other_runs(evaluator: Evaluator, model: Model, first: Values, batched: Batched) -> Iterator[Values]:
    for step in itertools.count(1):
        feed = {name: first[name] for name in model.graph.input_names}
        feed.update((name, _varied(first[name], step)) for name in model.graph.input_names if name in batched.axes)
        try:
            yield feed | evaluator.outputs(feed)
        except RunFailed:
            yield first  # The model is particular about its values.


def _varied(value: Any, step: int) -> Any:
    """Another sample with values of the same kind: indices stay in range, and floats keep their sign."""
    moved = np.roll(value, step)
    return (moved * (1 - step / 5)).astype(value.dtype) if value.dtype.kind == "f" else moved


def _unfolded(name: str, value: Any, place: BatchAxis, size: int) -> Any:
    """With three axes in place of the one that holds the samples: the repeats, the samples and the rest."""
    if place.is_added:
        value = np.expand_dims(value, place.axis)
    shape = np.shape(value) if isinstance(value, np.ndarray) else ()
    if place.axis >= len(shape) or shape[place.axis] % (place.repeats * size):
        raise ValueError(f"{name!r} does not hold the samples along axis {place.axis}")
    run = shape[place.axis] // (place.repeats * size)
    return value.reshape(*shape[: place.axis], place.repeats, size, run, *shape[place.axis + 1 :])


def _sample(values: Values, index: int, batched: Batched) -> Values:
    single = dict(values)
    for name, place in batched.axes.items():
        single[name] = _unfolded(name, values[name], place, batched.size).take([index], place.axis + 1)
    return single


def _joined(samples: Sequence[Values], batched: Batched) -> Values:
    together = dict(samples[0])
    for name, place in batched.axes.items():
        joined = np.concatenate([sample[name] for sample in samples], place.axis + 1)
        shape = joined.shape
        extent = math.prod(shape[place.axis : place.axis + 3])
        together[name] = joined.reshape(*shape[: place.axis], extent, *shape[place.axis + 3 :])
    return together


def freed_batch(before: Model, after: Model) -> Batched | None:
    """The relation that a model claims by declaring a static first axis dynamic."""
    declared = {port.name: port.fact.shape for port in (*before.graph.inputs, *before.graph.outputs)}
    sizes = {}
    axes = {}
    for port in (*after.graph.inputs, *after.graph.outputs):
        pairs = enumerate(zip(declared.get(port.name) or (), port.fact.shape or (), strict=False))
        freed = [(axis, old) for axis, (old, new) in pairs if isinstance(old, int) and not isinstance(new, int)]
        if freed and (freed[0][0] == 0 or port.name not in after.graph.input_names):
            axis, sizes[port.name] = freed[0]
            axes[port.name] = BatchAxis(axis)
    batches = [sizes[name] for name in after.graph.input_names if sizes.get(name)]
    return Batched(batches[0], axes) if batches else None
