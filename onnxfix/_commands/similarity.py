"""The figures that a float16 or quantized model is judged by: cosine similarity, and how often the top class agrees."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfix._evaluate.tolerance import class_axis
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array

# Integers of these types are taken for quantized scores, and wider ones for labels or indices.
_QUANTIZED = (dtypes.INT8, dtypes.UINT8)
# Equal elements of this size are attention masks, which would make any two tensors look alike.
_MASK_SIZE = 1e30


def _are_comparable(want: Any, got: Any) -> bool:
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return False
    return want.shape == got.shape and want.size > 0 and not {want.dtype.kind, got.dtype.kind} & set("OUSc")


def holds_scores(array: Array) -> bool:
    dtype = dtypes.from_numpy(array.dtype)
    return dtypes.is_floating(dtype) or dtype in _QUANTIZED


def _telling_values(want: Array, got: Array) -> tuple[Array, Array]:
    """Both as flat float64, without the masks, infinities and NaNs that they share."""
    a = want.astype(np.float64).ravel()
    b = got.astype(np.float64).ravel()
    # A conversion to float16 turns a mask into the lowest float16, or into minus infinity.
    masked = (a < -_MASK_SIZE) & (b <= -1e4)
    shared = masked | (np.isinf(a) & (a == b)) | (np.isnan(a) & np.isnan(b))
    return (a[~shared], b[~shared]) if shared.any() else (a, b)


def cosine(want: Any, got: Any) -> float | None:
    """Of the two tensors as flat vectors; 0 if only one has a NaN or an infinity. None for labels and containers."""
    if not (_are_comparable(want, got) and holds_scores(want)):
        return None
    a, b = _telling_values(want, got)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return 0.0
    if np.array_equal(a, b):
        return 1.0
    if not (a.any() and b.any()):
        return 0.0
    # Scaled first, so that no square overflows or vanishes.
    a = a / np.abs(a).max()
    b = b / np.abs(b).max()
    return float(np.clip(a @ b / math.sqrt((a @ a) * (b @ b)), -1, 1))


@dataclass
class Similarity:
    """The cosine similarity and top-1 agreement of one output, over all samples so far."""

    cosines: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    agreeing: int = 0
    decisions: int = 0
    axis: int | None = None

    def add(self, want: Any, got: Any) -> None:
        if not _are_comparable(want, got):
            return
        if (value := cosine(want, got)) is None:
            self._count(want == got)
            return
        self.cosines.append(value)
        a, b = _telling_values(want, got)
        self.gaps.append(float(np.abs(a - b).max(initial=0)))
        self.axis = class_axis(want.shape)
        if self.axis is not None:
            same_class = want.astype(np.float64).argmax(self.axis) == got.astype(np.float64).argmax(self.axis)
            # argmax picks a NaN, which is no class.
            self._count(same_class & (np.isnan(want).any(self.axis) == np.isnan(got).any(self.axis)))

    def _count(self, agrees: Array) -> None:
        self.agreeing += int(np.count_nonzero(agrees))
        self.decisions += int(np.size(agrees))

    def to_dict(self) -> dict[str, Any]:
        has_gap = self.gaps and all(map(math.isfinite, self.gaps))
        return {
            "cosine": min(self.cosines, default=None),
            "largest_difference": max(self.gaps) if has_gap else None,
            "top1": self.agreeing / self.decisions if self.decisions else None,
            "top1_count": self.decisions,
            "top1_axis": self.axis,
        }
