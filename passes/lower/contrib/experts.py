"""A mixture of experts. Every expert sees every token, since no other form has static sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxfix._toolkit.cases import F32, Case, GraphCase, weights
from onnxfix._toolkit.rules import Builder, Burden, Condition, Value, lower, require

from ...idioms import arange, dim, reshape, reshape_like, take, transpose, widened
from .fused import MS, padded_inputs

_ATTRIBUTES = """activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit
swiglu_limit_after_activation use_sparse_mixer"""
_INTERLEAVED = 1
# The sparse mixer leaves out an expert whose score is further than this share below the best.
_MIXER_MARGIN = 0.02


@dataclass(frozen=True)
class Layer:
    """One layer of all the experts, as one matrix. Their results lie side by side; in the last, their inputs."""

    times: Callable[[Value], Value]
    # [experts, results]
    bias: Value | None


def runs_on_a_cpu(attrs: Mapping[str, Any], has_third_layer: bool) -> bool:
    activation = attrs.get("activation_type", "relu")
    is_fused = attrs.get("swiglu_fusion") == _INTERLEAVED and not attrs.get("swiglu_limit_after_activation")
    return not has_third_layer and (is_fused if activation == "swiglu" else activation not in ("geglu", "relu2"))


def _best(g: Builder, scores: Value, count: int) -> Value:
    """Which experts are the best, as a mask. Among equals, onnxruntime takes the last."""
    experts = arange(g, dim(g, scores, 1))
    backwards = dim(g, scores, 1) - 1 - experts
    _, places = g.multi("TopK", 2, g.Gather(scores, backwards, axis=1), k=count, axis=1)
    return g.ReduceMax(g.Equal(g.Unsqueeze(places, [2]), backwards).cast(scores.dtype), [1], keepdims=0) > 0


def _sparsely_mixed(g: Builder, scores: Value) -> Value:
    """Two picks, each weighed against the experts that come near it."""
    left, shares = scores, []
    for _ in range(2):
        top, is_best = g.ReduceMax(left, [1]), _best(g, left, 1)
        is_far = top - scores > g.Max(g.Abs(scores), top) * _MIXER_MARGIN
        shares.append(g.Where(is_best, g.Softmax(g.Where(is_far, -math.inf, left), axis=1), 0))
        left = g.Where(is_best, -math.inf, left)
    return shares[0] + shares[1]


def _shares(g: Builder, scores: Value, given: Value | None, is_normalized: bool) -> Value:
    """How much of each expert a token gets, as [tokens, experts]."""
    count = g.node.attrs.get("k", 1)
    if g.node.attrs.get("use_sparse_mixer"):
        require(count == 2 and not given, "its sparse mixer does not pick two experts by their scores")
        return _sparsely_mixed(g, scores)
    is_chosen = _best(g, scores, count)
    if not given and is_normalized:
        return g.Softmax(g.Where(is_chosen, scores, -math.inf), axis=1)
    shares = g.Where(is_chosen, widened(given) if given else g.Softmax(scores, axis=1), 0)
    if not is_normalized:
        return shares
    total = g.ReduceSum(shares, [1])
    return shares / g.Where(g.Equal(total, 0), 1, total)


def _activated(g: Builder, y: Value, linear: Value | None) -> Value:
    attrs = g.node.attrs
    name = attrs.get("activation_type", "relu")
    if name in ("swiglu", "geglu") and not linear:
        require(fusion := attrs.get("swiglu_fusion"), "it has neither a third layer nor a fused one")
        if fusion == _INTERLEAVED:
            y, linear = (take(g, y, 2, start, step=2) for start in (0, 1))
        else:
            y, linear = take(g, y, 2, 0, dim(g, y, 2) / 2), take(g, y, 2, dim(g, y, 2) / 2)
    if name == "swiglu":
        assert linear
        alpha, limit = attrs.get("activation_alpha", 1.0), attrs.get("swiglu_limit", math.inf)
        if math.isinf(limit):
            y = g.Swish(y, alpha=alpha)
        elif attrs.get("swiglu_limit_after_activation"):
            y = g.Min(g.Swish(y, alpha=alpha), limit)
        else:
            y = g.Swish(g.Min(y, limit), alpha=alpha)
        beta: float = attrs.get("activation_beta", 0.0)
        return y * ((linear if math.isinf(limit) else g.Clip(linear, -limit, limit)) + beta)
    if name in ("gelu", "geglu"):
        y = g.Gelu(y, approximate="tanh")
    elif name in ("relu", "relu2"):
        y = g.Relu(y) * (y if name == "relu2" else 1)
    else:
        require(name in ("silu", "identity"), f"the rewrite does not handle the activation {name}")
        y = g.Swish(y) if name == "silu" else y
    return y * linear if linear else y


def mixture(
    g: Builder,
    x: Value,
    scores: Value,
    layers: list[Layer],
    experts: int,
    is_normalized: bool,
    given_shares: Value | None = None,
) -> Value:
    """The layers are the first, the last, and where there is one the gate's linear side."""
    first, last, *third = layers
    require(
        not (g.node.attrs.get("use_sparse_mixer") and runs_on_a_cpu(g.node.attrs, bool(third))),
        "onnxruntime's kernels disagree on its use_sparse_mixer",
    )
    g.exact_for(Condition.FINITE)
    g.exact_for(Condition.MODERATE)  # An expert that is not chosen may overflow, and 0 times that is NaN.
    if (count := g.node.attrs.get("k", 1)) < experts:
        g.makes(Burden.SLOWER, f"A mixture of experts now computes all {experts} of them for each token, not {count}.")
    tokens = dim(g, scores, 0)
    rows = reshape(g, x, tokens, dim(g, x, -1))

    def by_expert(layer: Layer) -> Value:
        y = layer.times(rows)
        y = reshape(g, y, tokens, experts, y.size(1) // experts)
        return y + layer.bias if layer.bias else y

    hidden = _activated(g, by_expert(first), by_expert(third[0]) if third else None)
    shares = _shares(g, widened(scores), given_shares, is_normalized).cast(x.dtype)
    y = last.times(reshape(g, hidden * g.Unsqueeze(shares, [2]), tokens, experts * hidden.size(2)))
    return reshape_like(g, y + shares @ last.bias if last.bias else y, x)


def _case(inner: int, **attrs: Any) -> Case:
    layers = (weights(4, inner, 8), weights(4, inner) / 2, weights(4, 8, 6) / 2, weights(4, 8))
    return Case(F32(2, 3, 8), F32(6, 4), *layers, k=2, static=[2], **attrs)


_ONE_EXPERT = (
    "opset 17 (float[n3,8] x, float[n3,1] r) => (float[n3,8] y) <float[1,6,8] a, float[1,8,6] b, float[1,6,8] c> "
)


@lower(
    f"{MS}MoE",
    _case(6, activation_type="gelu"),
    _case(12, activation_type="swiglu", swiglu_fusion=1, swiglu_limit=1.5, activation_alpha=1.7, activation_beta=1.0),
    _case(6, activation_type="silu", normalize_routing_weights=1),
    GraphCase(
        _ONE_EXPERT + f'{{ y = {MS}MoE<k=1, activation_type="silu">(x, r, a, "", b, "", c) }}',
        _ONE_EXPERT
        + """{ g = Einsum<equation="th,eih->ti">(x, a)  l = Einsum<equation="th,eih->ti">(x, c)  s = Sigmoid(g)
        w = Mul(g, s)  h = Mul(w, l)  y = Einsum<equation="ti,ehi->th">(h, b) }""",
    ),
    ignores=_ATTRIBUTES.split(),
    conditions=[Condition.FINITE, Condition.MODERATE],
    burdens=[Burden.SLOWER],
)
def mixture_of_experts(g: Builder, x: Value, inputs: list[Value | None]) -> Value:
    """All the experts in two or three products, and their sum with a weight of 0 for each that is not chosen."""
    _, scores, *operands = padded_inputs(inputs, 8)
    require(scores and operands[0] and operands[2], "it lacks an input")
    assert scores and operands[0]

    def layer(stacked: Value, bias: Value | None, is_last: bool) -> Layer:
        experts, results, width = stacked.sizes
        if is_last:
            matrix = reshape(g, transpose(g, stacked, [0, 2, 1]), experts * width, results)
        else:
            matrix = reshape(g, transpose(g, stacked, [2, 0, 1]), width, experts * results)
        return Layer(lambda rows: rows @ matrix, bias)

    layers = [layer(stacked, operands[at + 1], at == 2) for at in (0, 2, 4) if (stacked := operands[at])]
    return mixture(g, x, scores, layers, operands[0].size(0), bool(g.node.attrs.get("normalize_routing_weights")))
