"""Make a failing part fit for a bug report: small, and without the user's weights and data where the fault allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxfix._diagnosis import private_parts
from onnxfix._diagnosis.submodels import Submodel
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Port
from onnxfix._runtimes.judging import Judge, Judgement

# What the runtime does with another model, or None if that model is invalid.
Retry = Callable[[Submodel], Judgement | None]
_SMALL_SIZES = (2, 3, 4, 8, 16)


@dataclass(frozen=True)
class Shrunk:
    """A failing model at its smallest, and whether any of the user's numbers are left in it."""

    part: Submodel
    judgement: Judgement
    holds_weights: bool
    # Whether its inputs are still values that the user's model computed, or that the user gave.
    holds_values: bool
    # Whether the doc strings and metadata of the user's model are left in it.
    holds_notes: bool = False


def shrunk(judge: Judge, part: Submodel, judgement: Judgement) -> Shrunk:
    """Each step is kept only if the runtime still fails in the same way."""

    def retry(attempt: Submodel) -> Judgement | None:
        return judge.try_model(attempt.model, attempt.feeds)

    best = stripped(retry, part, judgement)
    part = best.part
    smaller = _with_smaller_inputs(part, lambda each: judge.with_right_outputs(each.model, each.feeds) is not None)
    if smaller is not part:
        best = _kept(retry, best, smaller)
    if best.holds_weights:
        model = private_parts.with_other_weights(best.part.model)
        best = _kept(retry, best, replace(best.part, model=model), holds_weights=private_parts.has_tables(model))
    feeds = [{name: private_parts.noise_like(value) for name, value in feed.items()} for feed in best.part.feeds]
    return _kept(retry, best, replace(best.part, feeds=feeds), holds_values=False)


def stripped(retry: Retry, part: Submodel, judgement: Judgement) -> Shrunk:
    """The part without its notes and unused functions. Notes that the fault needs keep only their length."""
    best = Shrunk(part, judgement, holds_weights=True, holds_values=True)
    if (model := private_parts.without_unused(part.model)) is not part.model:
        best = _kept(retry, best, replace(part, model=model))
    part = best.part
    if (model := private_parts.with_notes(part.model, lambda text: "")) is not part.model:
        best = _kept(retry, replace(best, holds_notes=True), replace(part, model=model), holds_notes=False)
    if best.holds_notes:
        model = private_parts.with_notes(part.model, lambda text: "x" * len(text))
        best = _kept(retry, best, replace(part, model=model), holds_notes=False)
    return replace(best, holds_weights=private_parts.has_weights(best.part.model))


def _kept(retry: Retry, best: Shrunk, attempt: Submodel, **changes: bool) -> Shrunk:
    found = retry(attempt)
    is_same = found is not None and found.symptom is best.judgement.symptom
    return replace(best, part=attempt, judgement=found, **changes) if found and is_same else best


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
