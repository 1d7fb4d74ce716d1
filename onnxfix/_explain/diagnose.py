"""Find the known errors in a log."""

from __future__ import annotations

import collections
import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_DATA = Path(__file__).parent
_ESCAPES = re.compile(r"(?:\x1b|\\x1b|\\033|\u241b)\[[0-9;?]*[A-Za-z]|\[[0-9;]+m")
_TYPOGRAPHY = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019\u201a\u2032`", "'"),
        **dict.fromkeys("\u201c\u201d\u201e", '"'),
        "\u2013": "-",
        "\u2212": "-",
        "\u200b": "",
    }
)
_ENTITIES = {"&quot;": '"', "&#39;": "'", "&#x27;": "'", "&gt;": ">", "&lt;": "<", "&amp;": "&"}
_LINE_LIMIT = 4000


@dataclass(frozen=True)
class Finding:
    id: str
    line: int
    text: str
    cause: str
    cure: str
    # "yes", "no" or "maybe": whether rewriting the file can help.
    rewrite: str
    command: str | None
    note: str | None
    follow_on: bool


def _plain_lines(log: str) -> list[str]:
    text = _ESCAPES.sub("", log).translate(_TYPOGRAPHY)
    for entity, character in _ENTITIES.items():
        text = text.replace(entity, character)
    return [" ".join(line.split())[:_LINE_LIMIT] for line in text.split("\n")]


def diagnose(log: str) -> list[Finding]:
    """Root errors in the order of the log, then the messages that merely follow from them."""
    lines = _plain_lines(log)
    # One text, so that a message that a terminal or a mail program wrapped is still found.
    text = " ".join(lines)
    found, superseded = [], set[str]()
    for entry in tomllib.loads((_DATA / "errors.toml").read_text(encoding="utf-8"))["error"]:
        pattern = (
            entry["match"]
            .replace(".*", ".{0,300}")
            .replace(".+", ".{1,300}")
            .replace(" ?", "\0")
            .replace(" ", " +")
            .replace("\0", " *")
        )
        match = re.search(pattern, text, re.IGNORECASE)
        if match and re.search(entry.get("context", ""), text, re.IGNORECASE):
            found.append((match.start(), _finding(entry, match, lines, text)))
            superseded.update(entry.get("supersedes", ()))
    ordered = sorted(found, key=lambda pair: (pair[1].follow_on, pair[0]))
    return [finding for _, finding in ordered if finding.id not in superseded]


def _finding(entry: dict[str, Any], match: re.Match[str], lines: list[str], text: str) -> Finding:
    number, position = 0, match.start()
    while position > len(lines[number]):
        number, position = number + 1, position - len(lines[number]) - 1
    groups = collections.defaultdict(str, {name: value for name, value in match.groupdict().items() if value})
    command, note = _command(entry, text)
    cause, cure = (entry[key].format_map(groups) for key in ("cause", "cure"))
    shown = lines[number][max(0, position - 100) :][:240]
    return Finding(
        entry["id"], number + 1, shown, cause, cure, entry["rewrite"], command, note, entry.get("follow_on", False)
    )


def _command(entry: dict[str, Any], text: str) -> tuple[str | None, str | None]:
    if "call" in entry or not ("target" in entry or "flags" in entry):
        return entry.get("call"), None
    named = re.search(r"""(?:^|[\s='"(])((?!-)[\w./\\:+-]{1,200}\.onnx)(?![\w.]\w)""", text)
    model = (
        named[1] if named and named[1] not in ("torch.onnx", "ai.onnx") and "frontend" not in named[1] else "model.onnx"
    )
    files = ["check", model] if entry.get("check") else [model, f"{model[:-5]}.fixed.onnx"]
    target, note = _target(entry, text)
    return shlex.join(
        ["onnxfix", *files, *(["--target", target] if target else []), *entry.get("flags", "").split()]
    ), note


def _target(entry: dict[str, Any], text: str) -> tuple[str, str | None]:
    family = entry.get("target", "")
    if family == "onnxruntime":
        release = _onnxruntime_release(text)
        return (
            (f"{family}:{release}", None)
            if release
            else (family, "For an older onnxruntime, name its release: onnxruntime:1.16.")
        )
    if family != "tensorrt":
        return family, None
    if re.search("tensorrt.rtx", text, re.IGNORECASE):
        return "tensorrt:rtx", None
    if dotted := re.search(r"TensorRT(?: version)?[ :=v-]{1,3}(\d{1,2}\.\d{1,2})", text, re.IGNORECASE):
        return f"tensorrt:{dotted[1]}", None
    if packed := re.search(r"TensorRT v(?:(\d)(\d)\d\d|(\d\d)(\d\d)\d\d)\b", text):
        return "tensorrt:" + ".".join(str(int(part)) for part in packed.groups() if part), None
    note = "The log does not name the TensorRT release: put yours after tensorrt:, or use jetpack:RELEASE."
    return (f"tensorrt:{entry['release']}" if "release" in entry else "tensorrt"), note


def _onnxruntime_release(text: str) -> str | None:
    """The oldest release with the ceiling that the message states."""
    ceilings = {
        "max_ir_version": re.search(r"max supported IR version: (\d{1,3})", text),
        "max_opset": re.search(r"domain (?:ai\.onnx )?is till opset (\d{1,3})", text),
    }
    data = tomllib.loads((_DATA.parent / "_targets" / "data" / "onnxruntime.toml").read_text(encoding="utf-8"))
    stated = {key: int(match[1]) for key, match in ceilings.items() if match}
    return next(
        (name for name, limits in data["releases"].items() if stated and stated.items() <= limits.items()), None
    )
