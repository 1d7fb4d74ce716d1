"""Probes as models, with the outputs that they should give."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxfix._diagnosis.measure.probes import OperatorProbe
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, RunFailed
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.edits import rename
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.reading import read_model
from onnxfix._runtimes.runtime import Answer
from onnxfix._runtimes.smoke_models import with_listed_weights
from onnxfix._support.isolation import Crashed, isolated
from onnxfix._targets import examples
from onnxfix._targets.subject import Subject
from onnxfix._targets.target import Target


@dataclass(frozen=True, eq=False)
class ProbeModel:
    """A probe as a model, with its inputs and right outputs."""

    probe: OperatorProbe
    model: Model
    feed: dict[str, Any]
    # None for a random operator.
    want: list[Any] | None

    @functools.cached_property
    def subject(self) -> Subject:
        graph = self.model.graph
        nodes = [node for node in graph.nodes if node.op == self.probe.op]
        node = next((node for node in nodes if node.result == self.probe.output_names[0]), nodes[0])
        return Subject(node, facts_of(self.model), graph.index)


def stamped(model: Model, target: Target) -> Model:
    """The model as onnxfix would write it for the target."""
    model = replace(model, ir_version=min(model.ir_version, target.max_ir_version or model.ir_version))
    return with_listed_weights(model) if target.weights_as_inputs or model.ir_version < 4 else model


def prepare(probes: Sequence[OperatorProbe], target: Target) -> list[ProbeModel]:
    """The probes that are valid ONNX, and that the reference can run."""
    trials = []
    for probe, want in _with_outputs(probes):
        example = examples.build(probe.text)
        if (fitted := _fitted(probe, example.model, want, target)) != probe:
            example = examples.build(fitted.text)
            is_cast = [name in fitted.cast for name in fitted.output_names]
            want = [np.asarray(each, np.float32) if cast else each for each, cast in zip(want, is_cast, strict=True)]
        model = stamped(read_model(example.model), target)
        if fitted.cast.intersection(fitted.input_names):
            trials += prepare([fitted], target) if fitted != probe else [_trial(probe, model, example, want)]
        else:
            trials.append(_trial(fitted, model, example, want))
    return trials


def _trial(probe: OperatorProbe, model: Model, example: examples.Example, want: list[Any]) -> ProbeModel:
    is_random = any(map(schemas.is_random, model.graph.nodes))
    return ProbeModel(probe, model, example.inputs, None if is_random else want)


def _fitted(probe: OperatorProbe, model: onnx.ModelProto, want: list[Any], target: Target) -> OperatorProbe:
    """The probe with the rank of each output declared, and casts for the types that cannot cross the boundary."""
    if probe.stated or probe.cast:
        return probe
    declared = []
    cast = set()
    for name, port, value in zip(probe.output_names, model.graph.output, want, strict=True):
        dtype = dtypes.from_numpy(value.dtype)
        sizes = f"[{','.join('?' for _ in value.shape)}]" if value.shape else ""
        declared.append("" if port.type.tensor_type.HasField("shape") else dtypes.schema_name(dtype) + sizes)
        if dtype in target.absent_output_types:
            cast.add(name)
    for name, operand in zip(probe.input_names, probe.inputs, strict=True):
        if operand and operand.is_fed and operand.dtype in target.absent_input_types:
            cast.add(name)
    return replace(probe, outputs=tuple(declared), cast=frozenset(cast))


def _with_outputs(probes: Sequence[OperatorProbe]) -> list[tuple[OperatorProbe, list[Any]]]:
    try:
        wants = isolated(lambda: [_right_outputs(probe) for probe in probes])
    except Crashed:
        half = len(probes) // 2
        return _with_outputs(probes[:half]) + _with_outputs(probes[half:]) if half else []
    return [(probe, want) for probe, want in zip(probes, wants, strict=True) if want is not None]


def _right_outputs(probe: OperatorProbe) -> list[Any] | None:
    example = examples.build(probe.text)
    model = read_model(example.model)
    if any((schema := schemas.of(node)) is None or schema.misfit(node) for node in model.graph.all_nodes()):
        return None
    try:
        onnx.shape_inference.infer_shapes(example.model, check_type=True, strict_mode=True)
        return Evaluator(model).run(example.inputs)
    except (CannotRun, RunFailed, onnx.shape_inference.InferenceError):
        return None


def side_by_side(trials: Sequence[ProbeModel]) -> tuple[Model, dict[str, Any]]:
    """One model that holds all these, which have one opset, and its inputs."""
    if len(trials) == 1:
        return trials[0].model, trials[0].feed
    graphs = []
    feed = {}
    for index, trial in enumerate(trials):
        names = {name: f"p{index}_{name}" for name in trial.model.graph.own_names}
        graphs.append(rename(trial.model.graph, names))
        feed.update({names[name]: value for name, value in trial.feed.items()})
    graph = Graph(
        tuple(node for graph in graphs for node in graph.nodes),
        tuple(port for graph in graphs for port in graph.inputs),
        tuple(port for graph in graphs for port in graph.outputs),
        {name: tensor for graph in graphs for name, tensor in graph.constants.items()},
    )
    model = trials[0].model.with_graph(graph)
    if any(trial.model.listed_weights for trial in trials):
        model = with_listed_weights(model)
    return model, feed


def shares(
    trials: Sequence[ProbeModel], joined: Model, answer: Answer
) -> Iterator[tuple[ProbeModel, list[Node], Answer]]:
    """Each of the trials side by side, with its nodes of the operator under test, and its part of the answer."""
    nodes = iter(joined.graph.nodes)
    values = iter(answer.results[0] if answer.results else ())
    for trial in trials:
        graph = trial.model.graph
        tested = [node for node in itertools.islice(nodes, len(graph.nodes)) if node.op == trial.probe.op]
        # The last one takes what is left, so that a surplus shows.
        own = list(itertools.islice(values, None if trial is trials[-1] else len(graph.outputs)))
        yield trial, tested, replace(answer, results=answer.results and [own])
