"""Tell rounding from a fault, by asking how far rounding alone can move the right outputs.

The reference runs a few more times with a little noise on every computed tensor. A runtime whose outputs stay within
what that does has only rounded differently, or tipped a near tie the other way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, map_graphs, rename_node
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.op_classes import CONTROL_FLOW, DECIDING, QUANTIZING, RANKING, SELECT
from onnxfix._graph.shape_tensors import from_data
from onnxfix._graph.tensor import Tensor

# Well above the error of one operation, so that any tie which rounding tips is tipped by some draw too.
_NOISE = {dtypes.FLOAT: 1e-5, dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 1.6e-2}
_DRAWS = 12
# Equal values that are ranked get a few units in the last place, and equal zeros a little more than nothing.
_TIE_NOISE = 4e-7
_ZERO_NOISE = 1e-30
# These add no rounding error.
_EXACT = SELECT | DECIDING | CONTROL_FLOW | {"Abs", "Cast", "Neg"}


def is_rounding(
    model: Model, feed: Feed, want: Sequence[Any], got: Sequence[Any], tolerance: Tolerance, seconds: float | None
) -> bool:
    """Whether every difference between `want` and `got` is one that rounding can make."""
    precision = max((dtype for dtype in (dtypes.FLOAT, *tolerance.through) if dtype in _NOISE), key=_NOISE.__getitem__)
    noisy, phase = _with_noise(model, precision, _decided_exactly(model, feed, precision))
    wrong = [index for index, pair in enumerate(zip(want, got, strict=True)) if tolerance.compare(*pair).exceeded]
    draws: list[list[Any]] = []
    try:
        evaluator = Evaluator(noisy, seconds)
        for draw in range(_DRAWS):
            draws.append(evaluator.run({**feed, phase: np.float32(draw * 2.4)}))
            if all(_within(want[i], got[i], [results[i] for results in draws], tolerance) for i in wrong):
                return True
    except (CannotRun, RunFailed):
        pass
    return False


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


def _with_noise(model: Model, precision: int, spared: set[str]) -> tuple[Model, str]:
    """The model with noise on its tensors, and the name of a further input that chooses the draw."""
    facts = facts_of(model)
    names = Namer.for_tensors(model.graph)
    phase = names.fresh("phase")
    numbers = {"amplitude": _NOISE[precision], "one": 1.0, "tie": _TIE_NOISE, "zero": _ZERO_NOISE}
    constants = {key: names.fresh(key) for key in numbers}
    varying = {name for name in from_data(model.graph) if facts[name].dtype in dtypes.FLOATS}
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


def cut_before_steps(model: Model) -> tuple[Model, Mapping[str, str]]:
    """End the model before each step function, and begin it again there with a new input.

    A tipped tie would hide any fault behind it. Given the reference's own values, both sides decide alike.
    Returns the tensor that each new input stands for, too.
    """
    facts = facts_of(model)
    graph = model.graph
    names = Namer.for_tensors(graph)
    computed = from_data(graph) - set(graph.input_names)
    fed: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        is_truncation = node.op == "Cast" and facts[node.result].dtype not in dtypes.FLOATS
        if node.op in DECIDING | QUANTIZING or is_truncation:
            for name in node.inputs:
                if name in computed and name not in fed and facts[name].dtype in dtypes.FLOATS:
                    fed[name] = names.fresh("decided")
            node = replace(node, inputs=tuple(fed.get(name, name) for name in node.inputs))
        nodes.append(node)
    inputs = [Port(new, facts[old].declaration()) for old, new in fed.items()]
    outputs = [Port(old, facts[old].declaration()) for old in fed if old not in graph.output_names]
    graph = replace(graph, nodes=tuple(nodes), inputs=(*graph.inputs, *inputs), outputs=(*graph.outputs, *outputs))
    return model.with_graph(graph), {new: old for old, new in fed.items()}


def ranked_positions(model: Model) -> list[str]:
    """The indices that a ranking gives and other nodes read. Among equal values they may be any."""
    facts = facts_of(model)
    read = {name for node in model.graph.nodes for name in node.reads}
    results = [name for node in model.graph.nodes if node.op in RANKING for name in node.outputs]
    return [name for name in results if name in read and facts[name].dtype == dtypes.INT64]


def with_fixed_positions(model: Model, positions: Mapping[str, Any]) -> Model:
    """The readers of these indices get the reference's own, and the runtime's become outputs."""
    facts = facts_of(model)
    graph = model.graph
    names = Namer.for_tensors(graph)
    fixed = {name: names.fresh("positions") for name in positions}
    nodes = tuple(replace(rename_node(node, fixed), outputs=node.outputs) for node in graph.nodes)
    shown = [Port(name, facts[name].declaration()) for name in positions if name not in graph.output_names]
    constants = {**graph.constants, **{fixed[name]: Tensor(value) for name, value in positions.items()}}
    return model.with_graph(replace(graph, nodes=nodes, outputs=(*graph.outputs, *shown), constants=constants))
