"""The builder that a rule writes its replacement with. Nothing here touches the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto

from onnxfix._graph import dtypes, schemas, symbolic
from onnxfix._graph.caveats import Burden, Condition, Cost
from onnxfix._graph.edits import Namer, instantiate, prune, without_trailing
from onnxfix._graph.facts import Fact, shapes_clash
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.operands import MOVED, Operands
from onnxfix._graph.patterns import Match, Pattern
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.tensor import Tensor
from onnxfix._rewrite.declining import Declined, require
from onnxfix._rewrite.value import Value
from onnxfix._support.limits import RULE_CONSTANT_ELEMENTS

Outputs = Sequence[Value | None]
# A result of up to this many elements, or no larger than its operands, is computed now instead of in the model.
_FOLDED_ELEMENTS = 1 << 16


class Results(list[Value | None]):
    """The outputs of a node that was emitted again."""

    @property
    def first(self) -> Value:
        assert self[0]
        return self[0]


@dataclass
class Workspace:
    """What all the builders of one pass share."""

    facts: Facts
    names: Namer
    # Of the model before any rewrite.
    index: GraphIndex
    # The producers of the tensors that the builders have made.
    emitted: dict[str, Node] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)
    bounds: Mapping[Dim, tuple[int, int]] = field(default_factory=dict)
    # How often a rule has asked for a node of the model, so that its result may depend on more than its operands.
    looks_around: int = 0

    @staticmethod
    def of(model: Model, bounds: Mapping[Dim, tuple[int, int]] | None = None) -> Workspace:
        return Workspace(Facts(facts_of(model)), Namer.for_tensors(model.graph), model.graph.index, bounds=bounds or {})

    def producer(self, name: str) -> Node | None:
        self.looks_around += name not in self.emitted
        return self.emitted.get(name) or self.index.producer(name)


class Builder:
    """Writes the nodes that replace one node.

    `g.Relu(x)` emits a node in the rules' opset. Keywords are attributes, or inputs by their ONNX names.
    Python literals and arrays become constants of the type that the operator expects. Whatever can be computed at once
    becomes a constant too, so one formula serves static and dynamic sizes.
    """

    def __init__(self, space: Workspace, node: Node, refused_type: int | None = None, is_nested: bool = False) -> None:
        self._space = space
        self.facts = space.facts
        self.node = node
        self.operands = Operands(node, space.facts)
        # The element type that the target objects to, if any.
        self.refused_type = refused_type
        # Whether a rule emitted the node, rather than the model's author.
        self.is_nested = is_nested
        # For a rule to remember what it found out about the model, from one node to the next.
        self.memo = space.memo
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.warnings: list[str] = []
        self.conditions: set[Condition] = set()
        self.narrowed_to: set[int] = set()
        self.costs: list[Cost] = []
        # The first outputs of final nodes: the target must take those as they are, without a further lowering.
        self.final: set[str] = set()
        # For a rule with a pattern: where that fits.
        self.match = Match()
        # The tensors that it made, and that have not taken an output's name.
        self._unclaimed: set[str] = set()

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def value(self, name: str) -> Value:
        return Value(self, name)

    @property
    def inputs(self) -> list[Value | None]:
        return [self.value(name) if name else None for name in without_trailing(self.node.inputs)]

    def result(self, index: int = 0) -> Value:
        """An output of the node that is being replaced, to ask for its type and shape."""
        return self.value(self.node.outputs[index])

    def wants(self, index: int) -> bool:
        return index < len(self.node.outputs) and bool(self.node.outputs[index])

    def producer(self, value: Value) -> Operands | None:
        node = self._space.producer(value.name)
        return Operands(node, self.facts) if node else None

    def matches(self, pattern: Pattern) -> Iterator[Match]:
        """With the node that is being replaced as the pattern's last."""
        return pattern.matches(self.node, self.facts, self._space.producer)

    def upper_bound(self, size: Dim) -> int | None:
        """The largest value of a size, if it is static or the user has bounded it.

        A rewrite that is wrong past the bound of a dynamic size must state Condition.WITHIN_RANGE.
        """
        return symbolic.upper_bound(size, self._space.bounds)

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def exact_for(self, condition: Condition) -> None:
        """State that the rewrite is exact only under this condition. For the few cases that have no exact form."""
        self.conditions.add(condition)

    def narrows_to(self, dtype: int) -> None:
        """State that the rewrite computes in this float type, which has fewer digits than the node's own."""
        self.narrowed_to.add(dtype)

    def makes(self, burden: Burden, why: str) -> None:
        """State that the rewrite makes the model much larger or much slower, in a sentence for the user."""
        self.costs.append(Cost(burden, why))

    def mark(self, mark: str) -> None:
        """Record something in the metadata of the node, for a target's predicate. `same` and `kept` hand it on."""
        self.node = self.node.with_marks([mark])

    def const(self, value: Any, dtype: int = 0) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(value)
        require(array.size <= RULE_CONSTANT_ELEMENTS, f"it would need a table of {array.size:,} numbers")
        require(dtype != dtypes.STRING or array.dtype.kind in "OSU", "its operands are strings")
        if not dtype and not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "f":
            dtype = dtypes.FLOAT if array.size else dtypes.INT64
        with np.errstate(over="ignore"):
            return self._store(self._fresh("const"), Tensor(array.astype(dtypes.to_numpy(dtype)) if dtype else array))

    def weights(self, array: dtypes.Array) -> Value:
        """A constant of any size, for one that restates the model's own weights."""
        return self._store(self._fresh("weights"), Tensor(array))

    def op(self, op: str, /, *inputs: Any, **operands: Any) -> Value:
        return self.multi(op, 1, *inputs, **operands)[0]

    def multi(self, op: str, count: int, /, *inputs: Any, **operands: Any) -> list[Value]:
        return [value for value in self._emit(schemas.RULE_OPSET, op, [True] * count, list(inputs), operands) if value]

    def at(self, opset: int, op: str, count: int, /, *inputs: Any, **operands: Any) -> list[Value]:
        """This node in that opset, under another name or with other operands or outputs. The result is final."""
        results = [value for value in self._emit(opset, op, [True] * count, list(inputs), operands) if value]
        self.final.add(results[0].name)
        return results

    def same(self, **changes: Any) -> Results:
        """This node again, with some operands changed, or removed by None. `x` is the first input."""
        return self.in_opset(max(self.node.opset, schemas.RULE_OPSET), changes)

    def kept(self, **changes: Any) -> Results:
        """Like `same`, for a change that is pointless unless the target then takes the node as it is."""
        return self.in_opset(max(self.node.opset, schemas.RULE_OPSET), changes, final=True)

    def older(self, **changes: Any) -> Results:
        """Like `same`, in the form of the operator's previous version."""
        assert self.operands.schema
        return self.in_opset(self.operands.schema.version - 1, changes, final=True)

    def in_opset(self, opset: int, changes: dict[str, Any], final: bool = False) -> Results:
        """Move every operand to where that opset keeps it."""
        node = self.node
        source = self.operands.schema
        schema = schemas.find(self.node.op, opset)
        assert source
        if schema is None:
            raise Declined(f"opset {opset} has no {node.op}")
        inputs: list[Any] = list(self.inputs)
        operands = {_renamed(node.op, name, schema): value for name, value in node.attrs.items()}
        for name, value in changes.items():
            index = 0 if name == "x" else source.positions.get(name.lower())
            if index is None or name in source.attribute_types:
                operands[name] = value
            else:
                inputs += [None] * (index + 1 - len(inputs))
                inputs[index] = value
        while len(inputs) > len(schema.inputs) and not (schema.inputs and schema.inputs[-1].variadic):
            if (value := inputs.pop()) is not None:
                name = _renamed(node.op, source.inputs[len(inputs)].name.lower(), schema)
                operands[name] = _as_attribute(schema, name, value)
        for name in [name for name in operands if name not in schema.attribute_types and name not in schema.positions]:
            value = operands.pop(name)
            require(value is None or value == source.defaults.get(name), f"{schema} has no {name}")
        wanted = [bool(name) for name in without_trailing(node.outputs)]
        require(len(wanted) <= len(schema.outputs) or schema.outputs[-1].variadic, f"{schema} has fewer outputs")
        results = self._emit(opset, node.op, wanted, inputs, operands, node.marks)
        if final and self.nodes and self.nodes[-1].op == node.op:
            self.final.add(self.nodes[-1].result)
        return Results(results)

    def inline(self, body: Graph, arguments: Sequence[Value | None]) -> list[Value]:
        """Emit a copy of a subgraph or function body."""
        names = [value.name if value else "" for value in arguments]
        nodes, constants, results = instantiate(body, names, lambda name: self._fresh(name.rpartition("/")[2]))
        for name, tensor in constants.items():
            self._store(name, tensor)
        for node in nodes:
            self._add(replace(node, name="", inputs=without_trailing(node.inputs)))
        return [self.value(name) for name in results]

    def scan(self, step: Callable[..., list[Value]], state: Sequence[Value], *rows: Value) -> list[Value]:
        """A Scan. `step` gets a builder, the state and a row of each, and gives the next state and rows of results."""
        body = Builder(self._space, self.node)
        facts = [
            *(Fact(value.dtype, value.shape) for value in state),
            *(Fact(each.dtype, each.shape[1:]) for each in rows),
        ]
        inputs = tuple(Port(self._fresh("state"), fact.declaration()) for fact in facts)
        self.facts.update((port.name, fact) for port, fact in zip(inputs, facts, strict=True))
        results = step(body, *(body.value(port.name) for port in inputs))
        outputs = tuple(Port(value.name, value.fact.declaration()) for value in results)
        graph = prune(Graph(tuple(body.nodes), inputs, outputs, body.constants))
        return self.multi("Scan", len(results), *state, *rows, body=graph, num_scan_inputs=len(rows))

    def heirs(self, results: Outputs, outputs: Iterable[str]) -> dict[str, str]:
        """For each of these outputs of the node, the new tensor that is to take its name, mapped to that name."""
        values = dict(zip(self.node.outputs, results, strict=False))
        names = {}
        for name in outputs:
            if (value := values.get(name)) is None:
                raise Declined(f"the rewrite does not give output {self.node.outputs.index(name)}")
            old = self.facts[name]
            new = value.fact
            if shapes_clash(old.shape, new.shape) or (old.dtype and new.dtype and old.dtype != new.dtype):
                raise Declined(f"the result would be {new} instead of {old}")
            heir = value.name if value.name in self._unclaimed else self.Identity(value).name
            self._unclaimed.remove(heir)
            names[heir] = name
        return names

    def _fresh(self, stem: str) -> str:
        return self._space.names.fresh(f"{self.node.result.split('/~')[0]}/~{stem.lstrip('~')}")

    def _store(self, name: str, tensor: Tensor) -> Value:
        self.constants[name] = tensor
        self._unclaimed.add(name)
        self.facts[name] = Fact.of(tensor)
        return self.value(name)

    def _emit(
        self,
        opset: int,
        op: str,
        wanted: list[bool],
        inputs: list[Any],
        operands: dict[str, Any],
        marks: Iterable[str] = (),
    ) -> list[Value | None]:
        schema = schemas.find(op, opset)
        assert schema, f"opset {opset} has no {op}"
        attrs = {}
        for name, value in operands.items():
            if value is not None and name in schema.attribute_types:
                attrs[name] = _plain_attribute(value, schema.attribute_types[name])
            elif value is not None:
                index = schema.positions[name.lower()]
                inputs += [None] * (index + 1 - len(inputs))
                inputs[index] = [value] if op == "TopK" and isinstance(value, int) else value
        bound = {schema.input(i).parameter: v.fact.dtype for i, v in enumerate(inputs) if isinstance(v, Value)}
        names = [
            "" if value is None else self.const(value, _literal_type(schema.input(index), bound, value)).name
            for index, value in enumerate(inputs)
        ]
        outputs = tuple(self._fresh(op) if keep else "" for keep in wanted)
        self._add(Node(op, without_trailing(names), outputs, attrs, opset).with_marks(marks))
        return [self.value(name) if name else None for name in outputs]

    def _add(self, node: Node) -> None:
        if node.op == "If" and (condition := self.facts[node.inputs[0]].tensor):
            results = self.inline(node.attrs["then_branch" if condition.array.item() else "else_branch"], [])
            for value, name in zip(results, node.outputs, strict=True):
                self._add(Node("Identity", (value.name,), (name,), {}, node.opset))
            return
        known = [tensor for name in node.inputs if (tensor := self.facts[name].tensor)]
        limit = max(_FOLDED_ELEMENTS, sum(tensor.size for tensor in known))
        self.facts.add(node, limit=min(limit, RULE_CONSTANT_ELEMENTS))
        result = self.facts[node.result]
        if result.tensor and result.tensor.nbytes > max(8 * _FOLDED_ELEMENTS, sum(tensor.nbytes for tensor in known)):
            self.facts[node.result] = Fact(result.dtype, result.shape)  # Widened weights would bloat the file.
        if error := self.facts.errors.get(node.result):
            raise Declined(f"{node.op} would be invalid at opset {node.opset}: {error}")
        if len(node.outputs) == 1 and (tensor := self.facts[node.result].tensor) and not node.bodies:
            self._store(node.result, tensor)
        else:
            self.nodes.append(node)
            self._unclaimed.update(node.outputs)
            self._space.emitted.update(dict.fromkeys(node.outputs, node))


def _renamed(op: str, name: str, schema: schemas.Schema) -> str:
    for (moved_op, attribute), as_input in MOVED.items():
        if op == moved_op and name in (attribute, as_input):
            return attribute if attribute in schema.attribute_types else as_input
    return name


def _as_attribute(schema: schemas.Schema, name: str, value: Any) -> Any:
    require(name in schema.attribute_types, f"{schema} has no {name}")
    known = value.known if isinstance(value, Value) else np.asarray(value)
    if known is None:
        raise Declined(f"{schema} needs {name} as a constant, and the model computes it")
    is_list = schema.attribute_types[name] in (AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS)
    if known.dtype.kind == "f" or schema.attribute_types[name] == AttributeProto.FLOAT:
        require(np.array_equal(known.astype(np.float32), known, equal_nan=True), f"{schema} keeps {name} as float32")
    if is_list:
        return known.ravel().tolist() or None
    require(known.size == 1, f"{schema} needs {name} as a single value")
    return known.item()


def _plain_attribute(value: Any, kind: int) -> Any:
    if isinstance(value, list | tuple | range | np.ndarray):
        item_kind = AttributeProto.FLOAT if kind == AttributeProto.FLOATS else AttributeProto.UNDEFINED
        return tuple(_plain_attribute(item, item_kind) for item in value)
    if kind == AttributeProto.FLOAT:
        return float(np.float32(value))
    return int(value) if isinstance(value, bool | np.integer) else value


def _literal_type(formal: schemas.Formal, bound: dict[str, int], value: Any) -> int:
    if formal.uniform and bound.get(formal.parameter):
        return bound[formal.parameter]
    return min(formal.dtypes) if len(formal.dtypes) == 1 else 0
