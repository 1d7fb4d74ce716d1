"""Put a part inside an If, a Loop or a Scan, for faults that show only there."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxfix._diagnosis.submodels import Submodel
from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, rename
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Graph, Node, Port
from onnxfix._graph.tensor import Tensor
from onnxfix._runtimes.smoke_models import with_listed_weights

OWNERS = ("If", "Loop", "Scan")


def inside(owner: str, part: Submodel) -> Submodel:
    """The part's nodes run once, as a subgraph that reads the inputs and constants from outside."""
    graph = part.model.graph
    opset = part.model.opset
    names = Namer.for_tensors(graph)
    body = Graph(graph.nodes, (), graph.outputs, {})
    results = tuple(names.fresh("result") for _ in graph.outputs)
    # A further input keeps the runtime from seeing through the shell.
    one = Port(names.fresh("one"), Fact(dtypes.FLOAT, (1,)))
    constants = dict(graph.constants)
    if owner == "If":
        condition = Node("Cast", (one.name,), (names.fresh("condition"),), {"to": dtypes.BOOL}, opset)
        copy = rename(body, {name: names.fresh(name) for inner in body.graphs() for name in inner.own_names})
        nodes = [condition, Node("If", condition.outputs, results, {"then_branch": body, "else_branch": copy}, opset)]
    elif owner == "Loop":
        count = names.fresh("count")
        constants[count] = Tensor(np.array(1, np.int64))
        going = names.fresh("going")
        constants[going] = Tensor(np.array(True))
        nodes = [Node("Loop", (count, going), results, {"body": _loop_body(body, names, opset)}, opset)]
    else:
        body = replace(body, inputs=(Port(names.fresh("row"), Fact(dtypes.FLOAT, ())),))
        nodes = [Node("Scan", (one.name,), results, {"body": body, "num_scan_inputs": 1}, opset)]
    steps = () if owner == "If" else (1,)
    facts = [replace(port.fact, shape=(*steps, *(port.fact.shape or ()))) for port in graph.outputs]
    inputs = graph.inputs if owner == "Loop" else (*graph.inputs, one)
    model = part.model.with_graph(Graph(tuple(nodes), inputs, tuple(map(Port, results, facts)), constants))
    if model.listed_weights or model.ir_version < 4:
        model = with_listed_weights(model)
    return Submodel(model, [{**feed, one.name: np.ones(1, np.float32)} for feed in part.feeds])


def _loop_body(body: Graph, names: Namer, opset: int) -> Graph:
    step = Port(names.fresh("step"), Fact(dtypes.INT64, ()))
    going = Port(names.fresh("going"), Fact(dtypes.BOOL, ()))
    goes_on = Port(names.fresh("goes_on"), going.fact)
    handed_on = Node("Identity", (going.name,), (goes_on.name,), {}, opset)
    return Graph((*body.nodes, handed_on), (step, going), (goes_on, *body.outputs), {})
