"""The kinds of value that options take: how each is read, from text or from Python, and written as a flag's words."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onnxfix._support.errors import InputError

# In --fix-shape, a size that stays dynamic.
DYNAMIC = -1


class ShapeRange(NamedTuple):
    """The smallest and the largest shape that an input will have."""

    smallest: tuple[int, ...]
    largest: tuple[int, ...]


def names(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _pass_names(flag: str, value: Any) -> tuple[Any, ...]:
    split = (
        item.lower().replace("_", "-").replace(",", " ").split() if isinstance(item, str) else [item]
        for item in names(value)
    )
    return tuple(item for group in split for item in group)


def _entries(value: Any) -> Iterable[Any]:
    """Texts such as "NAME:1,3" or, from a mapping, pairs."""
    return value.items() if isinstance(value, Mapping) else names(value)


def _sizes(written: Any, lowest: int = 0) -> tuple[int, ...]:
    if isinstance(written, str):
        written = map(int, written.lower().strip("[]() ").replace("x", " ").replace(",", " ").split())
    sizes = tuple(map(operator.index, written))
    if not all(lowest <= size < 1 << 62 for size in sizes):
        raise ValueError
    return sizes


def _shapes(flag: str, value: Any, lowest: int = 0) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for entry in _entries(value):
        try:
            name, sizes = entry.rsplit(":", 1) if isinstance(entry, str) else entry
            shapes[name] = _sizes(sizes, lowest)
        except (TypeError, ValueError):
            raise InputError(f"{flag} takes a name and sizes, as in image:1,3,64,64, not {entry!r}.") from None
    return shapes


def _shape_ranges(flag: str, value: Any) -> dict[str, ShapeRange]:
    ranges = {}
    for entry in _entries(value):
        try:
            if isinstance(entry, str):
                name, smallest, largest = entry.rsplit(":", 2)
            else:
                name, ends = entry
                smallest, largest = ends.split(":") if isinstance(ends, str) else ends
            found = ShapeRange(_sizes(smallest), _sizes(largest))
        except (TypeError, ValueError):
            raise InputError(
                f"{flag} takes a name, the smallest sizes and the largest, as in image:1,3,64,64:4,3,640,640, "
                f"not {entry!r}."
            ) from None
        if len(found.smallest) != len(found.largest):
            raise InputError(f"The two shapes of {name!r} in {flag} differ in length.")
        if any(low > high for low, high in zip(*found, strict=True)):
            raise InputError(f"{flag} takes the smallest sizes first, and those of {name!r} are the larger.")
        ranges[name] = found
    return ranges


def _value_ranges(flag: str, value: Any) -> dict[str, tuple[float, float]]:
    ranges = {}
    for entry in _entries(value):
        try:
            name, ends = entry.rsplit(":", 1) if isinstance(entry, str) else entry
            low, high = map(_number, ends.split(",") if isinstance(ends, str) else ends)
        except (TypeError, ValueError):
            raise InputError(
                f"{flag} takes a name, the lowest value and the highest, as in image:0,255, not {entry!r}."
            ) from None
        if low > high:
            raise InputError(f"{flag} takes the lowest value first, and that of {name!r} is the higher.")
        ranges[name] = (low, high)
    return ranges


def _number(written: Any) -> float:
    """An integer stays one, since a float cannot hold every int64."""
    with contextlib.suppress(ValueError):
        return int(str(written))
    if not math.isfinite(number := float(written)):
        raise ValueError
    return number


def _named_sizes(flag: str, value: Any) -> dict[str, int]:
    sizes = {}
    for entry in _entries(value):
        try:
            name, size = entry.rsplit("=", 1) if isinstance(entry, str) else entry
            (sizes[name],) = _sizes(size if isinstance(size, str) else [size])
        except (TypeError, ValueError):
            raise InputError(f"{flag} takes the name of a size and a number, as in batch=1, not {entry!r}.") from None
    return sizes


def _size_ranges(flag: str, value: Any) -> dict[str, tuple[int, int]]:
    ranges = {}
    for entry in _entries(value):
        try:
            name, ends = entry.rsplit("=", 1) if isinstance(entry, str) else entry
            low, high = _sizes(ends.replace(":", ",") if isinstance(ends, str) else ends)
        except (TypeError, ValueError):
            raise InputError(
                f"{flag} takes the name of a size, its least and its most, as in batch=1:8, not {entry!r}."
            ) from None
        if low > high:
            raise InputError(f"{flag} takes the smallest size first, and that of {name!r} is the larger.")
        ranges[name] = (low, high)
    return ranges


def _named_values(flag: str, value: Any) -> dict[str, Any]:
    """The values stay as they were given, since only the model knows their types."""
    values = {}
    for entry in _entries(value):
        pair = entry.split("=", 1) if isinstance(entry, str) else entry
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"{flag} takes an input's name and a value, as in sr=16000, not {entry!r}.")
        values[pair[0]] = pair[1]
    return values


def _renames(flag: str, value: Any) -> dict[str, str]:
    renames = {}
    for entry in _entries(value):
        pair = entry.rsplit("=", 1) if isinstance(entry, str) else entry
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(isinstance(n, str) and n for n in pair):
            raise InputError(f"{flag} takes OLD=NEW, not {entry!r}.")
        renames[pair[0]] = pair[1]
    return renames


def _tensor_names(flag: str, value: Any) -> tuple[str, ...]:
    found = names(value)
    if not all(isinstance(name, str) for name in found):
        raise InputError(f"{flag} takes names, not {value!r}.")
    return tuple(dict.fromkeys(found))


def _amount(flag: str, value: Any) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 <= float(value) < math.inf:
        raise InputError(f"{flag} takes a number that is not negative, not {value!r}.")
    return float(value)


def _joined(sizes: Iterable[float]) -> str:
    return ",".join(map(str, sizes))


def _shape_words(shapes: Mapping[str, Sequence[float]]) -> list[str]:
    return [f"{name}:{_joined(shape)}" for name, shape in shapes.items()]


def _range_words(ranges: Mapping[str, ShapeRange]) -> list[str]:
    return [f"{name}:{_joined(ends.smallest)}:{_joined(ends.largest)}" for name, ends in ranges.items()]


def _assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def _size_range_words(ranges: Mapping[str, tuple[int, int]]) -> list[str]:
    return [f"{name}={low}:{high}" for name, (low, high) in ranges.items()]


def _value_words(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_joined(names(getattr(value, 'flat', value)))}" for name, value in values.items()]


def _plain_words(value: Any) -> list[str]:
    """Arrays in memory have none."""
    return [] if isinstance(value, Mapping) else [str(item) for item in names(value)]


@dataclass(frozen=True)
class Kind:
    """A kind of value."""

    # What stands for it in the help. Empty for a switch.
    placeholder: str
    # Given the flag, for messages, and the value as the user gave it.
    parse: Callable[[str, Any], Any] = lambda flag, value: value
    words: Callable[[Any], list[str]] = _plain_words
    # What a word of the command line becomes.
    type: type = str
    repeats: bool = False
    # In a settings file, a path is relative to that file.
    is_path: bool = False
    # Makes the value of an option that was not given.
    default: Callable[[], Any] = lambda: None


def path(placeholder: str) -> Kind:
    return Kind(placeholder, is_path=True)


def amount(placeholder: str) -> Kind:
    return Kind(placeholder, _amount, type=float)


def name_list(placeholder: str) -> Kind:
    return Kind(placeholder, _tensor_names, repeats=True, default=tuple)


SWITCH = Kind("", default=bool)
COMMAND = Kind("CMD", words=lambda value: [value if isinstance(value, str) else shlex.join(value)])
PASSES = Kind("NAMES", _pass_names, lambda value: [",".join(x for x in value if isinstance(x, str))], repeats=True)
SHAPES = Kind("NAME:1,3,64,64", _shapes, _shape_words, repeats=True, default=dict)
PARTIAL_SHAPES = replace(SHAPES, parse=functools.partial(_shapes, lowest=DYNAMIC))
SHAPE_RANGES = Kind("NAME:1,3,64,64:4,3,640,640", _shape_ranges, _range_words, repeats=True, default=dict)
VALUE_RANGES = Kind("NAME:LOW,HIGH", _value_ranges, _shape_words, repeats=True, default=dict)
SIZES = Kind("NAME=N", _named_sizes, _assignments, repeats=True, default=dict)
SIZE_RANGES = Kind("NAME=MIN:MAX", _size_ranges, _size_range_words, repeats=True, default=dict)
VALUES = Kind("NAME=VALUE", _named_values, _value_words, repeats=True, default=dict)
RENAMES = Kind("OLD=NEW", _renames, _assignments, repeats=True, default=dict)
