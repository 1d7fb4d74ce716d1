"""Loops that stay loops, with another counter, state or axes."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import Fact, Graph, Node, Port, read_names, schemas
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower


def _with_first_state(g: Builder, body: Graph, before: Port, position: int, result_position: int) -> Graph:
    """The body with one more state, which grows by 1 at each step."""
    one = g.const(1, before.fact.dtype)
    after = Port(f"{one.name}_next", before.fact)
    step = Node("Add", (before.name, one.name), (after.name,), {}, schemas.RULE_OPSET)
    inputs = (*body.inputs[:position], before, *body.inputs[position:])
    outputs = (*body.outputs[:result_position], after, *body.outputs[result_position:])
    grown = body.with_nodes([*body.nodes, step], {one.name: g.constants.pop(one.name)})
    return replace(grown, inputs=inputs, outputs=outputs)


@lower(
    "Loop",
    GraphCase("""opset 13 (float[2] x) => (float[2] y) <int64 turns = {3}, bool yes = {1}> {
        y = Loop<body = b (int64 i, bool go, float[2] s) => (bool again, float[2] t) {
            again = Identity(go)  f = Cast<to = 1>(i)  t = Add(s, f) }>(turns, yes, x) }"""),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def loop_with_own_counter(g: Builder, inputs: list[Value | None], body: Graph) -> Outputs:
    """Carry the counter as a state, in place of the one that the runtime supplies."""
    counter, *others = body.inputs
    applies(len(inputs) >= 2 and counter.name in read_names(body) and not g.facts[counter.name].rank)
    start = g.const(0)
    unused = Port(f"{start.name}_unused", Fact(start.dtype, ()))
    body = replace(body, inputs=(unused, *others))
    body = _with_first_state(g, body, Port(counter.name, unused.fact), 2, 1)
    count = len(g.node.outputs) + 1
    return g.at(schemas.RULE_OPSET, "Loop", count, *inputs[:2], start, *inputs[2:], body=body)[1:]


@lower(
    "Scan",
    GraphCase("""opset 13 (float[3,2] x) => (float[2,3] y) {
        y = Scan<num_scan_inputs = 1, scan_input_axes = [-1],
            body = b (float[3] row) => (float[3] t) { t = Neg(row) }>(x) }"""),
    ignores="*",
    stage=Stage.SPELLING,
    priority=100,
)
def scan_axes_from_front(
    g: Builder, inputs: list[Value], scan_input_axes: list[int] | None, scan_output_axes: list[int] | None
) -> Outputs:
    """Count the scan axes from the front."""
    reads = scan_input_axes or []
    writes = scan_output_axes or []
    applies(min(reads + writes, default=0) < 0)
    reads = [inputs[index].axis(axis) for index, axis in enumerate(reads, len(inputs) - len(reads))]
    writes = [g.result(index).axis(axis) for index, axis in enumerate(writes, len(g.node.outputs) - len(writes))]
    return g.kept(scan_input_axes=reads or None, scan_output_axes=writes or None)


@lower(
    "Scan",
    GraphCase("""opset 13 (float[3,2] x) => (float[3,2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] row) => (float[2] t) { t = Neg(row) }>(x) }"""),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def scan_with_state(g: Builder, inputs: list[Value], body: Graph, num_scan_inputs: int) -> Outputs:
    """Give a Scan without state one that nothing reads."""
    applies(len(inputs) == num_scan_inputs)
    start = g.const(0.0)
    body = _with_first_state(g, body, Port(f"{start.name}_state", Fact(start.dtype, ())), 0, 0)
    attributes = {**g.node.attrs, "body": body}
    return g.at(schemas.RULE_OPSET, "Scan", len(g.node.outputs) + 1, start, *inputs, **attributes)[1:]
