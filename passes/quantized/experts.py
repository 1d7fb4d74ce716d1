"""QMoE, the mixture of experts whose weights are packed in a few bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import FLOAT, Array, dtypes
from onnxfix._toolkit.rules import Builder, Value, require

from ..lower.contrib.experts import Layer, mixture, runs_on_a_cpu
from ..lower.contrib.fused import padded_inputs
from .blocks import Blocks, constant, unpacked

# The positions of each layer's weights, which its scales and bias follow, and of its zero points.
_POSITIONS = ((2, 11), (5, 12), (8, 13))
_GIVEN_SHARES = 14


def quantized_mixture(g: Builder, product: Callable[[Value, Blocks], Value]) -> Value:
    """`product` multiplies rows by a transposed matrix, as MatMulNBits does."""
    attrs = g.node.attrs
    require(attrs.get("quant_type", "int") == "int", "its weights are small floats, which the rewrite does not read")
    inputs = padded_inputs(g.inputs, _GIVEN_SHARES + 1)
    x, scores, shares = inputs[0], inputs[1], inputs[_GIVEN_SHARES]
    require(x and scores and inputs[2] and inputs[5], "it lacks an input")
    assert x and scores and inputs[2]
    is_on_cpu = runs_on_a_cpu(attrs, bool(inputs[8]))
    # By default each provider has its own layout, and only the CPU's is known.
    layout = attrs.get("weights_prepacked", -1)
    require(layout == 0 or (layout == -1 and is_on_cpu), "its weights are laid out for one kind of GPU")
    if layout and x.dtype != FLOAT:
        g.warn("QMoE's weights were read as onnxruntime's CPU reads them. A file that was built for CUDA has others.")

    def times(blocks: Blocks, rows: Value) -> Value:
        return product(rows, replace(blocks, scales=blocks.scales.astype(dtypes.to_numpy(rows.dtype))))

    layers = []
    for number, (at, zero_points_at) in enumerate(_POSITIONS, 1):
        if packed := inputs[at]:
            bits = attrs.get(f"fc{number}_expert_weight_bits", attrs.get("expert_weight_bits", 4))
            blocks = _blocks(g, packed, inputs[at + 1], inputs[zero_points_at], bits)
            blocks = _side_by_side(blocks, packed.size(0)) if number == 2 else blocks
            layers.append(Layer(functools.partial(times, blocks), inputs[at + 2]))
    is_normalized = bool(attrs.get("normalize_routing_weights"))
    if is_on_cpu and not is_normalized and not shares:
        g.warn("QMoE's routing weights add up to 1, as on onnxruntime's CPU, which ignores normalize_routing_weights.")
        is_normalized = True
    return mixture(g, x, scores, layers, inputs[2].size(0), is_normalized, shares)


def _blocks(g: Builder, packed: Value, scales: Value | None, zero_points: Value | None, bits: int) -> Blocks:
    require(packed.rank == 3, "its weights do not have three axes")
    experts, rows = packed.size(0), packed.size(0) * packed.size(1)
    codes = unpacked(constant(g, packed, "weights"), bits).reshape(rows, -1)
    factors = constant(g, scales, "scales")
    count = factors.size // rows
    require(factors.size == rows * count > 0 and codes.shape[1] % count == 0, "its scales do not fit its weights")
    offsets = np.array(1 << (bits - 1))
    if zero_points:
        stored = unpacked(constant(g, zero_points, "zero points"), bits)
        # With one for each row, those of an expert's rows share their bytes.
        offsets = stored[:, : rows // experts] if stored.ndim == 2 else stored[..., :count]
        require(offsets.size == factors.size, "its zero points do not fit its scales")
        offsets = offsets.reshape(rows, count)
    return Blocks(codes, factors.reshape(rows, count), offsets, bits, codes.shape[1] // count)


def _side_by_side(blocks: Blocks, experts: int) -> Blocks:
    """From the experts' matrices below each other."""

    def moved(array: Array) -> Array:
        return np.hstack(np.split(array, experts)) if array.ndim else array

    return replace(
        blocks, codes=moved(blocks.codes), scales=moved(blocks.scales), zero_points=moved(blocks.zero_points)
    )
