"""The legalization driver: walk a model from front to back, and replace each node that the goal objects to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from onnxfix._graph import schemas
from onnxfix._graph.edits import Namer, prune_orphans, rename_node
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._rewrite import trace
from onnxfix._rewrite.binding import RuleCrashed
from onnxfix._rewrite.builder import Workspace
from onnxfix._rewrite.declining import Declined
from onnxfix._rewrite.fusion import fusions_in
from onnxfix._rewrite.live_index import LiveIndex
from onnxfix._rewrite.patch import CONVERSION, Goal, Patch
from onnxfix._rewrite.precedents import Precedents, likeness
from onnxfix._rewrite.search import Search
from onnxfix._support.bugs import InternalError
from onnxfix._support.errors import InputError, brief
from onnxfix._targets import catalogue
from onnxfix._targets.objections import Problem, is_allowed, missing_kernels


@dataclass
class Legalized:
    """What the driver made of a model."""

    model: Model
    blockers: list[Problem]
    rewrites: list[tuple[Node, Patch]]
    # False if some node is still in another opset, so that the model cannot be written.
    uniform: bool


def legalize(model: Model, goal: Goal) -> Legalized:
    trace.say(0, "legalizing for %s at opset %d", goal.target.title, goal.opset)
    driver = _Driver(model, goal)
    try:
        graph = prune_orphans(driver.walk(model.graph), model.graph)
    except RuleCrashed as crash:
        raise driver.error_for(crash) from crash.__cause__
    alive = {node.result: node for node in graph.all_nodes()}
    blockers = [problem for problem in driver.blockers if problem.tensor in alive]
    uniform = all(node.opset == goal.opset for node in alive.values() if schemas.is_standard(node))
    return Legalized(replace(model, graph=graph, opset=goal.opset), blockers, driver.rewrites, uniform)


def to_one_opset(model: Model, opsets: Iterable[int]) -> Legalized:
    """Convert all nodes to the first of these opsets that can hold them. If none can, the result is not uniform."""
    foreign = {node.kind for node in model.graph.all_nodes() if not schemas.is_standard(node)}
    for opset in opsets:
        result = legalize(model, Goal(opset, catalogue.resolve("generic"), foreign))
        if result.uniform:
            break
    return result


class _Driver:
    def __init__(self, model: Model, goal: Goal) -> None:
        self._goal = goal
        self._space = Workspace.of(model, goal.bounds)
        self._facts = self._space.facts
        self._invalid = facts_of(model).errors
        self._index = LiveIndex(model.graph)
        self._precedents = Precedents()
        self._node_names = Namer(node.name for node in model.graph.all_nodes())
        self._checker = catalogue.kernels_of("onnxruntime")
        self._has_lowered_custom_op = False
        # The node of the latest search.
        self._subject: Node
        self.blockers: list[Problem] = []
        self.rewrites: list[tuple[Node, Patch]] = []

    def walk(self, graph: Graph) -> Graph:
        """Legalize a graph of the model, leaving each node that cannot be helped where it is."""
        whole = Patch()
        stored: dict[Hashable, str] = {}
        fusions = fusions_in(graph, self._goal, self._search_for)
        fused = {node for patch in fusions.values() for node in patch.fused}
        for node in graph.nodes:
            if node in fused:
                continue
            if self._has_lowered_custom_op:
                self._infer_again(node)
            patch = fusions.get(node) or self._patch_for(node)
            if patch.rule:
                _share_constants(node, patch, stored)
                patch.inherit(node, self._node_names)
                self._index.settle(patch.nodes)
                self.rewrites.append((node, patch))
                self._has_lowered_custom_op |= not schemas.is_standard(node)
            whole.nodes += [self._with_legal_bodies(new, node) for new in patch.nodes]
            whole.constants.update(patch.constants)
        return graph.with_nodes(whole.nodes, whole.constants)

    def _infer_again(self, node: Node) -> None:
        """Behind a custom operator nothing could be inferred; once that is lowered, it can."""
        before = {name: self._facts[name] for name in node.outputs if name}
        if all(fact.static_shape is not None for fact in before.values()):
            return
        self._facts.add(node)
        for name, fact in before.items():
            if self._facts[name].shape is None and fact.dtype:
                self._facts[name] = fact

    def _with_legal_bodies(self, new: Node, old: Node) -> Node:
        own = list(old.bodies.values())
        if not own:
            return new
        return new.map_bodies(lambda body: self.walk(body) if body in own else body)

    def _patch_for(self, node: Node) -> Patch:
        try:
            return self._search(node)
        except Declined as declined:
            trace.say(0, "%s %r stays as a blocker", node.kind, node.name or node.result)
            why = "; ".join([declined.reason, *dict.fromkeys(declined.details)])
            self.blockers.append(Problem.at(node, why, declined.advice))
            return Patch([node])

    def _search(self, node: Node) -> Patch:
        """What onnxruntime could run before should stay so, whatever the target: that is how it gets checked.

        So the first search also needs onnxruntime's kernels. Only if that fails does the target alone count.
        """
        if is_allowed(node, self._goal.allowed_ops) and not schemas.is_standard(node):
            return Patch([node if node.domain else replace(node, opset=self._goal.opset)])
        search = self._search_for(node)
        if self._goal.preferred and (patch := search.by_preferred_rule()):
            return patch
        unrunnable = self._precedents.unrunnable
        if not (unrunnable and likeness(node, self._facts) in unrunnable):
            try:
                return search.run()
            except Declined as declined:
                if not (search.checker and search.is_hindered):
                    raise
                if not declined.objection.is_fused and node.result not in self._goal.undone:
                    unrunnable.add(likeness(node, self._facts))
        trace.say(0, "again, even if that loses precision or %s cannot run the result", self._checker.title)
        return replace(search, checker=None).run()

    def _search_for(self, node: Node) -> Search:
        self._subject = node
        is_runnable = not any(missing_kernels(self._checker, node, self._facts))
        return Search(
            self._goal, self._space, self._index, self._precedents, node, self._checker if is_runnable else None
        )

    def error_for(self, crash: RuleCrashed) -> Exception:
        node = self._subject
        place = f"{node.kind} {node.label!r}"
        if fault := self._invalid.get(node.result):
            return InputError(f"{place} is invalid: {fault.rstrip('.')}. Correct this where the model is made.")
        cause = f"{type(crash.__cause__).__name__}: {brief(crash.__cause__, 200)}"
        if crash.rule.name == CONVERSION:
            culprit = f"the opset step {crash.rule.function.__name__}"
            way_out = ""
        else:
            culprit = f"the rule {crash.rule.name}"
            way_out = f" To go on without that rule, pass --skip {crash.rule.name}."
        return InternalError(
            f"Internal error: {culprit} failed on {place} ({cause}). This is a bug in onnxfix.{way_out}"
        )


def _share_constants(old: Node, patch: Patch, stored: dict[Hashable, str]) -> None:
    """Store equal constants once in a graph. `stored` has the name of each value so far."""
    repeated = {}
    for name, tensor in patch.constants.items():
        if name not in old.outputs and stored.setdefault(tensor.key, name) != name:
            repeated[name] = stored[tensor.key]
    patch.constants = {name: tensor for name, tensor in patch.constants.items() if name not in repeated}
    patch.nodes = [rename_node(node, repeated) for node in patch.nodes]
