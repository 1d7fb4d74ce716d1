"""The sentences about the real runtime, for the summary and the page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxfix._support.errors import brief
from onnxfix._support.wording import first_few

VERBS = {"refused": "refuses", "crashed": "crashes on", "hung": "hangs on", "wrong": "miscomputes"}


def fault_sentences(report: Mapping[str, Any]) -> list[str]:
    """One for each fault that the runtime showed."""
    confirmation = report["confirmation"]
    sentences = []
    for fault in confirmation["faults"] if confirmation else ():
        place = f", at {first_few(fault['nodes'])}" if fault["nodes"] else ""
        words = "The difference" if fault["symptom"] == "wrong" else "Its words"
        said = f" {words}: {brief(fault['said'], 300).rstrip('.')}." if fault["said"] else ""
        cure = f"Cure: {fault['cure']}." if fault["cure"] else "There is no cure."
        sentences.append(f"{confirmation['runtime']} {VERBS[fault['symptom']]} {fault['what']}{place}.{said} {cure}")
    return sentences


def confirmation_sentences(report: Mapping[str, Any]) -> list[str]:
    confirmation = report["confirmation"]
    if not confirmation:
        why = report["unconfirmed"] and report["unconfirmed"]["why"]
        return [f"Not confirmed, so the verdict rests on the target's data alone. {why}"] if why else []
    sentences = []
    if confirmation["accepted"]:
        level = "built and run" if confirmation["ran"] else "built but not run"
        sentences.append(f"Confirmed: {level}. {confirmation['text'][0].upper()}{confirmation['text'][1:]}.")
    if confirmation["learned"]:
        sentences.append(f"With {confirmation['learned']} as the target, the same repair needs no runtime.")
    return sentences


def confirming_line(report: Mapping[str, Any]) -> str | None:
    """The line that would confirm a result which the runtime has not seen."""
    if not (unconfirmed := report["unconfirmed"]):
        return None
    if unconfirmed["command"]:
        return f"To confirm it in the real runtime: {unconfirmed['command']}"
    flag, *value = unconfirmed["options"]
    keyword = flag.removeprefix("--").replace("-", "_")
    return f"To confirm it in the real runtime, add {keyword}={value[0] if value else True!r}."
