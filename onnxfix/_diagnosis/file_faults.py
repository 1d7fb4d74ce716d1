"""Faults that belong to no node: the opset, the IR version, the inputs and outputs, and where the weights are."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from onnxfix._diagnosis.submodels import Submodel
from onnxfix._graph import dtypes
from onnxfix._graph.edits import map_graphs, rename
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._graph.tensor import Tensor
from onnxfix._runtimes import smoke_models
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.runtime import Symptom
from onnxfix._runtimes.smoke_models import IMAGE, Versions
from onnxfix._support.errors import InputError
from onnxfix._support.limits import WEIGHT_BYTES

# The first has a weight. The second serves where that, or Add, is what the runtime objects to.
_SMOKE_OPS = ("Add", "Relu")
# Between them, nearly every runtime takes one.
_COMMON_STAMPS = (Versions(11, 6), Versions(7, 3), Versions(13, 7), Versions(18, 8))
# The types that can be carried in another throughout a model.
_REPLACEABLE = dtypes.PLAIN - {dtypes.FLOAT, dtypes.INT32, dtypes.INT64, dtypes.BOOL}


class RunsNothing(InputError):
    """The runtime takes no model at all."""


@dataclass(frozen=True)
class FileFault:
    """A fault that belongs to no node, with the settings of a target that avoid it."""

    # What the runtime objects to, as in "opsets above 13".
    what: str
    # The settings of a target that say so.
    settings: Mapping[str, Any]
    # A small model that shows it.
    part: Submodel
    judgement: Judgement


@dataclass(frozen=True)
class _Question:
    what: str
    settings: Mapping[str, Any]
    part: Submodel


class FileProber:
    """Asks a runtime about one thing at a time, with a model of one or two nodes. No question is asked twice."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._answers: dict[object, Judgement | None] = {}
        self._op = _SMOKE_OPS[0]
        self._versions = _COMMON_STAMPS[0]
        self._lists_weights = False
        # The stamps that there is no reason to ask about.
        self._presumed: set[Versions] = set()

    def presume_working(self, model: Model) -> None:
        """For a model that the runtime has read past its stamps."""
        self._presumed.add(Versions.of(model))

    def _fails(self, question: object, part: Submodel) -> Judgement | None:
        if question not in self._answers:
            judgement = self._judge.try_model(part.model, part.feeds)
            self._answers[question] = judgement if judgement and judgement.symptom else None
        return self._answers[question]

    def _one_node(self, op: str, versions: Versions) -> Submodel:
        return self._part(smoke_models.one_node(op, versions))

    def _part(self, model: Model, **feed: Any) -> Submodel:
        model = smoke_models.with_listed_weights(model) if self._lists_weights else model
        return Submodel(model, [feed or {"x": smoke_models.image()}])

    def smoke_model(self, model: Model) -> Submodel:
        """One node that the runtime takes, with this model's stamps."""
        return self._one_node(self._op, Versions.of(model))

    def _refusal(self, versions: Versions) -> Judgement | None:
        """What the runtime says if it runs no one-node model with these stamps."""
        failures = []
        for op in _SMOKE_OPS:
            failure = self._fails((op, versions), self._one_node(op, versions))
            if failure is None:
                self._op = op
                return None
            failures.append(failure)
        return None if any(failure.symptom is Symptom.WRONG for failure in failures) else failures[0]

    def gets_everything_wrong(self, model: Model) -> bool:
        return all(self._answers.get((op, Versions.of(model))) for op in _SMOKE_OPS)

    def working_stamps(self, model: Model) -> Versions:
        """Stamps that the runtime takes, the model's own if it can. Raises RunsNothing if it takes none."""
        own = Versions.of(model)
        for versions in (own, *_COMMON_STAMPS):
            if self._refusal(versions) is None:
                self._versions = versions
                return versions
        failure = self._refusal(own)
        assert failure and failure.symptom
        raise RunsNothing(
            f"Not even a one-node model runs in {self._judge.runtime.title}, so it can confirm nothing. "
            f"It {failure.symptom.value}: {failure.said}"
        )

    def fault_of_versions(self, model: Model) -> FileFault | None:
        own = Versions.of(model)
        if own in self._presumed or (base := self.working_stamps(model)) == own:
            return None

        def first_refused(choices: Sequence[Versions]) -> int:
            """One operator finds the place, and the other is asked only there."""
            place = bisect.bisect_left(choices, True, key=self._is_one_refused)
            if place == len(choices) or self._is_refused(choices[place]):
                return place
            return bisect.bisect_left(choices, True, place, key=self._is_refused)

        step = 1 if own.opset > base.opset else -1
        opsets = [Versions(opset, base.ir_version) for opset in range(base.opset + step, own.opset + step, step)]
        versions = [Versions(base.opset, version) for version in range(base.ir_version + 1, own.ir_version + 1)]
        if versions and self._is_one_refused(versions[-1]):
            refused = versions[first_refused(versions[:-1])]
            what, settings = f"IR versions above {refused.ir_version - 1}", {"max_ir_version": refused.ir_version - 1}
        elif opsets and self._is_one_refused(opsets[-1]):
            refused = opsets[first_refused(opsets[:-1])]
            last = refused.opset - step
            what = f"opsets {'above' if step > 0 else 'below'} {last}"
            settings = {"max_opset" if step > 0 else "min_opset": last}
        else:  # It takes each stamp, but not the two together.
            refused = own
            what = f"opset {own.opset} with IR version {own.ir_version}"
            settings = {"max_opset" if step > 0 else "min_opset": base.opset, "max_ir_version": base.ir_version}
        judgement = self._fails((self._op, refused), self._one_node(self._op, refused))
        assert judgement
        return FileFault(what, settings, self._one_node(self._op, refused), judgement)

    def _is_one_refused(self, versions: Versions) -> bool:
        failure = self._fails((self._op, versions), self._one_node(self._op, versions))
        return failure is not None and failure.symptom is not Symptom.WRONG

    def _is_refused(self, versions: Versions) -> bool:
        """One operator may have a fault in one version, which is no ceiling."""
        op = self._op
        is_refused = self._refusal(versions) is not None
        self._op = op
        return is_refused

    def faults_of_interface(self, model: Model) -> Iterator[FileFault]:
        """Only what this model has is asked about."""
        self._versions = Versions.of(model)
        self._lists_weights = len(model.listed_weights) == len(model.graph.constants) > 0
        if any(self._fails((each.what, self._op), each.part) for each in self._questions(model)):
            self.working_stamps(model)  # The questions must be put with an operator that works.
            self._versions = Versions.of(model)
            for question in self._questions(model):
                if judgement := self._fails((question.what, self._op), question.part):
                    yield FileFault(question.what, question.settings, question.part, judgement)
        if self._op != _SMOKE_OPS[0] and model.graph.constants and not self._lists_weights:
            plain = self._one_node(_SMOKE_OPS[0], self._versions)
            judgement = self._fails((_SMOKE_OPS[0], self._versions), plain)
            if judgement and not self._fails(
                "listed", Submodel(smoke_models.with_listed_weights(plain.model), plain.feeds)
            ):
                yield FileFault("weights that are not listed as inputs", {"weights_as_inputs": True}, plain, judgement)
        for side, ports in (("input", model.graph.inputs), ("output", model.graph.outputs)):
            for dtype in dict.fromkeys(port.fact.dtype for port in ports):
                if not self.takes_port(dtype, side):
                    yield self.fault_of_type(dtype) or self._port_fault(dtype, side)

    def _questions(self, model: Model) -> Iterator[_Question]:
        graph = model.graph
        facts = facts_of(model)
        smoke_model = self.smoke_model(model)
        if model.external_data and any(tensor.is_weight for tensor in graph.all_constants().values()):
            yield _Question("external weights", {"external_data": False}, self._with_external_weights())
        if any(facts[name].stored for name in graph.output_names):
            constant = {"c": Tensor(smoke_models.image())}
            part = self._changed(outputs=(*smoke_model.model.graph.outputs, Port("c", IMAGE)), constants=constant)
            yield _Question("constant outputs", {"constant_outputs": False}, part)
        if set(graph.input_names) & set(graph.output_names):
            part = self._changed(outputs=(*smoke_model.model.graph.outputs, Port("x", IMAGE)))
            yield _Question("an input that is also an output", {"passthrough_outputs": False}, part)
        if any(not (name.isascii() and name.isidentifier()) for name in graph.input_names):
            name = next(name for name in graph.input_names if not (name.isascii() and name.isidentifier()))
            part = self._part(smoke_model.model.with_graph(rename(smoke_model.model.graph, {"x": name})))
            part = Submodel(part.model, [{name: smoke_models.image()}])
            yield _Question("input names that are no identifiers", {"identifier_inputs": True}, part)
        is_dynamic = any(port.fact.static_shape is None and not port.fact.container for port in graph.inputs)
        # Two operators are asked, since one alone may be what fails with them.
        if is_dynamic and self._fails("dynamic", self._with_dynamic_batch(self._op)):
            yield _Question("dynamic sizes", {"static_sizes": True}, self._with_dynamic_batch("Sigmoid"))
        if model.header.functions:
            yield _Question("model-local functions", {"local_functions": False}, self._with_function())

    def _changed(self, constants: Mapping[str, Tensor] | None = None, **fields: Any) -> Submodel:
        model = smoke_models.one_node(self._op, self._versions)
        graph = replace(model.graph, constants={**model.graph.constants, **(constants or {})}, **fields)
        model = model.with_graph(graph)
        return self._part(smoke_models.with_listed_weights(model) if model.ir_version < 4 else model)

    def _with_dynamic_batch(self, op: str) -> Submodel:
        model = smoke_models.one_node(op, self._versions)
        fact = Fact(dtypes.FLOAT, ("n", *smoke_models.SHAPE[1:]))
        return self._part(model.with_graph(replace(model.graph, inputs=(Port("x", fact),), outputs=(Port("y", fact),))))

    def _with_external_weights(self) -> Submodel:
        shape = (1, 4, 32, WEIGHT_BYTES // 512)
        op = "Add" if self._op == "Add" else "Mul"
        fact = Fact(dtypes.FLOAT, shape)
        steps: list[Any] = [(op, ["x", "w"], "y", {})]
        model = smoke_models.model_of(self._versions, steps, {"x": fact}, {"y": fact}, {"w": smoke_models.image(shape)})
        return self._part(replace(model, external_data=True), x=smoke_models.image(shape))

    def _with_function(self) -> Submodel:
        imports = [helper.make_opsetid("", self._versions.opset)]
        function = helper.make_function("local", "F", ["a"], ["b"], [helper.make_node("Relu", ["a"], ["b"])], imports)
        call = Node("F", ("x",), ("y",), {}, 1, domain="local")
        model = self._changed(nodes=(call,)).model
        return self._part(replace(model, domains={"local": 1}, header=ModelProto(functions=[function])))

    def takes_port(self, dtype: int, side: str) -> bool:
        """Whether the runtime takes this element type as an "input" or an "output"."""
        if dtype == dtypes.FLOAT or dtype not in dtypes.PLAIN:
            return True
        if not self._fails(("both", dtype), self._casts(dtype, dtype, through="Identity")):
            return True
        # Where Cast itself fails, the answer says nothing about the type.
        is_refused = self._fails((side, dtype), self._smoke_model_with_port(dtype, side))
        return not is_refused or bool(self._fails("Cast", self._casts(dtypes.FLOAT, dtypes.FLOAT)))

    def _smoke_model_with_port(self, dtype: int, side: str) -> Submodel:
        return self._casts(dtype, dtypes.FLOAT) if side == "input" else self._casts(dtypes.FLOAT, dtype)

    def _port_fault(self, dtype: int, side: str) -> FileFault:
        judgement = self._answers[side, dtype]
        assert judgement
        name = dtypes.name(dtype)
        return FileFault(
            f"{name} {side}s", {f"absent_{side}_types": [name]}, self._smoke_model_with_port(dtype, side), judgement
        )

    def fault_of_type(self, dtype: int) -> FileFault | None:
        """Whether the runtime has no tensors of this type at all."""
        if dtype not in _REPLACEABLE or all(self.takes_port(dtype, side) for side in ("input", "output")):
            return None
        part = self._casts(dtypes.FLOAT, dtype, dtypes.FLOAT)
        judgement = self._fails(("inner", dtype), part)
        name = dtypes.name(dtype)
        return FileFault(f"{name} tensors", {"absent_types": [name]}, part, judgement) if judgement else None

    def _casts(self, *types: int, through: str = "Cast") -> Submodel:
        names = ["x", *(f"t{index}" for index in range(len(types) - 2)), "y"]
        steps = [
            (through, [source], result, {"to": dtype} if through == "Cast" else {})
            for source, result, dtype in zip(names, names[1:], types[1:], strict=False)
        ]
        ends = ({"x": IMAGE.with_dtype(types[0])}, {"y": IMAGE.with_dtype(types[-1])})
        x = (np.arange(32).reshape(smoke_models.SHAPE) % 2).astype(dtypes.to_numpy(types[0]))
        return self._part(smoke_models.model_of(self._versions, steps, *ends), x=x)

    def fault_of_hints(self, whole: Submodel, judgement: Judgement) -> FileFault | None:
        """For a model whose every part works: no part has its value_info."""
        if not any(graph.hints for graph in whole.model.graph.graphs()):
            return None
        bare = whole.model.with_graph(map_graphs(whole.model.graph, functools.partial(replace, hints={})))
        second = self._judge.try_model(bare, whole.feeds)
        if second is None or second.symptom:
            return None
        return FileFault("the types of inner tensors (value_info)", {"value_info": False}, whole, judgement)
