"""--fix-value: make an input a constant."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._toolkit.graph import Array, Model, Port, Tensor, between, dtypes, shapes_clash
from onnxfix._toolkit.passes import (
    EditContext,
    Edited,
    InputError,
    Specialized,
    counted,
    first_few,
    read_arrays,
    unknown_name,
)

from ..cleanup.fold import with_known_values

_TRUTHS = {"true": 1, "false": 0}


def fix_values(model: Model, context: EditContext) -> Edited | None:
    """What the values decide is folded, and the inputs that only the folded part read are removed."""
    if not context.options.fix_value:
        return None
    graph = model.graph
    ports = {port.name: port for port in graph.inputs}
    values = {}
    for name, given in context.options.fix_value.items():
        if name not in ports:
            raise unknown_name("input", name, ports)
        values[name] = _shaped(ports[name], _typed(ports[name], _read(name, given)))
    constants = {**graph.constants, **{name: Tensor(array) for name, array in values.items()}}
    inputs = tuple(port for port in graph.inputs if port.name not in values)
    fixed = with_known_values(model.with_graph(replace(graph, inputs=inputs, constants=constants)))
    fixed = between(fixed, [], fixed.graph.outputs)
    summary = f"{first_few(list(values))} became constant"
    if unread := [port.name for port in inputs if port.name not in fixed.graph.input_names]:
        summary += f"; removed {counted(len(unread), 'unread input')}: {first_few(unread)}"
    return Edited(fixed, summary, Specialized(values))


def _read(name: str, given: Any) -> Array:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".npy")):
        return next(iter(read_arrays(given, "--fix-value").values()))
    try:
        return np.array([_number(word) for word in given.split(",")] if isinstance(given, str) else given)
    except ValueError:
        raise InputError(
            f"--fix-value takes true, false, numbers with commas between them, or a .npy file, and {name!r} has "
            f"{given!r}."
        ) from None


def _number(word: str) -> float:
    with contextlib.suppress(ValueError):
        return int(_TRUTHS.get(word.strip().lower(), word))
    return float(word)


def _typed(port: Port, array: Array) -> Array:
    dtype = port.fact.dtype
    if not port.fact.container and dtype not in (0, dtypes.STRING) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            typed = array.astype(dtypes.to_numpy(dtype))
        rounds = dtypes.is_floating(dtype) and np.array_equal(np.isfinite(typed), np.isfinite(array))
        if rounds or np.array_equal(typed, array):
            return typed
    raise InputError(f"--fix-value gives {port.name!r} values that it cannot hold: it is {port.fact}.")


def _shaped(port: Port, array: Array) -> Array:
    """A list of numbers takes the input's shape, and one number fills a static shape."""
    declared = port.fact.shape
    if declared is None or not shapes_clash(array.shape, declared):
        return array
    if array.size == 1 and port.fact.static_shape is not None:
        return np.full(port.fact.static_shape, array.item(), array.dtype)
    if array.ndim <= 1:
        with contextlib.suppress(ValueError):
            return array.reshape([size if isinstance(size, int) else -1 for size in declared])
    raise InputError(f"--fix-value gives {port.name!r} the shape {list(array.shape)}, but it is {port.fact}.")
