"""For an importer, such as TVM's, that must work out every size while it imports.

It keeps the result of Shape in a form of its own that few operators read. A Cast turns that into a constant tensor,
given the input shapes, and the operators in the target's `folds_at_import` then keep it constant.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._targets.target import Target

# The inputs that decide the size of a result.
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
_PASS_RAW_SIZES = ("Concat", "Gather", "Slice", "Unsqueeze")


def size_arithmetic(model: Model) -> dict[str, tuple[Node | None, Node]]:
    """Each computed tensor that a size depends on: its producer, and a node whose size it decides."""
    facts, producers = facts_of(model), {name: node for node in model.graph.all_nodes() for name in node.outputs}
    found: dict[str, tuple[Node | None, Node]] = {}
    for user in model.graph.all_nodes():
        pending = [name for index, name in enumerate(user.inputs) if index in _SIZE_INPUTS.get(user.kind, ())]
        while pending:
            name = pending.pop()
            if name and name not in found and not facts[name].stored:
                found[name] = (producer := producers.get(name)), user
                pending += producer.inputs if producer and producer.op != "Shape" else ()
    return found


def misread_raw_sizes(model: Model) -> Iterator[Node]:
    """The nodes that get a Shape's result without a Cast, and cannot take it."""
    facts, raw = facts_of(model), set[str]()
    for graph in model.graph.graphs():
        for node in graph.nodes:
            read = [index for index, name in enumerate(node.inputs) if name in raw]
            others = (name for name in node.inputs if name and name not in raw)
            passes = node.op in _PASS_RAW_SIZES and (read == [0] or node.op == "Concat")
            if node.op == "Unsqueeze" and read:
                passes = facts[node.inputs[0]].rank == 0
            if (node.op == "Shape" and not read) or (read and passes and all(facts[name].stored for name in others)):
                raw.add(node.result)
            elif any((node.op, index) not in _READ_RAW_SIZES for index in read):
                yield node
            elif read and node.op == "Cast" and facts[node.inputs[0]].rank == 0:
                yield node
        yield from (node for node in graph.nodes if node.result in raw and node.result in graph.output_names)


def unfolded_sizes(target: Target, model: Model) -> Iterator[Node]:
    """The nodes whose size the importer cannot work out."""
    raw = {node.result for node in model.graph.all_nodes() if node.op == "Shape"}
    for node in model.graph.all_nodes():
        if node.op in _PASS_RAW_SIZES and not raw.isdisjoint(node.inputs):
            raw.add(node.result)
    for name, (producer, user) in size_arithmetic(model).items():
        if producer is None or not (name in raw or producer.op in target.folds_at_import):
            yield user
