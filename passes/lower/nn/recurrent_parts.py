"""Recurrent layers made of plainer recurrent layers, which serves any length."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.graph import schemas
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower
from onnxfix._toolkit.targets import activations_by_direction

from ...idioms import concat, take

_SEQUENCE = F32(3, 2, 2)
# Every other operand has the direction on its first axis.
_SHARED_OPERANDS = (0, 4)


@lower(
    "LSTM GRU RNN",
    Case(
        _SEQUENCE,
        weights(2, 8, 2),
        weights(2, 8, 2),
        weights(2, 16),
        hidden_size=2,
        direction="bidirectional",
        activations=["Sigmoid", "Tanh", "Tanh", "HardSigmoid", "LeakyRelu", "Relu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
        outputs=3,
        static=[2],
    ),
    ignores="*",
    stage=Stage.SPELLING,
    priority=100,
)
def recurrent_by_direction(g: Builder, inputs: list[Value | None], direction: str, layout: int) -> Outputs:
    """Run each direction as a layer of its own, where their activations differ."""
    forward, *backward = activations_by_direction(g.operands)
    applies(backward and backward != [forward] and not layout)
    passes = []
    for index, stated in enumerate([forward, *backward]):
        own = [
            value if value is None or position in _SHARED_OPERANDS else take(g, value, 0, index, index + 1)
            for position, value in enumerate(inputs)
        ]
        attributes = {
            **g.node.attrs,
            "direction": "reverse" if index else "forward",
            "activations": [name for name, _, _ in stated],
            "activation_alpha": [alpha for _, alpha, _ in stated if alpha is not None] or None,
            "activation_beta": [beta for _, _, beta in stated if beta is not None] or None,
        }
        passes.append(g.at(schemas.RULE_OPSET, g.node.op, len(g.node.outputs), *own, **attributes))
    sequences, *states = zip(*passes, strict=True)
    return [concat(g, sequences, 1), *(concat(g, pair, 0) for pair in states)]


def _forget_from_input(g: Builder, gates: Value | None, size: int, count: int) -> Value | None:
    """Weights in the order input, output, forget, with each forget gate the negated input gate."""
    if gates is None:
        return None
    rows = np.arange(gates.size(1))
    is_forget = rows // size % count == 2
    signs = np.where(is_forget, -1, 1).reshape(-1, *[1] * (gates.rank - 2))
    return g.Gather(gates, np.where(is_forget, rows - 2 * size, rows), axis=1) * g.const(signs, gates.dtype)


@lower(
    "LSTM",
    Case(_SEQUENCE, weights(1, 8, 2), weights(1, 8, 2), weights(1, 16), hidden_size=2, input_forget=1, static=[2]),
    Case(
        _SEQUENCE,
        weights(1, 8, 2),
        weights(1, 8, 2),
        *[None] * 4,
        weights(1, 6),
        hidden_size=2,
        input_forget=1,
        outputs=3,
        static=[2],
    ),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def lstm_uncoupled(g: Builder, w: Value, r: Value, b: Value | None, p: Value | None, input_forget: int) -> Outputs:
    """Give the forget gate the input gate's weights negated, since 1 - Sigmoid(x) is Sigmoid(-x)."""
    applies(
        input_forget and all(stated[0][0] == "Sigmoid" for stated in activations_by_direction(g.operands) if stated)
    )
    size = r.size(2)
    return g.kept(
        w=_forget_from_input(g, w, size, 4),
        r=_forget_from_input(g, r, size, 4),
        b=_forget_from_input(g, b, size, 4),
        p=_forget_from_input(g, p, size, 3),
        input_forget=None,
    )
