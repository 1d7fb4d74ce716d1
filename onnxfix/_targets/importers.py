"""For an importer, such as TVM's, that must work out every size while it imports.

It keeps the result of Shape, and of a Concat of sizes, in a raw form that few operators read. A Cast turns that into a
constant tensor, given the input shapes, and the operators in the target's `folds_at_import` keep it constant.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnxfix._graph import dtypes
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.shape_tensors import deciding_shapes
from onnxfix._targets.target import Target

# The inputs that it must know. Unlike `size_operands`, axes are among them, and the amounts of a Pad are not.
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 3, 4),
    "Squeeze": (1,),
    "Tile": (1,),
    "Unsqueeze": (1,),
}
_READ_RAW_SIZES = {("ConstantOfShape", 0), ("Expand", 1), ("Reshape", 1), ("Resize", 3), ("Cast", 0)}


def needed_at_import(model: Model) -> set[str]:
    """The tensors that a size depends on."""
    return deciding_shapes(model.graph, facts_of(model), lambda node, facts: _size_inputs(node))


def _size_inputs(node: Node) -> list[str]:
    return [name for index, name in enumerate(node.inputs) if name and index in _SIZE_INPUTS.get(node.kind, ())]


def is_raw_source(node: Node, facts: Facts) -> bool:
    result = facts[node.result]
    return node.kind == "Shape" or (node.kind == "Concat" and (result.dtype, result.rank) == (dtypes.INT64, 1))


def _stays_raw(node: Node, raw_inputs: list[int], facts: Facts) -> bool:
    if node.op == "Gather":
        return raw_inputs == [0] and facts[node.inputs[1]].rank == 0
    if node.op == "Unsqueeze":
        return raw_inputs == [0] and facts[node.inputs[0]].rank == 0
    return node.op == "Concat" or (node.op == "Slice" and raw_inputs == [0])


def _reads_raw(node: Node, raw_inputs: list[int], facts: Facts) -> bool:
    return all((node.op, index) in _READ_RAW_SIZES and facts[node.inputs[index]].rank != 0 for index in raw_inputs)


def import_faults(target: Target, model: Model) -> Iterator[Node]:
    """The nodes that get a raw size and cannot take it, or whose own size the importer cannot work out."""
    facts = facts_of(model)
    raw = set[str]()
    constant = set(model.graph.all_constants())
    for graph in model.graph.graphs():
        for node in graph.nodes:
            raw_inputs = [index for index, name in enumerate(node.inputs) if name in raw]
            is_known = all(name in raw or name in constant for name in node.inputs if name)
            has_known_sizes = all(name in raw or name in constant for name in _size_inputs(node))
            if raw_inputs and is_known and _stays_raw(node, raw_inputs, facts):
                raw.add(node.result)
            elif not has_known_sizes or not _reads_raw(node, raw_inputs, facts):
                yield node
            elif node.op == "Shape" or (is_known and is_raw_source(node, facts)):
                raw.add(node.result)
            elif is_known and node.op in target.folds_at_import:
                constant.add(node.result)
            if node.result in raw and node.result in graph.output_names:
                yield node
