"""Translate what earlier releases took in a target file into what the engine reads today. No file is changed."""

from __future__ import annotations

from typing import Any

from onnxfix._targets.expressions import Expression
from onnxfix._targets.families import Table
from onnxfix._targets.settings import name_list, unknown_operands

# Forms that only abbreviated a `when`.
_RETIRED_FORMS = {
    "more-than-two-inputs": "count(inputs) > 2",
    "not-last-axis": "not (axis == -1 or axis == rank(inputs[0]) - 1)",
    "scales-from-data": "unknown(scales)",
}


def migrated(stated: Table) -> tuple[dict[str, Any], list[str]]:
    """The settings, and a note for each restriction that could never apply. Whatever is malformed is left as it is."""
    settings = dict(stated)
    if "name" in settings:
        settings.setdefault("title", settings.pop("name"))
    notes: list[str] = []
    if isinstance(rows := settings.get("restrictions"), list):
        settings["restrictions"] = [_row(row, notes) if isinstance(row, dict) else row for row in rows]
    return settings, notes


def _row(stated: Table, notes: list[str]) -> Table:
    row = dict(stated)
    if isinstance(form := row.get("form"), str) and form in _RETIRED_FORMS:
        del row["form"]
        # A `when` may name no operand that the operator lacks, so there the form becomes what it always gave.
        if any(unknown_operands(name_list("ops", row.get("ops", [])), Expression(_RETIRED_FORMS[form]).operands)):
            _narrow(row, "True" if form == "not-last-axis" else "False")
        else:
            _narrow(row, _RETIRED_FORMS[form])
    if isinstance(operand := row.get("operand"), str) and operand != "*":
        for error in unknown_operands(name_list("ops", row.get("ops", [])), [operand]):
            notes.append(f"The restriction {row.get('why')!r} never applies. {error}")
            del row["operand"]
            _narrow(row, "False")
    return row


def _narrow(row: dict[str, Any], when: str) -> None:
    row["when"] = f"({row['when']}) and ({when})" if "when" in row else when
