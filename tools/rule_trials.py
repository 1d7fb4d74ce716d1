"""Apply each rule to each of its cases, and ask the product's check about the result. tools/mutants.py builds on this.

    python tools/rule_trials.py [RULE ...]

prints the cases in which the check rejects a rule as it stands, and exits 1 if there is one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from onnxfix._check.checker import Checker
from onnxfix._check.diff import Diff
from onnxfix._check.examination import Change
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._evaluate.verdict import State, Verdict, combined
from onnxfix._files.load import load
from onnxfix._graph import schemas
from onnxfix._graph.caveats import Condition
from onnxfix._graph.ir import Model
from onnxfix._inputs.specification import InputSpec
from onnxfix._rewrite.cases import Case
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import Rule, rules
from onnxfix._support.errors import OnnxFixError
from onnxfix._targets.catalogue import resolve

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
from helpers import run
from rule_cases import build, declare_outputs, lowering_opset, operator_of

# An opset that onnxruntime has all the kernels of.
_RUNNABLE_OPSET = 21


@dataclass(frozen=True)
class Rewritten:
    model: Model
    conditions: frozenset[Condition]
    narrowed_to: frozenset[int]


@dataclass(eq=False)
class Example:
    """A rule's case as a model, with fixed or with symbolic sizes."""

    rule: Rule
    case: Case
    symbolic: bool
    opset: int
    # For a step between opsets, the opset that it leads to.
    destination: int | None = None

    def __str__(self) -> str:
        sizes = "symbolic" if self.symbolic else "fixed"
        return f"{self.rule.function.__name__}, case {self.rule.cases.index(self.case)}, {sizes} sizes"

    @functools.cached_property
    def _built(self) -> tuple[onnx.ModelProto, list[Any]]:
        proto, feeds = build(operator_of(self.rule, self.case), self.case, self.opset, self.symbolic)
        declare_outputs(proto, run(proto, *feeds[0]))
        return proto, feeds[0]

    @property
    def proto(self) -> onnx.ModelProto:
        return self._built[0]

    @functools.cached_property
    def model(self) -> Model:
        return load(self.proto)

    @functools.cached_property
    def checker(self) -> Checker:
        """With made-up inputs, as a user gets it. Only where none work, with the case's own."""
        checker = Checker(self.model, InputSpec(), None)
        try:
            checker.baseline  # noqa: B018 (it runs the original)
        except OnnxFixError:
            return Checker(
                self.model, InputSpec(dict(zip(self.model.graph.input_names, self._built[1], strict=True))), None
            )
        return checker

    def rewritten(self) -> Rewritten | None:
        """None if the rule declines."""
        generic = resolve("generic")
        model = self.model
        goals = [Goal(self.destination or _RUNNABLE_OPSET, generic)]
        if self.destination is None:
            model = model.with_graph(model.graph.with_nodes([replace(model.graph.nodes[0], opset=schemas.RULE_OPSET)]))
            goals.insert(0, Goal(schemas.RULE_OPSET, generic, forced=self.rule))
        patches = []
        for goal in goals:
            result = legalize(model, goal)
            if result.blockers:
                return None
            model = result.model
            patches += [patch for _, patch in result.rewrites]
        conditions = frozenset(condition for patch in patches for condition in patch.conditions)
        return Rewritten(model, conditions, frozenset(dtype for patch in patches for dtype in patch.narrowed_to))

    def verdict(self, rewritten: Rewritten) -> Verdict:
        """The product's check of the changed regions, and then of the whole model."""
        tolerance = Tolerance(through=rewritten.narrowed_to)
        conditions = dict.fromkeys(self.model.graph.output_names, rewritten.conditions)
        change = Change(Diff(self.model, rewritten.model), tolerance, {}, conditions)
        (verdicts,) = self.checker.check_regions([change])
        if all(verdict.state is not State.FAILED for verdict in verdicts):
            verdicts.append(self.checker.check_whole(rewritten.model, {}, {}, tolerance))
        return combined(verdicts)


def all_rules() -> list[Rule]:
    registry = rules()
    every = [*registry.lowerings, *registry.downgrades.values(), *registry.upgrades.values()]
    return [rule for rule in dict.fromkeys(every) if rule.cases]


def is_named(rule: Rule, names: list[str]) -> bool:
    """By its public name, its function's, or its module's. No names stand for all rules."""
    return not names or bool({rule.name, rule.function.__name__, rule.function.__module__.split(".")[-1]} & set(names))


def examples_of(rule: Rule) -> Iterator[Example]:
    for case in rule.cases:
        if case.declines or not isinstance(case, Case):
            continue
        for symbolic in (False,) if case.static is True else (False, True):
            if rule in rules().lowerings:
                yield Example(rule, case, symbolic, lowering_opset(rule, case))
                continue
            op = operator_of(rule, case)
            version = next(int(name.split("-")[1]) for name in rule.subjects if name.split("-")[0] == op)
            if rule in rules().upgrades.values():
                yield Example(rule, case, symbolic, case.opset or version - 1, version)
            else:
                yield Example(rule, case, symbolic, case.opset or version, version - 1)


def main() -> int:
    tried = 0
    rejected = 0
    for rule in all_rules():
        for example in examples_of(rule) if is_named(rule, sys.argv[1:]) else ():
            rewritten = example.rewritten()
            verdict = example.verdict(rewritten) if rewritten else None
            tried += 1
            if verdict and verdict.state is State.FAILED:
                rejected += 1
                print(f"{example}: {verdict.reason}", flush=True)
    print(f"The check rejects {rejected} of {tried} cases.")
    return int(rejected > 0)


if __name__ == "__main__":
    sys.exit(main())
