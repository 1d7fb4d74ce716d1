"""Loops of a known length, sequences with fixed positions, and optionals."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxfix._toolkit.cases import F32, Case, GraphCase
from onnxfix._toolkit.graph import Graph, Node, Operands, dtypes, rename
from onnxfix._toolkit.passes import UNROLLED_NODES, UNROLLED_STEPS
from onnxfix._toolkit.rules import Builder, Declined, Outputs, Value, applies, lower, require

from ...idioms import concat, dim, scalar, take


def _require_small(steps: int, body: Graph) -> None:
    require(steps <= UNROLLED_STEPS, f"its {steps:,} steps are over the limit of {UNROLLED_STEPS}")
    size = steps * sum(1 for _ in body.all_nodes())
    require(size <= UNROLLED_NODES, f"written out, it would have {size:,} nodes, over the limit of {UNROLLED_NODES:,}")


def _with_scalar_ranges(g: Builder, body: Graph) -> Graph:
    """PyTorch gives Range vectors of one element inside a Loop. Runtimes take those there, and ONNX nowhere."""
    nodes = []
    for node in body.nodes:
        for index, name in enumerate(node.inputs if node.kind == "Range" else ()):
            if g.facts[name].rank != 0:
                nodes.append(Node("Squeeze", (name,), (f"{node.result}/~scalar{index}",), {}, node.opset))
                node = node.with_input(index, nodes[-1].result)
        nodes.append(node)
    return body.with_nodes(nodes)


def _stacked(g: Builder, rows: list[Value], axis: int) -> Value:
    require(rows, "it has no steps to stack")
    axis %= rows[0].rank + 1
    return concat(g, [g.Unsqueeze(row, [axis]) for row in rows], axis)


@lower(
    "If",
    GraphCase("""opset 25 (float[2] x) => (float[2] y) <bool c = {0}> {
        y = If<then_branch = t () => (float[2] a) { a = Neg(x) },
            else_branch = e () => (float[2] b) { b = Exp(x) }>(c) }"""),
)
def if_with_known_condition(g: Builder, x: Value, then_branch: Graph, else_branch: Graph) -> Outputs:
    """Keep the branch that is always taken."""
    applies(x.known is not None)
    return g.inline(then_branch if x.known else else_branch, [])


@lower(
    "Loop",
    GraphCase("""opset 13 (float[2] x) => (float[2] y) <int64 turns = {3}, bool yes = {1}> {
        y = Loop<body = b (int64 i, bool go, float[2] s) => (bool again, float[2] t) {
            again = Identity(go)  f = Cast<to = 1>(i)  t = Add(s, f) }>(turns, "", x) }"""),
    priority=10,
)
def loop_without_omitted_inputs(g: Builder, inputs: list[Value | None], body: Graph) -> Outputs:
    """State 2^31 - 2 for an endless trip count, and let the body read true for an omitted condition."""
    limit, running, *_ = *inputs, None, None
    # Exporters write the largest integer for no limit.
    is_endless = limit is None or (limit.known is not None and limit.known.max() >= 2**31 - 1)
    applies(is_endless or not running)
    if not running:
        counter, flag, *state = body.inputs
        true = g.const(np.ones(g.facts[flag.name].static_shape or (), bool)).name
        # The unused input gets a new name, so that the Loop is checked as a whole, where the condition is never false.
        body = replace(rename(body, {flag.name: true}), inputs=(counter, replace(flag, name=f"{true}_unused"), *state))
        g.facts[body.input_names[1]] = g.facts[flag.name]
        body = body.with_nodes(list(body.nodes), {true: g.constants.pop(true)})
    if not is_endless:
        return g.kept(body=body)
    # A parser that reserves room for the scan outputs would take the count at its word.
    require(len(g.node.outputs) == len(inputs[2:]), "it has scan outputs and no trip count")
    return g.kept(m=g.const(2**31 - 2), body=body)


@lower(
    "Loop",
    GraphCase("""opset 13 (float[2] x) => (float[2] y) <int64 turns = {3}, bool yes = {1}> {
        y = Loop<body = b (int64 i, bool go, float[2] s) => (bool again, float[2] t) {
            again = Identity(go)  f = Cast<to = 1>(i)  t = Add(s, f) }>(turns, yes, x) }"""),
)
def unroll_loop(g: Builder, inputs: list[Value | None], body: Graph) -> Outputs:
    """Write out the iterations of a Loop whose length is static, at most 512."""
    limit, running, *state = [*inputs, None, None][: max(2, len(inputs))]
    heeds_condition = running is not None
    require(limit is None or limit.known is not None, "its trip count is computed when the model runs")
    steps = int(limit.known.item()) if limit and limit.known is not None else UNROLLED_STEPS + 1
    rows: list[list[Value]] = []
    body = _with_scalar_ranges(g, body)
    counter_shape, flag_shape = (g.facts[name].static_shape or () for name in body.input_names[:2])
    while len(rows) < steps:
        if heeds_condition and running:
            require(running.known is not None, "its condition is computed when the model runs")
            if not running.known:
                break
        _require_small(len(rows) + 1, body)
        counter = g.Reshape(g.const(len(rows)), list(counter_shape))
        running, *results = g.inline(body, [counter, running or g.Reshape(g.const(True), list(flag_shape)), *state])
        state = [*results[: len(state)]]
        rows.append(results[len(state) :])
    scans = len(g.node.outputs) - len(state)
    return [*state, *(_stacked(g, [row[index] for row in rows], 0) for index in range(scans))]


@lower(
    "Scan",
    GraphCase("""opset 13 (float[3,2] x) => (float[3,2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] row) => (float[2] t) { t = Neg(row) }>(x) }"""),
)
def unroll_scan(
    g: Builder,
    inputs: list[Value],
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None,
    scan_input_directions: list[int] | None,
    scan_output_axes: list[int] | None,
    scan_output_directions: list[int] | None,
) -> Outputs:
    """Write out the iterations of a Scan whose length is static, at most 512."""
    zeros = [0] * (len(inputs) + len(g.node.outputs))
    state = inputs[:-num_scan_inputs]
    scanned = list(
        zip(inputs[-num_scan_inputs:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False)
    )
    first, first_axis, _ = scanned[0]
    steps = first.size(first_axis)
    rows = []
    _require_small(steps, body)
    for step in range(steps):
        items = [g.Gather(x, steps - 1 - step if backwards else step, axis=axis) for x, axis, backwards in scanned]
        results = g.inline(body, [*state, *items])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacks = zip(
        range(len(g.node.outputs) - len(state)),
        scan_output_axes or zeros,
        scan_output_directions or zeros,
        strict=False,
    )
    return [
        *state,
        *(_stacked(g, [row[i] for row in rows][:: -1 if backwards else 1], axis) for i, axis, backwards in stacks),
    ]


@dataclass(frozen=True)
class _Sequence:
    """The tensors of a sequence, each a tensor's name or the number of a part of `split`."""

    items: tuple[str | int, ...]
    # The SplitToSequence that it comes from. Only the parts that are read get cut.
    split: Operands | None = None


def _sequence(g: Builder, value: Value) -> _Sequence:
    """Follow the nodes that built a sequence, back to its start or to one that was followed before."""
    edits = []
    while (key := (_Sequence, value.name)) not in g.memo:
        node = g.producer(value)
        if node is None or node.node.kind not in ("SequenceInsert", "SequenceErase", "Identity"):
            g.memo[key] = _first_sequence(g, node)
            break
        require(not node.is_unknown("position"), "a position in the sequence is computed when the model runs")
        edits.append(node)
        value = g.value(node.node.inputs[0])
    found: _Sequence = g.memo[key]
    if not edits:
        return found
    items = list(found.items)
    for edit in reversed(edits):
        if edit.node.op == "SequenceInsert":
            items.insert(_position(edit, len(items)), edit.node.inputs[1])
        elif edit.node.op == "SequenceErase":
            require(-len(items) <= _position(edit, -1) < len(items), "a position is outside the sequence")
            del items[_position(edit, -1)]
    found = replace(found, items=tuple(items))
    g.memo[_Sequence, edits[0].node.result] = found
    return found


def _position(edit: Operands, default: int) -> int:
    return int(np.asarray(edit.get("position", default)).item())


def _first_sequence(g: Builder, node: Operands | None) -> _Sequence:
    if node and node.node.kind in ("SequenceConstruct", "SequenceEmpty"):
        return _Sequence(node.node.inputs)
    if node is None or node.node.kind != "SplitToSequence":
        raise Declined("the length of the sequence is known only when the model runs")
    require(not node.is_unknown("split"), "the sizes of the parts are computed when the model runs")
    split = node.get("split")
    if isinstance(split, tuple):
        return _Sequence(tuple(range(len(split))), node)
    length = g.value(node.node.inputs[0]).size(node.get("axis"))
    return _Sequence(tuple(range(math.ceil(length / (split or 1)))), node)


def _tensor(g: Builder, sequence: _Sequence, position: int) -> Value:
    item = sequence.items[position]
    if isinstance(item, str):
        return g.value(item)
    assert sequence.split
    x = g.value(sequence.split.node.inputs[0])
    axis = sequence.split.get("axis")
    split = sequence.split.get("split")
    if isinstance(split, tuple):
        return take(g, x, axis, sum(split[:item]), sum(split[: item + 1]))
    if split is None and not sequence.split.get("keepdims"):
        return g.Gather(x, item, axis=axis)
    return take(g, x, axis, item * (split or 1), (item + 1) * (split or 1))


def tensors_of(g: Builder, value: Value) -> list[Value]:
    """Declines unless the length of the sequence and the positions of its edits are fixed."""
    sequence = _sequence(g, value)
    return [_tensor(g, sequence, index) for index in range(len(sequence.items))]


@lower(
    "SequenceAt SequenceLength",
    GraphCase("""opset 13 (float[n,2] x, int64 i = {-2}) => (y) {
        rows = SplitToSequence<keepdims = 0>(x)  y = SequenceAt(rows, i) }"""),
    priority=-10,
)
def sequence_of_rows(g: Builder, x: Value, position: Value | None) -> Value:
    """Gather from the tensor that was split into single rows, whatever their number."""
    split = g.producer(x)
    applies(split and split.node.kind == "SplitToSequence" and not split.is_unknown("split"))
    assert split
    applies(split.get("split") in (None, 1))
    whole = g.value(split.node.inputs[0])
    axis = whole.axis(split.get("axis"))
    if position is None:
        return scalar(g, dim(g, whole, axis))
    keeps_axis = split.given("split") or split.get("keepdims")
    return g.Gather(whole, g.Reshape(position, [1]) if keeps_axis else scalar(g, position), axis=axis)


@lower(
    "SequenceAt SequenceLength ConcatFromSequence",
    GraphCase("""opset 13 (float[n,2] x) => (float[n,2] y) <int64 last = {-1}> {
        e = Exp(x)  both = SequenceConstruct(x, e)  y = SequenceAt(both, last) }"""),
)
def sequence_to_tensors(g: Builder, x: Value, position: Value | None, axis: int | None, new_axis: int | None) -> Value:
    """Use the tensors themselves, where the length of a sequence and the positions in it are fixed."""
    sequence = _sequence(g, x)
    length = len(sequence.items)
    if g.node.op == "SequenceLength":
        return g.const(length)
    require(length, "the sequence is empty")
    if position and position.known is not None:
        require(-length <= position.known.item() < length, "the position is outside the sequence")
        return _tensor(g, sequence, int(position.known.item()))
    items = tensors_of(g, x)
    if position is None:
        return _stacked(g, items, axis or 0) if new_axis else concat(g, items, axis or 0)
    require(len({item.shape for item in items}) == 1, "its position is computed, and the tensors differ in shape")
    return g.Gather(_stacked(g, items, 0), position, axis=0)


@lower("OptionalHasElement OptionalGetElement", Case(F32(2, 3)), Case(F32(2, 3), op="OptionalGetElement"))
def optional_to_tensor(g: Builder, inputs: list[Value | None]) -> Value:
    """Use the tensor itself, where it is certain whether the optional holds one."""
    value = inputs[0] if inputs else None
    if value and value.fact.container:
        source = g.producer(value)
        if source is None or source.node.op != "Optional":
            raise Declined("whether it holds a value is known only when the model runs")
        value = g.value(source.node.inputs[0]) if any(source.node.inputs) else None
    if g.node.op == "OptionalHasElement":
        return g.const(value is not None, dtypes.BOOL)
    if value is None:
        raise Declined("it is always empty")
    return value
