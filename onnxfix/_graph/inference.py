"""Types, shapes and small values, inferred node by node.

Going node by node lets rules ask about the nodes that they have just made, keeps one bad node from
hiding all the others, and never trusts a stale value_info.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from onnx import checker, helper, shape_inference

from onnxfix._graph import dtypes, schemas, shapes, symbolic, values
from onnxfix._graph.contrib_results import contrib_results
from onnxfix._graph.facts import UNKNOWN, Fact, either
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.operands import Operands
from onnxfix._graph.plugin_results import plugin_results
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.writing import write_node
from onnxfix._support.errors import brief

SMALL_ELEMENTS = 1024
_CACHE_ENTRIES = 50_000
_cache: dict[Hashable, tuple[Fact, ...] | str] = {}
_by_graph: weakref.WeakKeyDictionary[Graph, Facts] = weakref.WeakKeyDictionary()


def facts_of(model: Model) -> Facts:
    """Shared between callers: copy it before adding to it."""
    graph = model.graph
    if graph not in _by_graph:
        facts = Facts()
        facts.enter(graph, _input_facts(graph))
        _by_graph[graph] = facts
    return _by_graph[graph]


def _input_facts(graph: Graph) -> list[Fact]:
    """Exporters put one name, such as "?" or "height", on sizes that differ. A name must not prove sizes equal."""
    found = []
    earlier: set[Dim] = set()
    for index, port in enumerate(graph.inputs):
        declared = port.fact.shape or ()
        shape: list[Dim] = []
        for size in declared:
            if not isinstance(size, str):
                shape.append(size)
            elif declared.count(size) > 1 or not size[0].isalpha():
                shape.append(None)
            else:
                shape.append(symbolic.twin(size, index) if size in earlier else size)
        earlier.update(shape)
        found.append(replace(port.fact, shape=tuple(shape)) if shape else port.fact)
    return found


def _with_twins_merged(inputs: list[Fact | None]) -> list[Fact | None] | None:
    """A node's inputs with one symbol for each set of twins among their sizes, or None if there are no twins."""
    sizes = {size for fact in inputs if fact for size in fact.shape or () if symbolic.is_symbolic(size)}
    firsts: dict[Dim, Dim] = {}
    merged: dict[Dim, Dim] = {}
    for size in sorted(sizes, key=lambda size: (symbolic.twin_positions(size), repr(size))):
        if (first := firsts.setdefault(symbolic.by_name(size), size)) != size:
            merged[size] = first
    if not merged:
        return None
    return [
        replace(fact, shape=tuple(merged.get(size, size) for size in fact.shape)) if fact and fact.shape else fact
        for fact in inputs
    ]


def _filled_in(fact: Fact, better: Fact) -> Fact:
    if fact.shape is None or better.shape is None:
        return fact
    pairs = zip(fact.shape, better.shape, strict=True)
    return replace(fact, shape=tuple(other if size is None else size for size, other in pairs))


class Facts(dict[str, Fact]):
    """The fact for every tensor in a model. `errors` has ONNX's complaints, by the node's first output."""

    def __init__(self, known: Mapping[str, Fact] | None = None) -> None:
        super().__init__(known or {})
        self.errors: dict[str, str] = {}

    def __missing__(self, name: str) -> Fact:
        return UNKNOWN

    def enter(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        """Infer a graph from the facts about its inputs, and return those about its outputs."""
        for name, tensor in graph.constants.items():
            self[name] = Fact.of(tensor)
        for port, fact in zip(graph.inputs, [*inputs, *[UNKNOWN] * len(graph.inputs)], strict=False):
            self._record(port.name, fact if fact.dtype or fact.container else port.fact)
        declared = {**graph.hints, **{port.name: port for port in graph.outputs}}
        for node in graph.nodes:
            self.add(node, declared)
        return [self[name] for name in graph.output_names]

    def add(self, node: Node, declared: Mapping[str, Port] | None = None, limit: int = SMALL_ELEMENTS) -> None:
        self.errors.pop(node.result, None)
        results = self._results(node, limit)
        for index, name in enumerate(node.outputs):
            if not name:
                continue
            fact = results[index] if index < len(results) else UNKNOWN
            if not fact.dtype and not fact.container and declared and name in declared:
                fact = _believed(declared[name].fact)
            if index and node.kind == "TopK" and node.outputs[0]:  # A computed k is one unknown for both results.
                fact = replace(fact, shape=self[node.outputs[0]].shape)
            self._record(name, fact)

    def _record(self, name: str, fact: Fact) -> None:
        # A size that gets a symbol can be recognised when a Shape node brings it back.
        if fact.shape and None in fact.shape:
            named = (Size.between((name, axis)) if size is None else size for axis, size in enumerate(fact.shape))
            fact = replace(fact, shape=tuple(named))
        self[name] = fact

    def _results(self, node: Node, limit: int) -> Sequence[Fact]:
        schema = schemas.of(node)
        if schema is None:
            operands = Operands(node, self)
            return (plugin_results(operands) or contrib_results(operands))[: len(node.outputs)]
        if node.kind in ("If", "Loop", "Scan") and not schema.misfit(node) and node.bodies:
            return {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op](node)
        if node.bodies:
            for body in node.bodies.values():
                self.enter(body, [])
            return []
        results = self._from_onnx(node, schema)
        if isinstance(results, str):
            self.errors[node.result] = results
            return self._types_alone(node, schema)
        if node.domain or not results:
            return results
        first = results[0]
        operands = Operands(node, self)
        if (shape := shapes.refined(operands, first.shape)) is not first.shape:
            first = Fact(first.dtype, shape)
        return [values.with_value(operands, first, limit), *results[1:]]

    def _from_onnx(self, node: Node, schema: schemas.Schema) -> Sequence[Fact] | str:
        inputs = [self[name] if name else None for name in node.inputs]
        if any(fact and not fact.dtype and not fact.container for fact in inputs):
            return self._types_alone(node, schema)
        results = self._asked(node, schema, inputs)
        if isinstance(results, str) or not any(None in (fact.shape or ()) for fact in results):
            return results
        # Where twins meet, as in an Add, the node needs them to agree, and its result has their size.
        merged = _with_twins_merged(inputs)
        if merged is None or isinstance(better := self._asked(node, schema, merged), str):
            return results
        return list(map(_filled_in, results, better))

    def _asked(self, node: Node, schema: schemas.Schema, inputs: list[Fact | None]) -> Sequence[Fact] | str:
        if node.attrs.get("ceil_mode") and node.kind in ("MaxPool", "AveragePool"):
            # Before opset 22 ONNX counts a last window that lies wholly in the padding, which runtimes leave out.
            node = replace(node, opset=22)
            schema = schemas.of(node) or schema
        key = schema, node.attrs_key, tuple(fact and fact.key for fact in inputs), tuple(map(bool, node.outputs))
        if key not in _cache:
            if len(_cache) > _CACHE_ENTRIES:
                _cache.clear()
            _cache[key] = _ask_onnx(node, schema, inputs)
        return _cache[key]

    def _types_alone(self, node: Node, schema: schemas.Schema) -> list[Fact]:
        bound = {schema.input(i).parameter: self[name].dtype for i, name in enumerate(node.inputs) if self[name].dtype}
        formals = [schema.output(index) for index in range(len(node.outputs))]
        fixed = [
            min(formal.dtypes) if len(formal.dtypes) == 1 else bound.get(formal.parameter, 0) for formal in formals
        ]
        if node.kind == "Cast" and node.attrs.get("to") in dtypes.KNOWN:
            return [Fact(node.attrs["to"], self[node.inputs[0]].shape)]
        return [Fact(dtype) for dtype in fixed]

    def _if(self, node: Node) -> list[Fact]:
        then, otherwise = (self.enter(node.attrs[name], []) for name in ("then_branch", "else_branch"))
        condition = self[node.inputs[0]].tensor
        if condition and condition.size == 1:
            return [replace(fact, stored=False) for fact in (then if condition.array.item() else otherwise)]
        return list(map(either, then, otherwise))

    def _iterate(self, body: Graph, before: list[Fact], state: list[Fact], after: list[Fact]) -> list[Fact]:
        """Widen the state until an iteration keeps it. Returns the final state, then the other results."""
        skipped = 1 if before else 0  # A Loop body returns its condition first.
        state = [either(fact, fact) for fact in state]
        while True:
            results = self.enter(body, [*before, *state, *after])[skipped:]
            widened = list(map(either, state, results))
            if [fact.key for fact in widened] == [fact.key for fact in state[: len(widened)]]:
                # A size named inside the body is another one in each iteration.
                return [*state, *(fact.declaration() for fact in results[len(state) :])]
            state = widened

    def _loop(self, node: Node) -> list[Fact]:
        body = node.attrs["body"]
        state = [self[name] for name in node.inputs[2:]]
        declared = [port.fact.shape for port in body.inputs] + [None, None]
        counters = [Fact(dtypes.INT64, declared[0] or ()), Fact(dtypes.BOOL, declared[1] or ())]
        results = self._iterate(body, counters, state, [])
        return results[: len(state)] + [_stacked(fact, 0, None) for fact in results[len(state) :]]

    def _scan(self, node: Node) -> list[Fact]:
        body = node.attrs["body"]
        count = len(node.inputs) - node.attrs["num_scan_inputs"]
        if node.opset < 9:
            self.enter(body, [])
            return []
        length = None
        rows = []
        for name, axis in zip(node.inputs[count:], _axes(node, "scan_input_axes"), strict=False):
            shape = list(self[name].shape or ())
            known = -len(shape) <= axis < len(shape)
            length = shape.pop(axis) if known else length
            rows.append(Fact(self[name].dtype, tuple(shape) if known else None))
        results = self._iterate(body, [], [self[name] for name in node.inputs[:count]], rows)
        stacks = zip(results[count:], _axes(node, "scan_output_axes"), strict=False)
        return results[:count] + [_stacked(fact, axis, length) for fact, axis in stacks]


def _axes(node: Node, name: str) -> Sequence[int]:
    axes = node.attrs.get(name)
    return axes if isinstance(axes, tuple) else [0] * (len(node.inputs) + len(node.outputs))


def _stacked(row: Fact, axis: int, length: Dim) -> Fact:
    if row.shape is None:
        return Fact(row.dtype)
    axis %= len(row.shape) + 1
    return Fact(row.dtype, (*row.shape[:axis], length, *row.shape[axis:]))


def _believed(declared: Fact) -> Fact:
    """A declaration for the result of a custom operator: sizes go stale, so only type and rank count."""
    return Fact(declared.dtype, declared.shape and (None,) * len(declared.shape), declared.container)


def _ask_onnx(node: Node, schema: schemas.Schema, inputs: list[Fact | None]) -> tuple[Fact, ...] | str:
    if problem := schema.misfit(node) or _impossible_attribute(node):
        return problem
    given = {f"in{index}": fact for index, fact in enumerate(inputs) if fact}
    names = tuple(f"in{index}" if fact else "" for index, fact in enumerate(inputs))
    outputs = tuple(name and f"out{index}" for index, name in enumerate(node.outputs))
    data = {name: f.tensor.to_proto(name) for name, f in given.items() if f.tensor and not f.tensor.is_weight}
    types = {name: fact.to_proto() for name, fact in (given | {"": UNKNOWN}).items()}
    imports = [helper.make_opsetid(node.domain, node.opset)]
    proto = write_node(Node(node.op, names, outputs, node.attrs, node.opset, domain=node.domain))
    try:
        found = shape_inference.infer_node_outputs(schema.native, proto, types, data, None, imports)
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError, IndexError) as error:
        return brief(error)
    results = [Fact.from_proto(found[name]) if name in found else UNKNOWN for name in outputs]
    if not any(fact.dtype or fact.container for fact in results) and node.op in _KEEP_SHAPE:
        return (Fact(given["in0"].dtype, given["in0"].shape),)
    if node.op in _COMPARISONS and given["in0"].shape is not None and given["in1"].shape is not None:
        return (Fact(dtypes.BOOL, shapes.broadcast(given["in0"].shape, given["in1"].shape)),)
    if any(isinstance(size, int) and size < 0 for fact in results for size in fact.shape or ()):
        return "a size comes out negative"
    return tuple(fact if not fact.dtype or fact.dtype in dtypes.KNOWN else UNKNOWN for fact in results)


def _impossible_attribute(node: Node) -> str | None:
    """Values that make onnx or a runtime divide by zero."""
    for name in sorted(_POSITIVE_ATTRIBUTES & node.attrs.keys()):
        value = node.attrs[name]
        if any(isinstance(item, int) and item < 1 for item in (value if isinstance(value, tuple) else (value,))):
            return f"{name} must be positive"
    return None


_POSITIVE_ATTRIBUTES = frozenset(
    {"blocksize", "dilations", "group", "kernel_shape", "num_groups", "num_outputs", "offset_group"}
    | {"output_height", "output_width", "size", "strides"}
)
# ONNX infers these through their function bodies, which needs a whole model.
_KEEP_SHAPE = frozenset({"GroupNormalization", "MeanVarianceNormalization"})
_COMPARISONS = frozenset({"GreaterOrEqual", "LessOrEqual"})
