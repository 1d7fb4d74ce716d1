"""What the float16 pass found, as the summary, the warnings, the report and the flags give it."""

from __future__ import annotations

import collections
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxfix._toolkit.graph import Model, dtypes
from onnxfix._toolkit.numbers import FAILED, PASSED, Verdict, unchecked
from onnxfix._toolkit.passes import Context, Evidence, Outcome, counted
from onnxfix._toolkit.simulator import Measurement
from onnxfix._toolkit.targets import Problem, Use

from .hazards import HazardKind
from .keeping import Kept
from .layers import partly_pinned
from .mitigating import Mitigator

_SHOWN_HAZARDS = 5


@dataclass(frozen=True)
class Findings:
    """What the float16 pass found, for the summary and the report."""

    mitigator: Mitigator
    context: Context
    kept: Kept
    # The last run, with the kept nodes in float32.
    measured: Measurement
    # The kept nodes' names in the file, by their first outputs.
    layers: Mapping[str, str]
    # None unless the file was converted.
    converted_count: int | None = None

    def outcome(self, model: Model, blockers: tuple[Problem, ...] = ()) -> Outcome:
        verdict = self._verdict()
        flagged = tuple(self.layers.values()) if self.converted_count is None else ()
        evidence = Evidence(verdict, {"float16": self._report(model)}, flagged)
        warnings = [] if blockers or self.converted_count is not None else self._on_hazards_left(model)
        return Outcome(model, self._summary(), tuple(warnings), blockers=blockers, evidence=evidence)

    def _flags(self, model: Model) -> list[str]:
        if not self.layers or self.converted_count is not None:
            return []
        lists = Use(kept=tuple(self.layers.values())).layers(model)
        flags = {"--layerPrecisions": lists["layers"], "--layerOutputTypes": lists["float_layers"]}
        return ["--fp16", "--precisionConstraints=obey", *(f"{flag}={names}" for flag, names in flags.items() if names)]

    def _report(self, model: Model) -> dict[str, Any]:
        kept = [
            hazard.to_dict() | {"node": self.layers.get(hazard.node.result, hazard.node.label)}
            for hazard in self.kept.hazards
        ]
        return {
            "measured_on": "made-up inputs" if self.context.options.input_data is None else "--input-data",
            "assumed": self.mitigator.assumptions,
            "hazards": [*(hazard.to_dict() for hazard in self.mitigator.cured), *kept],
            "kept_in_float32": list(self.layers.values()),
            "flags": self._flags(model),
            "error_before": _finite(self.mitigator.first_error),
            "error_after": _finite(self.measured.error),
            "unmeasured": self.measured.obstacle or None,
        }

    def _summary(self) -> str:
        kinds = collections.Counter(hazard.kind for hazard in self.mitigator.cured)
        parts = []
        if kinds:
            parts.append(f"rewrote {', '.join(counted(count, kind) for kind, count in kinds.items())}")
        if self.converted_count is not None:
            parts.append(f"{counted(self.converted_count, 'node')} converted")
        if self.layers:
            parts.append(f"{counted(len(self.layers), 'node')} kept in float32")
        elif self.kept.hazards:
            parts.append(f"{counted(len(self.kept.hazards), 'hazard')} left")
        if self.measured.obstacle:
            parts.append("not measured")
        elif any(hazard.kind is HazardKind.ROUNDING for hazard in self.kept.hazards) and self.layers:
            parts.append("a larger --rtol would keep fewer")
        return "; ".join(parts) or ("nothing to rewrite" if self.measured.faults else "no hazard found")

    def _verdict(self) -> Verdict:
        measured = self.measured
        if measured.faults:
            fault = next(iter(measured.faults.values()))
            return Verdict(FAILED, f"in float16, {fault}", measured.difference, measured.evaluators)
        if measured.obstacle:
            why = f"the model could not be run with every tensor in float16: {measured.obstacle}"
            # A plugin excuses only its own results.
            return Verdict(FAILED, why) if measured.has_stand_ins else unchecked(why)
        if measured.has_stand_ins:
            return unchecked("no evaluator has all of the model's operators, so some values were made up")
        if not measured.difference.informative:
            return unchecked("the outputs were empty or all NaN on the inputs tried; pass --input-data")
        reason = f"in float16, near ties may fall the other way, as in {measured.tie}" if measured.tie else ""
        if measured.changed_share:
            reason = f"in float16, near ties change about {measured.changed_share:.2%} of a mask"
        return Verdict(PASSED, reason, measured.difference, measured.evaluators)

    def _on_hazards_left(self, model: Model) -> list[str]:
        hazards = self.kept.hazards
        found = [
            f"{hazard.node.op} {self.layers.get(hazard.node.result, hazard.node.label)!r} needs float32: {hazard.why}."
            for hazard in hazards[:_SHOWN_HAZARDS]
        ]
        if len(hazards) > _SHOWN_HAZARDS:
            found.append(f"The report lists {len(hazards) - _SHOWN_HAZARDS} more places that need float32.")
        if hazards and self.context.target.computes_in == dtypes.FLOAT16:
            found.append(f"{self.context.target.title} keeps nothing in float32. The inputs tried came to no harm.")
        elif self.layers:
            found.append(self._on_keeping(model))
            if self.context.target.usage.if_kept_in_float32:
                found += partly_pinned(model, self.layers)
        return found

    def _on_keeping(self, model: Model) -> str:
        need = f"In float16 the model is safe only with {counted(len(self.layers), 'layer')} in float32."
        if self.context.target.usage.if_kept_in_float32:
            return f"{need} The command below has the flags for that."
        return (
            f"{need} --to-fp16 writes that into the file, for a runtime that follows its types. Otherwise set their "
            f"precision in the runtime. The flags of trtexec 8.4 to 10 are: {shlex.join(self._flags(model))}"
        )


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None
