"""The builder for a rewrite that spans several nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxfix._graph import schemas
from onnxfix._graph.ir import Graph, Node
from onnxfix._graph.operands import Operands
from onnxfix._rewrite.builder import Builder, Outputs, Workspace
from onnxfix._rewrite.declining import Declined
from onnxfix._rewrite.patch import Patch
from onnxfix._rewrite.value import Value


class Editor(Builder):
    """One builder for a whole graph, so that a value made for one node can serve a later one.

    `node` is the node that the editor has reached. Old names keep their old producers.
    """

    def __init__(self, space: Workspace, graph: Graph) -> None:
        super().__init__(space, graph.nodes[0])
        self.graph = graph
        self.replaced: list[Node] = []
        # By a node's first output: what was emitted there, and the node itself if it stays.
        self.patches: dict[str, Patch] = {}
        # The new tensors that take over old names, and the old tensors that get new ones.
        self.heir_names: dict[str, str] = {}
        self.renamed: dict[str, str] = {}
        self._better_known: set[str] = set()

    def again(self, node: Node, inputs: Sequence[Value | None]) -> list[Value]:
        """A copy of the node, in its own opset, that reads other inputs."""
        names = tuple(value.name if value else "" for value in inputs)
        outputs = tuple(self._fresh(node.op) for _ in node.outputs)
        self._add(replace(node, inputs=names, outputs=outputs, name=""))
        return [self.value(name) for name in outputs]

    def relies_on(self, name: str) -> None:
        """State that the edit is right only because of how this tensor is computed.

        It gets a new name. The check then counts its node to the edit, and does not try other values in its place.
        """
        if not self._space.index.is_output(name) and name not in self.renamed:
            self.renamed[name] = self._space.names.fresh(f"{name}/~known")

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

    def walk(self, rewrite: Callable[[], Outputs | None]) -> None:
        """Call `rewrite` at each node. It gives the node's new outputs. None, or declining, leaves the node."""
        for node in self.graph.nodes:
            self.node = node
            self.operands = Operands(node, self.facts)
            is_replaced = False
            with contextlib.suppress(Declined):
                if (results := rewrite()) is not None:
                    self._hand_over(results)
                    is_replaced = True
            if is_replaced or self.nodes or self.constants or self.conditions:
                patch = self.patches[node.result] = Patch(
                    self.nodes if is_replaced else [*self.nodes, node], self.constants
                )
                patch.take_caveats(self)
                self.nodes, self.constants, self.conditions, self.costs, self.warnings = [], {}, set(), [], []
            if not is_replaced:
                self._catch_up(node)

    def _catch_up(self, node: Node) -> None:
        """More may be known about a node's results now that one before it was replaced."""
        if schemas.is_standard(node) and not node.bodies and not self._better_known.isdisjoint(node.inputs):
            self.facts.add(node)
            self._better_known.update(node.outputs)

    def _hand_over(self, results: Outputs) -> None:
        given = [name for name, value in zip(self.node.outputs, results, strict=False) if name and value]
        heirs = self.heirs(results, given)
        for new, name in heirs.items():
            if self.facts[name].static_shape is None and self.facts[new].shape is not None:
                self.facts[name] = self.facts[new]
                self._better_known.add(name)
        self.heir_names |= heirs
        self.replaced.append(self.node)
