"""From the results of the probes to the rows of a target file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxfix._diagnosis.measure.probe_models import ProbeModel
from onnxfix._diagnosis.measure.runner import ProbeResult
from onnxfix._diagnosis.measure.separating import separate
from onnxfix._diagnosis.quoting import quotable
from onnxfix._diagnosis.trait import Row, conditions_of, phrase, restriction_row
from onnxfix._runtimes.runtime import Symptom
from onnxfix._support.errors import brief
from onnxfix._targets import conditions
from onnxfix._targets.settings import CONDITION_KEYS, restriction_of

# Addresses, times and the probes' names for tensors.
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\b[xy]\d\b|\d\d:\d\d:\d\d\S*")


def is_absent(results: Sequence[ProbeResult]) -> bool:
    return bool(results) and all(result.symptom is Symptom.REFUSED for result in results)


def restrictions(op: str, results: Mapping[ProbeModel, ProbeResult]) -> list[Row]:
    """The first result is that of the ordinary form."""
    ordinary = {trial: result for trial, result in results.items() if not (trial.probe.is_edge and result.symptom)}
    rows = list(_rows(op, ordinary, "this operator"))
    # Special values can come in any form, so a form that passed without them proves nothing here.
    found = [restriction_of(row) for row in rows]
    edges = {
        trial: result
        for trial, result in results.items()
        if trial.probe.is_edge and not any(conditions.hold(trial.subject, restriction) for restriction in found)
    }
    return [*rows, *_rows(op, edges, "some values in this operator")]


def _rows(op: str, results: Mapping[ProbeModel, ProbeResult], what: str) -> Iterator[Row]:
    passing = [trial.subject for trial, result in results.items() if not result.symptom]
    for symptom in Symptom:
        failing = [trial for trial, result in results.items() if result.symptom is symptom]
        for cause in separate([trial.subject for trial in failing], passing) if failing else ():
            example = failing[cause.explains[0]]
            row = restriction_row(op, cause.traits, symptom, what) | {
                "evidence": "measured",
                "example": example.probe.text,
            }
            if symptom is Symptom.REFUSED and (said := quotable(results[example].said)):
                row["message"] = brief(_PARTICULARS.sub("...", said), 240)
            yield row


def fallbacks(op: str, results: Mapping[ProbeModel, ProbeResult]) -> Iterator[Row]:
    """The forms that run on the CPU. One that fails says nothing about its place."""
    left = [trial for trial, result in results.items() if result.falls_back]
    taken = [trial.subject for trial, result in results.items() if result.falls_back is False]
    for cause in separate([trial.subject for trial in left], taken) if left else ():
        yield {
            "ops": op,
            **conditions_of(cause.traits),
            "falls_back": True,
            "why": f"leaves this operator to the CPU{phrase(cause.traits)}",
            "evidence": "measured",
            "example": left[cause.explains[0]].probe.text,
        }


def joined(rows: Sequence[Row]) -> list[Row]:
    """Rows that differ only in their types become one, and then rows that differ only in their operators."""
    by_type: dict[str, Row] = {}
    for row in rows:
        types = row.get("types", [])
        key = repr([row["ops"], _conditions(row, "types"), bool(types), row["why"].replace("".join(types), "")])
        if (first := by_type.setdefault(key, dict(row))) != row and types:
            before = " or ".join(first["types"])
            first["types"] = [*first["types"], *types]
            first["why"] = first["why"].replace(before, " or ".join(first["types"]), 1)
    by_operator: dict[str, Row] = {}
    for row in by_type.values():
        first = by_operator.setdefault(repr([_conditions(row), row["why"]]), row)
        if first is not row:
            first["ops"] += f" {row['ops']}"
    return list(by_operator.values())


def _conditions(row: Row, *left_out: str) -> list[tuple[str, Any]]:
    return [(key, row[key]) for key in CONDITION_KEYS if key in row and key not in left_out]
