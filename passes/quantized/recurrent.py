"""The LSTM that onnxruntime's dynamic quantizer writes, in floats."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import Model, dtypes
from onnxfix._toolkit.passes import Caveats, Context, Editor, Outcome, Rewriter, richer_opsets
from onnxfix._toolkit.rules import Builder, Burden, Declined, Outputs, Value, require

from ..idioms import concat, dim, filled, flip, take
from ..lower.contrib.fused import MS, padded_inputs
from ..lower.quantized.quantization import BYTE_SPAN, dynamic_levels, whole_product
from .floats import described

_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]
# One step of the hidden state is up to 2/255. Where it rounds the other way, later states move by about as much.
_ONE_STEP = 2 / BYTE_SPAN


def compute_lstm_in_floats(model: Model, context: Context) -> Outcome | None:
    """With --dequantize, compute onnxruntime's DynamicQuantizeLSTM in floats, where the target lacks it.

    Its state is quantized anew at each step in time, and may round the other way. So the check allows for one step.
    """
    found = [node for node in model.graph.all_nodes() if node.kind == f"{MS}DynamicQuantizeLSTM"]
    if not context.options.dequantize or not found:
        return None
    chosen = set(filter(context.objector(model), found))
    declined: list[str] = []

    def rewrite(g: Editor) -> Outputs | None:
        try:
            return _spelled_out(g) if g.node in chosen else None
        except Declined as why:
            declined.append(f"--dequantize leaves {g.node.op} {g.node.label!r} as it is: {why.reason}.")
            return None

    rewriter = Rewriter(model, context.bounds(model))
    rewriter.rewrite_each(rewrite)
    edited = rewriter.finish(richer_opsets(model, context.target))
    if edited is None:
        return Outcome(model, warnings=tuple(declined)) if declined else None
    outcome = described(model, edited, list(edited.replaced), declined)
    summary = f"{outcome.summary}; checked to within one quantization step of its state"
    return replace(outcome, summary=summary, caveats=outcome.caveats | Caveats(rtol=_ONE_STEP))


def _product(g: Builder, x: Value, matrix: Value, scale: Value) -> Value:
    """x is quantized by its own range first."""
    levels, x_scale, zero_point = dynamic_levels(g, x)
    return whole_product(g, levels - zero_point, matrix).cast(dtypes.FLOAT) * (x_scale * scale)


def _side(g: Builder, side: int, *operands: Value | None) -> tuple[Value, Value]:
    """One direction's centred weights and their scale."""
    arrays = [value.known if value else None for value in operands]
    require(all(array is not None for array in arrays), "its weights, scales and zero points must be constant")
    matrix, scale, zero_point = (np.asarray(array)[side].astype(np.float32) for array in arrays)
    return g.weights(matrix - zero_point), g.const(scale)


def _spelled_out(g: Editor) -> Outputs:
    """A Scan over the time steps, since the hidden state is quantized anew at each."""
    x, w, r, b, lengths, first_h, first_c, peepholes, w_scale, w_zero, r_scale, r_zero = padded_inputs(g.inputs, 12)
    assert x and r
    attrs = g.node.attrs
    names = [name.lower() for name in attrs.get("activations", _ACTIVATIONS)]
    require(names in (_ACTIVATIONS, _ACTIVATIONS * 2), "it has other activations than the default ones")
    require(not (peepholes or attrs.get("clip") or attrs.get("input_forget")), "it has peepholes, clip or input_forget")
    require(not lengths, "it has a length for each sequence")
    g.makes(Burden.SLOWER, "A dynamically quantized LSTM became a loop, which is slower than the target's own LSTM.")
    width = r.size(1)
    zeros = filled(g, 0, dtypes.FLOAT, dim(g, x, 1), width)
    results = []
    for side in range(r.size(0)):
        backward = side == 1 or attrs.get("direction") == "reverse"
        projected = _product(g, x, *_side(g, side, w, w_scale, w_zero))
        if b:
            bias = g.Gather(b, side, axis=0)
            projected = projected + (take(g, bias, 0, 0, 4 * width) + take(g, bias, 0, 4 * width))
        state = [g.Gather(given, side, axis=0) if given else zeros for given in (first_h, first_c)]
        steps = flip(g, projected, 0) if backward else projected
        hidden, cell, sequence = _scanned(g, state, steps, *_side(g, side, r, r_scale, r_zero))
        sequence = flip(g, sequence, 0) if backward else sequence
        results.append([g.Unsqueeze(sequence, [1]), g.Unsqueeze(hidden, [0]), g.Unsqueeze(cell, [0])])
    return [concat(g, parts, 0 if index else 1) for index, parts in enumerate(zip(*results, strict=True))]


def _scanned(g: Editor, state: list[Value], steps: Value, recurrence: Value, scale: Value) -> list[Value]:
    width = recurrence.size(0)

    def step(body: Builder, hidden: Value, cell: Value, projected: Value) -> list[Value]:
        gates = projected + _product(body, hidden, body.value(recurrence.name), body.value(scale.name))
        into, out, forget, candidate = (take(body, gates, 1, index * width, (index + 1) * width) for index in range(4))
        cell = body.Sigmoid(forget) * cell + body.Sigmoid(into) * body.Tanh(candidate)
        hidden = body.Sigmoid(out) * body.Tanh(cell)
        return [hidden, cell, body.Identity(hidden)]

    return g.scan(step, state, steps)
