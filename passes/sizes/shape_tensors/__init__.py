"""Restate the arithmetic that leads to sizes, for targets that allow less there than for data.

It runs after the rules, so that what they emit is restated too. `tracing` turns each element of a tensor into a
formula, `integers` takes the floats out of it, and `writing` makes nodes of it.
"""

from __future__ import annotations

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.edits import map_graphs, prune_orphans, rename_node
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.tensor import Tensor
from onnxfix._pipeline.contract import Caveats, Context, Outcome
from onnxfix._rewrite import Builder, Condition, Declined, applies
from onnxfix._rewrite.builder import Workspace
from onnxfix._rewrite.driver import Goal, legalize
from onnxfix._support.wording import counted
from onnxfix._targets import catalogue
from onnxfix._targets.shape_tensors import size_faults, takes_operator, tensor_fault
from onnxfix._targets.target import Target

from .integers import IntegerForms
from .terms import Term, parts
from .tracing import Tracer
from .writing import written


def restate_size_arithmetic(model: Model, context: Context) -> Outcome | None:
    """For TensorRT, which computes sizes apart from data: use only the operators, types and ranks that it has there.

    Floor, Ceil and Div of floats become integer arithmetic, a matrix of Pad amounts becomes one Gather, and Clip and
    OneHot become Max, Min and selections.
    """
    faulty = {node.result for node, _ in size_faults(context.target, model)}
    if not faulty:
        return None
    restater = _Restater(model, context.target, faulty)
    graph = prune_orphans(map_graphs(model.graph, restater.graph), model.graph)
    if not restater.results:
        return None
    goal = Goal(model.opset, catalogue.resolve("generic"), context.options.allow_op)
    converted = legalize(model.with_graph(graph), goal)
    if not converted.uniform:
        return None
    warnings = []
    conditions = {}
    if bound := restater.integers.exact_below:
        warnings.append(f"Sizes that were computed in floats now use integers. They are the same below {bound:,}.")
        conditions = dict.fromkeys(restater.results, frozenset([Condition.INTEGERS_BELOW_2_24]))
    summary = f"restated {counted(len(restater.results), 'size')}"
    return Outcome(converted.model, summary, tuple(warnings), caveats=Caveats(conditions))


class _Restater:
    def __init__(self, model: Model, target: Target, faulty: set[str]) -> None:
        self._target = target
        self._faulty = faulty
        self._tracer = Tracer(model, target)
        self._space = Workspace.of(model)
        self.integers = IntegerForms()
        self.results: list[str] = []

    def graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        constants: dict[str, Tensor] = {}
        for node in graph.nodes:
            if not self._ends_a_fault(node):
                nodes.append(node)
                continue
            g = Builder(self._space, node)
            try:
                names = self._write(g)
            except (Declined, RecursionError):
                nodes.append(node)
                continue
            nodes += [rename_node(new, names) for new in g.nodes]
            constants.update((names.get(name, name), tensor) for name, tensor in g.constants.items())
            self.results.append(node.result)
        return graph.with_nodes(nodes, constants)

    def _ends_a_fault(self, node: Node) -> bool:
        """Whether the node is at fault while its results are fine, so that it is the one to replace."""
        if node.result not in self._faulty:
            return False
        return not any(tensor_fault(self._target, self._space.facts[name]) for name in node.outputs)

    def _write(self, g: Builder) -> dict[str, str]:
        """Emit the node's results, and say which new tensor takes each old name."""
        names = {}
        for name, terms in zip(g.node.outputs, self._tracer.results(g.node), strict=True):
            allowed = np.array([self._allowed(term) for term in terms.flat], object).reshape(terms.shape)
            value = written(g, allowed, g.facts[name].dtype)
            is_new = value.name in g.constants or any(value.name == new.result for new in g.nodes)
            names[value.name if is_new else g.Identity(value).name] = name
        return names

    def _allowed(self, term: Term) -> Term:
        types = self._target.size_types
        if types and dtypes.FLOAT not in types:
            term = self.integers.of(term)
        for part in parts(term):
            applies(not types or part.dtype in types)
            applies(not part.operands or takes_operator(self._target, part.op))
        return term
