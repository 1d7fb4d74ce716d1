"""What the user said about the inputs to check with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact, shapes_clash
from onnxfix._graph.ir import Port
from onnxfix._inputs.shapes import Ranges
from onnxfix._inputs.values import whole_ends
from onnxfix._support.errors import InputError, unknown_name


@dataclass(frozen=True)
class InputSpec:
    """What the user said about the inputs to check with."""

    data: Mapping[str, Array] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By input: the smallest and the largest shape that will be used.
    ranges: Ranges = field(default_factory=dict)
    # By input: the lowest and the highest value that it will hold.
    values: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def validate(self, ports: Sequence[Port]) -> None:
        declared = {port.name: port.fact for port in ports}
        stated = [("--test-shape", name, shape) for name, shape in self.shapes.items()]
        stated += [("--input-data", name, array.shape) for name, array in self.data.items()]
        stated += [("--shape-range", name, shape) for name, ends in self.ranges.items() for shape in ends]
        for option, name, shape in stated:
            if name not in declared:
                raise unknown_name("input", name, declared)
            if shapes_clash(shape, declared[name].shape):
                raise InputError(f"{option} gives {name!r} the shape {list(shape)}, but it is {declared[name]}.")
        for name, array in self.data.items():
            if not _holds(declared[name].dtype, array):
                raise InputError(f"--input-data gives {name!r} {array.dtype} values, but it is {declared[name]}.")
        for name, ends in self.values.items():
            if name not in declared:
                raise unknown_name("input", name, declared)
            if not _has_values(declared[name], *ends):
                raise InputError(
                    f"--value-range gives {name!r} values from {ends[0]} to {ends[1]}, but it is {declared[name]}."
                )

    def allows(self, name: str, shape: Sequence[int]) -> bool:
        if name not in self.ranges:
            return True
        return all(low <= size <= high for size, low, high in zip(shape, *self.ranges[name], strict=True))


def _has_values(fact: Fact, low: float, high: float) -> bool:
    if fact.container or fact.dtype == dtypes.STRING:
        return False
    if not fact.dtype or dtypes.is_floating(fact.dtype):
        return True
    lowest, highest = whole_ends(fact.dtype, low, high)
    return lowest <= highest


def _holds(dtype: int, array: Array) -> bool:
    if not dtype or dtype == dtypes.STRING:
        return True
    if array.dtype.kind not in "biufV":
        return False
    with np.errstate(all="ignore"):
        return dtypes.is_floating(dtype) or np.array_equal(array.astype(dtypes.to_numpy(dtype)), array)
