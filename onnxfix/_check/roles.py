"""What a model does with each of its inputs, as a guide to the values and sizes that it will take."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.operands import Operands

_CARRIERS = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
_INDEXED = frozenset({"Gather", "GatherElements", "Scatter", "ScatterElements"})


@dataclass
class Role:
    # Values must stay below this, since they index a table.
    limit: int | None = None
    # Constants that the input is tested against, such as a sample rate.
    compared_with: list[int] = field(default_factory=list)
    # ONNX's names for the operands that it becomes.
    operands: set[str] = field(default_factory=set)
    # Sizes that a weight dictates, by axis.
    sizes: dict[int, int] = field(default_factory=dict)


def roles(model: Model) -> dict[str, Role]:
    readers: dict[str, list[tuple[Node, int]]] = collections.defaultdict(list)
    for node in model.graph.all_nodes():
        for index, name in enumerate(node.inputs):
            readers[name].append((node, index))
    facts, found = facts_of(model), dict[str, Role]()
    for port in model.graph.inputs:
        role, pending = found.setdefault(port.name, Role()), [port.name]
        while pending:
            name = pending.pop()
            for node, index in readers[name]:
                if node.op in _CARRIERS and index == 0:
                    pending.append(node.result)
                else:
                    _note_use(role, Operands(node, facts), index, direct=name == port.name)
    return found


def _note_use(role: Role, node: Operands, index: int, direct: bool) -> None:
    op, table, weight = node.node.op, node.input(0).shape or (), node.input(1).static_shape
    if node.schema and node.schema.inputs:
        role.operands.add(node.schema.input(index).name)
    limits = []
    if op in _INDEXED and index == 1 and -len(table) <= node.get("axis") < len(table):
        limits = [table[node.get("axis")]]
    elif op in ("GatherND", "ScatterND") and index == 1:
        width = (weight or (1,))[-1]
        limits = list(table[node.get("batch_dims", 0) :][:width])
    elif (
        op == "Equal" and (other := node.input(1 - index).tensor) and other.size == 1 and other.array.dtype.kind == "i"
    ):
        role.compared_with.append(int(other.array.item()))
    elif direct and index == 0 and weight and len(weight) > 1 and op == "Conv":
        role.sizes[1] = weight[1] * node.get("group")
    elif direct and index == 0 and weight and len(weight) > 1 and op in ("MatMul", "Gemm") and not node.get("transA"):
        role.sizes[-1] = weight[-1] if node.get("transB") else weight[-2]
    elif direct and index == 0 and weight and op in ("BatchNormalization", "InstanceNormalization", "ConvTranspose"):
        role.sizes[1] = weight[0]
    elif direct and index == 0 and weight and op in ("LSTM", "GRU", "RNN"):
        role.sizes[-1] = weight[-1]
    elif direct and index == 0 and weight and op in ("LayerNormalization", "RMSNormalization"):
        role.sizes.update({axis - len(weight): size for axis, size in enumerate(weight) if size > 1})
    for limit in limits:
        limit = limit if isinstance(limit, int) else 2
        role.limit = min(limit, role.limit or limit)
