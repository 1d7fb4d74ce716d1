"""What a runtime takes whatever the operator: its stamps, element types, ranks, and kinds of input and output."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx import IR_VERSION

from onnxfix._diagnosis.measure.probes import TYPES
from onnxfix._diagnosis.measure.runner import NotWorking, ProbeResult, ProbeRunner
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.reading import read_model
from onnxfix._runtimes.smoke_models import with_listed_weights
from onnxfix._targets import examples
from onnxfix._targets.target import Target

_IMAGE = "float[1,2,4,4]"
_SIMPLEST = ("Relu", "Sigmoid", "Abs")
_OPSETS_TO_START_WITH = (13, 11, 9, 17, 7, 21)
_HIGHEST_RANK = 8
_FIRST_IR_VERSION_WITH_FUNCTIONS = 8
# Operators give these types without a Cast, and no model can do without them inside.
_PRODUCERS = {dtypes.BOOL: "Greater(x, z)", dtypes.INT64: "ArgMax<axis = 1>(x)"}

Settings = dict[str, Any]


@dataclass(frozen=True)
class WorkingForm:
    """An operator and stamps with which the runtime works. Each question changes one thing in them."""

    runner: ProbeRunner
    op: str
    opset: int
    ir_version: int
    lists_weights: bool

    def one_node(self, declared: str = _IMAGE) -> str:
        return f"({declared} x) => (y) {{ y = {self.op}(x) }}"

    def answer(self, text: str, change: Callable[[Model], Model] | None = None, afresh: bool = False) -> ProbeResult:
        example = examples.build(f"opset {self.opset} {text}")
        model = replace(read_model(example.model), ir_version=self.ir_version)
        if self.lists_weights or self.ir_version < 4:
            model = with_listed_weights(model)
        label = f"{self.opset} {self.ir_version} {self.lists_weights} {change and change.__name__} {text}"
        return self.runner.ask(label, change(model) if change else model, example.inputs, afresh)

    def takes(self, text: str, change: Callable[[Model], Model] | None = None) -> bool:
        return self.answer(text, change).symptom is None

    def require_still_working(self) -> None:
        result = self.answer(self.one_node(), afresh=True)
        if result.symptom:
            title = self.runner.judge.runtime.title
            raise NotWorking(f"Nothing was written, since {title} stopped working along the way: {result.said}")


def working_form_in(runner: ProbeRunner, target: Target, opsets: Sequence[int]) -> WorkingForm:
    runner.judge.activity = "measuring the limits"
    results = []
    for op in _SIMPLEST:
        for opset in [opset for opset in _OPSETS_TO_START_WITH if opset in opsets] or opsets[:1]:
            ir_version = min(schemas.ir_version_for(opset), target.max_ir_version or IR_VERSION)
            working = WorkingForm(runner, op, opset, ir_version, target.weights_as_inputs)
            results.append(working.answer(working.one_node()))
            if not results[-1].symptom:
                return working
    raise NotWorking(f"Not even a one-node model runs in {runner.judge.runtime.title}: {results[0].said}")


def limits(working: WorkingForm, target: Target, opsets: Sequence[int]) -> Settings:
    """The settings that the target does not state yet."""
    settings = _versions(working, target, opsets)
    newest_ir_version = settings.get("max_ir_version", target.max_ir_version or IR_VERSION)
    if target.local_functions and not _takes_functions(working, newest_ir_version):
        settings["local_functions"] = False
    if not target.accelerator and working.answer(working.one_node()).falls_back is not None:
        settings["accelerator"] = "accelerator"
    return settings | _kinds_of_file(working, target) | _shapes(working, target) | _types(working, target)


def _last_taken(values: Sequence[int], takes: Callable[[int], bool]) -> int:
    """The last of these that works. The first is known to."""
    if len(values) == 1 or takes(values[-1]):
        return values[-1]
    return values[bisect.bisect_left(values, True, 1, len(values) - 1, key=lambda value: not takes(value)) - 1]


def _versions(working: WorkingForm, target: Target, opsets: Sequence[int]) -> Settings:
    settings = {}
    text = working.one_node()
    versions = range(working.ir_version, (target.max_ir_version or IR_VERSION) + 1)
    ir_version = _last_taken(versions, lambda version: replace(working, ir_version=version).takes(text))
    if ir_version < versions[-1]:
        settings["max_ir_version"] = ir_version

    def takes(opset: int) -> bool:
        return replace(working, opset=opset, ir_version=min(schemas.ir_version_for(opset), ir_version)).takes(text)

    start = opsets.index(working.opset)
    oldest = _last_taken(opsets[start::-1], takes)
    newest = _last_taken(opsets[start:], takes)
    if oldest > max(target.min_opset, schemas.OLDEST_OPSET):
        settings["min_opset"] = oldest
    if newest < target.max_opset:
        settings["max_opset"] = newest
    return settings


def _takes_functions(working: WorkingForm, newest_ir_version: int) -> bool:
    if newest_ir_version < _FIRST_IR_VERSION_WITH_FUNCTIONS:
        return False
    function = f'<domain: "local", opset_import: ["": {working.opset}]> F (a) => (b) {{ b = {working.op}(a) }}'
    text = f"({_IMAGE} x) => ({_IMAGE} y) {{ y = local.F(x) }} {function}"
    return replace(working, ir_version=_FIRST_IR_VERSION_WITH_FUNCTIONS).takes(text)


def _with_external_weights(model: Model) -> Model:
    return replace(model, external_data=True)


def _with_a_declared_shape(model: Model) -> Model:
    hints = {"h": Port("h", Fact(dtypes.FLOAT, model.graph.inputs[0].fact.shape))}
    return model.with_graph(replace(model.graph, hints=hints))


def _kinds_of_file(working: WorkingForm, target: Target) -> Settings:
    settings = {}
    op = working.op
    weighted = "(float[1,2,64,64] x) => (y) <float[1,2,64,64] w> { y = Add(x, w) }"
    if not working.takes(weighted) and replace(working, lists_weights=True).takes(weighted):
        settings["weights_as_inputs"] = True
        working = replace(working, lists_weights=True)
    twice = f"({_IMAGE} x) => (y) {{ h = {op}(x)  y = {op}(h) }}"
    for name, text, change in (
        ("external_data", weighted, _with_external_weights),
        ("value_info", twice, _with_a_declared_shape),
    ):
        if getattr(target, name) and working.takes(text) and not working.takes(text, change):
            settings[name] = False
    for name, text in (
        ("constant_outputs", f"({_IMAGE} x) => ({_IMAGE} w, y) <{_IMAGE} w> {{ y = {op}(x) }}"),
        ("passthrough_outputs", f"({_IMAGE} x) => ({_IMAGE} x, y) {{ y = {op}(x) }}"),
    ):
        if getattr(target, name) and not working.takes(text):
            settings[name] = False
    return settings


def _shapes(working: WorkingForm, target: Target) -> Settings:
    settings: Settings = {}
    if not target.static_sizes and not working.takes(working.one_node("float[n1,2,4,4]")):
        settings["static_sizes"] = True

    def takes(rank: int) -> bool:
        """A second operator tells a limit of the runtime from a limit of the first."""
        declared = f"float{[2] * rank}"
        return working.takes(working.one_node(declared)) or working.takes(f"({declared} x) => (y) {{ y = Add(x, x) }}")

    ranks = range(4, max(4, target.max_rank or _HIGHEST_RANK) + 1)
    if (highest := _last_taken(ranks, takes)) < ranks[-1]:
        settings["max_rank"] = highest
    return settings


def _types(working: WorkingForm, target: Target) -> Settings:
    if not working.takes(f"({_IMAGE} x) => (y) {{ y = Cast<to = 1>(x) }}"):
        return {}  # Without Cast, the answers would say nothing about the types.
    found: dict[str, set[int]] = {}
    for dtype in TYPES[1:]:
        if dtype not in target.absent_types | target.boundary_types:
            for name in _places_without(working, dtype):
                if dtype not in getattr(target, name):
                    found.setdefault(name, set(getattr(target, name))).add(dtype)
    return {name: sorted(map(dtypes.name, types)) for name, types in found.items()}


def _places_without(working: WorkingForm, dtype: int) -> list[str]:
    """The settings that must list this type."""
    typed = f"{dtypes.schema_name(dtype)}[1,2,4,4] x"
    whole_numbers = f"{_IMAGE} x = {{0,1,1}}"
    if working.takes(f"({typed}) => (y) {{ y = Transpose<perm = [0,1,3,2]>(x) }}"):
        return []
    places = []
    if not working.takes(f"({typed}) => (y) {{ y = Cast<to = 1>(x) }}"):
        places.append("absent_input_types")
    makers = [f"({whole_numbers}) => (y) {{ y = Cast<to = {dtype}>(x) }}"]
    if dtype in _PRODUCERS:
        makers.append(f"({_IMAGE} x, {_IMAGE} z) => (y) {{ y = {_PRODUCERS[dtype]} }}")
    if not any(map(working.takes, makers)):
        places.append("absent_output_types")
    inner = f"({whole_numbers}) => (y) {{ h = Cast<to = {dtype}>(x)  y = Cast<to = 1>(h) }}"
    if len(places) == 2 and dtype not in _PRODUCERS and not working.takes(inner):
        return ["absent_types"]
    return places
