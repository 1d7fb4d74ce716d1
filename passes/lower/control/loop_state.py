"""Loops that stay loops, with another counter, state or axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import Fact, Graph, Node, Port, Size, prune, read_names, schemas, symbolic
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ...idioms import dims, move_axis, reshape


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


def _appended_rows(g: Builder, body: Graph, state: int) -> Node | None:
    """The Concat that only appends a block of one shape to this state, if the body does nothing else with it."""
    before, after = body.input_names[state + 2], body.output_names[state + 1]
    join = body.index.producer(after)
    if join not in body.nodes or join.kind != "Concat" or join.inputs[:-1] != (before,):
        return None
    if body.index.readers(before) != [join] or body.index.readers(after) or join.inputs[1] == before:
        return None
    is_used_once = body.output_names.count(after) == 1 and not body.index.is_output(before)
    return join if is_used_once and has_one_shape(g, body, join.inputs[1]) else None


def has_one_shape(g: Builder, body: Graph, name: str) -> bool:
    """Whether a tensor of a loop's body has the same shape at every step."""
    if (shape := g.facts[name].shape) is None:
        return False
    origins: set[str] = set()
    for size in filter(symbolic.is_symbolic, shape):
        # A substitution reaches the unknowns inside a minimum or a division too.
        Size.of(size).substituted(lambda atom: origins.add(symbolic.origin(atom)))
    return all(origins.isdisjoint(graph.own_names) for graph in body.graphs())


def with_scan_outputs(g: Builder, body: Graph, rows: Mapping[int, str]) -> tuple[Graph, list[Value | None], list[int]]:
    """For a Loop whose states at these positions give way to scan outputs of these tensors.

    Returns its body, its inputs, and for each of its outputs the old position.
    """
    # A result of a body must be one of its own tensors, and only once.
    copies = [
        Node("Identity", (row,), (f"{body.output_names[state + 1]}/~row",), {}, g.node.opset)
        for state, row in rows.items()
    ]
    scans = [Port(copy.result, g.facts[copy.inputs[0]].declaration()) for copy in copies]
    inputs = tuple(port for index, port in enumerate(body.inputs, -2) if index not in rows)
    outputs = tuple(port for index, port in enumerate(body.outputs, -1) if index not in rows)
    body = prune(replace(body, nodes=(*body.nodes, *copies), inputs=inputs, outputs=(*outputs, *scans)))
    given = [g.value(name) if name else None for index, name in enumerate(g.node.inputs, -2) if index not in rows]
    return body, given, [*(index for index in range(len(g.node.outputs)) if index not in rows), *rows]


def end_to_end(g: Builder, stack: Value, axis: int) -> Value:
    """The tensors of a scan output, joined along one of their own axes."""
    axis %= stack.rank - 1
    count, *sizes = dims(g, stack)
    return reshape(g, move_axis(g, stack, 0, axis), *sizes[:axis], count * sizes[axis], *sizes[axis + 1 :])


@lower(
    "Loop",
    GraphCase("""opset 13 (float[2,3] x, int64 turns = {3}) => (float[2,?] y) <bool yes = {1}> {
        y = Loop<body = b (int64 i, bool go, float[2,?] s) => (bool again, float[2,?] t) { again = Identity(go)
            f = Cast<to = 1>(i)  block = Add(x, f)  t = Concat<axis = 1>(s, block) }>(turns, yes, x) }"""),
    priority=-10,
)
def loop_collecting_rows(g: Builder, inputs: list[Value | None], body: Graph) -> Outputs:
    """Make a scan output of a state that Concat extends at each step."""
    joins = {state: join for state in range(len(inputs) - 2) if (join := _appended_rows(g, body, state))}
    applies(joins)
    body, given, positions = with_scan_outputs(g, body, {state: join.inputs[1] for state, join in joins.items()})
    results = dict(zip(positions, g.multi("Loop", len(positions), *given, body=body), strict=True))
    for state, join in joins.items():
        axis = join.attrs["axis"]
        results[state] = g.Concat(inputs[state + 2], end_to_end(g, results[state], axis), axis=axis)
    return [results[index] for index in range(len(positions))]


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
