"""How far apart two results are, and how far is too far."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array

_BY_TYPE = {dtypes.DOUBLE: 1e-6, dtypes.FLOAT: 1e-4, dtypes.FLOAT16: 1e-2, dtypes.BFLOAT16: 5e-2}
_COARSER_TYPES = 0.13
# Equal elements of this size are masks. Left in, they would hide the errors of the others.
_MASK_SIZE = 1e4
# The default over a whole output. It implies a cosine similarity of at least 0.9998.
_OVERALL_RTOL = 2e-2
# Over a whole output: how many tolerances one element may be off, and the share of rows that must keep their top class.
_OUTLIER_FACTOR = 10
_TOP_SHARE = 0.99
# The share of a mask's pixels that near ties may change.
MASK_SHARE = 0.01


@dataclass(frozen=True)
class Difference:
    """How far a result is from the right one.

    `error` is on the scale of `tolerance`; it is infinite where no tolerance could cover the difference.
    """

    error: float = 0.0
    tolerance: float = 0.0
    detail: str = ""
    # False for results that are empty or all NaN, which agree with almost anything.
    informative: bool = True
    # Of integers or truth values of one shape: the share that differ.
    share: float = 0.0

    @property
    def exceeded(self) -> bool:
        return self.error > self.tolerance

    @property
    def severity(self) -> tuple[float, float]:
        if self.tolerance:
            return self.error / self.tolerance, self.tolerance
        return (math.inf if self.error else 0.0), 0.0

    def __str__(self) -> str:
        return self.detail or f"the error is {self.error:.2g}, and the tolerance {self.tolerance:.2g}"


def worst(differences: Iterable[Difference]) -> Difference:
    found = list(differences)
    largest = max(found, key=lambda difference: difference.severity, default=Difference())
    return replace(largest, informative=any(difference.informative for difference in found))


def _mismatch(detail: str) -> Difference:
    return Difference(math.inf, 0.0, detail)


@dataclass(frozen=True)
class Tolerance:
    """How far two results may be apart."""

    rtol: float | None = None
    atol: float | None = None
    # Element types that the results passed through. The coarsest sets the default.
    through: frozenset[int] = frozenset()
    # Whether a result may have another element type than the one it is compared with.
    retyped: bool = False
    # An absolute error that is allowed besides, as a share of the relative tolerance.
    floor: float = 0.0
    # A factor on the default tolerance.
    slack: float = 1.0
    # Whether floats are judged over the whole output instead of element by element. An `atol` turns that off.
    overall: bool = False

    @property
    def is_explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def after(self, types: Iterable[int]) -> Tolerance:
        return replace(self, through=self.through.union(dtype for dtype in types if dtype in _BY_TYPE))

    def computed_in(self, dtype: int) -> Tolerance:
        """For a whole model that computes in this type. Below float32, its outputs are judged overall."""
        if dtype in (dtypes.FLOAT, dtypes.DOUBLE):
            return self
        return replace(self.after([dtype]), overall=True)

    def compare(self, want: Any, got: Any) -> Difference:
        if self.retyped and isinstance(got, np.ndarray) and _is_list_of_maps(want):
            want = np.array([list(row.values()) for row in want], np.float32) if want else got[:0]
        if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
            got = np.array([got[key] for key in want], np.float32)
            want = np.array(list(want.values()), np.float32)
        if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
            return worst(map(self.compare, want, got))
        if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
            return Difference(informative=False) if want is None and got is None else _mismatch("the containers differ")
        if want.shape != got.shape:
            return _mismatch(f"the shape is {list(got.shape)} instead of {list(want.shape)}")
        dtype = dtypes.from_numpy(want.dtype)
        other = dtypes.from_numpy(got.dtype)
        if dtype != other and not self.retyped:
            return _mismatch(f"the type is {dtypes.name(other)} instead of {dtypes.name(dtype)}")
        if dtype == dtypes.FLOAT16 and other == dtypes.FLOAT:  # The wider type holds what overflowed in the narrow one.
            with np.errstate(over="ignore"):
                got = np.where(np.isinf(want) & (got.astype(np.float16) == want), want, got)
        if dtypes.is_floating(dtype):
            return self._compare_floats(want, got, dtype)
        if differing := int(np.count_nonzero(want != got)):
            detail = f"{differing} of {want.size} {dtypes.name(dtype)} values differ"
            return replace(_mismatch(detail), share=differing / want.size)
        return Difference(informative=want.size > 0)

    def _compare_floats(self, want: Array, got: Array, dtype: int) -> Difference:
        default = max(_BY_TYPE.get(each, _COARSER_TYPES) for each in (dtype, *self.through))
        is_overall = self.overall and self.atol is None
        if is_overall:
            default = max(default, _OVERALL_RTOL)
        rtol = default * self.slack if self.rtol is None else self.rtol
        scale = rtol or self.atol or 0.0
        if want.size and np.array_equal(want, got):
            return Difference(0.0, scale)
        is_plain = self.atol is None and rtol and not is_overall
        if is_plain and (error := _ordinary_error(want, got, self.floor)) is not None:
            return Difference(error, scale)
        old = want.astype(np.float64).ravel()
        new = got.astype(np.float64).ravel()
        finite = np.isfinite(old)
        if not finite.all() or not np.isfinite(new).all():
            if not np.array_equal(np.where(finite, 0, old), np.where(np.isfinite(new), 0, new), equal_nan=True):
                return _mismatch("NaN or infinity stands in other places")
            old = old[finite]
            new = new[finite]
        differs = old != new
        if not differs.any():
            return Difference(0.0, scale, informative=old.size > 0)
        gap = np.abs(old - new)
        size = np.abs(old)
        atol = self.atol
        if atol is None:
            # Below its smallest normal number, a type has no relative precision left.
            smallest = float(np.finfo(np.float16 if dtype == dtypes.FLOAT16 else np.float32).tiny)
            telling = differs | (size < _MASK_SIZE)
            typical = _root_mean_square(size[telling]) + smallest
            if is_overall and rtol:
                distance = _root_mean_square(gap[telling]) / typical
                outlier = float((gap / (size + typical)).max()) / _OUTLIER_FACTOR
                return Difference(max(distance, outlier, _lead_lost(want, got, typical)), scale)
            atol = rtol * typical
        allowed = atol + rtol * (size[differs] + self.floor)
        if not allowed.all():
            return _mismatch(f"values differ by up to {gap.max():.2g} where the tolerance is zero")
        return Difference(float((gap[differs] / allowed).max()) * scale, scale)


def _is_list_of_maps(value: Any) -> bool:
    """What ZipMap makes of a matrix."""
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _ordinary_error(want: Array, got: Array, floor: float) -> float | None:
    """The error of float32 results of ordinary size, which float32 itself can compute. None for any others."""
    if want.dtype != np.float32 or got.dtype != np.float32 or not want.size:
        return None
    size = np.abs(want).ravel()
    if not 1 / _MASK_SIZE < size.max() < _MASK_SIZE:
        return None
    with np.errstate(over="ignore"):
        gap = np.abs(got.ravel() - want.ravel())
        gap /= size + np.float32(math.sqrt(np.square(size).mean()) + floor)
    error = float(gap.max())
    return error if math.isfinite(error) else None


def class_axis(shape: tuple[int, ...]) -> int | None:
    """The channels of a map such as [N, C, H, W], and otherwise the last axis."""
    if not shape:
        return None
    axis = 1 if len(shape) >= 4 else len(shape) - 1
    return axis if shape[axis] > 1 else None


def _lead_lost(want: Array, got: Array, typical: float) -> float:
    """The relative error that it takes to change the top classes as they did: small if only near ties tipped."""
    axis = class_axis(want.shape)
    if axis is None:
        return 0.0
    right, found = (np.nan_to_num(each.astype(np.float32), nan=-np.inf) for each in (want, got))
    top = right.max(axis, keepdims=True).astype(np.float64)
    chosen = np.take_along_axis(right, found.argmax(axis, keepdims=True), axis)
    with np.errstate(invalid="ignore"):
        leads = np.nan_to_num((top - chosen) / (np.abs(top) + np.abs(chosen) + 2 * typical))
    return float(np.quantile(leads, _TOP_SHARE, method="higher"))


def _root_mean_square(sizes: Array) -> float:
    largest = float(sizes.max())
    if not largest:
        return 0.0
    return largest * math.sqrt(np.mean(np.square(sizes / largest)))


def example_of(want: Any, got: Any) -> str:
    """The element that differs most, as a parenthesis, or nothing for results that have no such element."""
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return ""
    if want.shape != got.shape or not want.size or want.dtype.kind in "OUS":
        return ""
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(want.astype(np.float64) - got.astype(np.float64)), nan=np.inf)
    same = (want == got) | ((want != want) & (got != got))
    index = int(np.argmax(np.where(same, -1, gap)))
    return f" ({got.flat[index]!s} instead of {want.flat[index]!s})"
