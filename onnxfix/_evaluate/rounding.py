"""Whether a difference is only rounding: no more than rounding alone can move the right outputs.

Two evaluations of nearly the same nodes round alike, so there the inputs are moved by their last digit. Another runtime
rounds anew in every node, so there each computed tensor gets noise.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed, quantizes_activations
from onnxfix._evaluate.near_ties import at_near_ties
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, map_graphs, rename_node
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.op_classes import CONTROL_FLOW, DECIDING, ORDERINGS, RANKING, SELECT
from onnxfix._graph.shape_tensors import from_data
from onnxfix._graph.tensor import Tensor

WITHIN_ROUNDING = "within what rounding alone does to the original"
# Well above the error of one operation, so that any tie which rounding tips is tipped by some draw too.
_NOISE = {dtypes.FLOAT: 1e-5, dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 1.6e-2}
_DRAWS = 12
_NUDGES = 3
# How many times as far as the nudges moved an output it may differ.
_MARGIN = 4
# Equal values that are ranked get a few units in the last place, and equal zeros a little more than nothing.
_TIE_NOISE = 4e-7
_ZERO_NOISE = 1e-30
# These add no rounding error.
_EXACT = SELECT | DECIDING | CONTROL_FLOW | {"Abs", "Cast", "Neg"}
# Nor do these in float32, on whole numbers.
_COUNTING = SELECT | {"Add", "Cast", "CumSum", "MatMul", "Mul", "Neg", "ReduceSum", "Sub"}


@dataclass(frozen=True)
class Sensitivity:
    """How far each right output of a comparison moves when the inputs move by one unit in the last place."""

    comparison: Comparison
    errors: Sequence[float]

    @staticmethod
    def measured(comparison: Comparison, run_nudged: Callable[[np.random.Generator], Sequence[Any]]) -> Sensitivity:
        """`run_nudged` computes the right outputs again, from values that it has `nudged`."""
        rng = np.random.default_rng(1)
        found = Sensitivity(comparison, [0.0] * len(comparison.want))
        with contextlib.suppress(RunFailed):
            for _ in range(_NUDGES):
                moved = replace(comparison, got=run_nudged(rng)).differences
                found = Sensitivity(comparison, [max(a, b.error) for a, b in zip(found.errors, moved, strict=True)])
                if found.explains_the_difference:
                    break
        return found

    @property
    def explains_the_difference(self) -> bool:
        return all(self.comparison.differences[i].error <= _MARGIN * self.errors[i] for i in self.comparison.wrong)

    @property
    def exceeds_the_tolerance(self) -> bool:
        """Whether the wrong outputs cannot meet the tolerance against themselves, and so settle nothing."""
        return all(self.errors[i] > self.comparison.differences[i].tolerance for i in self.comparison.wrong)


def is_within_noise(model: Model, feed: Feed, comparison: Comparison, seconds: float | None) -> bool:
    """Whether noise on every tensor makes each difference too, by rounding or by tipping a near tie."""
    tolerance = comparison.tolerance
    tied = at_near_ties(model, feed, comparison, seconds)
    wrong = {i: (comparison.want[i], comparison.got[i]) for i in comparison.wrong if comparison.names[i] not in tied}
    if not wrong or _is_as_hinted(model, feed, comparison, seconds):
        return True
    precision = max((dtype for dtype in (dtypes.FLOAT, *tolerance.through) if dtype in _NOISE), key=_NOISE.__getitem__)
    noisy, phase = _with_noise(model, precision, _decided_exactly(model, feed, precision))
    draws: list[list[Any]] = []
    with contextlib.suppress(CannotRun, RunFailed):
        evaluator = Evaluator(noisy, seconds)
        for draw in range(_DRAWS):
            draws.append(evaluator.run({**feed, phase: np.float32(draw * 2.4)}))
            if all(_within(*pair, [results[i] for results in draws], tolerance) for i, pair in wrong.items()):
                return True
    return False


def _is_as_hinted(model: Model, feed: Feed, comparison: Comparison, seconds: float | None) -> bool:
    """Whether the runtime rounded activations to int8, as the model lets it."""
    if not any(map(quantizes_activations, model.graph.all_nodes())):
        return False
    return not replace(comparison, want=Evaluator(model, seconds, takes_hints=True).run(feed)).wrong


def _within(want: Any, got: Any, draws: Sequence[Any], tolerance: Tolerance) -> bool:
    if not all(isinstance(value, np.ndarray) for value in (want, got, *draws)):
        return False
    if got.shape != want.shape:
        return got.ndim == want.ndim and any(draw.shape != want.shape for draw in draws)
    alike = [draw for draw in draws if draw.shape == want.shape]
    if want.dtype.kind != "f":
        moved = np.any([draw != want for draw in alike], axis=0)
        return bool(np.all((got == want) | moved))
    errors = [tolerance.compare(want, draw).error for draw in alike]
    reach = max((error for error in errors if np.isfinite(error)), default=0.0)
    difference = tolerance.compare(want, got)
    return difference.error <= difference.tolerance + reach


def _decided_exactly(model: Model, feed: Feed, precision: int) -> set[str]:
    """The inputs that reach the runtime unrounded, and that it only compares."""
    computed_with = {name for node in model.graph.all_nodes() if node.op not in DECIDING for name in node.inputs}
    only_compared = [name for name in model.graph.input_names if name not in computed_with]
    return {name for name in only_compared if np.array_equal(rounded(feed[name], precision), feed[name])}


def rounded(value: Any, precision: int) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    with np.errstate(over="ignore"):
        return value.astype(dtypes.to_numpy(precision)).astype(value.dtype)


def _counts(model: Model) -> set[str]:
    """The tensors that only count the results of comparisons, as a TopK does that is spelled out."""
    varying = from_data(model.graph)
    found: set[str] = set()
    for node in model.graph.all_nodes():
        if node.op in ORDERINGS or (node.op in _COUNTING and found.issuperset(varying.intersection(node.reads))):
            found.update(node.outputs)
    return found


def _with_noise(model: Model, precision: int, spared: set[str]) -> tuple[Model, str]:
    """The model with noise on its tensors, and the name of a further input that chooses the draw."""
    facts = facts_of(model)
    names = Namer.for_tensors(model.graph)
    phase = names.fresh("phase")
    numbers = {"amplitude": _NOISE[precision], "one": 1.0, "tie": _TIE_NOISE, "zero": _ZERO_NOISE}
    constants = {key: names.fresh(key) for key in numbers}
    varying = {name for name in from_data(model.graph) if facts[name].dtype in dtypes.FLOATS}
    if precision == dtypes.FLOAT:
        varying -= _counts(model)
    ranked = {name for node in model.graph.all_nodes() if node.op in RANKING for name in node.inputs}

    def emit(nodes: list[Node], op: str, *inputs: str, **attrs: Any) -> str:
        nodes.append(Node(op, inputs, (names.fresh("noise"),), attrs, model.opset))
        return nodes[-1].result

    def shake(nodes: list[Node], name: str, is_rounded: bool) -> str:
        value = emit(nodes, "Cast", name, to=dtypes.FLOAT)
        # Each tensor gets other angles, although every random node has the same seed.
        angles = emit(nodes, "RandomUniformLike", value, high=1000.0 + 7 * len(nodes))
        noise = emit(nodes, "Sin", emit(nodes, "Add", angles, phase))
        if is_rounded or name in ranked:
            relative = emit(nodes, "Mul", noise, constants["amplitude" if is_rounded else "tie"])
            value = emit(nodes, "Mul", value, emit(nodes, "Add", relative, constants["one"]))
        if name in ranked:
            value = emit(nodes, "Add", value, emit(nodes, "Mul", noise, constants["zero"]))
        return emit(nodes, "Cast", value, to=facts[name].dtype)

    def shaken(graph: Graph) -> Graph:
        nodes: list[Node] = []
        renamed = {name: shake(nodes, name, name not in spared) for name in graph.input_names if name in varying}
        for node in graph.nodes:
            nodes.append(rename_node(node, renamed))
            is_rounded = node.op not in _EXACT
            for name in node.outputs:
                if name in varying and (is_rounded or name in ranked):
                    renamed[name] = shake(nodes, name, is_rounded)
        outputs = tuple(Port(renamed.get(port.name, port.name), port.fact) for port in graph.outputs)
        return replace(graph, nodes=tuple(nodes), outputs=outputs)

    graph = map_graphs(model.graph, shaken)
    tensors = {constants[key]: Tensor(np.array(number, np.float32)) for key, number in numbers.items()}
    phase_port = Port(phase, Fact(dtypes.FLOAT, ()))
    graph = replace(graph, inputs=(*graph.inputs, phase_port), constants={**graph.constants, **tensors})
    return model.with_graph(graph), phase


def nudged(value: Any, rng: np.random.Generator) -> Any:
    """Floats moved by one unit in the last place, at random up or down."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    toward = np.where(rng.random(value.shape) < 0.5, -np.inf, np.inf).astype(value.dtype)
    return np.where(np.isfinite(value) & (value != 0), np.nextafter(value, toward), value)
