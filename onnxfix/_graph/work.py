"""What nodes cost to run, worked out from their sizes. The driver chooses by it, and the report states it.

The rates are those of onnxruntime on one core, rounded. Only their ratios matter.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxfix._graph import dtypes, op_classes, schemas, symbolic
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.multiply_adds import COUNTS
from onnxfix._graph.op_classes import operators
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.tensor import Tensor

# A rewrite is costly past this multiple of what it replaces,
COSTLY = 1.5
# unless it adds less than this, which nobody notices.
NOTICED_NANOSECONDS = 50_000
NOTICED_BYTES = 1 << 16

_PER_NODE = 300
_PER_MULTIPLY_ADD = 0.025
# For starting to copy one contiguous run of elements.
_PER_RUN = 5
_PER_ELEMENT = {
    **dict.fromkeys(op_classes.ELEMENTWISE | op_classes.REDUCTIONS | op_classes.COPY | COUNTS.keys(), 0.3),
    **dict.fromkeys(operators("BatchNormalization ConstantOfShape GlobalAveragePool GlobalMaxPool Range Trilu"), 0.3),
    **dict.fromkeys(operators("AveragePool DequantizeLinear LpPool MaxPool QuantizeLinear"), 0.3),
    **dict.fromkeys(operators("DepthToSpace HardSwish Pad SpaceToDepth Transpose"), 0.55),
    **dict.fromkeys(op_classes.ABSOLUTELY_PRECISE | operators("Gelu Sin Softmax"), 0.8),
    **dict.fromkeys(operators("InstanceNormalization LayerNormalization RMSNormalization RotaryEmbedding"), 0.8),
    **dict.fromkeys(operators("ArgMax ArgMin CumSum GatherElements Hardmax LpNormalization OneHot Resize"), 1),
    **dict.fromkeys(operators("Col2Im DynamicQuantizeLinear Swish Upsample Where") | op_classes.SCATTERS, 1),
    **dict.fromkeys(operators("GroupNormalization Mish RoiAlign"), 2),
    **dict.fromkeys(operators("DeformConv GridSample LRN Mod NonZero TopK"), 3),
    **dict.fromkeys(op_classes.RESHAPES | op_classes.SHAPE_READERS, 0),
}
# They read only as much as they write.
_PICKING = operators("Gather GatherElements GatherND GridSample RoiAlign Slice")
# What a dynamic size is taken for, where nothing better is known.
_USUAL_SIZE = 16


class _Unknown(Exception):
    """A tensor's sizes cannot be told."""


class Meter:
    """Measures nodes by the sizes of their tensors."""

    def __init__(self, facts: Mapping[str, Fact]) -> None:
        self._facts = facts
        self._values: dict[Dim, int] = {}
        self._numbers: dict[tuple[Dim, bool], int] = {}

    @staticmethod
    def at(model: Model, shapes: Mapping[str, Sequence[int]]) -> Meter:
        """For inputs of these shapes. Only the nodes where inference lost track of a size are inferred again."""
        facts = facts_of(model)
        meter = Meter(facts)
        for name, shape in shapes.items():
            meter._values.update(zip(facts[name].shape or (), shape, strict=False))
        for node in model.graph.nodes if any(map(symbolic.is_symbolic, meter._values)) else ():
            sizes = facts[node.result].shape or ()
            atoms = (atom for size in sizes if isinstance(size, Size) for atom in size.atoms)
            if not node.bodies and node.result in map(symbolic.origin, atoms):
                with contextlib.suppress(_Unknown):
                    exact = Facts({name: meter._in_numbers(name) for name in node.inputs if name})
                    exact.add(node)
                    meter._values.update(zip(sizes, exact[node.result].static_shape or (), strict=False))
        return meter

    def multiply_adds(self, nodes: Iterable[Node]) -> int | None:
        """In products of tensors, and in the dearer branch of an If. None if only a run could tell."""
        try:
            return sum(self._multiply_adds(node, may_guess=False) for node in nodes)
        except _Unknown:
            return None

    def nanoseconds(self, nodes: Iterable[Node]) -> float | None:
        """An estimate. None if a node is of a kind whose time does not follow from its sizes."""
        try:
            return sum(map(self._nanoseconds, nodes))
        except _Unknown:
            return None

    def _multiply_adds(self, node: Node, may_guess: bool) -> int:
        def sizes(position: int | None) -> list[int]:
            return self._sizes(node.result if position is None else node.inputs[position], may_guess)

        if count := COUNTS.get(node.kind):
            try:
                return count(node, sizes)
            except IndexError:  # The node is invalid, or in a form that the count does not know.
                raise _Unknown from None
        inner = [sum(self._multiply_adds(each, may_guess) for each in body.nodes) for body in node.bodies.values()]
        if any(inner) and node.op != "If":
            raise _Unknown
        return max(inner, default=0)

    def _nanoseconds(self, node: Node) -> float:
        rate = _PER_ELEMENT.get(node.kind)
        if rate is None or not schemas.is_standard(node):
            raise _Unknown
        # Runtimes compute what reads only constants once, as they load the model.
        if not rate or all(self._facts.get(name, UNKNOWN).tensor for name in node.inputs if name):
            return _PER_NODE
        written = sum(map(self._elements, filter(None, node.outputs)))
        elements = written * self._reads_per_result(node)
        if node.op not in _PICKING and node.inputs:
            elements = max(elements, self._elements(node.inputs[0]))
        products = self._multiply_adds(node, may_guess=True)
        return _PER_NODE + rate * elements + _PER_RUN * self._runs(node) + _PER_MULTIPLY_ADD * products

    def _reads_per_result(self, node: Node) -> float:
        if node.op == "DeformConv":
            filters, *kernel = self._sizes(node.inputs[1])
            return float(math.prod(kernel) * node.attrs.get("group", 1) / max(filters, 1))
        if node.op == "GridSample":
            return 4 if "cubic" in node.attrs.get("mode", "") else 1
        if node.op == "Resize":
            return 16 if node.attrs.get("mode") == "cubic" else 1
        if node.op == "RoiAlign":
            return float((node.attrs.get("sampling_ratio") or 2) ** 2)
        return float(math.prod(node.attrs.get("kernel_shape", ()))) if node.op.endswith("Pool") else 1

    def _runs(self, node: Node) -> int:
        """A copy or a broadcast along a late axis moves few elements at a time."""
        if node.op in op_classes.BROADCASTING:
            *outer, length = self._sizes(node.result) or [1]
            operands = (self._sizes(name) for name in node.inputs)
            has_column = length > 1 and any(sizes[-1:] == [1] and math.prod(sizes) > 1 for sizes in operands)
            return 3 * math.prod(outer) if has_column else 0
        if node.op not in ("Concat", "Gather"):
            return 0
        rows = math.prod(self._sizes(node.inputs[0])[: node.attrs.get("axis", 0)])
        return rows * (len(node.inputs) if node.op == "Concat" else self._elements(node.inputs[1]))

    def _in_numbers(self, name: str) -> Fact:
        fact = self._facts[name]
        if fact.symbols is None:
            return replace(fact, shape=tuple(self._sizes(name, may_guess=False)))
        entries = [self._number(size, may_guess=False) for size in fact.symbols.flat]
        return Fact.of(Tensor(np.array(entries, dtypes.to_numpy(fact.dtype)).reshape(fact.symbols.shape)))

    def _elements(self, name: str) -> int:
        return math.prod(self._sizes(name))

    def _sizes(self, name: str, may_guess: bool = True) -> list[int]:
        shape = self._facts.get(name, UNKNOWN).shape
        if shape is None:
            raise _Unknown
        return [size if isinstance(size, int) else max(self._number(size, may_guess), 0) for size in shape]

    def _number(self, size: Dim, may_guess: bool) -> int:
        if (size, may_guess) not in self._numbers:
            otherwise = _USUAL_SIZE if may_guess else None

            def substituted(formula: Size) -> Size:
                return formula.substituted(lambda atom: self._values.get(symbolic.as_dim(Size.of(atom)), otherwise))

            found = symbolic.computed(substituted, size)
            number = found if isinstance(found, int) else otherwise
            if number is None:
                raise _Unknown
            self._numbers[size, may_guess] = number
        return self._numbers[size, may_guess]
