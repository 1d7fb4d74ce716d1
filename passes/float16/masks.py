"""Masks of -3e38 or infinity. In float16 they are infinite, and 0 times that, or a row of nothing else, is NaN.

A mask is followed from its constant to the Softmax that it is meant for. If it goes nowhere else, any large number
serves as well.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfix._toolkit.graph import ORDERINGS, SHAPE_READERS, Node, Tensor, dtypes, rename_node
from onnxfix._toolkit.numbers import SAFE

from .analysis import MOVERS, Mitigation, RangeAnalysis
from .hazards import Hazard, HazardKind

# Two such masks can be added and stay well inside float16.
_MASK = 16000.0
# In float32 a mask this large swallows the score that it is added to, so a row that is all masked comes out even.
# Raising every masked score to one floor does the same.
_SWALLOWS = 1e8
_FLOOR = -_MASK / 2
_LARGEST_SCORE = _MASK / 4
_CARRIERS = MOVERS | {"Cast", "Clip", "Concat", "Max", "Min", "Mul", "Neg", "Pad", "ScatterND", "Where"}
_SUMS = frozenset({"Add", "Sub", "Sum"})


@dataclass
class _MaskPath:
    """Where one use of a mask leads."""

    tensors: set[str] = field(default_factory=set)
    softmaxes: list[Node] = field(default_factory=list)
    comparisons: list[Node] = field(default_factory=list)
    is_added: bool = False


@dataclass(frozen=True)
class _MaskUse:
    node: Node
    # The constant or the input that holds the mask, or "" for a ConstantOfShape's own value.
    source: str
    # The mask's largest finite magnitude, or infinity if it has no large one.
    size: float
    path: _MaskPath


def rewrite_masks(analysis: RangeAnalysis) -> Iterator[Mitigation]:
    uses = [use for use in _uses(analysis) if not (math.isinf(use.size) and _is_nan_wanted(use.path, analysis))]
    uses = [use for use in uses if use.path.softmaxes]
    rewrite = Mitigation([])
    nodes: dict[str, Node] = {}
    floored: dict[str, Node] = {}

    def shrink(node: Node, source: str) -> None:
        node = nodes.get(node.result, node)
        if not source:
            nodes[node.result] = node.with_attrs(value=_shrunk(node.attrs["value"]))
        elif tensor := analysis.facts[source].tensor:
            name = smaller.setdefault(source, analysis.space.names.fresh(f"{source}/~mask"))
            rewrite.constants[name] = rewrite.constants.get(name) or _shrunk(tensor)
            nodes[node.result] = rename_node(node, {source: name})

    smaller: dict[str, str] = {}
    for use in uses:
        needs_floor = use.path.is_added and _SWALLOWS <= use.size < math.inf
        if use.source in analysis.ports and not needs_floor:
            continue
        shrink(use.node, use.source)
        for comparison in use.path.comparisons:
            for name in filter(lambda name: _size_of_mask(name, analysis), comparison.inputs):
                shrink(comparison, name)
        if needs_floor:
            floored.update((node.result, node) for node in use.path.softmaxes)
        rewrite.hazards.append(_hazard(use, analysis))
        rewrite.changed |= use.path.tensors
        rewrite.results.update(node.result for node in use.path.softmaxes)
    rewrite.nodes = {result: [node] for result, node in nodes.items()}
    for softmax in floored.values():
        g = analysis.builder(softmax)
        scores = g.Max(g.value(softmax.inputs[0]), _FLOOR)
        rewrite.nodes[softmax.result] = [*g.nodes, replace(softmax, inputs=(scores.name,))]
        rewrite.constants |= g.constants
    if rewrite.hazards:
        yield rewrite


def _hazard(use: _MaskUse, analysis: RangeAnalysis) -> Hazard:
    if use.source in analysis.ports:
        why = f"the mask in {use.source!r} is infinite in float16, so a row that is all masked gives NaN"
        return Hazard(HazardKind.MASK, use.node, why, f"masked scores are raised to {_FLOOR:,.0f}")
    if math.isinf(use.size):
        why = "its mask is infinite, which float16 kernels can turn into NaN"
        cure = f"the mask is now {_MASK:,.0f} in size, and a row that is all masked no longer gives NaN"
        return Hazard(HazardKind.MASK, use.node, why, cure)
    why = f"its mask of {use.size:.3g} in size overflows in float16, which can give NaN"
    return Hazard(HazardKind.MASK, use.node, why, f"the mask is now {_MASK:,.0f} in size")


def _shrunk(tensor: Tensor) -> Tensor:
    return Tensor(np.asarray(np.clip(tensor.array, -_MASK, _MASK), tensor.array.dtype))


def _size(values: dtypes.Array) -> float:
    """0 for values without a mask."""
    magnitudes = np.abs(values.astype(np.float32))
    finite = float(magnitudes[np.isfinite(magnitudes)].max(initial=0))
    if finite > SAFE:
        return finite
    return math.inf if np.isinf(magnitudes).any() else 0.0


def _size_of_mask(name: str, analysis: RangeAnalysis) -> float:
    fact = analysis.facts[name]
    if name in analysis.ranges and (fact.stored or name in analysis.model.graph.input_names):
        measured = analysis.ranges[name]
        return _size(np.array([measured.least, measured.most, measured.peak]))
    return _size(fact.tensor.array) if fact.tensor and fact.stored and analysis.is_float(name) else 0.0


def _uses(analysis: RangeAnalysis) -> Iterator[_MaskUse]:
    for node in analysis.nodes("ConstantOfShape"):
        size = _size(node.attrs["value"].array) if "value" in node.attrs else 0
        path = _MaskPath({node.result})
        if size and _follow([(node.result, reader) for reader in analysis.readers(node.result)], path, analysis):
            yield _MaskUse(node, "", size, path)
    for node in analysis.nodes(*_CARRIERS, *_SUMS):
        for name in dict.fromkeys(node.inputs):
            path = _MaskPath()
            if (size := _size_of_mask(name, analysis)) and _follow([(name, node)], path, analysis):
                yield _MaskUse(node, name, size, path)


def _follow(pending: list[tuple[str, Node]], path: _MaskPath, analysis: RangeAnalysis) -> bool:
    """Fill in the path from these tensors and their readers on. False if the mask's size matters somewhere."""
    while pending:
        name, node = pending.pop()
        if node.kind in ("Softmax", "Sigmoid"):
            path.softmaxes.append(node)
        elif node.kind in ORDERINGS and _compares_plainly(node, name, analysis):
            path.comparisons.append(node)
        elif node.kind in SHAPE_READERS or (node.kind == "Cast" and node.attrs["to"] == dtypes.BOOL):
            continue
        elif _carries(node, name, analysis):
            path.is_added |= node.op in _SUMS
            for output in set(filter(None, node.outputs)) - path.tensors:
                path.tensors.add(output)
                pending += [(output, reader) for reader in analysis.readers(output)]
        else:
            return False
    return path.tensors.isdisjoint(analysis.ports)


def _compares_plainly(node: Node, mask: str, analysis: RangeAnalysis) -> bool:
    """With a small number, or with the mask's own constant, which then shrinks too."""
    numbers = [analysis.number(name) for name in node.inputs if name != mask]
    return all(
        number is not None and (abs(number) < _LARGEST_SCORE or (node.op == "Equal" and abs(number) > SAFE))
        for number in numbers
    )


def _carries(node: Node, mask: str, analysis: RangeAnalysis) -> bool:
    if not analysis.is_float(node.result):
        return False
    if node.kind == "Div":
        return node.inputs[1] != mask and 0 < abs(analysis.number(node.inputs[1]) or 0) <= 16
    if node.kind not in _CARRIERS | _SUMS:
        return False
    # Beside scores of the mask's own size, a smaller mask would no longer hide them. A larger number is a mask too.
    scores = [analysis.ranges[name] for name in node.inputs if name != mask and name in analysis.ranges]
    return node.op == "Clip" or all(each.most <= _LARGEST_SCORE or each.most >= _SWALLOWS for each in scores)


def _is_nan_wanted(path: _MaskPath, analysis: RangeAnalysis) -> bool:
    """PyTorch's attention finds the rows that are all masked by their NaN, and infinity is exact in float16."""
    results = [node.result for node in path.softmaxes]
    has_nan = any(analysis.ranges[name].has_nan for name in results if name in analysis.ranges)
    return has_nan or any(reader.op in ("IsNaN", "Equal") for name in results for reader in analysis.readers(name))
