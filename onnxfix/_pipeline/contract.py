"""The contract between the engine and a pass: what it is given, what it returns, and what it declares.

A pass keeps what the model computes, and is checked part by part. Changes that the user asks for are edits.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfix._evaluate.verdict import Verdict
from onnxfix._graph import symbolic
from onnxfix._graph.caveats import Caveats
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.symbolic import Dim
from onnxfix._pipeline.edit_contract import Edit
from onnxfix._pipeline.interface import Interface, SampleMap
from onnxfix._pipeline.options import Options
from onnxfix._rewrite.registry import passes_package
from onnxfix._targets.objections import Problem, is_allowed, node_objections
from onnxfix._targets.target import Target

Feeds = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Context:
    """What a pass may know besides its model. The engine fills in the fields after `real_inputs` for each pass."""

    options: Options
    target: Target
    # The model after the repair and the edits.
    original: Model
    # Finds inputs that the original runs on: the user's own, where there are any. A mere trial has none.
    original_feeds: Callable[[], Feeds] = list
    # Inputs and outputs that the user asked for by name, which are neither renamed nor removed by default.
    pinned: frozenset[str] = frozenset()
    # By input of the original: the smallest and the largest shape that will be used.
    ranges: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    # Initializers that a caller must still be able to override. A pass sees as inputs those that it would use up.
    overridable: tuple[str, ...] = ()
    # The inputs of the original that --input-data gives.
    real_inputs: frozenset[str] = frozenset()
    # The public names that this use of the pass stands for, or None in the default pipeline.
    chosen: tuple[str, ...] | None = None
    # What the pass declares, less what --keep-io forbids.
    allowed: Interface = Interface.KEEP
    # The passes and rules that are skipped, or that failed their check and were undone everywhere.
    skipped: frozenset[str] = frozenset()
    # By a node's first output: the passes and rules that failed their check there, and how.
    undone: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # From the original to the model that the pass is given.
    samples: SampleMap = field(default_factory=SampleMap)

    def allows(self, change: Interface) -> bool:
        return change in self.allowed

    def objector(self, model: Model) -> Callable[[Node], bool]:
        """A test for whether the target objects to a node of this model."""

        def objects(node: Node) -> bool:
            objections = node_objections(self.target, node, facts_of(model), model.graph.index)
            return not is_allowed(node, self.options.allow_op) and any(objections)

        return objects

    def is_undone(self, name: str, tensor: str) -> bool:
        """For a pass that avoids failures: whether this pass or rule failed at the node with this first output."""
        return name in self.undone.get(tensor, ())

    def bounds(self, model: Model) -> dict[Dim, tuple[int, int]]:
        """The smallest and the largest value of each dynamic input size that has them, by its symbol in the facts."""
        found: dict[Dim, tuple[int, int]] = {}
        for name, ends in self.ranges.items():
            for size, low, high in zip(facts_of(model)[self.samples.name(name)].shape or (), *ends, strict=False):
                if symbolic.is_symbolic(size):
                    known_low, known_high = found.get(size, (low, high))
                    found[size] = (min(low, known_low), max(high, known_high))
        return found

    @property
    def value_ranges(self) -> dict[str, tuple[float, float]]:
        """What --value-range says, by the inputs' names in the model that the pass was given."""
        return {self.samples.name(name): ends for name, ends in self.options.value_range.items()}

    def feeds(self, model: Model) -> Feeds:
        """Inputs for the model that the pass was given. The first call runs the original."""
        defaults = {name: self.original.graph.constants[name].array for name in self.overridable}
        return [self.samples.feed({**defaults, **feed}, model) for feed in self.original_feeds()]


@dataclass(frozen=True)
class Part:
    """A share of a pass's work that has a line of its own in the report, such as one rule's."""

    name: str
    summary: str
    # The outputs of the nodes that it rewrote.
    tensors: frozenset[str] = frozenset()
    caveats: Caveats = field(default_factory=Caveats)


@dataclass(frozen=True)
class Evidence:
    """What a pass found out by running the model."""

    # Of a check of its own, which then takes the place of the engine's check of its regions.
    verdict: Verdict | None = None
    # Further fields of the JSON report.
    findings: Mapping[str, Any] = field(default_factory=dict)
    # The nodes that the runtime must be told to compute in float32.
    kept_in_float32: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """What a pass did. The model is valid and in one opset, even where blockers remain."""

    model: Model
    summary: str = ""
    warnings: tuple[str, ...] = ()
    samples: SampleMap = field(default_factory=SampleMap)
    caveats: Caveats = field(default_factory=Caveats)
    blockers: tuple[Problem, ...] = ()
    # In place of `summary` and `caveats`.
    parts: tuple[Part, ...] = ()
    evidence: Evidence = field(default_factory=Evidence)

    def then(self, later: Outcome | None) -> Outcome:
        """This outcome, and one that began with its model."""
        if later is None:
            return self
        return Outcome(
            later.model,
            "; ".join(filter(None, (self.summary, later.summary))),
            self.warnings + later.warnings,
            self.samples.then(later.samples),
            self.caveats | later.caveats,
            self.blockers + later.blockers,
            self.parts + later.parts,
            later.evidence if later.evidence != Evidence() else self.evidence,
        )


class When(enum.Enum):
    """When a pass runs, unless it is skipped."""

    # If it is named in --passes, or an option asks for it.
    ON_REQUEST = enum.auto()
    # Also in the default pipeline.
    BY_DEFAULT = enum.auto()
    # Also at the end of any list of passes.
    ALWAYS = enum.auto()


def _never(options: Options) -> bool:
    return False


@dataclass(frozen=True)
class Alias:
    """A public name for one of several things that a pass does at once."""

    name: str
    about: str
    asked_by: Callable[[Options], bool] = _never


@dataclass(frozen=True)
class Pass:
    """A transformation of the whole graph that keeps what it computes."""

    name: str
    # Returns None if there is nothing to do. Its docstring describes the pass to users.
    run: Callable[[Model, Context], Outcome | None]
    # The engine rejects any other change to the inputs and outputs.
    changes: Interface = Interface.KEEP
    when: When = When.BY_DEFAULT
    asked_by: Callable[[Options], bool] = _never
    aliases: tuple[Alias, ...] = ()
    # Whether the name of a rule selects it too.
    runs_rules: bool = False
    # Whether it reads `Context.undone` and goes round those nodes. Any other pass that fails is undone as a whole.
    avoids_failures: bool = False
    # Whether it may move values between tensors, as onnxsim does, so that only larger regions can be compared.
    foreign: bool = False


@dataclass(frozen=True)
class Library:
    """Everything that the passes package offers to the engine."""

    # Makes an invalid file valid, and says what it did. Its docstring describes it to users.
    repair: Callable[[Model], tuple[Model, list[str]]]
    repair_name: str
    edits: tuple[Edit, ...]
    pipeline: tuple[Pass, ...]

    @property
    def descriptions(self) -> dict[str, str]:
        """The names that --passes and --skip take, besides the rules', in the order that they run."""
        found = {self.repair_name: self.repair.__doc__ or ""}
        for each in self.pipeline:
            found[each.name] = each.run.__doc__ or ""
            found.update((alias.name, alias.about) for alias in each.aliases)
        return found


def built_in() -> Library:
    library: Library = passes_package().LIBRARY
    return library
