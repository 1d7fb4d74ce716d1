"""Where rules are registered, and how the engine finds them."""

from __future__ import annotations

import enum
import functools
import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypedDict, TypeVar, Unpack

from onnxfix._graph.caveats import Burden, Condition
from onnxfix._graph.op_classes import Operators
from onnxfix._graph.patterns import Pattern
from onnxfix._rewrite.cases import Case, GraphCase
from onnxfix._rewrite.signatures import Parameter, check_names, parameters_of

_F = TypeVar("_F", bound=Callable[..., Any])


class Stage(enum.IntEnum):
    """When a lowering is tried. Within a stage, the higher priority comes first."""

    # The same operator, written another way. It must end in `g.kept` or `g.at`, and declines in silence. Tried only
    # if the objection is to some forms of the operator.
    SPELLING = enum.auto()
    # A spelling behind nodes that keep the runtime from fusing it. Tried only if the objection is to a fusion.
    BARRIER = enum.auto()
    # The same operator in a type that holds every value. Tried only if the objection is to a type.
    WIDENING = enum.auto()
    ORDINARY = enum.auto()
    # The same operator in a type that holds fewer values. Tried only if the objection is to a type.
    NARROWING = enum.auto()
    # One operator for a pattern of several nodes. It must end in `g.at`, and answers no objection: the driver tries
    # it before all else, if the goal asks for that.
    FUSION = enum.auto()

    @property
    def respells(self) -> bool:
        return self in (Stage.SPELLING, Stage.BARRIER)

    @property
    def retypes(self) -> bool:
        return self in (Stage.WIDENING, Stage.NARROWING)


class Label(enum.Enum):
    """A group of rules, by which a pass or a listing selects them."""

    # Restates an operator on quantized tensors as a float one between DequantizeLinear and QuantizeLinear.
    TO_QDQ = enum.auto()
    # May compute in a float type with fewer digits, and then says so with `g.narrows_to`.
    FEWER_DIGITS = enum.auto()
    # Writes the form that runtimes know and run as one kernel, so its many nodes are not called costly.
    FUSED_AGAIN = enum.auto()


class Declarations(TypedDict, total=False):
    """The keywords of a rule's decorator. Each is the field of `Rule` with that name."""

    ignores: Collection[str]
    stage: Stage
    priority: int
    labels: Collection[Label]
    conditions: Collection[Condition]
    burdens: Collection[Burden]
    avoids: Collection[str]
    into: str


@dataclass(frozen=True, eq=False)
class Rule:
    """A rewrite: the function that writes the replacement, and all that its decorator declares."""

    name: str
    # Operators, or for a step between opsets, boundaries such as "Pad-11".
    subjects: tuple[str, ...]
    function: Callable[..., Any]
    cases: tuple[Case | GraphCase, ...]
    # Operands that the rule may leave unread; "*" for a rule that hands the rest on with `same` or `older`.
    ignores: Collection[str] = ()
    stage: Stage = Stage.ORDINARY
    # Among the rules of one stage for one operator, the highest is tried first.
    priority: int = 0
    labels: Collection[Label] = ()
    # All that it may state with `g.exact_for` and `g.makes`, also through a helper. Anything more is a bug.
    conditions: Collection[Condition] = ()
    burdens: Collection[Burden] = ()
    # Rules that must not serve what this one emits, because a later rule for the same node does better.
    avoids: Collection[str] = ()
    # For a fusion: the operator that it writes.
    into: str = ""
    # For a rewrite of several nodes. The last of them is the subject.
    pattern: Pattern | None = None

    @functools.cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return parameters_of(self.function, self.pattern.variables if self.pattern else ())

    def validated(self) -> Rule:
        """Raises TypeError if the driver could not fill the rule's parameters."""
        names = [*(parameter.name for parameter in self.parameters if not parameter.need.is_matched), *self.ignores]
        check_names(self.function.__name__, names, self.subjects)
        return self

    def is_for(self, kind: str) -> bool:
        return kind in self.subjects or "*" in self.subjects

    @property
    def summary(self) -> str:
        return " ".join((self.function.__doc__ or "").split("\n\n")[0].split())


@dataclass
class Registry:
    """All the rules."""

    lowerings: list[Rule] = field(default_factory=list)
    # The rules that only a pass applies.
    rewrites: list[Rule] = field(default_factory=list)
    downgrades: dict[str, Rule] = field(default_factory=dict)
    upgrades: dict[str, Rule] = field(default_factory=dict)
    unchanged: set[str] = field(default_factory=set)
    # Why an operator has no lowering, and what to do instead.
    refusals: dict[str, str] = field(default_factory=dict)
    _by_kind: dict[str, list[Rule]] = field(default_factory=dict)

    def add(self, lowering: Rule) -> None:
        self.lowerings.append(lowering)
        self._by_kind.clear()

    def lowerings_for(self, kind: str) -> list[Rule]:
        """In the order that they are tried."""
        if kind not in self._by_kind:
            found = [rule for rule in self.lowerings if rule.is_for(kind) and rule.stage is not Stage.FUSION]
            self._by_kind[kind] = sorted(found, key=lambda rule: (rule.stage, -rule.priority, rule.name))
        return self._by_kind[kind]

    @property
    def fusions(self) -> list[Rule]:
        """In the order that they are tried."""
        return sorted((rule for rule in self.lowerings if rule.stage is Stage.FUSION), key=lambda rule: -rule.priority)

    def accounts_for(self, boundary: str) -> bool:
        return boundary in self.unchanged or boundary in self.downgrades

    @property
    def names(self) -> list[str]:
        return sorted({rule.name for rule in self.lowerings})


_REGISTRY = Registry()


@functools.cache
def passes_package() -> ModuleType:
    """The engine's one door to the built-in rewrites. They are loaded by name, since they import the engine."""
    return importlib.import_module("onnxfix.passes")


def rules() -> Registry:
    passes_package()
    return _REGISTRY


def lower(
    ops: Operators | Pattern, *cases: Case | GraphCase, name: str = "", **declared: Unpack[Declarations]
) -> Callable[[_F], _F]:
    """Register a way to spell these operators, or a pattern's last node, with others. It works in the rules' opset.

    The name, by default the function's with dashes, is public.
    """

    def register(function: _F) -> _F:
        _REGISTRY.add(_rule(ops, function, cases, name, declared))
        return function

    return register


def rewrite(pattern: str, *cases: GraphCase, **declared: Unpack[Declarations]) -> Callable[[_F], Rule]:
    """Make a rule for a pass to apply with its `Rewriter`. It sees each node in that node's own opset."""

    def register(function: _F) -> Rule:
        _REGISTRY.rewrites.append(_rule(Pattern.parse(pattern), function, cases, "", {"ignores": "*", **declared}))
        return _REGISTRY.rewrites[-1]

    return register


def _rule(
    ops: Operators | Pattern,
    function: Callable[..., Any],
    cases: tuple[Case | GraphCase, ...],
    name: str,
    declared: Declarations,
) -> Rule:
    name = name or function.__name__.rstrip("_").replace("_", "-")
    if isinstance(ops, Pattern):
        return Rule(name, tuple(ops.subjects), function, cases, pattern=ops, **declared).validated()
    return Rule(
        name, tuple(ops.split() if isinstance(ops, str) else sorted(ops)), function, cases, **declared
    ).validated()


def _step(
    table: dict[str, Rule], boundaries: str, cases: tuple[Case | GraphCase, ...], conditions: Collection[Condition]
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        rule = Rule("opset", tuple(boundaries.split()), function, cases, ignores="*", conditions=conditions).validated()
        for boundary in rule.subjects:
            if boundary in table:
                raise ValueError(f"{boundary} has two rules")
            table[boundary] = rule
        return function

    return register


def downgrade(boundaries: str, *cases: Case | GraphCase, conditions: Collection[Condition] = ()) -> Callable[[_F], _F]:
    """Register the step from "Op-N" to the version before it.

    Unless `upgrade` names the boundary too, this also states that the older form means the same in the newer opset.
    """
    return _step(_REGISTRY.downgrades, boundaries, cases, conditions)


def upgrade(boundaries: str, *cases: Case | GraphCase, conditions: Collection[Condition] = ()) -> Callable[[_F], _F]:
    """Register how the rules' opset writes a node from before "Op-N", where the meaning changed."""
    return _step(_REGISTRY.upgrades, boundaries, cases, conditions)


def unchanged(version: int, ops: str) -> None:
    """State that these operators kept their meaning at this version.

    They may have gained element types, or operands whose absence means what the older version does, and an
    attribute may have become an input of the same name. A node that needs any of that is declined on the way down.
    """
    _REGISTRY.unchanged.update(f"{op}-{version}" for op in ops.split())


def refuse(ops: str, reason: str) -> None:
    """State why these operators cannot be spelled with others."""
    _REGISTRY.refusals.update(dict.fromkeys(ops.split(), reason))
