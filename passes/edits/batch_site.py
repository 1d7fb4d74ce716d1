"""One node of a model whose batch is being freed: where its operands hold the samples, and how to change it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._toolkit.graph import Dim, Facts, Namer, Node, Operands, Shape, Tensor, symbolic

# The batch at which the new model's shapes are inferred. A prime, so that no other size is mistaken for it.
TRIAL_BATCH = 251
_FIRST_OPSET_WITH_EXPAND = 8
_FIRST_OPSET_WITH_RANGE = 11


class Mixed(Exception):
    """With the samples where they now are, this node would not keep them apart. The text completes "The node ..."."""


@dataclass(frozen=True)
class BatchPlace:
    """Where a tensor holds the samples. Along the axis, each has `run` entries in a row, once or several times."""

    axis: int
    # None for a tensor that was made from a shape, and so fits any order.
    run: Dim = 1
    # The latest places at which another axis could have been chosen.
    choices: tuple[int, ...] = ()


@dataclass
class Batch:
    """The state of a model whose batch is being freed, which all its nodes share."""

    # In the old model.
    size: int
    opset: int
    # Of the old model, and of the new one at the trial batch.
    old: Facts
    new: Facts
    names: Namer
    placements: dict[str, BatchPlace]
    # An input whose first axis is the batch.
    first_input: str

    def grown(self, size: Dim) -> Dim:
        """An old size that holds the samples, at the trial batch."""
        return symbolic.product((symbolic.quotient(size, self.size), TRIAL_BATCH))

    def grown_shape(self, name: str, axis: int) -> Shape | None:
        shape = self.old[name].shape
        if shape is None or axis >= len(shape):
            return shape
        return (*shape[:axis], self.grown(shape[axis]), *shape[axis + 1 :])

    def extent(self, name: str) -> Dim:
        """The old size of the axis that holds a tensor's samples."""
        shape = self.old[name].shape or ()
        axis = self.placements[name].axis
        return shape[axis] if axis < len(shape) else None

    def run(self, name: str) -> Dim:
        return self.placements[name].run or symbolic.quotient(self.extent(name), self.size)

    def repeats(self, name: str) -> Dim:
        """How many times the whole batch lies along its axis."""
        extent = self.extent(name)
        if extent is None or self.placements[name].run is None:
            return 1
        found = symbolic.quotient(extent, symbolic.product((self.size, self.run(name))))
        return found or 1


class NodeContext:
    """Collects the nodes and constants that go before one node. They are written in the model's own opset."""

    def __init__(self, batch: Batch, node: Node) -> None:
        self.batch = batch
        self.node = node
        self.operands = Operands(node, batch.old)
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        # Set where the result has another run than the operands.
        self.result_run: int | None = None
        # The operands that hold samples.
        self.batched = [name for name in node.reads if name in batch.placements]

    @property
    def anchor(self) -> str:
        return self.batched[0]

    @property
    def axis(self) -> int:
        return self.batch.placements[self.anchor].axis

    def rank(self, name: str) -> int:
        return self.batch.old[name].rank or 0

    def is_shared(self, name: str) -> bool:
        return bool(name) and name not in self.batch.placements

    def follows_batch(self, name: str) -> bool:
        """Whether a small operand is computed from the batch size already."""
        old = self.batch.old[name]
        new = self.batch.new[name]
        if old.tensor is None:
            return old.symbols is None or new.symbols is None or list(old.symbols.flat) != list(new.symbols.flat)
        return new.tensor is None or new.tensor.key != old.tensor.key

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = self.batch.names.fresh(f"{self.node.result}/~constant")
        self.constants[name] = Tensor(np.asarray(value, dtype))
        return name

    def emit(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = self.batch.names.fresh(f"{self.node.result}/~{op}")
        self.nodes.append(Node(op, inputs, (name,), attrs, self.batch.opset))
        return name

    def batch_times(self, factors: Sequence[int]) -> str:
        """A vector of multiples of the batch size. It is read off an operand if it can be, which suits a later cut."""
        source = self.anchor
        per_sample = symbolic.quotient(self.batch.extent(source), self.batch.size)
        if not isinstance(per_sample, int):
            source = self.batch.first_input
            per_sample = 1
        size = self.emit("Gather", self.emit("Shape", source), self.constant([self.batch.placements[source].axis]))
        if list(factors) == [per_sample]:
            return size
        if per_sample != 1:
            size = self.emit("Div", size, self.constant([per_sample]))
        return size if list(factors) == [1] else self.emit("Mul", size, self.constant(factors))

    def sample_numbers(self, rank: int, axis: int) -> str:
        """0, 1, 2 and so on for each sample, along one axis of a tensor of this rank."""
        if self.batch.opset < _FIRST_OPSET_WITH_RANGE:
            raise Mixed("needs the samples to be counted, which takes opset 11; convert the model first")
        count = self.emit("Reshape", self.batch_times([1]), self.constant([]))
        numbers = self.emit("Range", self.constant(0), count, self.constant(1))
        return self.emit("Reshape", numbers, self.constant([-1 if at == axis else 1 for at in range(rank)]))

    def with_entry(self, vector: str, index: int, entry: str) -> str:
        """A vector of sizes with another entry at one index."""
        fact = self.batch.old[vector]
        length = (fact.static_shape or (0,))[0]
        if index >= length:
            raise Mixed("takes sizes whose number is not known")

        def entries(indices: range) -> list[str]:
            if not indices:
                return []
            if fact.tensor:
                return [self.constant(fact.tensor.array[list(indices)])]
            return [self.emit("Gather", vector, self.constant(indices))]

        return self.emit("Concat", *entries(range(index)), entry, *entries(range(index + 1, length)), axis=0)

    def first_sample(self, name: str, axis: int) -> str:
        """Of a shared tensor that has a copy for each old sample, on an axis of their own."""
        if self.batch.size == 1:
            return name
        tensor = self.batch.old[name].tensor
        if tensor:
            return self.constant(tensor.array.take([0], axis), tensor.array.dtype)
        return self.emit("Gather", name, self.constant([0]), axis=axis)

    def spread(self, name: str, axis: int) -> str:
        """A shared tensor that has a part for each old sample, with one for each new sample, laid out as the anchor."""
        batch = self.batch
        if batch.extent(self.anchor) == batch.size:
            return self._repeated(self.first_sample(name, axis), self.rank(name), axis)
        run = batch.run(self.anchor)
        repeats = batch.repeats(self.anchor)
        if not isinstance(run, int) or not isinstance(repeats, int):
            raise Mixed(f"needs {name!r} for each sample, along an axis of unknown size")
        places = np.arange(repeats * batch.size * run).reshape(repeats, batch.size, run)[:, :1]
        indices = self.emit("Reshape", self._repeated(self.constant(places), 3, 1), self.constant([-1]))
        return self.emit("Gather", name, indices, axis=axis)

    def _repeated(self, name: str, rank: int, axis: int) -> str:
        before = [self.constant([1] * axis)] if axis else []
        after = [self.constant([1] * (rank - axis - 1))] if axis < rank - 1 else []
        counts = self.emit("Concat", *before, self.batch_times([1]), *after, axis=0)
        return self.emit("Expand" if self.batch.opset >= _FIRST_OPSET_WITH_EXPAND else "Tile", name, counts)

    def spread_inputs(self, axes: Mapping[int, int]) -> Node:
        """The node with each of these inputs spread along its axis, where it has the anchor's old size there."""
        node = self.node
        for index, axis in axes.items():
            if self.has_old_batch(index, axis):
                node = node.with_input(index, self.spread(node.inputs[index], axis))
        return node

    def has_old_batch(self, index: int, axis: int) -> bool:
        if index >= len(self.node.inputs) or not self.is_shared(self.node.inputs[index]):
            return False
        shape = self.batch.old[self.node.inputs[index]].shape or ()
        return 0 <= axis < len(shape) and shape[axis] == self.batch.extent(self.anchor)
