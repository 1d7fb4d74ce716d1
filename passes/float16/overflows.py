"""The tensors that do not fit float16, and the operators whose sums do not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnxfix._toolkit.graph import ORDERINGS, SHAPE_READERS, Node
from onnxfix._toolkit.numbers import SAFE

from .analysis import MOVERS, RangeAnalysis
from .hazards import reaches

# These give for infinity what they give for any huge number.
_SATURATING = ORDERINGS | SHAPE_READERS | {"Erf", "Sigmoid", "Sign", "Tanh"}
# These do so if they choose another operand.
_CHOOSING = frozenset({"Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "Where"})
_KEEP_INFINITY = MOVERS | {"Add", "Concat", "Mul", "Neg", "Pad", "Sub"}
_MEANS = frozenset({"GlobalAveragePool", "ReduceMean"})
# Beyond this a number is a mask, and a factor beside it is often 0.
_MASK_SIZE = 1e8
_FARTHEST = 6


def overflowing(analysis: RangeAnalysis) -> list[str]:
    """The tensors that pass the safe range, where infinity would not serve as well."""
    names = [name for name, measured in analysis.ranges.items() if measured.peak > SAFE]
    return [name for name in names if not _is_absorbed(name, analysis, _FARTHEST)]


def why(group: list[str], analysis: RangeAnalysis) -> str:
    subject = "its values reach" if len(group) == 1 else "values from here on reach"
    return reaches(subject, max(map(analysis.ranges.peak, group)))


def _is_absorbed(name: str, analysis: RangeAnalysis, steps: int) -> bool:
    """As the cube in GELU is, by its Tanh."""
    is_output = name in analysis.ports and name not in analysis.model.graph.input_names
    return not is_output and steps > 0 and all(_absorbs(node, name, analysis, steps) for node in analysis.readers(name))


def _absorbs(node: Node, name: str, analysis: RangeAnalysis, steps: int) -> bool:
    peak = analysis.ranges.peak
    others = [each for each in node.inputs if each != name]
    if node.kind in ORDERINGS | {"Add", "Sub"} and any(peak(each) > SAFE for each in others):
        return False
    if node.kind in _SATURATING or node.result in analysis.sizes:
        return True
    if node.kind in _CHOOSING and peak(name) > SAFE >= peak(node.result):
        return True
    if node.kind == "Mul" and peak(name) > _MASK_SIZE and not all(map(analysis.number, others)):
        return False
    passes_on = node.kind in _KEEP_INFINITY | _CHOOSING
    return passes_on and all(_is_absorbed(each, analysis, steps - 1) for each in node.outputs)


def inner_peak(node: Node, analysis: RangeAnalysis) -> float:
    """The largest sum inside a reduction. Some runtimes hold that in float16 too."""
    source = analysis.ranges.get(node.inputs[0]) if node.inputs else None
    result = analysis.ranges.get(node.result)
    if not source or not result or node.result in analysis.sizes:
        return 0.0
    if node.kind in _MEANS:
        return result.peak * source.size / result.size
    if node.kind == "ReduceL2":
        return result.peak**2
    if node.kind == "LpNormalization" and analysis.operands(node).get("p") == 2 and result.peak:
        # No norm is smaller than this.
        return (source.peak / result.peak) ** 2
    if node.kind == "ReduceLogSumExp":
        return math.exp(min(result.most, 700))
    return 0.0


def long_sums(analysis: RangeAnalysis) -> Iterator[Node]:
    return (node for node in analysis.model.graph.all_nodes() if inner_peak(node, analysis) > 2 * SAFE)


def groups(names: list[str], analysis: RangeAnalysis) -> Iterator[tuple[list[str], list[Node]]]:
    """These tensors, in groups that are joined by nodes, each with the nodes that write or read it."""
    order = {node.result: index for index, node in enumerate(analysis.model.graph.all_nodes())}
    left = dict.fromkeys(names)
    while left:
        group = [next(iter(left))]
        del left[group[0]]
        nodes: dict[str, Node] = {}
        for name in group:
            for node in (*filter(None, [analysis.producer(name)]), *analysis.readers(name)):
                nodes[node.result] = node
                for other in (*node.inputs, *node.outputs):
                    if other in left:
                        del left[other]
                        group.append(other)
        yield group, sorted(nodes.values(), key=lambda node: order[node.result])
