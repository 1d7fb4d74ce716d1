"""What a model does with each of its inputs, as a guide to the values that it will take."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfix._graph import dtypes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import RESHAPES
from onnxfix._graph.operands import Operands
from onnxfix._graph.symbolic import Shape

# They hand an input on with its role: most of its elements stay, and keep their values.
_CARRIERS = RESHAPES | {"Cast", "Expand", "Slice", "Transpose"}
_INDEXED = frozenset({"Gather", "GatherElements", "Scatter", "ScatterElements"})


@dataclass
class Role:
    """What a model does with one of its inputs."""

    # Values must stay below this, since they index a table.
    limit: int | None = None
    # Constants that the input is tested against, such as a sample rate.
    compared_with: list[int] = field(default_factory=list)
    # ONNX's names for the operands that it becomes.
    operands: set[str] = field(default_factory=set)


def roles(model: Model) -> dict[str, Role]:
    facts = facts_of(model)
    found = {port.name: Role() for port in model.graph.inputs}
    for name, role in found.items():
        pending = [name]
        while pending:
            for node, index in _uses(pending.pop(), model):
                if node.op in _CARRIERS and index == 0:
                    pending.append(node.result)
                else:
                    _note_use(role, Operands(node, facts), index)
    return found


def _uses(tensor: str, model: Model) -> list[tuple[Node, int]]:
    readers = model.graph.index.readers(tensor)
    return [(node, index) for node in readers for index, name in enumerate(node.inputs) if name == tensor]


def _note_use(role: Role, node: Operands, index: int) -> None:
    if node.schema and node.schema.inputs:
        role.operands.add(node.schema.input(index).name)
    if node.node.op == "Equal":
        other = node.input(1 - index).tensor
        if other and other.size == 1 and other.dtype in dtypes.SIGNED:
            role.compared_with.append(int(other.array.item()))
    for size in _indexed_sizes(node) if index == 1 else ():
        # A dynamic size is at least 2 in the samples.
        limit = size if isinstance(size, int) else 2
        role.limit = min(limit, role.limit or limit)


def _indexed_sizes(node: Operands) -> Shape:
    """The sizes of the axes that the node's second input indexes."""
    table = node.input(0).shape or ()
    if node.node.op in _INDEXED and -len(table) <= node.get("axis") < len(table):
        return (table[node.get("axis")],)
    if node.node.op in ("GatherND", "ScatterND"):
        width = (node.input(1).shape or (1,))[-1]
        return table[node.get("batch_dims", 0) :][: width if isinstance(width, int) else 1]
    return ()
