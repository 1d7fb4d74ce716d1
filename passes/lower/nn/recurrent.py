"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxfix._toolkit.cases import F32, I32, Case, weights
from onnxfix._toolkit.passes import UNROLLED_STEPS
from onnxfix._toolkit.rules import Builder, Burden, Condition, Declined, Outputs, Value, applies, lower, require

from ...idioms import arange, concat, dim, filled, take, transpose

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@lower(
    "LSTM GRU RNN",
    Case(
        F32(2, 4, 3), weights(1, 8, 3), weights(1, 8, 2), None, None, F32(2, 1, 2), hidden_size=2, layout=1, outputs=3
    ),
    ignores="*",
    priority=20,
)
def recurrent_time_first(
    g: Builder, x: Value, initial_h: Value | None, initial_c: Value | None, layout: int
) -> Outputs:
    """Transpose a batch-first layout."""
    applies(layout)
    swap = [1, 0, 2]
    states = {
        name: transpose(g, value, swap) for name, value in (("initial_h", initial_h), ("initial_c", initial_c)) if value
    }
    results = g.same(x=transpose(g, x, swap), layout=None, **states)
    return [value and transpose(g, value, swap if index else [2, 0, 1, 3]) for index, value in enumerate(results)]


@lower(
    "LSTM GRU RNN",
    Case(F32(4, 2, 3), weights(1, 8, 3), weights(1, 8, 2), hidden_size=2, outputs=3),
    ignores="*",
    priority=10,
)
def recurrent_sequence_read(g: Builder, inputs: list[Value | None], layout: int) -> Outputs:
    """Add zero times the sequence to the last state, so that the sequence is in use."""
    applies(not layout and len(g.node.outputs) > 1)
    sequence, *states = g.at(g.node.opset, g.node.op, len(g.node.outputs), *inputs, **g.node.attrs)
    nothing = g.Mul(g.ReduceSum(sequence, [0], keepdims=0), 0)
    return [g.Identity(sequence), *(state + nothing for state in states)]


@dataclass
class _Cell:
    """One direction. `step` takes the input's share of the gates and the state, and gives the next state."""

    g: Builder
    recurrence: Value
    recurrence_bias: Value | None
    peepholes: Value | None
    activations: list[Callable[[Value], Value]]
    linear_before_reset: int

    def gates(self, value: Value, count: int) -> list[Value]:
        width = self.recurrence.size(0)
        return [take(self.g, value, -1, index * width, (index + 1) * width) for index in range(count)]

    def recurrent(self, hidden: Value, first: int, last: int) -> Value:
        width = self.recurrence.size(0)
        y = hidden @ take(self.g, self.recurrence, 1, first * width, last * width)
        return y + take(self.g, self.recurrence_bias, 0, first * width, last * width) if self.recurrence_bias else y

    def step(self, op: str, projected: Value, state: list[Value]) -> list[Value]:
        hidden = state[0]
        (gate, *others) = self.activations
        if op == "RNN":
            return [gate(projected + self.recurrent(hidden, 0, 1))]
        if op == "GRU":
            inputs = self.gates(projected, 3)
            past = self.gates(self.recurrent(hidden, 0, 2), 2)
            update = gate(inputs[0] + past[0])
            reset = gate(inputs[1] + past[1])
            kept = (
                reset * self.recurrent(hidden, 2, 3)
                if self.linear_before_reset
                else self.recurrent(reset * hidden, 2, 3)
            )
            return [(1 - update) * others[0](inputs[2] + kept) + update * hidden]
        into, out, forget, candidate = self.gates(projected + self.recurrent(hidden, 0, 4), 4)
        peep = self.gates(self.peepholes, 3) if self.peepholes else None
        if peep:
            into = into + peep[0] * state[1]
            forget = forget + peep[2] * state[1]
        cell = gate(forget) * state[1] + gate(into) * others[0](candidate)
        return [gate(out + peep[1] * cell if peep else out) * others[1](cell), cell]


@lower(
    "LSTM GRU RNN",
    Case(
        F32(4, 2, 3),
        weights(2, 8, 3),
        weights(2, 8, 2),
        weights(2, 16),
        I32(2, low=0, high=4),
        None,
        F32(2, 2, 2),
        weights(2, 6),
        hidden_size=2,
        direction="bidirectional",
        outputs=3,
        static=[0],
    ),
    *(
        Case(
            F32(3, 2, 3),
            weights(1, 6, 3),
            weights(1, 6, 2),
            weights(1, 12),
            hidden_size=2,
            linear_before_reset=n,
            op="GRU",
            outputs=2,
            static=[0],
        )
        for n in (0, 1)
    ),
    Case(
        F32(3, 2, 3),
        weights(1, 2, 3),
        weights(1, 2, 2),
        hidden_size=2,
        direction="reverse",
        activations=["Relu"],
        clip=0.5,
        op="RNN",
        static=[0],
    ),
    ignores=["hidden_size"],
    conditions=[Condition.WITHIN_RANGE],
    burdens=[Burden.SLOWER],
)
def unroll_recurrent(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    p: Value | None,
    direction: str,
    activations: list[str] | None,
    clip: float | None,
    linear_before_reset: int = 0,
) -> Outputs:
    """Write out every time step, for a length of at most 512 that is static or has a --shape-range."""
    op = g.node.op
    steps = g.upper_bound(x.shape[0])
    if steps is None:
        raise Declined("its length is neither static nor bounded by --shape-range")
    length = dim(g, x, 0)
    if not x.is_static(0):
        # The steps past the end read the last row again, and are masked out.
        g.exact_for(Condition.WITHIN_RANGE)
        g.makes(Burden.SLOWER, f"{op} now takes {steps:,} steps, however short its input is.")
        x = g.Gather(x, g.Min(arange(g, steps), length - 1), axis=0)
        sequence_lens = sequence_lens or length
    width = r.size(2)
    require(0 < steps <= UNROLLED_STEPS, f"its {steps:,} steps are not between 1 and the limit of {UNROLLED_STEPS}")
    count = len(_DEFAULT_ACTIVATIONS[op])
    names = [name.capitalize() for name in activations or _DEFAULT_ACTIVATIONS[op] * 2]
    require(set(names) <= {"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"}, "it has an activation with parameters")

    def activation(name: str, clips: bool) -> Callable[[Value], Value]:
        return lambda value: g.op(name, g.Clip(value, -clip, clip) if clip and clips else value)

    results: list[list[Value]] = []
    for side in range(2 if direction == "bidirectional" else 1):
        weight, recurrence, bias, hidden, memory, peepholes = (
            v and g.Gather(v, side, axis=0) for v in (w, r, b, initial_h, initial_c, p)
        )
        assert weight and recurrence
        gates = [activation(name, index < 2) for index, name in enumerate(names[side * count :][:count])]
        cell = _Cell(
            g,
            transpose(g, recurrence, [1, 0]),
            bias and take(g, bias, 0, r.size(1)),
            peepholes,
            gates,
            linear_before_reset,
        )
        projected = x @ transpose(g, weight, [1, 0])
        projected = projected + take(g, bias, 0, 0, r.size(1)) if bias else projected
        initial = (hidden, memory) if op == "LSTM" else (hidden,)
        state = [given or filled(g, 0, x.dtype, dim(g, x, 1), width) for given in initial]
        outputs = {}
        for time in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            new = cell.step(op, g.Gather(projected, time, axis=0), state)
            outputs[time] = new[0]
            if sequence_lens:
                running = g.Unsqueeze(sequence_lens > time, [1])
                outputs[time] = g.Where(running, new[0], 0)
                new = [g.Where(running, now, old) for now, old in zip(new, state, strict=True)]
            state = new
        if sequence_lens and (hidden or memory):
            # The last state of a sequence without steps is zero, not the initial one.
            state = [g.Where(g.Unsqueeze(sequence_lens > 0, [1]), value, 0) for value in state]
        sequence = concat(g, [g.Unsqueeze(outputs[time], [0, 1]) for time in range(steps)], 0)
        if length.known is None:
            sequence = take(g, sequence, 0, 0, length)
        results.append([sequence, *(g.Unsqueeze(value, [0]) for value in state)])
    return [concat(g, parts, 0 if index else 1) for index, parts in enumerate(zip(*results, strict=True))]
