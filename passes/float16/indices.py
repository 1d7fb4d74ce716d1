"""Indices and positions that are computed in floats. Float16 counts only to 2,048, and a 2.0 may come out as 1.999."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import ROUNDING, Array, Fact, Graph, Node, Port, Tensor, dtypes
from onnxfix._toolkit.numbers import CannotRun, Evaluator, RunFailed, guarded, index_arithmetic

from .analysis import Mitigation, RangeAnalysis
from .hazards import Hazard, HazardKind

_WHOLE_NUMBERS = 2048
_ROUNDINGS = ROUNDING | {"Mod"}
_WAVES = frozenset({"Cos", "Sin"})
_ELEMENTWISE = _ROUNDINGS | {"Abs", "Add", "Cast", "Clip", "Div", "Log", "Max", "Min", "Mul", "Neg", "Sqrt", "Sub"}
# A table is made from every integer up to this size, and must stay level at each power of two beyond.
_TABULATED = 4096
_FAR = 2 ** np.arange(13, 31)


def index_computations(analysis: RangeAnalysis) -> Iterator[list[Node]]:
    """Each node that makes whole numbers or waves of such floats, followed by the nodes that compute them."""
    indices = index_arithmetic(analysis.model) - analysis.sizes
    for node in analysis.model.graph.all_nodes():
        if (node.kind in _ROUNDINGS | _WAVES or _makes_integers(node)) and node.inputs[0] in indices:
            nodes = {node.result: node}
            pending = [node]
            while pending:
                feeders = (analysis.producer(name) for name in pending.pop().inputs if name in indices)
                new = {feeder.result: feeder for feeder in feeders if feeder and feeder.result not in nodes}
                nodes |= new
                pending += new.values()
            yield list(nodes.values())


def _makes_integers(node: Node) -> bool:
    return node.kind == "Cast" and node.attrs["to"] in dtypes.INTEGERS


def index_hazard(computation: list[Node], analysis: RangeAnalysis) -> Hazard | None:
    last = computation[0]
    if last.op in _WAVES:
        return Hazard(HazardKind.INDEX, last, "its angles grow with the position, and lose their fractions in float16")
    peak = max(analysis.ranges.peak(node.result) for node in computation)
    if peak > _WHOLE_NUMBERS:
        why = f"it computes an index from numbers up to {peak:,.0f}, and float16 counts only to 2,048"
        return Hazard(HazardKind.INDEX, last, why)
    return None


def rewrite_steps(analysis: RangeAnalysis) -> Iterator[Mitigation]:
    """An integer that is a function of one integer, and levels off, is looked up. T5's position buckets are such."""
    for node in analysis.model.graph.all_nodes():
        if _makes_integers(node) and analysis.is_float(node.inputs[0]) and node.result not in analysis.sizes:
            chain = _chain_through(node, analysis)
            if chain and (table := _table(chain, node, analysis)):
                first, values = table
                g = analysis.builder(chain[-1])
                index = g.Min(g.Max(g.value(chain[0].inputs[0]), first), first + len(values) - 1) - first
                why = "it rounds floats down to an index, and in float16 a whole number can come out just below itself"
                hazard = Hazard(HazardKind.INDEX, node, why, "the index is looked up in a table")
                yield Mitigation.of(hazard, g, g.Gather(values, index))


def _fill(name: str, analysis: RangeAnalysis) -> Tensor | None:
    """The one number that a tensor holds everywhere."""
    node = analysis.producer(name, "ConstantOfShape", "Expand")
    if node and node.op == "ConstantOfShape":
        tensor = node.attrs.get("value")
    else:
        tensor = analysis.facts[node.inputs[0] if node else name].tensor
    return Tensor(tensor.array.reshape(())) if tensor and tensor.size == 1 else None


def _variable(node: Node, analysis: RangeAnalysis) -> str | None:
    """The one input of an elementwise node that is not a mere number."""
    variables = [name for name in node.inputs if name and not _fill(name, analysis)]
    if node.kind not in _ELEMENTWISE or len(variables) != 1:
        return None
    before = analysis.facts[variables[0]].shape
    return variables[0] if before is not None and before == analysis.facts[node.result].shape else None


def _chain_through(cast: Node, analysis: RangeAnalysis) -> list[Node] | None:
    """The elementwise nodes from a Cast of integers, through this Cast back, to the last that follows from it alone."""
    chain = [cast]
    while analysis.is_float(source := _variable(chain[0], analysis) or ""):
        if not (feeder := analysis.producer(source)):
            return None
        chain.insert(0, feeder)
    if len(chain) < 3 or chain[0].op != "Cast" or analysis.facts[source].dtype not in (dtypes.INT32, dtypes.INT64):
        return None
    while (reader := analysis.sole_reader(chain[-1].result)) and reader.op != "Cast" and _variable(reader, analysis):
        chain.append(reader)
    return chain


def _table(chain: list[Node], cast: Node, analysis: RangeAnalysis) -> tuple[int, Array] | None:
    """The first integer and the results from there on, if they stay the same to either side."""
    source = chain[0].inputs[0]
    dtype = analysis.facts[source].dtype
    numbers = np.concatenate([-_FAR[::-1], np.arange(-_TABULATED, _TABULATED + 1), _FAR]).astype(dtypes.to_numpy(dtype))
    fills = {name: fill for node in chain for name in node.inputs if name and (fill := _fill(name, analysis))}
    outputs = tuple(Port(name, Fact(analysis.facts[name].dtype)) for name in (cast.inputs[0], chain[-1].result))
    graph = Graph(tuple(chain), (Port(source, Fact(dtype, numbers.shape)),), outputs, fills)
    results = guarded(functools.partial(_run, analysis, graph, {source: numbers}), "float16")
    if not results:
        return None
    # What a Cast makes of NaN or infinity is undefined, so the model cannot be using it.
    defined = np.isfinite(results[0])
    numbers = numbers[defined]
    values = results[1][defined]
    changes = np.flatnonzero(values[1:] != values[:-1])
    if not changes.size:
        return None
    span = slice(changes[0], changes[-1] + 2)
    if np.abs(numbers[span]).max() >= _TABULATED or np.any(np.diff(numbers[span]) != 1):
        return None
    return int(numbers[span][0]), values[span]


def _run(analysis: RangeAnalysis, graph: Graph, feed: dict[str, Array]) -> list[Array]:
    try:
        return Evaluator(replace(analysis.model, graph=graph, listed_weights=())).run(feed)
    except (CannotRun, RunFailed):
        return []
