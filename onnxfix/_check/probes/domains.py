"""The values that each input of a region may be given: those that it can hold, and for which ONNX defines a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxfix._check import valid_inputs
from onnxfix._check.origins import Bounds, origins_of
from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Model, Node

# For floats that become integers after some arithmetic, which may enlarge them.
_SAFE_MAGNITUDE = 100.0


@dataclass(frozen=True)
class Domain:
    """The values that one input of a region may be given."""

    dtype: int
    bounds: Bounds
    # A size, an index or a scale: it is varied only a little.
    is_setting: bool
    # Only its sizes are read.
    is_measured: bool
    takes_nan: bool
    takes_zero: bool
    # Floats of a larger magnitude, infinity among them, have no defined result.
    magnitude: float

    @property
    def is_float(self) -> bool:
        return dtypes.is_floating(self.dtype)

    def fitted(self, values: Array) -> Array:
        """The values in this type, with those outside the domain moved into it."""
        if self.dtype == dtypes.BOOL:
            return np.asarray(values > 0)
        low = self.bounds.low
        high = self.bounds.high
        if low >= 0 or self.dtype in dtypes.UNSIGNED:
            values = np.abs(values)
        if self.is_float:
            values = self._defined(values)
        elif self.dtype in dtypes.INTEGERS:
            limits = np.iinfo(dtypes.to_numpy(self.dtype))
            # The lowest integer has no negative, and dividing it by -1 kills the process.
            low = int(max(low, limits.min if limits.bits < 32 else -limits.max, -np.iinfo(np.int64).max))
            high = int(min(high, limits.max, np.iinfo(np.int64).max))
        if math.isfinite(low) or math.isfinite(high):
            values = np.minimum(np.maximum(values, low), high)
        if not self.takes_zero:
            values = np.where(values == 0, 1, values)
        return np.asarray(values).astype(dtypes.to_numpy(self.dtype), copy=False)

    def _defined(self, values: Array) -> Array:
        if self.bounds.whole:
            values = np.nan_to_num(np.round(values), posinf=0, neginf=0)
        if not self.takes_nan:
            values = np.where(np.isnan(values), 0, values)
        if math.isfinite(self.magnitude):
            values = np.clip(values, -self.magnitude, self.magnitude)
        return values


def domains(before: Model, after: Model, nodes: Sequence[Node], types: Mapping[str, int]) -> dict[str, Domain]:
    """The domains of those inputs that can be chosen freely. `nodes` are the old ones; `types` has every input."""
    facts = facts_of(before)
    origins = origins_of(before)

    def feeding(is_use: Callable[[Node, int], bool], stop_at: frozenset[str]) -> set[str]:
        """The tensors that reach such a use."""
        found = {name for node in nodes for index, name in enumerate(node.inputs) if name and is_use(node, index)}
        for node in reversed(nodes):
            if node.op not in stop_at and not found.isdisjoint(node.outputs):
                found.update(node.reads)
        return found

    settings = feeding(lambda node, i: valid_inputs.is_setting(node, i, facts[node.inputs[i]].dtype), op_classes.FIND)
    ordered = feeding(valid_inputs.is_undefined_on_nan, op_classes.FIND)
    converted = feeding(lambda node, i: math.isfinite(_magnitude(node, i, facts)), op_classes.FIND)
    divisors = {node.inputs[1] for node in nodes if node.op in ("Div", "Mod")}
    read = {name for node in nodes if node.op not in op_classes.SHAPE_READERS for name in node.reads}
    measured = {node.inputs[0] for node in nodes if node.op in op_classes.SHAPE_READERS} - read
    found = {}
    for name, dtype in types.items():
        fact = facts[name]
        if fact.tensor or fact.container or dtype in (0, dtypes.STRING) or name in origins.from_sizes:
            continue
        found[name] = Domain(
            dtype=_narrower(dtype, facts_of(after)[name].dtype),
            bounds=origins.bounds(name),
            is_setting=name in settings,
            is_measured=name in measured,
            takes_nan=name not in ordered and name not in converted,
            takes_zero=name not in divisors or dtype not in dtypes.INTEGERS,
            magnitude=_least_magnitude(name, nodes, facts) if name in converted else math.inf,
        )
    return found


def _narrower(old: int, new: int) -> int:
    """An input that a pass retyped can be given only what both types hold."""
    same_kind = {old, new} <= dtypes.FLOATS or {old, new} <= dtypes.SIGNED
    return new if same_kind and dtypes.bits(new) < dtypes.bits(old) else old


def _magnitude(node: Node, index: int, facts: Facts) -> float:
    """The largest float that has a defined result as this input, such as one that becomes an integer."""
    if not dtypes.is_floating(facts[node.inputs[index]].dtype):
        return math.inf
    result = facts[node.result].dtype
    if node.op in ("Cast", "CastLike") and index == 0 and result in dtypes.INTEGERS:
        return 2.0 ** (dtypes.bits(result) - 1) * 0.99
    if (node.op, index) in (("GridSample", 1), ("OneHot", 0), ("NonMaxSuppression", 0), ("DeformConv", 2)):
        return _SAFE_MAGNITUDE
    return 1e30 if node.op.startswith("DynamicQuantize") or node.op in op_classes.RECURRENT else math.inf


def _least_magnitude(name: str, nodes: Sequence[Node], facts: Facts) -> float:
    limits = [
        _magnitude(node, index, facts) for node in nodes for index, read in enumerate(node.inputs) if read == name
    ]
    return min((limit if math.isfinite(limit) else _SAFE_MAGNITUDE for limit in limits), default=_SAFE_MAGNITUDE)
