"""Walk from the selections to the results of fixed sizes, and give up those from which none is reached."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxfix._toolkit.graph import SHAPE_READERS, Model, Node, Operands, Port, Size, between, facts_of, size_operands
from onnxfix._toolkit.passes import Context, Editor, Goal, Outcome, Rewriter, legalize, richer_opsets, tally
from onnxfix._toolkit.rules import Declined, Outputs, Value, require
from onnxfix._toolkit.targets import import_faults

from ...idioms import dims, product, scalar, vector
from . import computing, indexing, shaping
from .bounds import BY_BOUNDS, BoundFormulas
from .flow import HANDLERS, Flow
from .padded import Padded, counted, leading
from .selections import rows_counted
from .sizes import followed

__all__ = ["computing", "indexing", "shaping", "without_selections"]

NAME = "fixed-sizes"


@dataclass
class _Plan:
    """Which selections to remove. It shrinks with each that turns out to stay."""

    chosen: dict[str, Node]
    # By a NonMaxSuppression's output: how many of its first rows the model is expected to read.
    rows_read: dict[str, int]
    # By a selection's output: why it stays.
    reasons: dict[str, str] = field(default_factory=dict)


def without_selections(model: Model, context: Context, selections: list[Node]) -> Outcome | None:
    chosen = {node.result: node for node in _refused(model, context, selections)}
    if context.options.cut_blockers:  # That asks for the suppression to be done outside the model.
        chosen = {name: node for name, node in chosen.items() if node.op != "NonMaxSuppression"}
    plan = _Plan(chosen, _rows_read(model, chosen))
    warnings: list[str] = []
    while plan.chosen:
        rewriter = Rewriter(model, context.bounds(model))
        for g in rewriter.editors():
            _SelectionWalk(g, plan, BoundFormulas(g, plan.chosen.values(), context.value_ranges)).run()
        if not plan.reasons:
            if not (rewritten := rewriter.finish(richer_opsets(model, context.target))):
                break
            summary = f"{tally(node.op for node in plan.chosen.values())} -> tensors of fixed sizes"
            return Outcome(rewritten.model, summary, tuple(warnings), caveats=rewritten.caveats)
        warnings += _give_up(plan, context.target.static_sizes)
    return Outcome(model, warnings=tuple(warnings)) if warnings else None


def _refused(model: Model, context: Context, selections: list[Node]) -> list[Node]:
    objects = context.objector(model)
    unknown_at_import = set(import_faults(context.target, model)) if context.target.folds_at_import else set()
    return [
        node
        for node in selections
        if not context.is_undone(NAME, node.result)
        and (node in unknown_at_import or (objects(node) and not _has_another_spelling(model, context, node)))
    ]


def _has_another_spelling(model: Model, context: Context, node: Node) -> bool:
    """A NonMaxSuppression that only needs another threshold is far cheaper than its steps."""
    if node.kind != "NonMaxSuppression" or node not in model.graph.nodes:
        return False
    facts = facts_of(model)
    starts = [Port(name, facts[name]) for name in dict.fromkeys(node.reads) if not facts[name].stored]
    alone = between(model, starts, [Port(node.result, facts[node.result])])
    opset = min(model.opset, context.target.max_opset)
    return not legalize(alone, Goal(opset, context.target, skipped=context.skipped)).blockers


def _give_up(plan: _Plan, needs_static_sizes: bool) -> list[str]:
    """Take the selections that failed out of the plan, and say why. One that was cut short is first tried whole."""
    reasons, plan.reasons = plan.reasons, {}
    if cut_short := reasons.keys() & plan.rows_read.keys():
        plan.rows_read = {name: count for name, count in plan.rows_read.items() if name not in cut_short}
        return []
    failed = {plan.chosen.pop(name): reason for name, reason in reasons.items()}
    # The lowering may yet spell these in another way that has a dynamic size.
    quiet = {"Compress", *(() if needs_static_sizes else BY_BOUNDS)}
    return [f"{node.op} {node.label!r} stays, as {why}." for node, why in failed.items() if node.op not in quiet]


def _rows_read(model: Model, chosen: Mapping[str, Node]) -> dict[str, int]:
    """The end of the first Slice after each NonMaxSuppression. It is a guess, which the walk proves or rejects."""
    facts = facts_of(model)
    origins = {name: {name} for name, node in chosen.items() if node.op == "NonMaxSuppression"}
    found: dict[str, int] = {}
    for node in model.graph.all_nodes():
        sources = {source for name in node.inputs for source in origins.get(name, ())}
        origins.update((name, sources) for name in node.outputs if sources and name not in origins)
        operands = Operands(node, facts)
        if sources and node.kind == "Slice" and operands.input(0).shape:
            shape = operands.input(0).shape or ()
            ends = operands.get("ends") or ()
            for axis, end in zip(operands.get("axes") or range(len(ends)), ends, strict=False):
                if not isinstance(shape[axis], int) and end > 0:
                    found = dict.fromkeys(sources, end) | found
    return found


class _SelectionWalk:
    """The old nodes all stay. Those that nothing reads in the end are removed with the selection."""

    def __init__(self, g: Editor, plan: _Plan, bounds: BoundFormulas) -> None:
        self._g = g
        self._bounds = bounds
        self._plan = plan
        self._flow = Flow(g, plan.rows_read)
        # For each tensor that is padded or follows from a count, the selections that it comes from.
        self._origins: dict[str, frozenset[str]] = {}

    def run(self) -> None:
        self._g.walk(self._rewrite)
        for name in self._g.graph.output_names:
            if name in self._flow.padded:
                self._fail(self._origins[name], f"the size of the output {name!r} depends on it")

    def _fail(self, origins: frozenset[str], reason: str) -> None:
        self._plan.reasons = dict.fromkeys(origins, reason) | self._plan.reasons

    def _rewrite(self) -> Outputs | None:
        node = self._g.node
        self._bounds.follow()
        origins = frozenset(origin for name in node.reads for origin in self._origins.get(name, ()))
        if node.result in self._plan.chosen:
            origins |= {node.result}
        if not origins and (rows := rows_counted(self._flow)):
            self._flow.sizes[node.result] = np.full(self._g.result().sizes, rows.count, object)
            selections = (name for name, x in self._flow.padded.items() if x.rows.count.atoms == rows.count.atoms)
            self._origins[node.result] = frozenset(origin for name in selections for origin in self._origins[name])
        if not origins:
            return None
        try:
            results = self._results(node)
        except Declined as declined:
            self._fail(origins, f"{node.op} {node.label!r} has no form of fixed size ({declined.reason})")
            return None
        flow = self._flow
        tracked = (name for name in node.outputs if name in flow.sizes or flow.is_followed(name))
        self._origins.update(dict.fromkeys(tracked, origins))
        for name in flow.sizes.keys() & node.outputs:
            self._g.relies_on(name)
        return results

    def _results(self, node: Node) -> Outputs | None:
        flow = self._flow
        reads_padded = any(name in flow.padded for name in node.reads)
        if node.kind in SHAPE_READERS:
            return [self._sizes_of(flow.padded[node.inputs[0]])] if reads_padded else None
        sizes = [] if node.bodies else size_operands(node, self._g.facts)
        if not (reads_padded or node.result in self._plan.chosen or any(map(flow.is_followed, sizes))):
            return self._on_counts(node)
        require(node.kind in HANDLERS, "the rewrite does not handle that operator")
        is_source = node.kind in BY_BOUNDS and node.result in self._plan.chosen and not reads_padded
        made = [BY_BOUNDS[node.kind](flow, self._bounds)] if is_source else HANDLERS[node.kind](flow)
        results = [self._settled(result) for result in made]
        if all(isinstance(result, Value) for result in results):
            return [result for result in results if isinstance(result, Value)]
        flow.padded.update(
            (name, result) for name, result in zip(node.outputs, results, strict=False) if isinstance(result, Padded)
        )
        return None

    def _settled(self, result: Padded | Value) -> Padded | Value:
        """A padded tensor whose count is known is an ordinary one."""
        if isinstance(result, Value) or not result.rows.count.is_fixed:
            return result
        require(result.rows.count.offset <= result.rows.right, "it reads more of a selection than another node does")
        return leading(self._g, result, result.rows.count.offset)

    def _sizes_of(self, x: Padded) -> Value:
        g = self._g
        sizes = dims(g, x.value)
        sizes[x.axis] = counted(g, x.rows)
        counts = [Size.of(size) if isinstance(size, int) else sizes[axis] for axis, size in enumerate(x.value.shape)]
        counts[x.axis] = x.rows.count
        if g.node.op == "Size":
            others = [count for count in counts if isinstance(count, Size)]
            if len(others) == len(counts):
                self._flow.sizes[g.node.result] = np.asarray(np.prod(np.array(others, object)), object)
            else:
                self._flow.from_counts.add(g.node.result)
            return scalar(g, product(g, sizes))
        part = slice(g.operands.get("start"), g.operands.get("end"))
        self._flow.sizes[g.node.result] = np.array(counts[part], object)
        return vector(g, *sizes[part])

    def _on_counts(self, node: Node) -> Outputs | None:
        """A node that computes with the length of a selection. It stays, unless its result is now known."""
        g = self._g
        flow = self._flow
        results = None if flow.from_counts.intersection(node.inputs) else followed(g, flow.sizes)
        if results is None:
            if any(map(flow.is_followed, node.reads)):
                flow.from_counts.update(node.outputs)
            return None
        flow.sizes.update(zip(node.outputs, results, strict=True))
        if len(results) > 1 or not all(isinstance(count, Size) and count.is_fixed for count in results[0].ravel()):
            return None
        numbers = np.array([count.offset for count in results[0].ravel()]).reshape(results[0].shape)
        return [g.const(numbers, g.result().dtype)]
