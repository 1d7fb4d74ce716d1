"""The rewriter: how a pass replaces nodes. It hands out builders, splices in what they emit, and tidies up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfix._graph.caveats import Caveats
from onnxfix._graph.edits import Namer, prune_orphans, rename
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.patterns import Match
from onnxfix._graph.symbolic import Dim
from onnxfix._rewrite.binding import call
from onnxfix._rewrite.builder import Builder, Outputs, Workspace
from onnxfix._rewrite.declining import Declined
from onnxfix._rewrite.driver import to_one_opset
from onnxfix._rewrite.editor import Editor
from onnxfix._rewrite.patch import Patch
from onnxfix._rewrite.registry import Rule
from onnxfix._targets.target import Target

# Where the model's own opset lacks an operator that a rewrite needs, one of these has it.
_RICHER_OPSETS = (11, 13, 17)


def splice(model: Model, patches: Mapping[str, Patch]) -> Model:
    """Put each patch in the place of the node with that first output, and remove what that leaves unused.

    The new nodes keep their own opsets.
    """
    node_names = Namer(node.name for node in model.graph.all_nodes())

    def spliced(graph: Graph) -> Graph:
        whole = Patch()
        for node in graph.nodes:
            if patch := patches.get(node.result):
                patch = replace(patch, nodes=list(patch.nodes))
                if node not in patch.nodes:
                    patch.inherit(node, node_names)
                whole.absorb(patch)
            else:
                whole.nodes.append(node)
        return graph.with_nodes([node.map_bodies(spliced) for node in whole.nodes], whole.constants)

    return model.with_graph(prune_orphans(spliced(model.graph), model.graph))


def richer_opsets(model: Model, target: Target) -> list[int]:
    """The opsets to try for rewrites that need the operators of opset 11."""
    oldest = max(model.opset, min(_RICHER_OPSETS[0], target.max_opset))
    return [oldest, *(newer for newer in _RICHER_OPSETS if newer > oldest)]


@dataclass(frozen=True)
class Rewritten:
    """A model in one opset, the nodes that were replaced on the way to it, and what their replacements stated."""

    model: Model
    replaced: tuple[Node, ...]
    caveats: Caveats
    warnings: tuple[str, ...] = ()


class Rewriter:
    """Collects the replacements of a model's nodes. The model itself is never changed."""

    def __init__(self, model: Model, bounds: Mapping[Dim, tuple[int, int]] | None = None) -> None:
        self._model = model
        self.space = Workspace.of(model, bounds)
        self._editors: list[Editor] = []

    def propose(self, rule: Rule, node: Node) -> tuple[Patch, Match] | None:
        """What a rule would make of one node, for a pass that chooses among patches and splices them itself."""
        g = Builder(self.space, node)
        try:
            return Patch.of(g, call(rule, g)), g.match
        except Declined:
            return None

    def editors(self) -> Iterator[Editor]:
        """One for each graph, the innermost first."""
        for graph in reversed([graph for graph in self._model.graph.graphs() if graph.nodes]):
            self._editors.append(Editor(self.space, graph))
            yield self._editors[-1]

    def rewrite_each(self, rewrite: Callable[[Editor], Outputs | None]) -> None:
        for editor in self.editors():
            editor.walk(functools.partial(rewrite, editor))

    def apply(self, rule: Rule) -> None:
        """Use a rule wherever it fits."""
        self.rewrite_each(lambda g: call(rule, g) if rule.is_for(g.node.kind) else None)

    def spliced(self) -> Model:
        """The model with every replacement. The new nodes keep their own opsets."""
        patches: dict[str, Patch] = {}
        heirs: dict[str, str] = {}
        renamed: dict[str, str] = {}
        for editor in self._editors:
            patches |= editor.patches
            heirs |= editor.heir_names
            renamed |= editor.renamed
        for patch in patches.values():
            patch.rename(heirs)
        model = splice(self._model, patches)
        return model.with_graph(rename(model.graph, renamed))

    def finish(self, opsets: Sequence[int] = ()) -> Rewritten | None:
        """In the model's own opset, or the first of these that can hold it. None if none can, or nothing changed."""
        if not (replaced := tuple(node for editor in self._editors for node in editor.replaced)):
            return None
        result = to_one_opset(self.spliced(), opsets or [self._model.opset])
        if not result.uniform:
            return None
        patches = [entry for editor in self._editors for entry in editor.patches.items()]
        conditions = {name: frozenset(patch.conditions) for name, patch in patches if patch.conditions}
        costs = dict.fromkeys(cost for _, patch in patches for cost in patch.costs)
        warnings = dict.fromkeys(warning for _, patch in patches for warning in patch.warnings)
        return Rewritten(result.model, replaced, Caveats(conditions, costs=tuple(costs)), tuple(warnings))
