"""Which operands of a node are float16 in a float16 model, and which nodes stay float32 in any case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.op_classes import REARRANGE
from onnxfix._graph.shape_tensors import from_shapes

SINGLE_OR_HALF = (dtypes.FLOAT, dtypes.FLOAT16)
# Their scales are often too small for float16.
QUANTIZERS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"})
# Inputs that are settings. Runtimes read them as float32, whatever the specification allows.
_SETTINGS = {"Resize": (1,), "OneHot": (0, 1), "Dropout": (1,)}
# An attribute sets the type of their result.
_TYPED_BY_ATTRIBUTE = frozenset({"Cast", "ConstantOfShape"})
_MOST_SIZES = 16
# Enough for the frequencies of a position encoding.
_MOST_SETTINGS = 1024


class Halved(NamedTuple):
    """The positions of a node's inputs and outputs that are float16 if the node is."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


def halved(node: Node, facts: Mapping[str, Fact]) -> Halved:
    """The operands that are float16 if the node is. None are, for a node without a float16 form."""
    schema = schemas.of(node)
    operands = [facts[name] for name in (*node.inputs, *node.outputs) if name]
    if schema is None or node.domain or node.bodies or node.op in QUANTIZERS or node.op == "BitCast":
        return Halved()
    if any(fact.container or not fact.dtype for fact in operands):
        return Halved()

    def is_halved(name: str, formal: schemas.Formal) -> bool:
        return bool(name) and facts[name].dtype in SINGLE_OR_HALF and {*SINGLE_OR_HALF} <= formal.dtypes

    inputs = {index for index, name in enumerate(node.inputs) if is_halved(name, schema.input(index))}
    inputs -= set(_SETTINGS.get(node.op, ()))
    outputs = {index for index, name in enumerate(node.outputs) if is_halved(name, schema.output(index))}
    followed = {schema.input(index).parameter for index in inputs}
    if node.op not in _TYPED_BY_ATTRIBUTE and any(schema.output(i).parameter not in followed for i in outputs):
        return Halved()
    return Halved(frozenset(inputs), frozenset(outputs))


def short_shape_tensors(model: Model) -> set[str]:
    """The small tensors that are computed from sizes alone. Runtimes compute those apart, and never in float16."""
    facts = facts_of(model)
    return from_shapes(model.graph, facts, lambda node: _is_short(facts[node.result]))


def index_arithmetic(model: Model) -> set[str]:
    """The floats that are computed from integers and a few constants alone, such as positions.

    Their rounding errors are no matter of chance: they are the same on every run.
    """
    facts = facts_of(model)
    found: set[str] = set()

    def is_known(name: str) -> bool:
        tensor = facts[name].tensor
        is_setting = tensor and tensor.size <= _MOST_SETTINGS and sum(size > 1 for size in tensor.shape) < 2
        return bool(name in found or is_setting or facts[name].dtype in dtypes.INTEGERS | {dtypes.BOOL})

    for node in _in_order(model.graph):
        is_plain = not node.bodies and not schemas.is_random(node) and node.op not in QUANTIZERS
        if is_plain and all(map(is_known, filter(None, node.inputs))):
            found.update(name for name in node.outputs if facts[name].dtype in SINGLE_OR_HALF)
    return found


def mask_sums(model: Model) -> set[str]:
    """The sums of truth values or of a Sigmoid's results, by their outputs. Noise sets few pixels of a mask."""
    facts = facts_of(model)

    def is_mask(name: str) -> bool:
        node = model.graph.index.producer(name)
        if node is None or facts[name].dtype == dtypes.BOOL:
            return facts[name].dtype == dtypes.BOOL and not facts[name].stored
        return node.kind == "Sigmoid" or (node.kind in REARRANGE | {"Cast"} and is_mask(node.inputs[0]))

    return {node.result for node in model.graph.all_nodes() if node.kind == "ReduceSum" and is_mask(node.inputs[0])}


def _in_order(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        for body in node.bodies.values():
            yield from _in_order(body)
        yield node


def _is_short(fact: Fact) -> bool:
    shape = fact.static_shape
    return shape is not None and len(shape) < 2 and sum(shape) <= _MOST_SIZES
