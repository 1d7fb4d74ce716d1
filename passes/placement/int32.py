"""Carry int64 data as int32, for an accelerator that leaves int64 to the CPU.

Casting around each node would not do, since the Casts would fall back too. So whole groups of tensors change.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxfix._toolkit.graph import (
    INT32,
    INT64,
    SHAPE_READERS,
    Fact,
    Graph,
    Model,
    Node,
    Port,
    facts_of,
    map_nodes,
    reads_data,
    schemas,
)
from onnxfix._toolkit.passes import Caveats, Context, Editor, Interface, Outcome, Part, Rewriter, counted
from onnxfix._toolkit.rules import Condition, Declined, Outputs, Value, applies
from onnxfix._toolkit.targets import Target, fallbacks

from ..element_types import NAME
from ..lower.math.positions import looked_up
from .ranges import FOLLOWED, POSITIONS, SureRanges

_LIMIT = 1 << 31


@dataclass(frozen=True)
class _Group:
    """Tensors of int64 data that nodes connect, and those nodes."""

    tensors: frozenset[str]
    nodes: tuple[Node, ...]


def with_int32_data(model: Model, context: Context) -> Outcome | None:
    """Narrow each group whose values fit, and of whose nodes fewer then fall back.

    The new nodes are still in the rules' opset, for the driver to convert.
    """
    # A restriction with `rewrite = false` is no reason to change anything.
    rewritable = tuple(each for each in context.target.restrictions if each.rewrite)
    before = _held_back(model, replace(context.target, restrictions=rewritable))
    if not before or NAME in context.skipped:
        return None
    ranges = SureRanges(model, context)
    groups = [
        group
        for group in _groups(model)
        if any(node.result in before for node in group.nodes)
        and not any(context.is_undone(NAME, node.result) for node in group.nodes)
        and all(ranges.fit(node, _narrowed_operands(node, group), _LIMIT) for node in group.nodes)
    ]
    while groups:
        narrowing = _Narrowing(model, groups, context)
        after = _held_back(narrowing.model, context.target)
        gaining = [
            group
            for group in groups
            if len(after & narrowing.results_for(group)) < sum(node.result in before for node in group.nodes)
        ]
        if gaining == groups:
            return narrowing.outcome()
        groups = gaining
    return None


def _data(model: Model) -> set[str]:
    """The int64 tensors that depend on the values of an input."""
    facts = facts_of(model)
    index = model.graph.index
    computed = (name for node in index.nodes if reads_data(node, facts, index) for name in node.outputs if name)
    names = (*(name for graph in model.graph.graphs() for name in graph.input_names), *computed)
    return {name for name in names if facts[name].dtype == INT64 and not facts[name].container}


def _held_back(model: Model, target: Target) -> set[str]:
    """The first outputs of the nodes that fall back, and have int64 data."""
    data = _data(model)
    on_cpu = {problem.tensor for problem in fallbacks(target, model)} if data else set()
    nodes = (node for node in model.graph.index.nodes if node.result in on_cpu)
    return {node.result for node in nodes if not data.isdisjoint((*node.inputs, *node.outputs))}


def _groups(model: Model) -> Iterator[_Group]:
    index = model.graph.index
    left = _data(model)
    for node in index.nodes:
        pending = [name for name in (*node.inputs, *node.outputs) if name in left]
        tensors = set()
        nodes = set()
        while pending:
            if (name := pending.pop()) in left:
                left.remove(name)
                tensors.add(name)
                for neighbour in filter(None, (index.producer(name), *index.readers(name))):
                    nodes.add(neighbour)
                    pending += (*neighbour.inputs, *neighbour.outputs)
        if tensors:
            yield _Group(frozenset(tensors), tuple(sorted(nodes, key=index.position)))


def _narrowed_operands(node: Node, group: _Group) -> list[str]:
    """The group's tensors at a node, and the other operands that must have their type."""
    own = group.tensors.intersection((*node.inputs, *node.outputs))
    return [*own, *(node.inputs[index] for index in _narrowed_inputs(node, own))]


def _narrowed_inputs(node: Node, tensors: frozenset[str]) -> list[int]:
    schema = schemas.of(node)
    if node.kind not in FOLLOWED or not schema:
        return []
    parameters = {f.parameter for f, name in schema.typed_operands(node) if name in tensors and INT32 in f.dtypes}
    return [index for index, name in enumerate(node.inputs) if name and schema.input(index).parameter in parameters]


def _cast_falls_back(source: int, result: int, model: Model, target: Target) -> bool:
    cast = Node("Cast", ("x",), ("y",), {"to": result}, model.opset)
    graph = Graph((cast,), (Port("x", Fact(source, (2,))),), (Port("y", Fact(result, (2,))),), {})
    return bool(fallbacks(target, replace(model, graph=graph, listed_weights=())))


class _Narrowing:
    """A model with some groups in int32. Whatever still reads one of their tensors gets it from a Cast."""

    def __init__(self, model: Model, groups: Sequence[_Group], context: Context) -> None:
        self._original = model
        self._target = context.target
        self._tensors = frozenset(name for group in groups for name in group.tensors)
        self._nodes = [node for group in groups for node in group.nodes]
        self._can_narrow = not _cast_falls_back(INT64, INT32, model, self._target)
        self._can_widen = not _cast_falls_back(INT32, INT64, model, self._target)
        # For each editor, the int32 value of each int64 tensor.
        self._narrow: dict[Editor, dict[str, Value]] = collections.defaultdict(dict)
        rewriter = Rewriter(model, context.bounds(model))
        rewriter.rewrite_each(self._rewrite)
        self.model = rewriter.spliced()
        self._ports: set[str] = set()
        if context.allows(Interface.RETYPE):
            self._retype_ports()

    def results_for(self, group: _Group) -> set[str]:
        """The first outputs of the nodes that stand for the group's."""
        results = {node.result for node in group.nodes}
        for g in self._narrow:
            patches = [g.patches[result] for result in results if result in g.patches]
            results.update(node.result for patch in patches for node in patch.nodes)
            results.update(new for old, new in g.renamed.items() if old in results)
        return results

    def _rewrite(self, g: Editor) -> Outputs:
        node = g.node
        chosen = _narrowed_inputs(node, self._tensors)
        is_source = node.kind == "Cast" and node.result in self._tensors
        applies(is_source or (chosen and schemas.is_standard(node)))
        inputs = [self._as_int32(g, x) if x and index in chosen else x for index, x in enumerate(g.inputs)]
        if node.kind == "Cast":
            assert inputs[0]
            results = [inputs[0].cast(INT32 if is_source else node.attrs["to"])]
        else:
            results = g.again(node, inputs)
        outputs: list[Value | None] = []
        for name, value in zip(node.outputs, results, strict=True):
            if name in self._tensors and value.dtype == INT32:
                self._narrow[g][name] = value
                value = g.Cast(value, to=INT64)
            outputs.append(value if name else None)
        if node.kind not in SHAPE_READERS:
            g.exact_for(Condition.INTEGERS_BELOW_2_31)
        return outputs

    def _as_int32(self, g: Editor, x: Value) -> Value:
        known = self._narrow[g]
        if x.name not in known:
            known[x.name] = self._converted(g, x)
        return known[x.name]

    def _converted(self, g: Editor, x: Value) -> Value:
        if x.known is not None:  # "To the end" must stay large.
            return g.weights(np.clip(x.known, -_LIMIT, _LIMIT - 1).astype(np.int32))
        maker = g.producer(x)
        if not self._can_narrow and maker and maker.node.kind in POSITIONS and x.name == maker.node.outputs[-1]:
            with contextlib.suppress(Declined):
                positions = looked_up(g, x, g.value(maker.node.inputs[0]), maker.get("axis"))
                g.relies_on(x.name)
                return positions
        return x.cast(INT32)

    def _retype_ports(self) -> None:
        """Where the Cast beside an input or an output would fall back, the caller gets int32 instead."""
        graph = self.model.graph
        index = graph.index
        facts = facts_of(self.model)
        casts: set[Node] = set()
        for name in () if self._can_narrow else self._tensors.intersection(graph.input_names):
            readers = [node for node in index.readers(name) if node.kind not in SHAPE_READERS]
            if not index.is_output(name) and all(n.kind == "Cast" and n.attrs["to"] == INT32 for n in readers):
                self._ports.add(name)
                casts.update(readers)
        for name in () if self._can_widen else self._tensors.intersection(graph.output_names):
            maker = index.producer(name)
            if maker and maker.kind == "Cast" and facts[maker.inputs[0]].dtype == INT32 and not index.readers(name):
                self._ports.add(name)
                casts.add(maker)
        graph = map_nodes(graph, lambda node: replace(node, op="Identity", attrs={}) if node in casts else node)
        self.model = self.model.with_graph(
            replace(graph, inputs=self._retyped(graph.inputs), outputs=self._retyped(graph.outputs))
        )

    def _retyped(self, ports: Sequence[Port]) -> tuple[Port, ...]:
        return tuple(replace(p, fact=p.fact.with_dtype(INT32)) if p.name in self._ports else p for p in ports)

    def outcome(self) -> Outcome:
        graph = self._original.graph
        warnings = tuple(
            f"The {side} {name!r} is now int32 instead of int64, which {self._target.title} leaves to the CPU. "
            "Change the calling code to match, or pass --keep-io."
            for side, names in (("input", graph.input_names), ("output", graph.output_names))
            for name in names
            if name in self._ports
        )
        conditions = {name: frozenset(p.conditions) for g in self._narrow for name, p in g.patches.items()}
        caveats = Caveats({name: stated for name, stated in conditions.items() if stated}, retyped=bool(self._ports))
        summary = f"int64 -> int32 in {counted(len(self._nodes), 'node')}"
        part = Part(NAME, summary, frozenset(name for node in self._nodes for name in node.outputs), caveats)
        return Outcome(self.model, warnings=warnings, parts=(part,))
