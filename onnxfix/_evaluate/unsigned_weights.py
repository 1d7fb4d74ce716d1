"""Quantized products with uint8 weights in place of int8 ones, so that the reference is right on every processor.

On x86 without VNNI, onnxruntime adds products of uint8 and int8 in 16 bits, which saturate. With 128 added to the
weights and their zero point, the product is the same, and the kernel for two uint8 operands is exact.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, map_graphs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.op_classes import QUANTIZED_WEIGHTS
from onnxfix._graph.tensor import Tensor

_OFFSET = 128


def with_unsigned_weights(model: Model) -> Model:
    if not any(node.kind in QUANTIZED_WEIGHTS for node in model.graph.all_nodes()):
        return model
    facts = facts_of(model)
    namer = Namer.for_tensors(model.graph)

    def converted(graph: Graph) -> Graph:
        nodes: list[Node] = []
        constants: dict[str, Tensor] = {}

        def constant(value: np.generic) -> str:
            name = namer.fresh("offset")
            constants[name] = Tensor(np.array(value))
            return name

        def emitted(op: str, *inputs: str, **attrs: int) -> str:
            nodes.append(Node(op, inputs, (namer.fresh("unsigned"),), attrs, model.opset))
            return nodes[-1].result

        def unsigned(name: str) -> str:
            if not name:
                return constant(np.uint8(_OFFSET))
            raised = emitted("Add", emitted("Cast", name, to=dtypes.INT32), constant(np.int32(_OFFSET)))
            return emitted("Cast", raised, to=dtypes.UINT8)

        for node in graph.nodes:
            inputs = list(node.inputs)
            for weight, zero_point in QUANTIZED_WEIGHTS.get(node.kind, ()):
                if facts[inputs[weight]].dtype == dtypes.INT8 and facts[inputs[0]].dtype not in (0, dtypes.INT8):
                    inputs += [""] * (zero_point + 1 - len(inputs))
                    inputs[weight] = unsigned(inputs[weight])
                    inputs[zero_point] = unsigned(inputs[zero_point])
            nodes.append(replace(node, inputs=tuple(inputs)))
        return graph.with_nodes(nodes, constants)

    return model.with_graph(map_graphs(model.graph, converted))
