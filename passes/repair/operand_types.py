"""Operands whose element types do not agree, or that their operator does not allow."""

from __future__ import annotations

import collections
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import Facts, Graph, Model, Namer, Node, Port, Tensor, dtypes, facts_of, schemas

from .node_forms import in_one_opset
from .wording import ambiguous, some

_COUNTING_OPS = ("CumSum", "ReduceSum", "ReduceProd", "CumProd", "MatMul")
_LOGICAL_OPS = ("And", "Or", "Xor", "Not")


def repair_operand_types(model: Model, found: list[str]) -> Model:
    if not facts_of(model).errors and not any(map(_stray_casts, model.graph.graphs())):
        return model
    fixer = _Fixer(model)
    graph = fixer.graph(model.graph)
    if not fixer.notes:
        return model
    found += [f"{what}: {some(places)}" for what, places in fixer.notes.items()]
    return in_one_opset(model.with_graph(graph))


def _stray_casts(graph: Graph) -> set[Node]:
    """The Casts to float32 whose results the file declares as float16 outputs."""
    halves = {port.name for port in graph.outputs if port.fact.dtype == dtypes.FLOAT16}
    casts = (node for node in graph.nodes if node.kind == "Cast" and node.result in halves)
    return {node for node in casts if node.attrs.get("to") == dtypes.FLOAT}


def _promoted(types: set[int]) -> int:
    """PyTorch's rule: any float beats every integer."""
    floats = types & dtypes.FLOATS
    if floats:
        return max(floats, key=dtypes.bits) if floats != dtypes.HALVES else dtypes.FLOAT
    return dtypes.from_numpy(np.result_type(*map(dtypes.to_numpy, types)))


class _Fixer:
    def __init__(self, model: Model) -> None:
        self._opset = model.opset
        self._facts = Facts(facts_of(model))
        self._names = Namer.for_tensors(model.graph)
        self._readers = collections.Counter(name for node in model.graph.all_nodes() for name in node.inputs)
        given = [port.fact.dtype for port in model.graph.inputs]
        given += [t.dtype for t in model.graph.all_constants().values() if t.size > 8]
        self._is_half_model = dtypes.FLOAT16 in given and dtypes.FLOAT not in given
        self.notes: dict[str, list[str]] = collections.defaultdict(list)
        self._retyped: set[str] = set()

    def graph(self, graph: Graph) -> Graph:
        edit = _Edit(graph, self._facts, self._names, self._opset)
        stray = _stray_casts(graph)
        for node in graph.nodes:
            self._facts.add(node, edit.declared)
            if node.bodies:
                node = node.map_bodies(self.graph)
            elif node in stray:
                self.notes["made a Cast that a float16 conversion missed produce float16"].append(node.label)
                node = node.with_attrs(to=dtypes.FLOAT16)
            elif node.result in self._facts.errors and schemas.is_standard(node):
                node = self._allowed(self._agreeing(node, edit), edit)
            if not self._retyped.isdisjoint(node.reads):
                self._retyped.update(node.outputs)
            edit.add(node, keep_declared=node.result in self._retyped)
        return graph.with_nodes(edit.nodes, edit.constants)

    def _agreeing(self, node: Node, edit: _Edit) -> Node:
        schema = schemas.of(node)
        groups = collections.defaultdict(list)
        assert schema
        for index, name in enumerate(node.inputs):
            if name and schema.input(index).uniform and self._facts[name].dtype in dtypes.PLAIN | dtypes.HALVES:
                groups[schema.input(index).parameter].append(index)
        for parameter, indices in groups.items():
            names = [node.inputs[index] for index in indices]
            if parameter.startswith("tensor") or len({self._facts[name].dtype for name in names}) < 2:
                continue
            declared = edit.declared.get(node.result) if schema.output(0).parameter == parameter else None
            common = self._common_type(node, names, declared, edit)
            self.notes[f"cast mixed operands to {dtypes.name(common)}"].append(f"{node.op} {node.label}")
            self._retyped.update(node.outputs)
            for index in indices:
                node = node.with_input(index, edit.cast(node.inputs[index], common, self._readers))
        return node

    def _common_type(self, node: Node, names: list[str], declared: Port | None, edit: _Edit) -> int:
        types = {self._facts[name].dtype for name in names}
        wide = _promoted(types)
        stated = declared.fact.dtype if declared else None
        if stated and stated in types and stated not in dtypes.FLOATS and wide in dtypes.FLOATS:
            floats = [self._facts[name].tensor for name in names if self._facts[name].dtype in dtypes.FLOATS]
            if any(tensor is None or (tensor.array % 1).any() for tensor in floats) or node.op == "Div":
                raise ambiguous(
                    f"{node.op} {node.label!r} mixes {dtypes.name(wide)} and {dtypes.name(stated)}, "
                    f"and is declared {dtypes.name(stated)}",
                    f"it computes in {dtypes.name(wide)}",
                    f"its operands are first cut to {dtypes.name(stated)}",
                )
            return stated
        if stated and stated in types & dtypes.FLOATS:
            return stated
        if types == {dtypes.FLOAT, dtypes.FLOAT16}:
            singles = [name for name in names if self._facts[name].dtype == dtypes.FLOAT]
            if self._is_half_model or all(edit.is_cast(name) for name in singles):
                return dtypes.FLOAT16
        # A literal takes the type of the tensor that it meets, as it does in the framework.
        computed = {self._facts[name].dtype for name in names if not self._facts[name].tensor}
        if computed and (wide in dtypes.FLOATS) == (_promoted(computed) in dtypes.FLOATS) and computed != {dtypes.BOOL}:
            narrow = _promoted(computed)
            tensors = [tensor for name in names if (tensor := self._facts[name].tensor)]
            if narrow in dtypes.FLOATS or all(
                np.array_equal(t.array.astype(dtypes.to_numpy(narrow)), t.array) for t in tensors
            ):
                return narrow if narrow in dtypes.FLOATS or stated != wide else wide
        return wide

    def _allowed(self, node: Node, edit: _Edit) -> Node:
        schema = schemas.of(node)
        assert schema
        wrong = [i for i, name in enumerate(node.inputs) if name and not schema.input(i).takes(self._facts[name])]
        wrong = [index for index in wrong if self._facts[node.inputs[index]].dtype in dtypes.PLAIN]
        if not wrong:
            return node
        old = self._facts[node.inputs[wrong[0]]].dtype
        self.notes[f"cast {dtypes.name(old)} operands that the operator does not take"].append(
            f"{node.op} {node.label}"
        )
        for later in schemas.history(node.op):
            takes = all(later.input(i).takes(self._facts[name]) for i, name in enumerate(node.inputs) if name)
            if later.version > schema.version and takes and not later.misfit(node):
                return replace(node, opset=later.version)  # It is well defined there, and converts down exactly.
        if node.op in _LOGICAL_OPS and old in dtypes.INTEGERS and edit.stated(node.result) != dtypes.BOOL:
            raise ambiguous(f"{node.op} {node.label!r} reads {dtypes.name(old)}", "it is logical", "it is bitwise")
        for index in wrong:
            allowed = schema.input(index).dtypes
            is_float = self._facts[node.inputs[index]].dtype in dtypes.FLOATS
            order = (dtypes.FLOAT, dtypes.INT64) if is_float else (dtypes.INT64, dtypes.INT32, dtypes.FLOAT)
            if to := next((dtype for dtype in (*order, dtypes.BOOL) if dtype in allowed), 0):
                node = node.with_input(index, edit.cast(node.inputs[index], to, self._readers))
        self._retyped.update(node.outputs)
        follows_input = schema.output(0).parameter == schema.input(wrong[0]).parameter
        computes_in = self._facts[node.inputs[wrong[0]]].dtype
        # Sums of booleans count, and functions of integers are fractional; anything else keeps its type.
        if (
            follows_input
            and node.op not in _COUNTING_OPS + _LOGICAL_OPS
            and (old in dtypes.FLOATS or computes_in not in dtypes.FLOATS)
        ):
            return edit.cast_result(node, old)
        return node


class _Edit:
    """The nodes of one graph as they are being rewritten, with their facts kept current."""

    def __init__(self, graph: Graph, facts: Facts, names: Namer, opset: int) -> None:
        self._facts = facts
        self._names = names
        self._opset = opset
        self._outputs = {port.name: port for port in graph.outputs}
        self.declared = {**graph.hints, **self._outputs}
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self._casts: dict[str, int] = {}

    def stated(self, name: str) -> int:
        return self.declared[name].fact.dtype if name in self.declared else 0

    def is_cast(self, name: str) -> bool:
        return name in self._casts

    def add(self, node: Node, keep_declared: bool = False) -> None:
        """With `keep_declared`, a graph output that a repair gave another float type is cast back."""
        self._facts.add(node, self.declared)
        now = self._facts[node.result].dtype
        stated = self.stated(node.result)
        is_castable = stated in dtypes.FLOATS or (stated in dtypes.INTEGERS and now in dtypes.INTEGERS)
        if keep_declared and node.result in self._outputs and now != stated and is_castable and not node.bodies:
            node = self.cast_result(node, stated)
            self._facts.add(node)
        if node.kind == "Cast":
            self._casts[node.result] = len(self.nodes)
        self.nodes.append(node)

    def cast_result(self, node: Node, to: int) -> Node:
        """Add the node under another output name, and return the Cast that restores the name."""
        inner = self._names.fresh(f"{node.result}/~uncast")
        self.add(replace(node, outputs=(inner, *node.outputs[1:])))
        return Node("Cast", (inner,), (node.result,), {"to": to}, self._opset)

    def cast(self, name: str, to: int, readers: collections.Counter[str]) -> str:
        fact = self._facts[name]
        if fact.dtype == to:
            return name
        if (
            name in self._casts
            and readers[name] == 1
            and name not in self._outputs
            and {fact.dtype, to} <= dtypes.FLOATS
        ):
            index = self._casts[name]
            self.nodes[index] = self.nodes[index].with_attrs(to=to)
            self._facts.add(self.nodes[index])
            return name
        result = self._names.fresh(f"{name}/~{dtypes.name(to)}")
        if fact.stored and fact.tensor:
            array = fact.tensor.array
            if to == dtypes.FLOAT16:  # A mask of -1e9 must stay finite.
                array = np.where(np.isfinite(array), np.clip(array, -65504, 65504), array)
            self.constants[result] = Tensor(array.astype(dtypes.to_numpy(to)))
            self._facts[result] = replace(fact, dtype=to, tensor=self.constants[result])
        else:
            self.add(Node("Cast", (name,), (result,), {"to": to}, self._opset))
        return result
