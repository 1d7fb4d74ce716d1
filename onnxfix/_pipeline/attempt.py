"""What one go of the planned passes did to a model."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field

from onnxfix._check.diff import Region
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._evaluate.verdict import Verdict
from onnxfix._graph import dtypes
from onnxfix._graph.caveats import Caveats
from onnxfix._graph.ir import Model
from onnxfix._pipeline.contract import Outcome, Part, When
from onnxfix._pipeline.interface import SampleMap
from onnxfix._pipeline.options import Options
from onnxfix._pipeline.selection import Planned
from onnxfix._targets.objections import Problem


@dataclass
class Applied:
    """A pass that did something."""

    planned: Planned
    before: Model
    outcome: Outcome
    # From the original to the outcome's model.
    samples: SampleMap
    regions: list[Region] = field(default_factory=list)
    # One for each region, or none if the check was skipped.
    verdicts: list[Verdict] = field(default_factory=list)

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        whole = Part(self.planned.pass_.name, self.outcome.summary, caveats=self.outcome.caveats)
        return self.outcome.parts or (whole,)

    @functools.cached_property
    def caveats(self) -> Caveats:
        return functools.reduce(operator.or_, (part.caveats for part in self.parts))

    @functools.cached_property
    def _part_by_tensor(self) -> dict[str, Part]:
        return {tensor: part for part in self.parts for tensor in part.tensors}

    def part_of(self, region: Region) -> Part:
        for name, _ in region.pairs:
            if name in self._part_by_tensor:
                return self._part_by_tensor[name]
        return self.parts[0]


@dataclass
class Attempt:
    """What one run of the planned passes did to a model."""

    original: Model
    applied: list[Applied] = field(default_factory=list)
    # A sentence for each rewrite that failed its check.
    undone: list[str] = field(default_factory=list)

    @property
    def model(self) -> Model:
        return self.applied[-1].outcome.model if self.applied else self.original

    @property
    def samples(self) -> SampleMap:
        return self.applied[-1].samples if self.applied else SampleMap()

    @property
    def caveats(self) -> Caveats:
        return functools.reduce(operator.or_, (each.caveats for each in self.applied), Caveats())

    @property
    def blockers(self) -> list[Problem]:
        return [problem for each in self.applied for problem in each.outcome.blockers]

    @property
    def given_up(self) -> list[str]:
        """Why passes that looked at something left the model as it was."""
        idle = (each for each in self.applied if each.outcome.model is each.before)
        return [text for each in idle if each.planned.pass_.when is not When.ALWAYS for text in each.outcome.warnings]

    @property
    def warnings(self) -> list[str]:
        return [*self.undone, *(warning for each in self.applied for warning in each.outcome.warnings)]


def tolerance_for(options: Options, caveats: Caveats | None = None) -> Tolerance:
    caveats = caveats or Caveats()
    rtol = caveats.rtol if options.rtol is None else options.rtol
    is_in_half = caveats.rtol is not None and dtypes.FLOAT16 in caveats.narrowed_to
    return Tolerance(rtol, options.atol, caveats.narrowed_to, caveats.retyped, overall=is_in_half)
