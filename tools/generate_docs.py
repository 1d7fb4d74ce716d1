"""Write the pages under docs/ that come from the code. A test holds the committed ones to this."""

from __future__ import annotations

import itertools
from pathlib import Path

from onnxfix._cli import listings
from onnxfix._pipeline.options import FLAGS
from onnxfix._rewrite.registry import rules
from onnxfix._targets.families import Family, all_families
from onnxfix._targets.predicates.registry import predicates

ROOT = Path(__file__).parent.parent
_NOTICE = "<!-- Written by `make docs` from the code. -->"
_EVIDENCE = """## Evidence

| Word | The restriction was |
|---|---|
| read | Read in the runtime's source, its documentation or its users' reports, and not run. |
| measured on RTX | Seen in TensorRT-RTX, which shares its parser with classic TensorRT but not its builder. |
| measured on a release | Seen in that release itself. |"""


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|").replace("*", "\\*") for cell in line) + " |" for line in lines
    )


def _sections(rows: listings.Rows, head: list[str]) -> list[str]:
    sections = []
    for group, members in itertools.groupby(rows, lambda row: row["group"]):
        same = list(members)
        keys = [key for key in listings.DETAILS if key in same[0]]
        cells = [[f"`{row['name']}`", row["about"], *(row[key] for key in keys)] for row in same]
        sections.append(f"## {group}\n\n" + _table([*head, *(listings.DETAILS[key] for key in keys)], cells))
    return sections


def passes_page() -> list[str]:
    refusals = [[", ".join(ops), why] for why, ops in _by_value(rules().refusals).items()]
    return [
        "# Passes and rules",
        "`--passes` and `--skip` take these names. A rule named in `--passes` is used wherever it applies; otherwise "
        "only where the target or the opset needs it.",
        "A rule's cost is the number of nodes that one node becomes in the rule's own examples, with static sizes. "
        "Dynamic sizes add arithmetic on shapes, and further rules can rewrite the result. Exact means up to rounding. "
        "Where a rewrite is exact only under a condition, the summary and the report of that run say so.",
        *_sections(listings.passes(), ["Name", "What it does"]),
        "## Operators without a rule\n\n" + _table(["Operators", "Why"], refusals),
    ]


def _by_value(mapping: dict[str, str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for key, value in mapping.items():
        grouped.setdefault(value, []).append(key)
    return grouped


def targets_page() -> list[str]:
    parts = [
        "# Targets",
        "Any letter case works, as do `trt`, `ort` and full versions such as `8.6.1.6`. A release between two known "
        "ones takes the older one's rules, and the summary says so. [Target files](target-files.md) describe others.",
        *_sections(listings.targets(), ["Target", "Limits"]),
    ]
    return [*parts, _EVIDENCE, *(_restrictions(family) for family in all_families() if family.restrictions)]


def _restrictions(family: Family) -> str:
    rows = []
    contributed = 0
    for row in family.restrictions:
        ops = row["ops"].split() if isinstance(row["ops"], str) else row["ops"]
        if all(op.startswith("com.microsoft.") for op in ops):
            contributed += 1
            continue
        why = row["why"]
        if row.get("warns"):
            why += " (only a warning)"
        elif row.get("exact_below"):
            why += " (where the range of the integers goes past that)"
        elif row.get("miscomputes"):
            why += ", and gives wrong results without an error"
        evidence = row.get("evidence", family.settings.get("evidence", ""))
        rows.append((" ".join(ops).replace("*", "Any"), row.get("releases", "all"), why, evidence))
    heading = f"## Restrictions of {family.title}"
    if family.extends:
        heading += f"\n\nBesides those that it inherits from `{family.extends}`."
    if contributed:
        heading += f"\n\nThe table leaves out {contributed} more, on operators of `com.microsoft`."
    return f"{heading}\n\n" + _table(["Operators", "Releases", "It", "Evidence"], list(map(list, dict.fromkeys(rows))))


def options_page() -> list[str]:
    parts = ["# Options", "Each is a flag, a keyword of `apply_passes` (with `_` for `-`), and a key of the settings."]
    for group, flags in itertools.groupby(FLAGS.values(), lambda flag: flag.group):
        rows = []
        for flag in flags:
            usage = f"--{flag.name} {flag.kind.placeholder}".rstrip()
            rows.append([f"`{usage}`", f"{flag.help}; may be repeated" if flag.kind.repeats else flag.help])
        parts.append(f"## {group.capitalize()}\n\n" + _table(["Option", "Meaning"], rows))
    return parts


def forms_page() -> list[str]:
    rows = [[f"`{name}`", each.about] for name, each in sorted(predicates().items())]
    about = "The `form` of a [restriction](target-files.md#restrictions) names one of these predicates on a node."
    return ["# Forms", about, _table(["Form", "It holds where"], rows)]


def pages() -> dict[Path, str]:
    made = {"passes": passes_page(), "targets": targets_page(), "options": options_page(), "forms": forms_page()}
    return {ROOT / "docs" / f"{name}.md": "\n\n".join([_NOTICE, *parts]) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
