"""Check a model whose batch was freed: several samples at once, against the original run on its own number of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._check import valid_inputs
from onnxfix._check.diff import Diff
from onnxfix._evaluate.compare import UNINFORMATIVE, Comparison, verify
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import Evaluator, RunFailed, computed_types
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._evaluate.verdict import FAILED, PASSED, Verdict, unchecked
from onnxfix._graph import dtypes, op_classes, schemas
from onnxfix._graph.edits import Namer, map_nodes, rename_node
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._graph.shape_tensors import from_data, from_shapes
from onnxfix._inputs.specification import InputSpec
from onnxfix._pipeline.edit_checks import Values, reference
from onnxfix._pipeline.edit_contract import BatchAxis, Batched
from onnxfix._pipeline.input_specs import given_for

# How many elements of inner tensors to compare, for one run of the original.
_INNER_ELEMENTS = 1 << 22
# An inner tensor may be a small difference of large ones, while a batch that leaks into it is no small error.
_INNER_SLACK = 10


def check_batched(
    before: Model, after: Model, batched: Batched, given: InputSpec, tolerance: Tolerance, seconds: float | None
) -> Verdict:
    before = _without_chance(before)
    after = _without_chance(after)
    if any(node.op == "Multinomial" for node in before.graph.all_nodes()):
        return unchecked("Multinomial draws other numbers for another batch")
    static = _with_batch(before, batched)
    decided = _decided(static, batched)
    inner = _telling(static, after, batched, decided)
    ends = [*before.graph.output_names, *inner]
    first = reference(static, ends, given_for(static, given), seconds)
    if first.obstacle:
        return unchecked(first.obstacle)
    # An inner tensor whose samples do not lie where the edit took them to lie settles nothing.
    inner = [name for name in inner if _holds_samples(first.samples[0][name], batched.inner[name], batched.size)]
    batched = replace(batched, axes={**{name: batched.inner[name] for name in inner}, **batched.axes})

    def check() -> Verdict:
        try:
            samples = _single_samples(with_outputs(before, ends), first.samples[0], batched, seconds)
        except ValueError as error:
            return Verdict(FAILED, str(error))
        # Another order than the old model saw, so that a sample's place cannot matter.
        groups = [_joined(samples[:count][::-1], batched) for count in _batches_to_try(batched.size)]
        within = tolerance.after(computed_types(after))
        verdict = _compare(after, groups, inner, (), within, seconds)
        steps = [name for name in decided if name in batched.axes]
        if verdict.reason == UNINFORMATIVE and not Diff(before, after).regions:
            return Verdict(PASSED, "by its nodes, which are the original's")
        if verdict.state is FAILED and steps:
            pinned = _compare(after, groups, inner, steps, within, seconds)
            verdict = replace(pinned, reason="but for near ties") if pinned.state is PASSED else verdict
        return replace(verdict, evaluators=verdict.evaluators | {first.evaluator})

    return guarded(check, "the new batch")


def _compare(
    model: Model,
    groups: Sequence[Values],
    inner: Sequence[str],
    pinned: Collection[str],
    tolerance: Tolerance,
    seconds: float | None,
) -> Verdict:
    """The readers of the `pinned` tensors get the original's values, so that no near tie tips. Those still compare."""
    graph = model.graph
    namer = Namer.for_tensors(graph)
    fed = {name: namer.fresh(name) for name in pinned}
    nodes = tuple(replace(rename_node(node, fed), outputs=node.outputs) for node in graph.nodes)
    types = {name: Fact(facts_of(model)[name].dtype) for name in (*inner, *fed)}
    inputs = (*graph.inputs, *(Port(new, types[old]) for old, new in fed.items()))
    outputs = (*graph.outputs, *(Port(name, types[name]) for name in inner))
    tried = model.with_graph(replace(graph, nodes=nodes, inputs=inputs, outputs=outputs))
    runs = [
        (
            {**values, **{new: values[old] for old, new in fed.items()}},
            {name: values[name] for name in tried.graph.output_names},
        )
        for values in groups
    ]

    def explain(number: int, missed: Comparison) -> Verdict:
        for position in sorted(missed.wrong, key=lambda position: missed.names[position] not in inner):
            name = missed.names[position]
            if name not in inner:
                return missed.only([position]).failure()
            # The outputs show the order of the samples. Inside, only their values matter.
            want, got = (np.sort(side[position], None) for side in (missed.want, missed.got))
            if (difference := replace(tolerance, slack=_INNER_SLACK).compare(want, got)).exceeded:
                node = graph.index.producer(name)
                assert node
                return Verdict(FAILED, f"the result {name!r} of {node.op} {node.label!r}: {difference}", difference)
        return Verdict(PASSED)

    return verify(tried, runs, tolerance, seconds, explain, checks_declared_shapes=True)


def _without_chance(model: Model) -> Model:
    """Random operators draw other numbers for another batch, so each gives one typical number instead."""

    def fixed(node: Node) -> Node:
        dtype = facts_of(model)[node.result].dtype
        if node.op == "Dropout":
            return replace(node, inputs=node.inputs[:1])
        if node.op.startswith("RandomNormal"):
            return node.with_attrs(mean=node.attrs.get("mean", 0.0) + node.attrs.get("scale", 1.0) / 2, scale=1e-30)
        if node.op.startswith("RandomUniform"):
            middle = (node.attrs.get("low", 0.0) + node.attrs.get("high", 1.0)) / 2
            return node.with_attrs(low=middle, high=middle)
        if node.op == "Multinomial" and node.attrs.get("sample_size", 1) == 1 and dtype == dtypes.INT64:
            return replace(node, op="ArgMax", attrs={"axis": 1})
        if node.op == "Bernoulli":
            return replace(node, op="Cast", attrs={"to": dtype})
        return node

    if not any(map(schemas.is_random, model.graph.all_nodes())):
        return model
    return model.with_graph(map_nodes(model.graph, lambda node: fixed(node) if schemas.is_random(node) else node))


def _decided(model: Model, batched: Batched) -> list[str]:
    """The computed floats that a step function reads, which hides any error short of its step."""
    facts = facts_of(model)
    steps = [node for node in model.graph.nodes if node.op in op_classes.DECIDING | op_classes.QUANTIZING]
    steps += [node for node in model.graph.nodes if node.op == "Cast" and node.attrs["to"] not in dtypes.FLOATS]
    names = (name for node in steps for name in node.inputs if name in batched.inner)
    return [name for name in dict.fromkeys(names) if facts[name].dtype in dtypes.FLOATS]


def _telling(before: Model, after: Model, batched: Batched, decided: Sequence[str]) -> list[str]:
    """The inner floats to compare. First come those that a size flows into, since the batch is one."""
    facts = facts_of(before)
    graph = before.graph

    def as_values(node: Node, _: str = "") -> list[str]:
        """An index or a region of interest may rightly hold the number of its sample."""
        if node.kind in op_classes.SHAPE_READERS:
            return []
        steering = {name for i, name in enumerate(node.inputs) if valid_inputs.is_setting(node, i, facts[name].dtype)}
        return [name for name in node.reads if name not in steering]

    found = (name for node in graph.nodes if node.op in op_classes.FIND for name in as_values(node))
    valued = set(graph.index.walk_back([*graph.output_names, *found], as_values)) & from_data(graph)
    sizes = from_shapes(graph, facts) & graph.index.downstream(
        node.result for node in graph.nodes if node.kind in op_classes.SHAPE_READERS
    )
    sized = [node.result for node in graph.nodes if not sizes.isdisjoint(as_values(node))]
    chosen = []
    room = _INNER_ELEMENTS
    for name in dict.fromkeys([*sized, *decided, *reversed(list(batched.inner))]):
        is_shared = name in batched.inner and graph.index.producer(name) and after.graph.index.producer(name)
        if (
            not is_shared
            or name in graph.output_names
            or facts[name].dtype not in dtypes.FLOATS
            or facts[name].container
        ):
            continue
        elements = math.prod(size if isinstance(size, int) else 32 for size in facts[name].shape or (None,) * 3)
        if name in valued and (elements <= room or name in sized or name in decided):
            chosen.append(name)
            room -= elements
    return sorted(chosen, key={name: place for place, name in enumerate(batched.inner)}.__getitem__)


def _holds_samples(value: Any, place: BatchAxis, size: int) -> bool:
    return place.axis < np.ndim(value) and np.shape(value)[place.axis] % (place.repeats * size) == 0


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
