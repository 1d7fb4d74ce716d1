"""Carry a tensor that is too large or too small for float16 as a multiple by a power of two.

That changes no digit in float32. It mends whatever is linear between the place where values grow and the place where
they shrink again: a residual stream between normalizations, scores before their scaling, a sum before its division.

A tensor's *exponent* e means that it is carried as its value over 2^e. Exponents are even, for the sake of Sqrt.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import ORDERINGS, SHAPE_READERS, Graph, Node, Tensor, dtypes
from onnxfix._toolkit.numbers import SMALLEST, SMALLEST_NORMAL, vanishes

from . import overflows
from .analysis import MOVERS, Mitigation, RangeAnalysis
from .epsilons import lost_epsilon, only_divides
from .hazards import Hazard, HazardKind, reaches

# The peak that a large tensor is brought down to, which leaves room for eight times the measured values.
_HIGH = 2.0**13
# A tensor that stays below _FAINT is brought up to _LOW.
_FAINT = 2.0**-10
_LOW = 16.0
# A single factor is a normal float16 number.
_LARGEST_STEP = 14

_LINEAR_IN_FIRST = MOVERS | {
    *("Abs", "AveragePool", "Cast", "CumSum", "GlobalAveragePool", "GlobalMaxPool", "LeakyRelu", "MaxPool", "Neg"),
    *("PRelu", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "TopK"),
    *("ArgMax", "ArgMin", *SHAPE_READERS),
}
_LINEAR_IN_ALL = ORDERINGS | {"Add", "Concat", "Max", "Mean", "Min", "Sub", "Sum"}
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Div", "Einsum", "Gemm", "MatMul", "Mul"})
_NORMALIZATIONS = frozenset(
    {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "RMSNormalization"}
)


def rewrite_scales(analysis: RangeAnalysis, with_faint: bool) -> Iterator[Mitigation]:
    """Faint tensors are seldom a hazard, so they are rescaled only on request."""
    rescaler = _Rescaler(analysis)
    hazards = []
    for names, nodes in overflows.groups(overflows.overflowing(analysis), analysis):
        exponents = {name: _exponent(analysis.ranges.peak(name), _HIGH) for name in names}
        if rescaler.can_carry(names, nodes) and _loses_nothing(exponents, nodes, analysis):
            rescaler.exponents |= exponents
            cure = _cure(max(exponents.values()))
            hazards.append(Hazard(HazardKind.OVERFLOW, nodes[0], overflows.why(names, analysis), cure))
    for node in overflows.long_sums(analysis):
        if (rescaler.rule(node) and analysis.ranges.peak(node.inputs[0]) <= 4 * _HIGH) or node.inputs[
            0
        ] in rescaler.exponents:
            peak = overflows.inner_peak(node, analysis)
            is_of_squares = node.op in ("ReduceL2", "LpNormalization")
            exponent = _exponent(math.sqrt(peak), math.sqrt(_HIGH)) if is_of_squares else _exponent(peak, _HIGH)
            # From here down, the terms would have fewer digits beside their peak than float16 has.
            if analysis.usual.peak(node.inputs[0]) * 2.0**-exponent >= 2 * SMALLEST_NORMAL:
                rescaler.least_inputs[node.result] = exponent
                hazards.append(Hazard(HazardKind.SUM, node, reaches("its sum reaches", peak), _cure(exponent)))
    faint = [name for name, measured in analysis.ranges.items() if 0 < measured.peak < _FAINT] if with_faint else []
    for names, nodes in overflows.groups(faint, analysis):
        if not all(analysis.facts[name].stored for name in names) and rescaler.can_carry(names, nodes):
            rescaler.exponents.update((name, _exponent(analysis.ranges.peak(name), _LOW)) for name in names)
            smallest = min(names, key=analysis.ranges.peak)
            why = f"values here stay below {analysis.ranges.peak(smallest):.3g}, and lose their digits in float16"
            hazards.append(Hazard(HazardKind.UNDERFLOW, nodes[0], why, _cure(rescaler.exponents[smallest])))
    if hazards:
        rescaler.walk(analysis.model.graph, {})
        yield Mitigation(hazards, rescaler.nodes, rescaler.constants)


def _loses_nothing(exponents: Mapping[str, int], nodes: list[Node], analysis: RangeAnalysis) -> bool:
    """Room for the extreme inputs must not cost the usual ones their digits, nor a logarithm its epsilon."""
    if any(0 < analysis.usual.peak(name) * 2.0**-exponent < _FAINT for name, exponent in exponents.items()):
        return False
    for node in nodes:
        exponent = max(exponents.get(name, 0) for name in (*node.inputs, node.result))
        lost = lost_epsilon(node, analysis, 2.0**-exponent)
        if lost and not only_divides(lost, analysis, MOVERS | {"Sqrt"}):
            return False
    return True


def _cure(exponent: int) -> str:
    return f"they are carried {'divided' if exponent > 0 else 'multiplied'} by up to 2^{abs(exponent)}"


def _exponent(peak: float, limit: float) -> int:
    """The least even exponent that brings the peak to the limit or below."""
    return 2 * math.ceil(math.log2(peak / limit) / 2)


# Gives the node with rescaled inputs, and the exponent that its result then has.
_Rule = Callable[[Node], tuple[Node, int]]


class _Rescaler:
    def __init__(self, analysis: RangeAnalysis) -> None:
        self._analysis = analysis
        # The exponent that a tensor needs.
        self.exponents: dict[str, int] = {}
        # By a reduction's result: the exponent that its input needs.
        self.least_inputs: dict[str, int] = {}
        self.nodes: dict[str, list[Node]] = {}
        self.constants: dict[str, Tensor] = {}
        # The name and the exponent that a rescaled node's result has.
        self._written: dict[str, tuple[str, int]] = {}
        # The versions of tensors that the present graph can see, by name and exponent.
        self._versions: dict[tuple[str, int], str] = {}
        self._emitted: list[Node] = []

    def can_carry(self, names: list[str], nodes: list[Node]) -> bool:
        if not self._analysis.ports.isdisjoint(names):
            return False
        for node in nodes:
            if node.result in self._analysis.sizes:
                continue
            if self.rule(node) is None:
                return False
            read = [index for index, name in enumerate(node.inputs) if name in names]
            if not set(read) <= set(self._scaled_inputs(node)):
                return False
            if node.op in _NORMALIZATIONS | {"Log"} and node.result in names:
                return False
        return True

    def rule(self, node: Node) -> _Rule | None:
        floats = [name for name in node.inputs if self._analysis.is_float(name)]
        if node.domain or not floats or node.result in self._analysis.sizes:
            return None
        if node.op == "Cast" and not self._analysis.is_float(node.result):
            return None
        if node.op in _LINEAR_IN_FIRST | _LINEAR_IN_ALL | {"Where"} or (node.op in ("Clip", "Pad") and node.opset > 10):
            return self._linear
        if node.op in _PRODUCTS and (node.op != "Einsum" or len(node.inputs) == 2):
            return self._product
        if node.op in _NORMALIZATIONS and not any(node.outputs[1:]):
            return self._normalization
        if node.op in ("Exp", "Log"):
            return self._exp if node.op == "Exp" else self._log
        return self._power if self._power_of(node) else None

    def _scaled_inputs(self, node: Node) -> list[int]:
        if node.op in _LINEAR_IN_ALL | _PRODUCTS | {"Clip", "Pad", "Where"}:
            return [index for index, name in enumerate(node.inputs) if self._analysis.is_float(name)]
        return [] if node.op == "Exp" else [0]

    def _power_of(self, node: Node) -> float | None:
        if node.op == "Pow":
            power = self._analysis.number(node.inputs[1])
            return power if power in (-2, -1, -0.5, 0.5, 2, 3, 4) else None
        return {"Sqrt": 0.5, "Reciprocal": -1, "ReduceSumSquare": 2}.get(node.op)

    def walk(self, graph: Graph, versions: Mapping[tuple[str, int], str]) -> None:
        own = dict(versions)
        for node in graph.nodes:
            for body in node.bodies.values():
                self.walk(body, own)
            touched = (name in self.exponents for name in (*node.inputs, *node.outputs))
            if (any(touched) or node.result in self.least_inputs) and (rule := self.rule(node)):
                self._versions = own
                self._emitted = self.nodes[node.result] = []
                self._finish(*rule(node))

    def _finish(self, node: Node, exponent: int) -> None:
        """Each result is also restored under its own name, for any reader that needs it so."""
        scaled = {name: self._fresh(name) for name in node.outputs if exponent and self._analysis.is_float(name)}
        self._emitted.append(replace(node, outputs=tuple(scaled.get(name, name) for name in node.outputs)))
        for name, new in scaled.items():
            self._written[name] = (new, exponent)
            self._multiply(new, exponent, name, result=name)

    def _fresh(self, name: str) -> str:
        return self._analysis.space.names.fresh(f"{name}/~scaled")

    def _constant(self, like: str, values: object) -> str:
        name = self._fresh(like)
        self.constants[name] = Tensor(np.asarray(values, dtypes.to_numpy(self._analysis.facts[like].dtype)))
        return name

    def _multiply(self, source: str, power: int, like: str, result: str) -> None:
        while power:
            step = max(-_LARGEST_STEP, min(_LARGEST_STEP, power))
            power -= step
            product = self._fresh(like) if power else result
            factor = self._constant(like, 2.0**step)
            self._emitted.append(Node("Mul", (source, factor), (product,), {}, self._analysis.model.opset))
            source = product

    def _at(self, name: str, exponent: int) -> str:
        """The name of the tensor's version with this exponent."""
        source, has = self._written.get(name, (name, 0))
        if exponent in (0, has):
            return source if exponent == has else name
        if (name, exponent) not in self._versions:
            fact = self._analysis.facts[name]
            if fact.stored and fact.tensor:
                version = self._constant(name, fact.tensor.array * 2.0**-exponent)
            else:
                version = self._fresh(name)
                self._multiply(source, has - exponent, name, version)
            self._versions[name, exponent] = version
        return self._versions[name, exponent]

    def _with(self, node: Node, exponents: Mapping[int, int]) -> Node:
        inputs = (
            self._at(name, exponents[i]) if name and i in exponents else name for i, name in enumerate(node.inputs)
        )
        return replace(node, inputs=tuple(inputs))

    def _need(self, name: str) -> int:
        return self.exponents.get(name, 0)

    def _least(self, name: str) -> int:
        """The exponent below which a result would overflow."""
        peak = self._analysis.ranges.peak(name)
        return min(self._need(name), _exponent(peak, _HIGH)) if peak else self._need(name)

    def _linear(self, node: Node) -> tuple[Node, int]:
        positions = self._scaled_inputs(node)
        operands = [*(node.inputs[index] for index in positions), *node.outputs]
        needs = [self._need(name) for name in operands if self._analysis.ranges.peak(name)]
        if node.result in self.least_inputs:
            needs.append(self.least_inputs[node.result])
        exponent = max(needs, default=0)
        scaled = self._with(node, dict.fromkeys(positions, exponent))
        if exponent > 0 and (lost := lost_epsilon(node, self._analysis, 2.0**-exponent)):
            position = 1 - node.inputs.index(lost.tensor)
            shape = self._analysis.facts[node.inputs[position]].static_shape if node.op != "Clip" else ()
            scaled = scaled.with_input(position, self._constant(node.result, np.full(shape or (), SMALLEST)))
        return scaled, exponent

    def _product(self, node: Node) -> tuple[Node, int]:
        signs = (1, -1 if node.op == "Div" else 1)
        exponents = {index: self._factor_exponent(node.inputs[index]) for index in (0, 1)}
        has = exponents[0] + signs[1] * exponents[1]
        wanted = self._need(node.result)
        if wanted < 0 or has < self._least(node.result):
            index = self._adjustable(node, exponents, shrinks=wanted > has)
            exponents[index] += wanted - has
            has = wanted
        return self._with(node, exponents | {2: has}), has

    def _factor_exponent(self, name: str) -> int:
        """A tiny constant that brings a large tensor down would vanish itself."""
        number = abs(self._analysis.number(name) or 1)
        return _exponent(number, 1.0) if number < SMALLEST_NORMAL else self._need(name)

    def _adjustable(self, node: Node, exponents: Mapping[int, int], shrinks: bool) -> int:
        """The factor that has the most room. Weights stay as they are, since their small values would vanish."""
        candidates = [index for index in (0, 1) if not self._analysis.facts[node.inputs[index]].stored] or [0]
        if node.op == "Div":
            return 0

        def peak(index: int) -> float:
            return float(self._analysis.ranges.peak(node.inputs[index]) * 2.0 ** -exponents[index])

        return max(candidates, key=peak) if shrinks else min(candidates, key=peak)

    def _power(self, node: Node) -> tuple[Node, int]:
        power = self._power_of(node)
        assert power
        exponent = self._need(node.inputs[0])
        if self._need(node.result) and abs(power) >= 1:
            rounded = math.ceil if power > 0 else math.floor
            exponent = 2 * rounded(self._need(node.result) / power / 2)
        return self._with(node, {0: exponent}), int(exponent * power)

    def _normalization(self, node: Node) -> tuple[Node, int]:
        exponent = self.least_inputs.get(node.result) or self._need(node.inputs[0])
        if epsilon := self._analysis.operands(node).get("epsilon"):
            scaled = epsilon * 4.0**-exponent
            is_lost = vanishes(scaled) and not vanishes(epsilon)
            node = node.with_attrs(epsilon=float(np.float32(SMALLEST if is_lost else scaled)))
        return self._with(node, {0: exponent}), 0

    def _exp(self, node: Node) -> tuple[Node, int]:
        exponent = self._need(node.result)
        shifted = self._fresh(node.inputs[0])
        shift = self._constant(node.result, exponent * math.log(2))
        self._emitted.append(Node("Sub", (node.inputs[0], shift), (shifted,), {}, node.opset))
        return node.with_input(0, shifted), exponent

    def _log(self, node: Node) -> tuple[Node, int]:
        exponent = self._need(node.inputs[0])
        shifted = self._fresh(node.result)
        self._emitted.append(replace(self._with(node, {0: exponent}), outputs=(shifted,)))
        shift = self._constant(node.result, exponent * math.log(2))
        return Node("Add", (shifted, shift), node.outputs, {}, node.opset), 0
