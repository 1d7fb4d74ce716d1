"""The axes that the caller declares dynamic, and the example inputs at other sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from onnxfix._support.errors import InputError, unknown_name
from onnxfix._torch.call import Call, Tensors
from onnxfix._torch.nests import name_of

Shapes = dict[str, tuple[int, ...]]


class InputAxis(NamedTuple):
    """One axis of one input tensor."""

    tensor: str
    position: int


@dataclass(frozen=True, eq=False)
class DynamicSize:
    """Axes of the inputs that vary together."""

    name: str
    axes: tuple[InputAxis, ...]

    def of(self, inputs: Tensors) -> int:
        return int(inputs[self.axes[0].tensor].shape[self.axes[0].position])

    def __str__(self) -> str:
        return f"the size {self.name!r} (axis {self.axes[0].position} of {self.axes[0].tensor!r})"


class DynamicAxes:
    """The axes that the caller declares dynamic."""

    def __init__(self, declared: Any, call: Call) -> None:
        if not isinstance(declared, Mapping):
            raise InputError(f"dynamic_axes takes a dict, as in {{'image': {{0: 'batch'}}}}, not {declared!r}.")
        tensors = call.inputs | call.outputs
        # The name of each dynamic axis, those of the outputs too.
        self.names: dict[InputAxis, str] = {}
        groups: dict[object, list[InputAxis]] = {}
        for key, entry in declared.items():
            for tensor in _tensors_called(key, call):
                for position, name in _positions(key, entry, tensors[tensor].ndim).items():
                    axis = InputAxis(tensor, position)
                    self.names[axis] = name or f"{key}_axis_{position}"
                    if tensor in call.inputs:
                        # Axes without a name may still have to agree, so those that look alike move together.
                        group = name or (position, tensors[tensor].shape[position])
                        groups.setdefault(group, []).append(axis)
        self.sizes = [DynamicSize(self.names[axes[0]], tuple(axes)) for axes in groups.values()]
        for size in self.sizes:
            _require_one_length(size, call.inputs)
        self._totals = {size: terms for size in self.sizes if (terms := self._terms(size, call.inputs))}

    @property
    def free_sizes(self) -> list[DynamicSize]:
        return [size for size in self.sizes if size not in self._totals]

    def of_tensor(self, tensor: str) -> dict[int, str]:
        return {axis.position: name for axis, name in self.names.items() if axis.tensor == tensor}

    def _terms(self, total: DynamicSize, inputs: Tensors) -> list[DynamicSize]:
        """The sizes that this one grows with, as an attention mask does with the past and the new tokens."""
        others = [size for size in self.sizes if size is not total]
        words = [word.strip() for word in total.name.split("+")]
        if len(words) > 1 and (named := [size for size in others if size.name in words]):
            return named
        if not all("mask" in name and position == inputs[name].ndim - 1 for name, position in total.axes):
            return []
        size_at = {axis: size for size in others for axis in size.axes}
        lengths = [
            (InputAxis(name, position), tensor.shape[position])
            for name, tensor in inputs.items()
            for position in range(1, tensor.ndim)
            if "mask" not in name
        ]
        sums = [
            {size_at[axis] for axis in (first, second) if axis in size_at}
            for (first, a), (second, b) in itertools.combinations(lengths, 2)
            if a + b == total.of(inputs) and inputs[first.tensor].ndim != inputs[second.tensor].ndim
        ]
        return [*max(sums, key=len)] if sums else []

    def shapes_with(self, size: DynamicSize, length: int, inputs: Tensors) -> Iterator[Shapes]:
        """The inputs' shapes with this size changed: alone, and for a module that ties its sizes, with others."""
        now = size.of(inputs)
        yield self._shapes({size: length}, inputs)
        alike = [other for other in self.free_sizes if other.of(inputs) == now]
        if len(alike) > 1:
            yield self._shapes(dict.fromkeys(alike, length), inputs)
        if now and len(alike) < len(self.free_sizes):
            yield self._shapes({other: max(1, other.of(inputs) * length // now) for other in self.free_sizes}, inputs)

    def _shapes(self, lengths: Mapping[DynamicSize, int], inputs: Tensors) -> Shapes:
        growth = {size: length - size.of(inputs) for size, length in lengths.items()}
        for total, terms in self._totals.items():
            growth[total] = sum(growth.get(term, 0) for term in terms)
        shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
        for size, more in growth.items():
            for name, position in size.axes:
                shapes[name][position] += more
        return {name: tuple(shape) for name, shape in shapes.items()}


def _tensors_called(key: object, call: Call) -> list[str]:
    """One tensor, or all those in an argument or a result, such as a cache."""
    if key in call.inputs or key in call.outputs:
        return [str(key)]
    found = [name for name, place in call.input_places.items() if key in (name_of(place), call.as_passed(place)[0])]
    found = found or [name for name in (*call.inputs, *call.outputs) if name.startswith(f"{key}_")]
    if not found:
        raise unknown_name("input or output", key, [*call.inputs, *call.outputs])
    return found


def _positions(key: object, entry: Any, rank: int) -> dict[int, str | None]:
    is_list = isinstance(entry, Sequence) and not isinstance(entry, str)
    if not is_list and not (isinstance(entry, Mapping) and all(isinstance(n, str) and n for n in entry.values())):
        raise InputError(f"dynamic_axes[{key!r}] takes axes, as in [0] or {{0: 'batch'}}, not {entry!r}.")
    for position in entry:
        if type(position) is not int or not -rank <= position < rank:
            raise InputError(f"dynamic_axes names axis {position!r} of {key!r}, which has {rank} axes.")
    return {position % rank: None if is_list else entry[position] for position in entry}


def _require_one_length(size: DynamicSize, inputs: Tensors) -> None:
    for name, position in size.axes:
        if (length := inputs[name].shape[position]) != size.of(inputs):
            raise InputError(
                f"In args, {size} is {size.of(inputs)}, but axis {position} of {name!r} has the same name and is "
                f"{length}. One name means one size: give them different names."
            )


def element_count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def resized(inputs: Tensors, shapes: Shapes) -> Tensors:
    return {name: _resized(tensor.detach(), shapes[name]) for name, tensor in inputs.items()}


def _resized(tensor: Any, shape: tuple[int, ...]) -> Any:
    """The example's own values over again, so that token ids and masks stay valid."""
    if tuple(tensor.shape) == shape:
        return tensor
    if not tensor.numel():
        tensor = tensor.new_full([1] * tensor.ndim, 0.5 if tensor.is_floating_point() else 1)
    for position, length in enumerate(shape):
        tensor = tensor.index_select(position, torch.arange(length, device=tensor.device) % tensor.shape[position])
    if not tensor.is_floating_point() or torch.equal(tensor, tensor.round()):
        return tensor
    # Equal rows would hide a mix-up of rows, and make ties.
    return tensor * (0.5 + 0.5 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(tensor)
