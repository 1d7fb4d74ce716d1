"""Make a failing part fit for a bug report: small, and without the user's weights and data where the fault allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._diagnosis.submodels import Submodel
from onnxfix._graph import dtypes
from onnxfix._graph.edits import map_graphs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Port
from onnxfix._graph.tensor import Tensor
from onnxfix._runtimes.judging import Judge, Judgement

_SMALL_SIZES = (2, 3, 4, 8, 16)
_WEIGHT_TYPES = dtypes.FLOATS | {dtypes.INT8, dtypes.UINT8}
# Scales and bounds are this short. Longer constants of other types than these are tables, which count as weights too.
_SETTING_ELEMENTS = 64
_FLOAT_SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (2,)}


@dataclass(frozen=True)
class Shrunk:
    """A failing model at its smallest, and whether any of the user's numbers are left in it."""

    part: Submodel
    judgement: Judgement
    holds_weights: bool
    # Whether its inputs are still values that the user's model computed, or that the user gave.
    holds_values: bool


def shrunk(judge: Judge, part: Submodel, judgement: Judgement) -> Shrunk:
    """Each step is kept only if the runtime still fails in the same way."""
    best = Shrunk(part, judgement, bool(_weights(part.model)), True)

    def kept(attempt: Submodel, **changes: bool) -> Shrunk:
        found = judge.try_model(attempt.model, attempt.feeds)
        is_same = found is not None and found.symptom is judgement.symptom
        return replace(best, part=attempt, judgement=found, **changes) if found and is_same else best

    smaller = _with_smaller_inputs(part, lambda each: judge.with_right_outputs(each.model, each.feeds) is not None)
    if smaller is not part:
        best = kept(smaller)
    if best.holds_weights:
        best = kept(Submodel(_with_other_weights(best.part.model), best.part.feeds), holds_weights=False)
    feeds = [{name: _like(value) for name, value in feed.items()} for feed in best.part.feeds]
    return kept(Submodel(best.part.model, feeds), holds_values=False)


def _weights(model: Model) -> set[str]:
    settings = {
        node.inputs[index]
        for node in model.graph.all_nodes()
        for index in _FLOAT_SETTINGS.get(node.op, ())
        if index < len(node.inputs)
    }
    return {
        name
        for name, tensor in model.graph.all_constants().items()
        if tensor.size > (1 if tensor.dtype in _WEIGHT_TYPES else _SETTING_ELEMENTS) and name not in settings
    }


def _like(value: Any) -> Any:
    """Noise within the range of the values, so that a variance stays positive and an index valid."""
    if not isinstance(value, np.ndarray) or value.size < 2:
        return value
    rng = np.random.default_rng(value.size)
    if value.dtype.kind in "OUS":
        return np.full(value.shape, "text", object)
    numbers = value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if value.dtype.kind in "biu":
        return rng.integers(int(low), int(high), value.shape, endpoint=True).astype(value.dtype)
    return np.asarray(rng.uniform(low, high, value.shape)).astype(value.dtype)


def _with_other_weights(model: Model) -> Model:
    weights = _weights(model)

    def replaced(graph: Graph) -> Graph:
        others = {name: Tensor(_like(tensor.array)) for name, tensor in graph.constants.items() if name in weights}
        return replace(graph, constants={**graph.constants, **others})

    return model.with_graph(map_graphs(model.graph, replaced))


def _with_smaller_inputs(part: Submodel, is_valid: Callable[[Submodel], bool]) -> Submodel:
    """Cut each size down as far as the model still runs. Only the reference is asked."""
    if len(part.feeds) > 1 or any(node.bodies for node in part.model.graph.nodes):
        return part
    sizes = {size for value in part.feeds[0].values() if isinstance(value, np.ndarray) for size in value.shape}
    for size in sorted(sizes, reverse=True):
        part = next(filter(is_valid, _resized(part, size)), part)
    return part


def _resized(part: Submodel, old: int) -> Iterator[Submodel]:
    graph = part.model.graph
    for new in (size for size in _SMALL_SIZES if size < old):
        feed = dict(part.feeds[0])
        inputs = []
        for port in graph.inputs:
            value = feed[port.name]
            if isinstance(value, np.ndarray) and value.ndim and port.fact.shape:
                feed[port.name] = value[tuple(slice(new if size == old else None) for size in value.shape)].copy()
                shape = tuple(new if size == old else size for size in port.fact.shape)
                port = Port(port.name, replace(port.fact, shape=shape))
            inputs.append(port)
        facts = facts_of(part.model.with_graph(replace(graph, inputs=tuple(inputs))))
        outputs = tuple(Port(name, facts[name].declaration()) for name in graph.output_names)
        if not facts.errors and all(
            port.fact.rank is not None and 0 not in (port.fact.shape or ()) for port in outputs
        ):
            yield Submodel(part.model.with_graph(replace(graph, inputs=tuple(inputs), outputs=outputs)), [feed])
