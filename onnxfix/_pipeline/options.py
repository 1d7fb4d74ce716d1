"""The options, each declared once. This module imports nothing heavy, since --help needs it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from onnxfix._pipeline import option_kinds as kinds
from onnxfix._pipeline.option_kinds import Kind, ShapeRange
from onnxfix._support.errors import InputError, unknown_name

UserPass = Callable[[Any], object]
PathOption = str | os.PathLike[str] | None


_GOAL = "what to repair for"
_INTERFACE = "inputs and outputs"
_CUTS = "cuts"
_PRECISION = "precision"
_CHECK = "the numeric check"
_RUNTIME = "the real runtime"
_OUTPUT = "reports"


@dataclass(frozen=True)
class Flag:
    """The declaration of an option. It is a flag, a keyword of `apply_passes` and a setting."""

    group: str
    kind: Kind
    help: str
    # Whether --keep-io forbids it.
    changes_interface: bool = False
    # A file that came with a repository must not start programs, so these are never settings.
    starts_program: bool = False
    # A switch that it turns on.
    implies: str = ""
    # The name of its field.
    key: str = ""

    @property
    def name(self) -> str:
        return self.key.replace("_", "-")


def _option(group: str, kind: Kind, help: str, **more: Any) -> Any:
    return field(default_factory=kind.default, metadata={"flag": Flag(group, kind, help, **more)})


@dataclass(frozen=True)
class Options:
    """The options of one run, validated. Each field declares its option for the whole product."""

    target: PathOption = _option(
        _GOAL,
        Kind("T"),
        "a name from `onnxfix targets`, such as tensorrt or jetpack:5.1, or a target file; generic by default",
    )
    opset: int | None = _option(
        _GOAL, Kind("N", type=int), "write exactly this opset; otherwise it changes only if the target needs that"
    )
    # None for the whole pipeline.
    passes: tuple[str | UserPass, ...] | None = _option(
        _GOAL, kinds.PASSES, "run only these passes or rules, separated by commas"
    )
    skip: tuple[str, ...] = _option(_GOAL, replace(kinds.PASSES, default=tuple), "run all but these passes or rules")
    simplify: bool = _option(_GOAL, kinds.SWITCH, "add onnxsim's full optimisation")
    allow_op: tuple[str, ...] = _option(_GOAL, kinds.name_list("NAME"), "pass this plugin operator through")
    allow_partial: bool = _option(_GOAL, kinds.SWITCH, "write the best effort even if blockers remain")
    fix_shape: Mapping[str, tuple[int, ...]] = _option(
        _INTERFACE, kinds.PARTIAL_SHAPES, "make an input's sizes static; a -1 stays dynamic", changes_interface=True
    )
    fix_size: Mapping[str, int] = _option(
        _INTERFACE, kinds.SIZES, "fix a named size wherever it appears", changes_interface=True
    )
    fix_value: Mapping[str, Any] = _option(
        _INTERFACE, kinds.VALUES, "make an input a constant, and fold what it decides", changes_interface=True
    )
    dynamic_batch: bool = _option(
        _INTERFACE,
        kinds.SWITCH,
        "free the first axis of the inputs, and the constants that depend on it",
        changes_interface=True,
    )
    shape_range: Mapping[str, ShapeRange] = _option(
        _INTERFACE, kinds.SHAPE_RANGES, "the smallest and largest sizes that an input will have"
    )
    size_range: Mapping[str, tuple[int, int]] = _option(
        _INTERFACE, kinds.SIZE_RANGES, "the range of a named size, wherever it appears"
    )
    value_range: Mapping[str, tuple[float, float]] = _option(
        _INTERFACE, kinds.VALUE_RANGES, "the lowest and highest values that an input will hold"
    )
    rename: Mapping[str, str] = _option(_INTERFACE, kinds.RENAMES, "rename an input or output", changes_interface=True)
    drop_output: tuple[str, ...] = _option(
        _INTERFACE, kinds.name_list("NAME"), "remove this output", changes_interface=True
    )
    keep_output: tuple[str, ...] = _option(
        _INTERFACE, kinds.name_list("NAME"), "keep this output even if it is constant"
    )
    drop_int_outputs: bool = _option(
        _INTERFACE, kinds.SWITCH, "remove integer outputs, even those that vary", changes_interface=True
    )
    keep_io: bool = _option(
        _INTERFACE, kinds.SWITCH, "keep the names, order, types and sizes of the inputs and outputs"
    )
    cut_at: tuple[str, ...] = _option(
        _CUTS,
        kinds.name_list("TENSOR"),
        "end the model at this tensor, which becomes an output",
        changes_interface=True,
    )
    start_at: tuple[str, ...] = _option(
        _CUTS,
        kinds.name_list("TENSOR"),
        "begin the model at this tensor, which becomes an input",
        changes_interface=True,
    )
    cut_blockers: bool = _option(
        _CUTS, kinds.SWITCH, "end the model just before whatever the target cannot take", changes_interface=True
    )
    rest: PathOption = _option(
        _CUTS, kinds.path("FILE"), "write what was cut off the end as a second model, for onnxruntime"
    )
    dequantize: bool = _option(
        _PRECISION, kinds.SWITCH, "let quantized operators that the target lacks become float arithmetic"
    )
    fp16: bool = _option(
        _PRECISION, kinds.SWITCH, "the runtime will compute in float16: rewrite what would overflow or vanish"
    )
    to_fp16: bool = _option(_PRECISION, kinds.SWITCH, "convert to float16, keeping in float32 the nodes that need it")
    rtol: float | None = _option(
        _CHECK, kinds.amount("X"), "the relative tolerance; the default follows the element type"
    )
    atol: float | None = _option(
        _CHECK, kinds.amount("X"), "the absolute tolerance; the default follows the size of the values"
    )
    input_data: Any = _option(_CHECK, kinds.path("FILE"), "inputs to check with, as .npz or .npy")
    test_shape: Mapping[str, tuple[int, ...]] = _option(
        _CHECK, kinds.SHAPES, "sizes to check with; the model stays dynamic"
    )
    time_limit: float | None = _option(
        _CHECK, kinds.amount("SECONDS"), "the time allowed for one run, in the check or in the runtime"
    )
    expected: Any = _option(_CHECK, kinds.path("FILE"), "the framework's own outputs for --input-data")
    no_verify: bool = _option(_CHECK, kinds.SWITCH, "skip the numeric check")
    confirm: bool = _option(
        _RUNTIME, kinds.SWITCH, "run the result in the real runtime; find and rewrite what it gets wrong"
    )
    no_confirm: bool = _option(_RUNTIME, kinds.SWITCH, "do not ask the real runtime, although it is at hand")
    no_retry: bool = _option(_RUNTIME, kinds.SWITCH, "with --confirm, try once and rewrite nothing further")
    runtime_python: PathOption = _option(
        _RUNTIME, Kind("PATH"), "the interpreter that has the target's runtime", starts_program=True, implies="confirm"
    )
    runtime_ssh: str | None = _option(
        _RUNTIME,
        Kind("[USER@]HOST"),
        "the machine that has the target's runtime",
        starts_program=True,
        implies="confirm",
    )
    runtime_command: str | Sequence[str] | None = _option(
        _RUNTIME,
        kinds.COMMAND,
        "any other runtime, as a command that takes MODEL.onnx IN.npz OUT.npz",
        starts_program=True,
        implies="confirm",
    )
    learn: PathOption = _option(
        _RUNTIME,
        kinds.path("FILE.toml"),
        "write what the runtime turned out to refuse as a target file",
        implies="confirm",
    )
    report: PathOption = _option(_OUTPUT, kinds.path("FILE"), "write a report, as .json or .html")
    tensorboard: PathOption = _option(_OUTPUT, kinds.path("DIR"), "write the graph before and after for TensorBoard")
    trace: bool = _option(_OUTPUT, kinds.SWITCH, "show each rule that is tried on a node, and each run of the runtime")
    json: bool = _option(_OUTPUT, kinds.SWITCH, "print the report as JSON instead of the summary")

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Options:
        values: dict[str, Any] = {}
        for key, value in given.items():
            if key not in FLAGS:
                raise unknown_name("option", key, FLAGS)
            if value is not None:
                values[key] = FLAGS[key].kind.parse(f"--{FLAGS[key].name}", value)
        values |= {FLAGS[key].implies: True for key in values if FLAGS[key].implies}
        options = Options(**values)
        options._require_consistent()
        return options

    def _require_consistent(self) -> None:
        changes = [flag.name for flag in FLAGS.values() if flag.changes_interface and getattr(self, flag.key)]
        if self.keep_io and changes:
            raise InputError(f"--keep-io forbids what --{changes[0]} asks for. Leave one out.")
        if self.no_confirm and self.confirm:
            asking = [flag.name for flag in FLAGS.values() if flag.implies == "confirm" and getattr(self, flag.key)]
            raise InputError(f"--no-confirm forbids what --{[*asking, 'confirm'][0]} asks for. Leave one out.")
        if self.rest is not None and not (self.cut_at or self.cut_blockers):
            raise InputError("--rest writes what a cut takes off the end, so it needs --cut-at or --cut-blockers.")
        if both := set(self.drop_output) & set(self.keep_output):
            raise InputError(f"The output {min(both)!r} is in both --drop-output and --keep-output.")
        if self.expected is not None and self.input_data is None:
            raise InputError("--expected needs --input-data: the inputs that those outputs belong to.")
        if self.expected is not None and self.no_verify:
            raise InputError("--expected asks for a check that --no-verify skips. Leave one out.")
        if self.report is not None and not os.fspath(self.report).lower().endswith((".json", ".html", ".htm")):
            raise InputError(f"--report takes a file that ends in .json or .html, not {os.fspath(self.report)!r}.")


FLAGS: dict[str, Flag] = {each.name: replace(each.metadata["flag"], key=each.name) for each in fields(Options)}


def flag_words(options: Options) -> list[str]:
    """The command line that gives these options. Arrays and functions have none, and are left out."""
    words = []
    for flag in FLAGS.values():
        value = getattr(options, flag.key)
        if value is True:
            words.append(f"--{flag.name}")
        elif value != flag.kind.default():
            for text in flag.kind.words(value):
                words += [f"--{flag.name}={text}"] if text.startswith("-") else [f"--{flag.name}", text]
    return words
