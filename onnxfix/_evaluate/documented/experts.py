"""The mixtures of experts that onnxruntime has no CPU kernel for, or none that leaves the activations unrounded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfix._evaluate.documented.diffusion import sigmoid, tanh_gelu
from onnxfix._evaluate.documented.registry import MS, Attributes, Inputs, documented, padded
from onnxfix._graph.dtypes import Array
from onnxfix._graph.ir import Node

_JITTER = 0.01
_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu": tanh_gelu,
    "geglu": tanh_gelu,
    "silu": lambda x: x * sigmoid(x),
}


def _lacks_kernel(attrs: Attributes, has_third_layer: bool) -> bool:
    if attrs.get("activation_type") == "swiglu":
        return has_third_layer or attrs.get("swiglu_fusion") != 1 or bool(attrs.get("swiglu_limit_after_activation"))
    return has_third_layer or attrs.get("activation_type") in ("geglu", "relu2")


def _bits(attrs: Attributes, layer: int) -> int:
    return int(attrs.get(f"fc{layer}_expert_weight_bits", attrs.get("expert_weight_bits", 4)))


def _is_coarse_or_lacking(node: Node) -> bool:
    attrs = node.attrs
    if attrs.get("quant_type", "int") != "int":
        return False
    is_coarse = attrs.get("block_size") and (
        8 in (_bits(attrs, 1), _bits(attrs, 2)) or attrs.get("accuracy_level") == 4
    )
    return bool(is_coarse) or _lacks_kernel(attrs, any(node.inputs[8:9]))


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max())
    return np.asarray(powers / powers.sum())


def _routed(scores: Array, given: Array | None, attrs: Attributes) -> dict[int, Any]:
    """One token's experts, with their weights."""
    chosen = np.argsort(scores, kind="stable")[::-1][: attrs.get("k", 1)]
    if attrs.get("use_sparse_mixer"):
        routed: dict[int, Any] = {}
        for expert in chosen:
            rivals = scores[expert] - scores <= 2 * _JITTER * np.maximum(np.abs(scores), scores[expert])
            rivals[list(routed)] = False
            routed[int(expert)] = _softmax(np.where(rivals, scores, -np.inf))[expert]
        return routed
    shares = (_softmax(scores) if given is None else given)[chosen]
    total = shares.sum() if attrs.get("normalize_routing_weights") else 1
    return dict(zip(chosen.tolist(), shares / (total or 1), strict=True))


def _hidden(gate: Array, linear: Array | None, attrs: Attributes) -> Any:
    name = attrs.get("activation_type", "relu")
    if linear is None and name in ("swiglu", "geglu"):
        if not attrs.get("swiglu_fusion"):
            raise NotImplementedError("a gated expert needs a third layer, or a fused one")
        gate, linear = gate.reshape(-1, 2).T if attrs["swiglu_fusion"] == 1 else gate.reshape(2, -1)
    if name != "swiglu":
        return _ACTIVATIONS[name](gate) * (1 if linear is None else linear)
    assert linear is not None
    limit, is_late = attrs.get("swiglu_limit", np.inf), attrs.get("swiglu_limit_after_activation")
    gate = gate if is_late else np.minimum(gate, limit)
    gate = gate * sigmoid(attrs.get("activation_alpha", 1) * gate)
    return np.minimum(gate, limit if is_late else np.inf) * (
        linear.clip(-limit, limit) + attrs.get("activation_beta", 0)
    )


def _mixed(x: Array, scores: Array, layers: list[Any], given: Array | None, attrs: Attributes) -> Array:
    """`layers` has the weights and the bias of each layer in turn."""

    def layer(number: int, expert: int, row: Array) -> Any:
        matrix, bias = layers[2 * number - 2 : 2 * number]
        return None if matrix is None else matrix[expert] @ row + (0 if bias is None else bias[expert])

    rows = x.reshape(len(scores), x.shape[-1])
    y = np.zeros_like(rows)
    for token, row in enumerate(rows):
        for expert, share in _routed(scores[token], None if given is None else given[token], attrs).items():
            y[token] += share * layer(2, expert, _hidden(layer(1, expert, row), layer(3, expert, row), attrs))
    return y.reshape(x.shape)


@documented(f"{MS}MoE", when=lambda node: _lacks_kernel(node.attrs, any(node.inputs[6:7])))
def mixture(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, scores, *layers = padded(inputs, 8)
    return [_mixed(x, scores, layers, None, attrs)]


def _numbers(packed: Array, bits: int) -> Array:
    digits = np.unpackbits(packed, axis=-1, bitorder="little").reshape(*packed.shape[:-1], -1, bits)
    return np.packbits(digits, axis=-1, bitorder="little")[..., 0].astype(np.float32)


def _floats(packed: Array, scales: Array, zero_points: Array | None, bits: int) -> Array:
    numbers = _numbers(packed, bits)
    middle = 2 ** (bits - 1) if zero_points is None else _numbers(zero_points, bits)[..., : scales.shape[-1]]
    by_block = np.atleast_3d(scales)[..., None]
    centred = numbers.reshape(*by_block.shape[:3], -1) - np.broadcast_to(middle, scales.shape).reshape(by_block.shape)
    return np.asarray(centred * by_block).reshape(numbers.shape)


@documented(f"{MS}QMoE", when=_is_coarse_or_lacking)
def quantized_mixture(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, scores, *operands, given = padded(inputs, 15)
    layers = []
    for index in range(3):
        packed, scales, bias = operands[3 * index : 3 * index + 3]
        matrix = None if packed is None else _floats(packed, scales, operands[9 + index], _bits(attrs, index + 1))
        layers += [matrix, bias]
    if given is None and not _lacks_kernel(attrs, layers[4] is not None):
        attrs = {**attrs, "normalize_routing_weights": 1}  # As the CPU's kernel does, whatever the node says.
    return [_mixed(x, scores, layers, given, attrs)]
