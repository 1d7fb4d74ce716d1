"""The comparison of a model's outputs with the right ones. Every check, `compare` and `--confirm` use it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfix._evaluate.evaluator import ONNXRUNTIME, CannotRun, Evaluator, Feed, RunFailed
from onnxfix._evaluate.tolerance import Difference, Tolerance, worst
from onnxfix._evaluate.verdict import FAILED, PASSED, Verdict, combined, unchecked
from onnxfix._graph.facts import shapes_clash
from onnxfix._graph.ir import Model

UNINFORMATIVE = "the outputs were empty or all NaN on the inputs tried; pass --input-data"


@dataclass(frozen=True)
class Comparison:
    """The outputs of one run, beside the right ones."""

    names: Sequence[str]
    want: Sequence[Any]
    got: Sequence[Any]
    tolerance: Tolerance

    @staticmethod
    def by_name(want: Feed, got: Feed, tolerance: Tolerance) -> Comparison:
        """Of the outputs that both have."""
        names = [name for name in want if name in got]
        return Comparison(names, [want[name] for name in names], [got[name] for name in names], tolerance)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        return [self.tolerance.compare(want, got) for want, got in zip(self.want, self.got, strict=True)]

    @property
    def wrong(self) -> list[int]:
        """The positions of the outputs that are past the tolerance."""
        return [position for position, difference in enumerate(self.differences) if difference.exceeded]

    @property
    def largest(self) -> Difference:
        return worst(self.differences)

    def only(self, positions: Sequence[int]) -> Comparison:
        names, want, got = ([side[position] for position in positions] for side in (self.names, self.want, self.got))
        return Comparison(names, want, got, self.tolerance)

    def failure(self) -> Verdict:
        """For a comparison with a wrong output: it names the first."""
        difference = self.differences[self.wrong[0]]
        return Verdict(FAILED, f"output {self.names[self.wrong[0]]!r}: {difference}", difference)


def verify(
    model: Model,
    runs: Sequence[tuple[Feed, Feed]],
    tolerance: Tolerance,
    seconds: float | None,
    on_miss: Callable[[int, Comparison], Verdict] = lambda number, comparison: comparison.failure(),
    checks_declared_shapes: bool = False,
) -> Verdict:
    """Run a model on each pair of inputs and right outputs.

    `on_miss` may excuse a run that differs, or explain it. Its `outputs` can say that of each wrong output.
    """
    try:
        evaluator = Evaluator(model, seconds)
        timed = [(evaluator.outputs(feed), evaluator.run_seconds) for feed, _ in runs]
    except CannotRun as error:
        return unchecked(str(error))
    except RunFailed as error:
        return Verdict(FAILED, f"the result does not {'load' if error.loading else 'run'}: {error}")
    evaluators = frozenset({evaluator.name})
    agreed: list[Difference] = []
    missed: list[Verdict] = []
    by_output: dict[str, list[Verdict]] = collections.defaultdict(list)
    for number, ((_, want), (got, _)) in enumerate(zip(runs, timed, strict=True)):
        for port in model.graph.outputs if checks_declared_shapes else ():
            if shapes_clash(shape := getattr(got[port.name], "shape", None), port.fact.shape):
                return Verdict(FAILED, f"output {port.name!r} has the shape {list(shape or ())}, not {port.fact}")
        comparison = Comparison.by_name(want, got, tolerance)
        missed += [on_miss(number, comparison)] if comparison.wrong else []
        for name, difference in zip(comparison.names, comparison.differences, strict=True):
            own = missed[-1].outputs.get(name, missed[-1]) if difference.exceeded else Verdict(PASSED)
            by_output[name].append(
                Verdict(own.state, str(difference) if own.state is FAILED else own.reason, difference)
            )
            agreed += [] if difference.exceeded else [difference]
        if missed and missed[-1].state is FAILED:
            break
    outputs = {name: _of_one_output(verdicts) for name, verdicts in by_output.items()}
    largest = worst(agreed)
    if missed and missed[-1].state is FAILED:
        return replace(missed[-1], evaluators=evaluators, outputs=outputs)
    if not missed and not largest.informative:
        return replace(unchecked(UNINFORMATIVE), outputs=outputs)
    reason = missed[-1].reason if missed else ""
    times = tuple(taken for _, taken in timed if evaluator.name == ONNXRUNTIME)
    return Verdict(PASSED, reason, largest if agreed else None, evaluators, None, outputs, times)


def _of_one_output(verdicts: Sequence[Verdict]) -> Verdict:
    verdict = combined(verdicts)
    if verdict.reason or not verdict.difference or verdict.difference.informative:
        return verdict
    return replace(verdict, reason="though it was empty or all NaN")
