"""Restate the arithmetic that leads to sizes, for targets that allow less there than for data.

It runs after the rules, so that what they emit is restated too. `tracing` turns each element of a tensor into a
formula, `integers` takes the floats out of it, and `writing` makes nodes of it.
"""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.graph import Model, dtypes
from onnxfix._toolkit.passes import Caveats, Context, Outcome, Rewriter, counted
from onnxfix._toolkit.rules import Builder, Condition, Outputs, applies
from onnxfix._toolkit.targets import Target, size_faults, takes_operator, tensor_fault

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
    rewriter = Rewriter(model)
    rewriter.rewrite_each(restater.rewrite)
    if not (rewritten := rewriter.finish()):
        return None
    summary = f"restated {counted(len(rewritten.replaced), 'size')}"
    conditions = {}
    if bound := restater.integers.exact_below:
        summary += f"; integers replace floats, and give the same sizes below {bound:,}"
        conditions = {node.result: frozenset([Condition.INTEGERS_BELOW_2_24]) for node in rewritten.replaced}
    return Outcome(rewritten.model, summary, caveats=Caveats(conditions))


class _Restater:
    def __init__(self, model: Model, target: Target, faulty: set[str]) -> None:
        self._target = target
        self._faulty = faulty
        self._tracer = Tracer(model, target)
        self.integers = IntegerForms()

    def rewrite(self, g: Builder) -> Outputs | None:
        """The node to replace is one that is at fault while its results are fine."""
        facts = [g.facts[name] for name in g.node.outputs]
        if g.node.result not in self._faulty or any(tensor_fault(self._target, fact) for fact in facts):
            return None
        try:
            formulas = [np.frompyfunc(self._allowed, 1, 1)(terms) for terms in self._tracer.results(g.node)]
            return [
                written(g, np.asarray(each, object), fact.dtype) for each, fact in zip(formulas, facts, strict=True)
            ]
        except RecursionError:
            return None

    def _allowed(self, term: Term) -> Term:
        types = self._target.size_types
        if types and dtypes.FLOAT not in types:
            term = self.integers.of(term)
        for part in parts(term):
            applies(not types or part.dtype in types)
            applies(not part.operands or takes_operator(self._target, part.op))
        return term
