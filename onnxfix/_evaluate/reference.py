"""The ONNX reference evaluator, corrected where it gives old opsets the meaning of new ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnxfix._graph.dtypes import Array


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def _flattening(op: str, of_rows: Callable[[Array], Any]) -> type[OpRun]:
    def run(self: OpRun, x: Array, **_: Any) -> tuple[Array]:
        axis = next((attribute.i for attribute in self.onnx_node.attribute if attribute.name == "axis"), 1)
        rows = x.reshape(math.prod(x.shape[:axis]), -1)
        return (of_rows(rows).reshape(x.shape).astype(x.dtype),)

    return type(op, (OpRun,), {"op_domain": "", "_run": run})


def _batch_normalization(self: OpRun, x: Array, *per_channel: Array, epsilon: float = 1e-5, **_: Any) -> tuple[Array]:
    scale, bias, mean, variance = (p.reshape(p.shape + (1,) * (x.ndim - 1 - p.ndim)) for p in per_channel)
    return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


def _skip_normalization(op: str, is_centred: bool) -> type[OpRun]:
    def run(self: OpRun, x: Array, skip: Array, gain: Array, *rest: Array | None, **attrs: Any) -> tuple[Array, ...]:
        given = [*rest, None, None]
        shift, bias = given[:2] if is_centred else (None, given[0])
        total = x + skip + (0 if bias is None else bias)
        mean = total.mean(-1, keepdims=True) * is_centred
        inverse = 1 / np.sqrt(np.square(total - mean).mean(-1, keepdims=True) + float(attrs.get("epsilon", 1e-12)))
        y = (total - mean) * inverse * gain + (0 if shift is None else shift)
        return tuple(each.astype(x.dtype) for each in (y, mean, inverse, total))[: len(self.onnx_node.output)]

    return type(op, (OpRun,), {"op_domain": "com.microsoft", "_run": run})


def reference_evaluator(proto: ModelProto, opset: int) -> ReferenceEvaluator:
    # onnxruntime has these only in float32, where its variance cancels.
    corrected = [
        _skip_normalization("SkipLayerNormalization", is_centred=True),
        _skip_normalization("SkipSimplifiedLayerNormalization", is_centred=False),
    ]
    if opset < 13:
        corrected += [
            _flattening("Softmax", lambda rows: np.exp(_log_softmax(rows))),
            _flattening("LogSoftmax", _log_softmax),
            _flattening("Hardmax", lambda rows: np.arange(rows.shape[1]) == rows.argmax(1)[:, None]),
        ]
    if opset < 14:
        corrected.append(type("BatchNormalization", (OpRun,), {"op_domain": "", "_run": _batch_normalization}))
    return ReferenceEvaluator(proto, new_ops=corrected)
