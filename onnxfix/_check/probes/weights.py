"""What a region computes from its weights alone, worked out once instead of for each probe."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._evaluate.evaluator import ONNXRUNTIME, CannotRun, Evaluator, RunFailed
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.edits import prune
from onnxfix._graph.extract import between
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.tensor import Tensor

_LARGE_BYTES = 1 << 20


def with_weights_computed(model: Model, seconds: float | None) -> Model:
    """The floats that follow from constants, such as dequantized weights, become constants."""
    graph = model.graph
    if graph.weight_bytes < _LARGE_BYTES:
        return model
    unsure = (name for node in graph.nodes if node.bodies or schemas.is_random(node) for name in node.outputs)
    varying = graph.index.downstream([*graph.input_names, *unsure])
    facts = facts_of(model)
    read = {name for node in graph.nodes if node.result in varying for name in node.reads}
    fixed = [node.result for node in graph.nodes if len(node.outputs) == 1 and node.result not in varying]
    ends = [Port(name, facts[name]) for name in fixed if name in read and facts[name].dtype in dtypes.FLOATS]
    if not ends:
        return model
    try:
        evaluator = Evaluator(between(model, (), ends), seconds)
        values = evaluator.outputs({})
    except (CannotRun, RunFailed):
        return model  # The probes report that.
    if evaluator.name != ONNXRUNTIME:
        return model  # The verdict names its evaluators.
    nodes = tuple(node for node in graph.nodes if node.result not in values)
    constants = {**graph.constants, **{name: Tensor(value) for name, value in values.items()}}
    return model.with_graph(prune(replace(graph, nodes=nodes, constants=constants)))
