"""The operators that onnxruntime's optimizer writes into diffusion models for a GPU."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._evaluate.documented.registry import MS, Attributes, Inputs, documented, padded
from onnxfix._graph.dtypes import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def gelu(x: Array) -> Array:
    return np.asarray(x * (1 + _erf(x / math.sqrt(2))) / 2)


def tanh_gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


@documented(f"{MS}BiasAdd")
def bias_add(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, bias, skip = inputs
    return [x + bias + skip]


@documented(f"{MS}BiasSplitGelu")
def bias_split_gelu(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, bias = inputs
    left, right = np.split(x + bias, 2, axis=-1)
    return [left * gelu(right)]


@documented(f"{MS}GemmFastGelu")
def gemm_fast_gelu(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, w, bias = padded(inputs, 3)
    return [tanh_gelu(x @ w + (0 if bias is None else bias))]


@documented(f"{MS}GroupNorm", f"{MS}SkipGroupNorm")
def group_norm(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, gamma, beta, skip, bias = padded(inputs, 5)
    axis = -1 if attrs.get("channels_last", 1) else 1
    total = np.moveaxis(x, axis, -1)
    if skip is not None:
        total = total + (skip[:, None, None] if skip.ndim == 2 else np.moveaxis(skip, axis, -1))
    if bias is not None:
        total = total + bias
    batch, height, width, channels = total.shape
    grouped = total.astype(np.float64).reshape(batch, height * width, attrs["groups"], channels // attrs["groups"])
    variance = grouped.var((1, 3), keepdims=True) + attrs.get("epsilon", 1e-5)
    y = ((grouped - grouped.mean((1, 3), keepdims=True)) / np.sqrt(variance)).reshape(total.shape) * gamma + beta
    return [np.moveaxis(each, -1, axis) for each in (y * sigmoid(y) if attrs.get("activation") else y, total)]


@documented(f"{MS}NhwcConv")
def nhwc_conv(inputs: Inputs, attrs: Attributes) -> list[Array]:
    """The weights have their channels last too."""
    x, w, bias = padded(inputs, 3)
    count = x.ndim - 2
    strides, dilations = (np.array(attrs.get(name, (1,) * count)) for name in ("strides", "dilations"))
    sizes = np.array(x.shape[1:-1])
    reach = (np.array(w.shape[1:-1]) - 1) * dilations + 1
    before, after = np.reshape(attrs.get("pads", (0,) * 2 * count), (2, count))
    if (mode := attrs.get("auto_pad", "NOTSET")).startswith("SAME"):
        needed = np.maximum((sizes - 1) // strides * strides + reach - sizes, 0)
        before = (needed + (mode == "SAME_LOWER")) // 2
        after = needed - before
    x = np.pad(x, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    spans = sizes + before + after - reach + 1
    groups = attrs.get("group", 1)
    y = np.float32(0)
    for tap in np.ndindex(*w.shape[1:-1]):
        window = x[:, *map(slice, tap * dilations, tap * dilations + spans, strides)]
        pairs = zip(np.split(window, groups, -1), np.split(w[:, *tap], groups), strict=True)
        y = y + np.concatenate([part @ kernel.T for part, kernel in pairs], -1)
    return [np.asarray(y if bias is None else y + bias)]
