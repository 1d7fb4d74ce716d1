"""Where, inside two models that differ, the difference begins and where it becomes large."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._commands.similarity import cosine
from onnxfix._evaluate.evaluator import Feed, values_of
from onnxfix._evaluate.tolerance import Difference, Tolerance
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Model, Node

# Rounding to float16 or int8 leaves a tensor's cosine similarity above this, unless something goes wrong.
DIVERGED_COSINE = 0.99


@dataclass(frozen=True)
class InnerTensor:
    """A tensor that two models both compute, and how far the two values are apart."""

    name: str
    node: Node
    difference: Difference
    cosine: float | None

    @property
    def has_diverged(self) -> bool:
        return self.cosine is not None and self.cosine < DIVERGED_COSINE

    def to_dict(self) -> dict[str, Any]:
        return {
            "tensor": self.name,
            "node": self.node.label,
            "operator": self.node.op,
            "why": str(self.difference),
            "cosine": self.cosine,
        }


def inner_tensors(
    a: Model, b: Model, renamed: Mapping[str, str], feed: Feed, tolerance: Tolerance, seconds: float | None
) -> Iterator[InnerTensor]:
    """Each tensor of A that has a counterpart in B, in the order in which A computes them."""
    in_b = _Counterparts(a, b, renamed)
    writers = {name: node for node in a.graph.nodes for name in node.outputs if name and in_b.source(name)}
    if not writers:
        return
    sources = list(dict.fromkeys(filter(None, map(in_b.source, writers))))
    wanted = values_of(a, list(writers), feed, seconds)
    their_feed = {renamed.get(name, name): value for name, value in feed.items()}
    got = values_of(b, sources, their_feed, seconds)
    for (name, node), want in zip(writers.items(), wanted.values(), strict=True):
        value = in_b.value(name, got)
        yield InnerTensor(name, node, tolerance.compare(want, value), cosine(want, value))


class _Counterparts:
    """The tensor of the same name, or what a quantizer made of it."""

    def __init__(self, a: Model, b: Model, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed
        self._constants = b.graph.constants
        self._written = {name for node in b.graph.nodes for name in node.outputs if name}
        self._clipped = {node.inputs[0] for node in a.graph.nodes if node.op in ("Relu", "Clip")}
        # A pair that A has too is compared like any other nodes.
        in_a = {node.result for node in a.graph.nodes}
        self._added = GraphIndex(node for node in b.graph.nodes if node.result not in in_a)

    def source(self, name: str) -> str | None:
        """The tensor of B that holds the values of this one of A."""
        name_in_b = self._renamed.get(name, name)
        quantized = None
        if name_in_b in self._written:
            quantized = self._after_quantization_pair(name_in_b)
            if quantized is None:
                return name_in_b
        elif self._is_stored_as_integers(name_in_b):
            quantized = f"{name_in_b}_quantized"
        # Quantizers give the input of a Relu the range of its result, so what is stored is already clipped.
        return None if name in self._clipped else quantized

    def value(self, name: str, results: Mapping[str, Any]) -> Any:
        value = results[self.source(name) or name]
        name = self._renamed.get(name, name)
        if name in self._written:
            return value
        scale = self._constants[f"{name}_scale"].array
        zero = self._constants[f"{name}_zero_point"].array
        return (value.astype(np.float32) - zero.astype(np.float32).item()) * scale.item()

    def _after_quantization_pair(self, name: str) -> str | None:
        """Quantizers drop a Relu and let QuantizeLinear clip, so the tensor before the pair is not the same thing."""
        for op in ("QuantizeLinear", "DequantizeLinear"):
            reader = next(
                (node for node in self._added.readers(name) if node.op == op and node.inputs[0] == name), None
            )
            if reader is None:
                return None
            name = reader.result
        return name

    def _is_stored_as_integers(self, name: str) -> bool:
        """As onnxruntime's quantizer names the results of QLinearConv and its like."""
        parameters = [self._constants.get(f"{name}_{part}") for part in ("scale", "zero_point")]
        return f"{name}_quantized" in self._written and all(each and each.size == 1 for each in parameters)
