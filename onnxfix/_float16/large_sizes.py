"""Large sizes for the dynamic axes that a model sums over. A sum that is small on a sample overflows on a photo."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxfix._graph import dtypes
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import REDUCTIONS
from onnxfix._graph.shape_tensors import from_shapes
from onnxfix._inputs.constraints import SizeConstraints
from onnxfix._inputs.shapes import Chooser, FirstAxis, Plan, Shapes

_SUMS = (REDUCTIONS - {"ReduceMax", "ReduceMin"}) | {"Einsum", "GlobalAveragePool", "GlobalLpPool"}
# The sides of an image and the length of a sequence, from full HD and 30 s of audio down.
_RUNGS = (((1088, 1920), 480_000), ((1088, 1920), 32_768), ((512, 640), 4096), ((256, 320), 512), ((224,), 128))
# In all the tensors of one run.
_MOST_ELEMENTS = 1 << 27


def large_shapes(model: Model, settled: Shapes) -> Iterator[Shapes]:
    """Affordable shapes for the inputs, from the largest down. There are none if no value grows with a size."""
    chooser = Chooser(model.graph.inputs, SizeConstraints(model), settled, {})
    if not chooser.has_choice or not _grows_with_sizes(model):
        return
    has_rows = any((port.fact.rank or 0) > 2 or _dynamic_axes(port.fact) > 1 for port in model.graph.inputs)
    first = FirstAxis.ONE if has_rows else FirstAxis.NO_BATCH
    has_steps = any(node.kind in ("Loop", "Scan") for node in model.graph.all_nodes())
    seen = []
    for sides, length in _RUNGS[2 * has_steps :]:
        extents = sides if chooser.has_image else (length,)
        shapes = chooser.shapes(Plan((extents, extents), ((length,), (length,)), first), 0)
        if shapes not in seen and _elements(model, shapes) <= _MOST_ELEMENTS:
            yield shapes
        seen.append(shapes)


def _grows_with_sizes(model: Model) -> bool:
    facts = facts_of(model)
    sizes = from_shapes(model.graph, facts)

    def grows(node: Node) -> bool:
        if node.kind in _SUMS:
            before = max(_dynamic_axes(facts[name]) for name in node.inputs if name)
            return before == math.inf or before > _dynamic_axes(facts[node.result])
        if node.kind in ("Gemm", "MatMul"):
            # Weights that add up to 1 give a mean.
            weights = model.graph.index.producer(node.inputs[0])
            length = (facts[node.inputs[0]].shape or (None,))[0 if node.attrs.get("transA") else -1]
            is_fixed = isinstance(length, int) or facts[node.inputs[1]].stored
            return not is_fixed and not (weights and weights.kind == "Softmax")
        if node.kind == "CumSum":
            return _dynamic_axes(facts[node.result]) > 0
        return node.kind in ("Cast", "Range") and node.result in sizes

    return any(grows(node) for node in model.graph.all_nodes() if dtypes.is_floating(facts[node.result].dtype))


def _dynamic_axes(fact: Fact) -> float:
    return math.inf if fact.shape is None else sum(not isinstance(size, int) for size in fact.shape)


def _elements(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """A tensor of unknown size is taken to be as large as the inputs, and a product as their square."""
    ports = tuple(
        port if port.fact.container else replace(port, fact=Fact(port.fact.dtype, shapes[port.name]))
        for port in model.graph.inputs
    )
    outputs = tuple(replace(port, fact=Fact(port.fact.dtype)) for port in model.graph.outputs)
    facts = facts_of(model.with_graph(replace(model.graph, inputs=ports, outputs=outputs, hints={})))
    given = sum(map(math.prod, shapes.values()))
    total = given
    for node in model.graph.all_nodes():
        shape = facts[node.result].static_shape
        total += math.prod(shape) if shape is not None else given ** (2 if node.kind in ("Einsum", "MatMul") else 1)
    return total
