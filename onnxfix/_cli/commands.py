"""The table of commands. Each has a module of its name in this folder, with a function `run`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxfix._pipeline.options import FLAGS, Flag


@dataclass(frozen=True)
class Command:
    """A subcommand, with its texts and the options that it takes."""

    name: str
    # Its line in the overview: what to type, and what for.
    synopsis: str
    purpose: str
    description: str
    flags: tuple[Flag, ...]
    # Its arguments that are no options of a repair, with their settings for argparse.
    arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    reads_settings: bool = False


def _only(*names: str) -> tuple[Flag, ...]:
    return tuple(flag for flag in FLAGS.values() if flag.name in names)


def _all_but(*names: str) -> tuple[Flag, ...]:
    return tuple(flag for flag in FLAGS.values() if flag.name not in names)


_RUNTIME_FLAGS = tuple(flag.name for flag in FLAGS.values() if flag.starts_program)

# The command that needs no name.
REPAIR = Command(
    "repair",
    "IN OUT [--target T] [--opset N] [options]",
    "repair, check, write",
    "Repair an ONNX model for the runtime that has to load it, and check every rewrite.",
    _all_but(),
    {"IN": {"help": "the model"}, "OUT": {"help": "where to write the result; it may be IN"}},
    reads_settings=True,
)
COMMANDS = (
    Command(
        "check",
        "check IN... [--target T]",
        "list every problem, and which are repairable",
        "List every problem that models have for a target. Without a target, show which targets take them.",
        _all_but(
            *(
                "expected",
                "report",
                "tensorboard",
                "rest",
                "allow-partial",
                "confirm",
                "no-confirm",
                "no-retry",
                "learn",
            ),
            *_RUNTIME_FLAGS,
        ),
        {"IN": {"nargs": "+", "help": "models, or folders of them; the exit code is the worst of theirs"}},
        reads_settings=True,
    ),
    Command(
        "compare",
        "compare A B",
        "do two models compute the same?",
        "Run two models on the same inputs. Show how alike their outputs are, and where they part.",
        _only("rtol", "atol", "input-data", "test-shape", "value-range", "time-limit", "json"),
        {"A": {"help": "the original"}, "B": {"help": "the model to judge against it"}},
        reads_settings=True,
    ),
    Command(
        "explain",
        "explain [LOG | TEXT | -] [MODEL]",
        "from an error message to its cause and cure",
        "Find the cause of an error message, and the command that cures it.",
        _only("target", "json"),
        {
            "LOG": {
                "nargs": "*",
                "help": "a log file, the text itself, or - for standard input (the default); "
                "and the .onnx file, to have the node named",
            }
        },
    ),
    Command(
        "shrink",
        "shrink IN OUT [--target T] [--runtime-*]",
        "the smallest model that a runtime gets wrong",
        "Write the smallest part of a model that the real runtime still refuses, crashes on or miscomputes, "
        "with its inputs and right outputs beside it.",
        _only(
            *("target", "fix-shape", "rtol", "atol", "input-data", "test-shape", "time-limit", "trace", "json"),
            *_RUNTIME_FLAGS,
        ),
        {"IN": {"help": "the model"}, "OUT": {"help": "where to write the small model"}},
        reads_settings=True,
    ),
    Command(
        "measure",
        "measure OUT.toml [--target T] [--runtime-*]",
        "write a target file from a runtime's answers",
        "Try the forms of every operator in the real runtime, and write what it refuses as a target file.",
        _only("target", "opset", "time-limit", "trace", "json", *_RUNTIME_FLAGS),
        {
            "OUT": {"help": "the target file to write; a run that was cut short goes on where it stopped"},
            "--ops": {"metavar": "A,B", "action": "append", "help": "try only these operators"},
            "--no-run": {
                "action": "store_true",
                "help": "only build: that shows refusals and what is left to the CPU, and no wrong results",
            },
        },
    ),
    Command("passes", "passes", "list the passes and rules", "List the passes and rules.", _only("json")),
    Command("targets", "targets", "list the targets", "List the targets.", _only("json")),
)
