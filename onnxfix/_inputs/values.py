"""Values for inputs that the user did not give."""

from __future__ import annotations

import enum
import math
import re
from typing import Any

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._inputs.roles import Role

# A float input of so few elements is a speed, a scale or a threshold.
_SETTINGS_SIZE = 4


class Style(enum.Enum):
    """A way to make up values. From the most telling to the most widely accepted."""

    NATURAL = enum.auto()
    POSITIVE = enum.auto()
    ONES = enum.auto()
    ZEROS = enum.auto()


def is_length(name: str, shape: tuple[int, ...], role: Role) -> bool:
    """Whether an integer input tells the lengths of another one's rows."""
    return len(shape) < 2 and (bool(re.search("len(gth)?s?$", name.lower())) or "sequence_lens" in role.operands)


def made_up(
    name: str, fact: Fact, shape: tuple[int, ...], role: Role, style: Style, length: int, rng: np.random.Generator
) -> Any:
    """`length` is the size that an input such as `lengths` is taken to describe."""
    if fact.container:
        proto = fact.to_proto()
        kind = str(proto.WhichOneof("value"))
        if kind == "map_type":
            return {}
        inner = Fact.from_proto(getattr(proto, kind).elem_type)
        sizes = tuple(size if isinstance(size, int) else 3 for size in ((3,) if inner.shape is None else inner.shape))
        items = [made_up(name, inner, sizes, Role(), style, length, rng) for _ in range(3)]
        return items if kind == "sequence_type" else items[0]
    if fact.dtype == dtypes.STRING:
        return np.array(rng.choice(["one", "two words", "3"], shape), object)
    if "mask" in name.lower() and style is Style.NATURAL and shape:
        values = np.ones(shape)
        if len(shape) > 1 and shape[-1] > 1:
            values[1:, ..., -1] = 0
    elif fact.dtype == dtypes.BOOL:
        values = np.asarray(rng.random(shape) < {Style.ONES: 1, Style.ZEROS: 0}.get(style, 0.5))
    elif dtypes.is_floating(fact.dtype):
        values = _floats(shape, style, rng)
    else:
        values = _integers(name.lower(), fact.dtype, shape, role, style, length, rng)
    return np.asarray(values).astype(dtypes.to_numpy(fact.dtype))


def whole_ends(dtype: int, low: float, high: float) -> tuple[int, int]:
    """The lowest and the highest value of an integer or boolean type in this range."""
    bits = int(re.sub(r"\D", "", dtypes.name(dtype)) or 1)
    least = -(1 << (bits - 1)) if dtypes.name(dtype).startswith("int") else 0
    return max(math.ceil(low), least), min(math.floor(high), least + (1 << bits) - 1)


def within(value: Array, ends: tuple[float, float], style: Style, rng: np.random.Generator) -> Array:
    """A made-up value in the range that the user stated. The natural style spans it, both ends included."""
    dtype = dtypes.from_numpy(value.dtype)
    drawn: Array
    if dtypes.is_floating(dtype):
        largest = float(np.finfo(np.float16 if dtype == dtypes.FLOAT16 else np.float32).max)
        low, high = ends if dtype == dtypes.DOUBLE else np.clip(np.array(ends, float), -largest, largest)
        share = rng.random(value.shape)
        drawn = np.array(low * (1 - share) + high * share)
    else:
        low, high = whole_ends(dtype, *ends)
        drawn = np.array(rng.integers(low, high, value.shape, np.int64 if low < 0 else np.uint64, endpoint=True))
    if style is not Style.NATURAL:
        drawn = np.clip(value.astype(drawn.dtype), drawn.dtype.type(low), drawn.dtype.type(high))
    elif drawn.size:
        for place, end in zip(rng.choice(drawn.size, min(2, drawn.size), replace=False), (high, low), strict=False):
            drawn.flat[place] = end
    return np.asarray(drawn).astype(value.dtype)


def _floats(shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> Array:
    is_setting = len(shape) < 2 and math.prod(shape) <= _SETTINGS_SIZE
    if is_setting and style in (Style.ONES, Style.ZEROS):
        return np.ones(shape)
    if is_setting or style is not Style.NATURAL:
        return np.asarray(rng.uniform(0.55 if is_setting else 0.05, 0.95, shape))
    return np.asarray(rng.standard_normal(shape, np.float32))


def _integers(
    name: str, dtype: int, shape: tuple[int, ...], role: Role, style: Style, length: int, rng: np.random.Generator
) -> Any:
    if style in (Style.ONES, Style.ZEROS):
        return np.full(shape, 1 if style is Style.ONES else 0)
    largest = (1 << (int(re.sub(r"\D", "", dtypes.name(dtype))) - 1)) - 1
    if role.limit:
        if "position" in name and shape and style is Style.NATURAL:
            return np.broadcast_to(np.arange(shape[-1]) % role.limit, shape)
        return rng.integers(0, min(role.limit, largest), shape)
    if is_length(name, shape, role):
        return np.full(shape, length if style is Style.NATURAL else 1)
    if name in ("sr", "sample_rate", "sampling_rate") and style is Style.NATURAL:
        return np.full(shape, 16000)
    if role.compared_with and math.prod(shape) == 1:
        return np.full(shape, rng.choice(role.compared_with))
    if "shape" in role.operands and len(shape) == 1 and shape[0] and style is Style.POSITIVE:
        return [-1, *np.ones(shape[0] - 1, int)]
    if style is Style.POSITIVE:
        return rng.integers(0, 2, shape)
    if dtype == dtypes.UINT8 and len(shape) > 1:
        return rng.integers(1, 256, shape)
    if len(shape) < 2:  # A count or a size.
        return rng.integers(2, min(5, largest + 2), shape)
    return rng.integers(1, min(10, largest + 2), shape)
