"""Attention on sequences without their padding, and the forms of GroupQueryAttention that a CPU's kernel lacks."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from onnxfix._evaluate.documented.registry import MS, Attributes, Inputs, documented, padded
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.ir import Node

_IR_VERSION = 8


def _offsets(lengths: Array, time: int) -> Array:
    """The places of the tokens in the padded batch, and then those of the padding."""
    if ((lengths < 0) | (lengths > time)).any():
        raise ValueError("a length is outside the sequence")
    is_padding = np.arange(time) >= lengths[:, None]
    return np.argsort(is_padding.ravel(), kind="stable").reshape(is_padding.shape).astype(np.int32)


@documented(f"{MS}RemovePadding")
def remove_padding(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, lengths = inputs
    offsets = _offsets(lengths, x.shape[1])
    rows = np.concatenate([sample[:length] for sample, length in zip(x, lengths, strict=True)])
    return [rows, offsets, np.cumsum([0, *lengths], dtype=np.int32), lengths.max(keepdims=True)]


@documented(f"{MS}RestorePadding")
def restore_padding(inputs: Inputs, attrs: Attributes) -> list[Array]:
    rows, offsets = inputs
    if not np.array_equal(np.sort(offsets, None), np.arange(offsets.size)):
        raise ValueError("the offsets do not name each place once")
    y = np.zeros((offsets.size, rows.shape[1]), rows.dtype)
    y[offsets.ravel()[: len(rows)]] = rows
    return [y.reshape(*offsets.shape, rows.shape[1])]


def _attended(parts: list[Array], offsets: Array, starts: Array, bias: Array | None, attrs: Attributes) -> Array:
    """Each of the three parts is [tokens, heads, width]."""
    if (
        starts[0]
        or starts[-1] != len(parts[0])
        or not np.array_equal(offsets, _offsets(np.diff(starts), offsets.shape[1]))
    ):
        raise ValueError("the offsets and the lengths do not fit the tokens")
    y = np.zeros_like(parts[2])
    for sample, (start, end) in enumerate(itertools.pairwise(starts)):
        q, k, v = (part[start:end] for part in parts)
        scores = np.einsum("qhw,khw->hqk", q, k) * (attrs.get("scale") or q.shape[2] ** -0.5)
        if bias is not None:
            scores = scores + bias[sample % len(bias), :, : len(q), : len(q)]
        powers = np.exp(scores - scores.max(2, keepdims=True, initial=-np.inf))
        y[start:end] = np.einsum("hqk,khw->qhw", powers / powers.sum(2, keepdims=True), v)
    return y.reshape(len(y), y.shape[1] * y.shape[2])


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


@documented(f"{MS}PackedAttention")
def packed_attention(inputs: Inputs, attrs: Attributes) -> list[Array]:
    x, w, b, offsets, starts, bias = padded(inputs, 6)
    ends = np.cumsum(attrs.get("qkv_hidden_sizes", [w.shape[1] // 3] * 3))
    parts = [_by_head(part, attrs["num_heads"]) for part in np.split(x @ w + b, ends[:2], axis=1)]
    return [_attended(parts, offsets, starts, bias, attrs)]


@documented(f"{MS}PackedMultiHeadAttention")
def packed_multi_head_attention(inputs: Inputs, attrs: Attributes) -> list[Array]:
    *given, b, offsets, starts, bias = padded(inputs, 7)
    heads = attrs["num_heads"]
    parts = list(np.moveaxis(given[0], 2, 0)) if given[0].ndim == 4 else [_by_head(part, heads) for part in given]
    if b is not None:
        shares = np.split(b, np.cumsum([heads * part.shape[2] for part in parts[:2]]))
        parts = [part + _by_head(share, heads) for part, share in zip(parts, shares, strict=True)]
    return [_attended(parts, offsets, starts, bias, attrs)]


def _in_onnxruntime(op: str, inputs: Inputs, attrs: Attributes, count: int) -> list[Any]:
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op, names, [f"y{index}" for index in range(count)], domain=MS[:-1], **attrs)
    ports = [helper.make_tensor_value_info(name, dtypes.from_numpy(x.dtype), x.shape) for name, x in feed.items()]
    graph = helper.make_graph([node], op, ports, list(map(helper.make_empty_tensor_value_info, node.output)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, 1)], ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return list(session.run(None, feed))


def _normalized(x: Array, gain: Array, epsilon: float) -> Array:
    rows = _by_head(x, x.shape[2] // len(gain))
    return np.asarray(rows / np.sqrt(np.square(rows).mean(3, keepdims=True) + epsilon) * gain).reshape(x.shape)


def _resident(length: int, capacity: int, window: int) -> int:
    """How many tokens a sliding cache holds."""
    while length > capacity:
        length -= capacity - window + 1
    return length


def _is_beyond_the_kernel(node: Node) -> bool:
    return any(node.inputs[14:17]) or bool(node.attrs.get("sliding_window_cache"))


@documented(f"{MS}GroupQueryAttention", when=_is_beyond_the_kernel)
def grouped_attention(inputs: Inputs, attrs: Attributes) -> list[Array]:
    """onnxruntime's kernel, with the norms before it, and with zeros in the rows that it leaves unwritten."""
    q, k, v, *rest, query_gain, key_gain, counts = padded(inputs, 17)
    if inputs[5].max(initial=0) >= inputs[6].item():
        raise ValueError("a sample is longer than total_sequence_length")
    if query_gain is not None:
        if k is None:
            ends = len(query_gain) * np.cumsum([attrs["num_heads"], attrs["kv_num_heads"]])
            q, k, v = np.split(q, ends, axis=2)
        epsilon = attrs.get("qk_norm_epsilon", 1e-6)
        q = _normalized(q, query_gain, attrs.get("q_norm_epsilon", epsilon))
        k = _normalized(k, key_gain, attrs.get("k_norm_epsilon", epsilon))
    operands = [q, k, v, *rest, None, None, counts]
    while operands[-1] is None:
        operands.pop()
    others = {name: value for name, value in attrs.items() if not name.endswith("_norm_epsilon")}
    y, keys, values = _in_onnxruntime("GroupQueryAttention", operands, others, 3)
    for sample, length in enumerate(inputs[5].ravel() + 1):
        if attrs.get("sliding_window_cache"):
            length = _resident(length, keys.shape[2], attrs["local_window_size"])
        elif counts is None:
            continue
        keys[sample, :, length:] = values[sample, :, length:] = 0
        if counts is not None:
            y[sample, counts[sample] :] = 0
    return [y, keys, values]
