"""What `onnxfix passes` and `onnxfix targets` list."""

from __future__ import annotations

import itertools
import json

from onnxfix._graph import schemas
from onnxfix._pipeline.contract import built_in
from onnxfix._report.text import wrapped
from onnxfix._rewrite import description
from onnxfix._rewrite.registry import rules
from onnxfix._targets import catalogue
from onnxfix._targets.target import Target

Rows = list[dict[str, str]]
# The further keys of a rule's row, with their headings.
DETAILS = {"fires": "Fires", "cost": "Cost", "exact": "Exact"}


def passes() -> Rows:
    rows = [
        {"group": "Passes, in the order that they run", "name": name, "about": " ".join(text.split())}
        for name, text in built_in().descriptions.items()
    ]
    known = [catalogue.resolve(name) for name in catalogue.overview()]
    return rows + [_rule(name, known) for name in sorted(rules().names)]


def _rule(name: str, known: list[Target]) -> dict[str, str]:
    variants = [rule for rule in rules().lowerings if rule.name == name]
    subjects = dict.fromkeys("Any operator" if op == "*" else op for rule in variants for op in rule.subjects)
    summaries = dict.fromkeys(rule.summary for rule in variants)
    return {
        "group": "Rules, which lower and opset use where needed",
        "name": name,
        "about": f"{', '.join(subjects)}: {' '.join(summaries)}",
        "fires": description.occasion(variants, known),
        "cost": description.cost(variants),
        "exact": description.exactness(variants),
    }


def targets() -> Rows:
    rows = []
    for name in catalogue.names():
        target = catalogue.resolve(name)
        opsets = f"opset {max(target.min_opset, schemas.OLDEST_OPSET)} to {target.max_opset}"
        about = " ".join([f"{target.title}, {opsets}.", *target.notes])
        rows.append({"group": f"Rules {target.evidence}", "name": name, "about": about})
    return rows


def show(rows: Rows, as_json: bool) -> None:
    print(json.dumps(rows, indent=2) if as_json else _as_text(rows))


def _as_text(rows: Rows) -> str:
    width = max(len(row["name"]) for row in rows)
    lines = []
    for group, members in itertools.groupby(rows, lambda row: row["group"]):
        lines += ["", f"{group}:"]
        for row in members:
            lines.append(wrapped(row["about"], f"  {row['name']:{width}}  "))
            details = [f"{label}: {row[key]}" for key, label in DETAILS.items() if key in row]
            if details:
                lines.append(wrapped(" ".join(details), " " * (width + 4)))
    return "\n".join(lines[1:])
