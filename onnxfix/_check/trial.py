"""A region as two small graphs that can be run, and what makes two regions the same case."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from onnxfix._check.diff import Diff, Region
from onnxfix._check.origins import origins_of
from onnxfix._check.probes.domains import Domain, domains
from onnxfix._check.probes.edge_sizes import Axis
from onnxfix._evaluate.evaluator import Feed
from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.extract import fragment
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Node
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.tensor import Tensor

# Constants of more elements are learned parameters, and do not make a form of their own.
_FORMULA_ELEMENTS = 8


class Trial:
    """A region as two small graphs that can be run."""

    def __init__(self, diff: Diff, region: Region) -> None:
        self.diff = diff
        self.region = region
        self.facts = facts_of(diff.before)
        # A tensor that was folded is checked in its own region, and is a constant to all the others.
        old_results = [old for old, _ in region.pairs]
        new_results = [new for _, new in region.pairs]
        self.old = fragment(diff.before, [*region.links, *region.old], old_results, diff.for_old_side)
        self.new = fragment(diff.after, [*region.links, *region.new], new_results, diff.for_new_side)
        self.inputs = list(dict.fromkeys([*self.old.free_names, *self.new.free_names]))

    @functools.cached_property
    def old_nodes(self) -> list[Node]:
        return list(self.old.all_nodes())

    @functools.cached_property
    def ops(self) -> set[str]:
        """The operators of both sides."""
        return {node.op for node in (*self.old_nodes, *self.new.all_nodes())}

    @functools.cached_property
    def domains(self) -> Mapping[str, Domain]:
        return self._domains({})

    def learn_types(self, feed: Feed) -> None:
        """Behind a custom operator, only the real values show an input's type."""
        untyped = [name for name in self.inputs if not self.facts[name].dtype and isinstance(feed[name], np.ndarray)]
        if untyped:
            self.domains = self._domains({name: dtypes.from_numpy(feed[name].dtype) for name in untyped})

    def _domains(self, seen_types: Mapping[str, int]) -> Mapping[str, Domain]:
        types = {name: self.facts[name].dtype for name in self.inputs} | dict(seen_types)
        return domains(self.diff.before, self.diff.after, self.old_nodes, types)

    @functools.cached_property
    def _computed_inputs(self) -> list[str]:
        from_sizes = origins_of(self.diff.before).from_sizes
        return [name for name in self.inputs if name in from_sizes and self.facts[name].tensor is None]

    @functools.cached_property
    def measures(self) -> list[Node]:
        """The Shape and Size nodes outside the region that some of its inputs are computed from."""
        nodes = origins_of(self.diff.before).size_arithmetic(self._computed_inputs)
        return [node for node in nodes if node.kind in op_classes.SHAPE_READERS]

    @functools.cached_property
    def lead_in(self) -> Graph:
        """From the results of `measures` to those inputs, so that they can follow when sizes are varied."""
        nodes = origins_of(self.diff.before).size_arithmetic(self._computed_inputs)
        arithmetic = [node for node in nodes if node.kind not in op_classes.SHAPE_READERS]
        measured = {node.result for node in self.measures}
        outputs = [name for name in self._computed_inputs if name not in measured]
        return fragment(self.diff.before, arithmetic, outputs, self.diff.for_old_side)

    @functools.cached_property
    def needs(self) -> list[str]:
        """The tensors whose real values the trial is given."""
        return list(dict.fromkeys([*self.inputs, *(node.result for node in self.measures)]))

    @property
    def input_bytes(self) -> int:
        shapes = (self.facts[name].shape or (None,) * 3 for name in self.inputs)
        return sum(4 * math.prod(size if isinstance(size, int) else 32 for size in shape) for shape in shapes)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.old.constants.values() if tensor.is_weight)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for regions that differ only in names and in the weights that both sides read."""

        def describe(name: str, tensor: Tensor) -> Hashable:
            is_shared = self.old.constants.get(name) is self.new.constants.get(name)
            return (tensor.dtype, tensor.shape) if tensor.is_weight and is_shared else tensor.key

        origins = origins_of(self.diff.before)
        # Integers are sizes and indices, so they make each use of a rewrite its own case.
        own = [
            name for name in self.inputs if self.facts[name].dtype not in dtypes.FLOATS or name in origins.from_sizes
        ]
        inputs = tuple((self.facts[name].declaration().key, origins.bounds(name)) for name in self.inputs)
        return _structure([self.old, self.new], describe), inputs, tuple(own)

    @functools.cached_property
    def form(self) -> Hashable:
        """Equal for regions that also differ in their static sizes and their learned parameters."""
        return self._outline(_FORMULA_ELEMENTS)

    @functools.cached_property
    def family(self) -> Hashable:
        """Equal for forms that differ only in the values that they compute with, such as scales and zero points."""
        return self._outline(0)

    def _outline(self, formula_elements: int) -> Hashable:
        def describe(name: str, tensor: Tensor) -> Hashable:
            is_learned = tensor.is_weight or (tensor.dtype != dtypes.INT64 and tensor.size > formula_elements)
            return (tensor.dtype, len(tensor.shape)) if is_learned else tensor.key

        symbols: dict[Dim, int] = {}

        def outline(name: str) -> Hashable:
            shape = self.facts[name].shape or ()
            return tuple(
                size == 1 if isinstance(size, int) else symbols.setdefault(size, 2 + len(symbols)) for size in shape
            )

        inputs = tuple((self.facts[name].dtype, outline(name), self.domains.get(name)) for name in self.inputs)
        measures = tuple((node.op, node.attrs_key, outline(node.inputs[0])) for node in self.measures)
        return _structure([self.old, self.new, self.lead_in], describe), inputs, measures

    def dynamic_axes(self, feeds: Sequence[Feed]) -> list[Axis]:
        """Empty where the feeds do not show all the sizes."""
        if not all(isinstance(feed.get(name), np.ndarray) for feed in feeds for name in self.needs):
            return []
        axes = []
        for name in self.domains:
            axes += self._axes(name, name, slice(None), [feed[name].shape for feed in feeds])
        for node in self.measures:
            part = slice(node.attrs.get("start"), node.attrs.get("end"))
            values = [feed[node.result].ravel().tolist() for feed in feeds]
            if node.op == "Shape":
                axes += self._axes(node.result, node.inputs[0], part, values)
            elif self.facts[node.result].tensor is None:
                observed = tuple(value[0] for value in values)
                axes.append(Axis(node.result, 0, node.inputs[0], node.result, False, observed))
        return axes

    def _axes(self, holder: str, tensor: str, part: slice, shapes: Sequence[Sequence[int]]) -> list[Axis]:
        fact = self.facts[tensor]
        if len({len(shape) for shape in shapes}) > 1:
            return []
        symbols: Sequence[Dim] = [f"{tensor}:{index}" for index in range(len(shapes[0]))]
        declared: Sequence[Dim] = [None] * len(symbols)
        if fact.shape is not None:
            symbols = fact.shape[part]
            declared = (fact.declaration().shape or ())[part]
        columns = zip(symbols, declared, zip(*shapes, strict=True), strict=False)
        return [
            Axis(holder, index, tensor, symbol, name is not None, observed)
            for index, (symbol, name, observed) in enumerate(columns)
            if not isinstance(symbol, int)
        ]


def _structure(graphs: Sequence[Graph], describe: Callable[[str, Tensor], Hashable]) -> Hashable:
    """The graphs with numbers in place of their tensors' names."""
    numbers: dict[str, int] = {}

    def numbered(names: Sequence[str]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(name, len(numbers)) if name else -1 for name in names)

    described = []
    for graph in graphs:
        nodes = tuple((n.kind, n.opset, n.attrs_key, numbered(n.inputs), numbered(n.outputs)) for n in graph.nodes)
        constants = tuple((numbered([name]), describe(name, tensor)) for name, tensor in graph.constants.items())
        described.append((nodes, constants, numbered(graph.output_names)))
    return tuple(described)
