"""The elements of a result that prove nothing on a probe, since the original overflowed or saturated there."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._check.probes.probe import ProbeKind
from onnxfix._check.trial import Trial
from onnxfix._graph import op_classes
from onnxfix._graph.dtypes import Array

# Their state diverges on some noise, whose keys are not normalized and whose decays may be positive.
_UNBOUNDED_STATES = op_classes.operators("GatedDeltaNet LinearAttention")


def without_undefined(trial: Trial, kind: ProbeKind, want: Any, got: Any) -> Any:
    """The new result, with the old one's elements in those places."""
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray) or want.shape != got.shape:
        return got
    old_ops = [node.op for node in trial.old_nodes]
    undefined = np.zeros(want.shape, bool)
    if want.dtype.kind == got.dtype.kind == "f":
        undefined |= _undefined_floats(old_ops, kind, want, got)
        if not trial.ops.isdisjoint(op_classes.SATURATE):
            undefined |= _saturated(want) == _saturated(got)
        if kind is ProbeKind.INFINITY and trial.ops >= {"Pow", "Sqrt"}:
            # C gives minus infinity a power of one half, and no root.
            undefined |= (np.isnan(want) & _is_zero_or_infinite(got)) | (np.isnan(got) & _is_zero_or_infinite(want))
    elif want.dtype.kind == got.dtype.kind == "i" and not op_classes.PRODUCTS.isdisjoint(old_ops):
        # On overflow, some kernels wrap around and others stop at the end of the range.
        limits = np.iinfo(want.dtype)
        if limits.bits >= 32 and kind is not ProbeKind.REAL:
            undefined |= np.isin(want, (limits.min, limits.max)) | np.isin(got, (limits.min, limits.max))
    return np.where(undefined, want.astype(got.dtype), got)


def _undefined_floats(old_ops: list[str], kind: ProbeKind, want: Array, got: Array) -> Array | bool:
    is_elementwise = op_classes.ELEMENTWISE.issuperset(old_ops)
    if kind is ProbeKind.LARGE and not (is_elementwise and len(old_ops) == 1):
        # The original overflowed on its way.
        return np.asarray(~np.isfinite(want))
    if kind is not ProbeKind.REAL and not _UNBOUNDED_STATES.isdisjoint(old_ops) and not np.isfinite(want).all():
        return True
    if kind in (ProbeKind.INFINITY, ProbeKind.NAN) and "LogSoftmax" in old_ops and want.dtype == np.float64:
        # onnxruntime's float64 kernel takes a sum that is NaN for a tiny number.
        return np.asarray(np.isnan(got) & np.isnan(want).any())
    if kind is ProbeKind.INFINITY and not op_classes.SUMS_OF_PRODUCTS.isdisjoint(old_ops):
        # Whether a sum of infinities is infinite or NaN depends on how it is grouped.
        return np.asarray(~np.isfinite(want) & ~np.isfinite(got))
    return False


def _is_zero_or_infinite(values: Array) -> Array:
    return np.asarray((values == 0) | np.isinf(values))


def _saturated(values: Array) -> Array:
    largest = np.finfo(values.dtype).max
    return np.clip(values, -largest, largest)
