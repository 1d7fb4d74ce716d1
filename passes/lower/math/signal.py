"""Fourier transforms, as products with tables of sines and cosines."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F32, Case, const, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Declined, Value, lower, require

from ...idioms import arange, concat, dim, move_axis, number, reshape, take, transpose, widened

_TABLE_ELEMENTS = 1 << 23


def _tables(g: Builder, rows: Value, columns: Value, length: Value, dtype: int) -> tuple[Value, Value]:
    """The cosines and sines of 2 pi * row * column / length. Reducing the product first keeps their precision."""
    g.exact_for(Condition.FINITE)  # A fast transform makes NaN of an infinity in other places.
    height = number(rows)
    width = number(columns)
    period = number(length)
    if height is None or width is None or period is None:
        turns = g.Mod(g.Unsqueeze(arange(g, rows), [1]) * arange(g, columns), g.Max(length, 1))
        angles = turns.cast(dtype) * (2 * math.pi / length.cast(dtype))
        return g.Cos(angles), g.Sin(angles)
    require(period > 0, "its length is 0")
    require(height * width <= _TABLE_ELEMENTS, f"a transform of length {period:,} needs too large a table")
    exact = np.outer(np.arange(height), np.arange(width)) % period * (2 * np.pi / period)
    # Zeros must be exact: the sign of an imaginary part of almost nothing decides a phase.
    cos, sin = (g.const(np.round(table, 15), dtype) for table in (np.cos(exact), np.sin(exact)))
    return cos, sin


@lower(
    "DFT",
    Case(F32(2, 6, 1), onesided=1, static=[2]),
    Case(F32(2, 5, 3, 2), const(7, "int64"), const(1, "int64"), inverse=1, static=[3]),
    Case(F32(2, 4, 2), inverse=1, onesided=1, static=[2]),
    conditions=[Condition.FINITE],
)
def dft(g: Builder, x: Value, dft_length: Value | None, axis: int | None, inverse: int, onesided: int) -> Value:
    """Multiply by the Fourier matrix."""
    axis = x.axis(-2 if axis is None else axis)
    y = widened(x)
    to_real = inverse and onesided
    given = dim(g, x, axis)
    length = (given - 1) * 2 if to_real else given
    if dft_length:
        length = reshape(g, dft_length.cast(dtypes.INT64), 1)
    require(x.size(-1) in (1, 2), "its last axis holds neither real nor complex numbers")
    half = length / 2 + 1
    read = g.Min(given, half if to_real else length)
    cos, sin = _tables(g, read, half if onesided and not inverse else length, length, y.dtype)
    y = move_axis(g, take(g, y, axis, 0, read), axis, -2)
    real, *imaginary = (g.Gather(y, part, axis=x.rank - 1) for part in range(x.size(-1)))
    sin = sin if inverse else -sin
    if to_real:
        # Every bin but the first and the middle one also stands for its mirror image.
        bins = arange(g, read)
        twice = g.Unsqueeze(((bins > 0) & (bins * 2 < length)).cast(y.dtype) + 1, [1])
        cos = cos * twice
        sin = sin * twice
    parts = [real @ cos, real @ sin]
    if imaginary:
        parts = [parts[0] - imaginary[0] @ sin, parts[1] + imaginary[0] @ cos]
    y = concat(g, [g.Unsqueeze(part, [x.rank - 1]) for part in parts[: 1 if to_real else 2]], x.rank - 1)
    return move_axis(g, y / length.cast(y.dtype) if inverse else y, -2, axis).cast(x.dtype)


@lower(
    "STFT",
    Case(F32(2, 30, 1), const(4, "int64"), weights(8), static=[2]),
    Case(F32(2, 30, 1), const(5, "int64"), None, const(6, "int64"), onesided=0, static=[2]),
    conditions=[Condition.FINITE, Condition.NOT_EMPTY],
)
def stft(g: Builder, x: Value, frame_step: int, window: Value | None, frame_length: int | None, onesided: int) -> Value:
    """One strided Conv with the windowed Fourier matrix."""
    length = window.size(0) if window else frame_length
    if length is None:
        raise Declined("it has neither a window nor a frame length")
    y = widened(x if x.rank == 3 else g.Unsqueeze(x, [2]))
    bins = length // 2 + 1 if onesided else length
    cos, sin = (
        g.Unsqueeze(table, [1]) for table in _tables(g, g.const([bins]), g.const([length]), g.const([length]), y.dtype)
    )
    parts = [cos, -sin] if y.size(2) == 1 else [concat(g, [cos, sin], 1), concat(g, [-sin, cos], 1)]
    kernel = concat(g, parts, 0)
    frames = g.Conv(transpose(g, y, [0, 2, 1]), kernel * widened(window) if window else kernel, strides=[frame_step])
    return transpose(g, reshape(g, frames, 0, 2, bins, -1), [0, 3, 2, 1]).cast(x.dtype)
