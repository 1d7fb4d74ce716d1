"""Rewrites that span several nodes, written with the same builder as the rules."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from onnxfix._graph import schemas
from onnxfix._graph.caveats import Condition
from onnxfix._graph.edits import map_graphs, prune, read_names, rename
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.operands import Operands
from onnxfix._pipeline.contract import Caveats, Context
from onnxfix._rewrite import Builder, Outputs, Value
from onnxfix._rewrite.builder import Workspace
from onnxfix._rewrite.driver import Goal, legalize
from onnxfix._targets import catalogue
from onnxfix._targets.objections import is_allowed, node_objections

# Where the model's own opset lacks an operator that an edit needs, one of these has it.
_NEWER_OPSETS = (11, 13, 17)


class Editor(Builder):
    """One builder for a whole graph, so that a value made for one node can serve a later one.

    `node` is the node that the editor has reached. Old names keep their old producers.
    """

    def __init__(self, space: Workspace, graph: Graph) -> None:
        super().__init__(space, graph.nodes[0])
        self.graph = graph
        self.conditions_at: dict[str, frozenset[Condition]] = {}
        self.replaced: list[Node] = []
        self._heirs: dict[str, str] = {}
        self._renamed: dict[str, str] = {}
        self._better_known: set[str] = set()
        self._old_names = {*graph.own_names, *graph.free_names}

    def again(self, node: Node, inputs: Sequence[Value | None]) -> list[Value]:
        """A copy of the node, in its own opset, that reads other inputs."""
        names = tuple(value.name if value else "" for value in inputs)
        outputs = tuple(self._fresh(node.op) for _ in node.outputs)
        self._add(replace(node, inputs=names, outputs=outputs, name=""))
        return [self.value(name) for name in outputs]

    def scan(self, step: Callable[..., list[Value]], state: Sequence[Value], rows: Value) -> list[Value]:
        """A Scan. `step` gets a builder, the state and one row, and gives the next state and a row of results."""
        body = Builder(self._space, self.node)
        facts = [*(Fact(value.dtype, value.shape) for value in state), Fact(rows.dtype, rows.shape[1:])]
        inputs = tuple(Port(self._fresh("state"), fact.declaration()) for fact in facts)
        self.facts.update((port.name, fact) for port, fact in zip(inputs, facts, strict=True))
        results = step(body, *(body.value(port.name) for port in inputs))
        outputs = tuple(Port(value.name, value.fact.declaration()) for value in results)
        graph = prune(Graph(tuple(body.nodes), inputs, outputs, body.constants))
        return self.multi("Scan", len(results), *state, rows, body=graph, num_scan_inputs=1)

    def relies_on(self, name: str) -> None:
        """State that the edit is right only because of how this tensor is computed.

        It gets a new name. The check then counts its node to the edit, and does not try other values in its place.
        """
        if name not in self.graph.output_names and name not in self._renamed:
            self._renamed[name] = self._space.names.fresh(f"{name}/~known")

    def relies_on_both(self, first: Value, second: Value) -> None:
        """As `relies_on`, for two tensors and all that lies between them and what both come from."""
        index = self.graph.index
        sides = {first.name: {0}}
        sides.setdefault(second.name, set()).add(1)
        while pending := {name: node for name in sides if len(sides[name]) == 1 and (node := index.producer(name))}:
            name, node = max(pending.items(), key=lambda entry: index.position(entry[1]))
            reached = sides.pop(name)
            self.relies_on(name)
            for source in () if node.op == "Shape" else node.inputs:
                sides.setdefault(source, set()).update(reached)

    def edited(self, rewrite: Callable[[], Outputs | None]) -> Graph:
        """Call `rewrite` at each node. It gives the values of the node's outputs, or None to leave the node."""
        for node in self.graph.nodes:
            self.node = node
            self.operands = Operands(node, self.facts)
            self.conditions = set()
            results = rewrite()
            if self.conditions:
                self.conditions_at[node.result] = frozenset(self.conditions)
            if results is None:
                self.nodes.append(node)
                self._catch_up(node)
                continue
            self.replaced.append(node)
            for name, value in zip(node.outputs, results, strict=False):
                if name and value:
                    self._hand_over(name, value)
        return rename(rename(self.graph.with_nodes(self.nodes, self.constants), self._heirs), self._renamed)

    def _catch_up(self, node: Node) -> None:
        """More may be known about a node's results now that one before it was replaced."""
        if schemas.is_standard(node) and not node.bodies and not self._better_known.isdisjoint(node.inputs):
            self.facts.add(node)
            self._better_known.update(node.outputs)

    def _hand_over(self, name: str, value: Value) -> None:
        if self.facts[name].static_shape is None and value.fact.shape is not None:
            self.facts[name] = value.fact
            self._better_known.add(name)
        if value.name in self._old_names or value.name in self._heirs:
            self.nodes.append(Node("Identity", (value.name,), (name,), {}, self.node.opset))
        else:
            self._heirs[value.name] = name


@dataclass(frozen=True)
class Rewritten:
    model: Model
    replaced: tuple[Node, ...]
    caveats: Caveats


def edit(model: Model, context: Context, change: Callable[[Editor], Graph]) -> Rewritten | None:
    """Apply a change to each graph, drop what it left unused, and bring the new nodes to the model's opset.

    None if nothing changed, or if no opset can hold the result.
    """
    space = Workspace.of(model, context.bounds(model))
    editors: list[Editor] = []

    def change_graph(graph: Graph) -> Graph:
        if not graph.nodes:
            return graph
        editors.append(Editor(space, graph))
        return change(editors[-1])

    graph = prune(map_graphs(model.graph, change_graph), keep=_dead_names(model.graph))
    if not any(editor.replaced for editor in editors):
        return None
    oldest = max(model.opset, min(_NEWER_OPSETS[0], context.target.max_opset))
    custom = {node.kind for node in graph.all_nodes() if node.domain}
    for opset in (oldest, *(newer for newer in _NEWER_OPSETS if newer > oldest)):
        result = legalize(model.with_graph(graph), Goal(opset, catalogue.resolve("generic"), custom))
        if result.uniform:
            conditions = {name: found for editor in editors for name, found in editor.conditions_at.items()}
            costs = dict.fromkeys(cost for editor in editors for cost in editor.costs)
            replaced = tuple(node for editor in editors for node in editor.replaced)
            return Rewritten(result.model, replaced, Caveats(conditions, costs=tuple(costs)))
    return None


def _dead_names(graph: Graph) -> set[str]:
    """What was of no use before the edit is for the pass dead-code to remove."""
    read = read_names(graph)
    unused = {node.result for node in graph.all_nodes() if read.isdisjoint(node.outputs)}
    return unused | (graph.all_constants().keys() - read)


def objector(model: Model, context: Context) -> Callable[[Node], bool]:
    """A test for whether the target objects to a node of this model."""
    facts = facts_of(model)
    index = model.graph.index

    def objects(node: Node) -> bool:
        if is_allowed(node, context.options.allow_op):
            return False
        return any(node_objections(context.target, node, facts, index))

    return objects


def tally(nodes: Iterable[Node]) -> str:
    """As in "3 Conv, 1 Add"."""
    counts = collections.Counter(node.op for node in nodes)
    return ", ".join(f"{count:,} {op}" for op, count in counts.items())
