"""What a runtime has shown so far, as the settings and restrictions of a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxfix._diagnosis.generalizing import Description, describe
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.quoting import quotable
from onnxfix._diagnosis.trait import Row, Trait, restriction_row
from onnxfix._graph import dtypes
from onnxfix._graph.ir import Node
from onnxfix._runtimes.judging import Judgement
from onnxfix._runtimes.runtime import Symptom
from onnxfix._support.errors import brief
from onnxfix._targets.settings import applied
from onnxfix._targets.target import Target


@dataclass
class NodeFault:
    """One fault of one operator, with every spelling in which it was seen."""

    judgement: Judgement
    failing: list[ObservedNode]
    # The traits that are kept in its restriction without evidence.
    suspected: list[Trait] = field(default_factory=list)
    # The rules, or the conversion, after which the runtime got it right.
    cure: list[str] = field(default_factory=list)
    # The nodes at fault in the repaired model. Empty for a fault that only a cure ran into.
    nodes: list[Node] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.failing[0].node.kind

    @property
    def symptom(self) -> Symptom:
        return self.judgement.symptom or Symptom.REFUSED


class LearnedTarget:
    """What a runtime has shown so far, as settings and restrictions on top of a target."""

    def __init__(self, base: Target, runtime_title: str, passing: Mapping[str, Sequence[ObservedNode]]) -> None:
        self._base = replace(base, title=runtime_title) if base.is_specification else base
        self._runtime_title = runtime_title
        self._passing = passing
        self.settings: dict[str, Any] = {}
        self.faults: list[NodeFault] = []
        # The rows for what it left to the CPU.
        self.fallbacks: list[Row] = []

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """A list joins the one that the target has."""
        target = self.base()
        for key, value in settings.items():
            if key.endswith("_types"):
                value = sorted({*value, *map(dtypes.name, getattr(target, key))})
            elif isinstance(value, list):
                value = list(dict.fromkeys([*getattr(target, key), *value]))
            self.settings[key] = value
        if self.settings.get("max_opset", target.max_opset) < target.min_opset:
            self.settings["min_opset"] = self.settings["max_opset"]

    def descriptions(self, fault: NodeFault) -> list[Description]:
        return describe(fault.failing, self._passing.get(fault.kind, ()), fault.suspected)

    def is_known(self) -> Callable[[ObservedNode], bool]:
        """A test of whether one of the faults found covers a node."""
        known = [description for fault in self.faults for description in self.descriptions(fault)]
        return lambda observed: any(description.fits(observed) for description in known)

    def rows(self) -> list[Row]:
        rows = []
        for fault in self.faults:
            said = "" if fault.symptom is Symptom.WRONG else brief(quotable(fault.judgement.said), 200)
            evidence = f"measured in {self._runtime_title}" + (f", which said: {said}" if said else "")
            for description in self.descriptions(fault):
                row = restriction_row(fault.kind, description.traits, fault.symptom)
                # A refusal quotes the `why`, also where the restriction only stands in the way of a rule.
                rows.append(row | {"why": f"{row['why']} (a learned restriction)", "evidence": evidence})
        return [*rows, *self.fallbacks]

    def base(self) -> Target:
        """The target without the restrictions that were learned."""
        return applied(self._base, self.settings)

    def target(self, more: Mapping[str, Any] | None = None) -> Target:
        """The target with all that is known, and these settings on top."""
        return applied(applied(self._base, {**self.settings, "restrictions": self.rows()}), more or {})
