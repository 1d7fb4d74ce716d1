"""A model with documented operators, run in stages: each of those in numpy, and the nodes between in an evaluator."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._evaluate.documented.registry import Meaning, meaning_of
from onnxfix._graph import dtypes
from onnxfix._graph.extract import fragment
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port

Runner = Callable[[Mapping[str, Any]], Mapping[str, Any]]
_HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)


def _meaning(node: Node, model: Model) -> Meaning | None:
    """A model's own function of such a name has its own meaning."""
    meaning = meaning_of(node)
    is_own = meaning and any((each.domain, each.name) == (node.domain, node.op) for each in model.header.functions)
    return None if is_own else meaning


def documented_operators(model: Model) -> list[str]:
    return sorted({node.op for node in model.graph.all_nodes() if _meaning(node, model)})


class Stages:
    """Stands in for a session. `load` makes a runner of a stage, when the types of its inputs are first seen."""

    def __init__(self, model: Model, load: Callable[[Model], Runner]) -> None:
        graph = model.graph
        self._model = model
        self._load = load
        self._runners: dict[Hashable, Runner] = {}
        self._stages: list[Node | Graph] = []
        needed = set(graph.output_names)
        for is_documented, group in itertools.groupby(reversed(graph.nodes), lambda node: bool(_meaning(node, model))):
            nodes = list(group)
            if is_documented:
                self._stages += nodes
            elif results := [name for node in nodes for name in node.outputs if name in needed]:
                self._stages.append(fragment(model, nodes[::-1], results, graph.constants))
            needed.update(name for node in nodes for name in node.reads)
        self._stages.reverse()

    def run(self, _: None, feed: Mapping[str, Any]) -> list[Any]:
        values = dict(feed)
        constants = self._model.graph.constants

        def value(name: str) -> Any:
            return None if not name else values[name] if name in values else constants[name].array

        for stage in self._stages:
            if isinstance(stage, Graph):
                given = {name: values[name] for name in stage.free_names}
                values.update(self._runner(stage, given)(given))
            elif meaning := meaning_of(stage):
                values.update(self._computed(stage, meaning, list(map(value, stage.inputs))))
        return list(map(value, self._model.graph.output_names))

    def _runner(self, stage: Graph, given: Mapping[str, Any]) -> Runner:
        ports = tuple(Port(name, self._fact(name, value)) for name, value in given.items())
        key = (stage, *(port.fact.key for port in ports))
        if key not in self._runners:
            part = replace(self._model, graph=replace(stage, inputs=ports), listed_weights=())
            if inner := documented_operators(part):
                raise NotImplementedError(f"no evaluator has {', '.join(inner)} inside a subgraph")
            self._runners[key] = self._load(part)
        return self._runners[key]

    def _fact(self, name: str, value: Any) -> Fact:
        if isinstance(value, np.ndarray):
            return Fact(dtypes.from_numpy(value.dtype), (None,) * value.ndim)
        return facts_of(self._model)[name]

    def _computed(self, node: Node, meaning: Meaning, inputs: Sequence[Any]) -> dict[str, Any]:
        types = [0 if value is None else dtypes.from_numpy(value.dtype) for value in inputs]
        wide = [x.astype(np.float32) if dtype in _HALVES else x for x, dtype in zip(inputs, types, strict=True)]
        results = meaning(wide, node.attrs)
        if any(node.outputs[len(results) :]):
            raise NotImplementedError(f"no reference covers all the outputs of {node.op}")
        first_float = next(filter(dtypes.is_floating, types), dtypes.FLOAT)
        named = {}
        for name, result in zip(node.outputs, map(np.asarray, results), strict=False):
            dtype = facts_of(self._model)[name].dtype or (first_float if result.dtype.kind == "f" else 0)
            named[name] = result.astype(dtypes.to_numpy(dtype)) if dtype else result
        return named
