"""The smallest models that can show what a runtime does with anything at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.tensor import Tensor

# An image: the one shape that every runtime takes.
SHAPE = (1, 2, 4, 4)
IMAGE = Fact(dtypes.FLOAT, SHAPE)


@dataclass(frozen=True)
class Versions:
    """The opset and the IR version of a file."""

    opset: int
    ir_version: int

    @staticmethod
    def of(model: Model) -> Versions:
        return Versions(model.opset, model.ir_version)


def image(shape: tuple[int, ...] = SHAPE) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def model_of(
    versions: Versions,
    steps: Sequence[tuple[str, Sequence[str], str, Mapping[str, Any]]],
    inputs: Mapping[str, Fact],
    outputs: Mapping[str, Fact],
    constants: Mapping[str, Array] | None = None,
) -> Model:
    """Each step is an operator, its inputs, its result and its attributes."""
    nodes = tuple(Node(op, tuple(reads), (result,), attrs, versions.opset) for op, reads, result, attrs in steps)
    graph = Graph(
        nodes,
        tuple(Port(name, fact) for name, fact in inputs.items()),
        tuple(Port(name, fact) for name, fact in outputs.items()),
        {name: Tensor(array) for name, array in (constants or {}).items()},
    )
    model = Model(graph, versions.opset, versions.ir_version)
    return with_listed_weights(model) if versions.ir_version < 4 else model


def with_listed_weights(model: Model) -> Model:
    constants = model.graph.constants.items()
    listed = tuple(Port(name, Fact(tensor.dtype, tensor.shape)) for name, tensor in constants)
    return Model(model.graph, model.opset, model.ir_version, model.domains, model.header, listed, model.external_data)


def one_node(op: str, versions: Versions) -> Model:
    """From the image `x` to the image `y`. The weights, if any, are small whole numbers."""
    weights = {
        "Add": np.arange(32).reshape(SHAPE) % 5 - 2,
        "Mul": np.arange(32).reshape(SHAPE) % 5 - 2,
        "MatMul": np.arange(16).reshape(4, 4) % 5 - 2,
        "Conv": np.array([1, 2, -3, 1]).reshape(2, 2, 1, 1),
    }
    constants = {"w": weights[op].astype(np.float32)} if op in weights else {}
    attrs = {"kernel_shape": (1, 1)} if op == "Conv" else {}
    return model_of(versions, [(op, ["x", *constants], "y", attrs)], {"x": IMAGE}, {"y": IMAGE}, constants)
