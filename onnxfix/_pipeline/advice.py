"""Options that would remove blockers. Each is tried before it is given."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfix._graph import dtypes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Port
from onnxfix._inputs.sampler import Sampler
from onnxfix._pipeline.attempt import Attempt
from onnxfix._pipeline.blocker_cut import cut_before_blockers
from onnxfix._pipeline.blockers import Trial, checked_trial, trial
from onnxfix._pipeline.option_kinds import DYNAMIC
from onnxfix._pipeline.options import Options, flag_words
from onnxfix._pipeline.original import Original
from onnxfix._support import progress
from onnxfix._support.errors import OnnxFixError
from onnxfix._support.wording import counted
from onnxfix._targets.objections import Problem
from onnxfix._targets.target import Target

_QUANTIZED = re.compile("Quantize|Integer|QLinear|NBits|QGemm|QAttention")
# Each trial runs all the passes.
_SIZE_TRIALS = 10
# A cut that keeps less than this of the nodes and of the weights is no remedy.
_SLIGHT_SHARE = 0.1

# The fields of Options to change.
Changes = Mapping[str, Any]
_Shapes = dict[str, tuple[int, ...]]
# An input and one of its axes.
_Axis = tuple[str, int]


@dataclass(frozen=True)
class Remedy:
    """Options with which no blocker remains."""

    # Completes "No blocker remains ...".
    how: str
    options: Options


@dataclass(frozen=True)
class _Cure:
    changes: Changes
    # For the blockers that it removes, and for the remedy that it is a part of.
    sentence: str
    how: str


def _with_cure(problem: Problem, sentence: str) -> Problem:
    """Advice that names a flag gives way to the one that was tried. Any other is the target's own, and stays."""
    kept = "" if "--" in problem.advice else problem.advice
    return replace(problem, advice=f"{kept} {sentence}".strip())


def _place(problem: Problem) -> str:
    return problem.tensor or f"{problem.place} {problem.topic}"


def _as_partial(problem: Problem) -> Problem:
    return replace(problem, advice=f"{problem.advice} Other blockers remain.")


def _flags(changes: Changes) -> str:
    return shlex.join(flag_words(replace(Options(), **changes)))


class Advice:
    """The search for options that remove blockers.

    `advised` has each blocker with what was found to remove it. Cures add up, since a model may need several.
    `attempt` is the one that left the blockers. If it undid a rewrite, a cure must pass the check too.
    """

    def __init__(self, blockers: list[Problem], original: Original, target: Target, attempt: Attempt | None) -> None:
        self.advised = list(blockers)
        self._is_checked = bool(attempt and attempt.undone)
        self._attempt = attempt
        self._target = target
        self._original = original
        self._options = replace(original.options, allow_partial=False)
        self._left = blockers
        self._hows: list[str] = []
        self._trials: dict[str, tuple[Original, Trial] | None] = {}
        progress.stage("trying what would help")
        kinds = (self._dequantizing, self._fewer_limits, self._fixed_switches, self._static_sizes, self._fewer_outputs)
        for cures in kinds:
            for cure in cures():
                self._take_if_it_helps(cure)
        if self._left:
            self.advised = [
                _as_partial(new) if new is not old else old for old, new in zip(blockers, self.advised, strict=True)
            ]

    def _try(self, changes: Changes) -> tuple[Original, Trial] | None:
        """None if the options cannot be used with this model."""
        key = repr((self._hows, changes))
        if key not in self._trials:
            try:
                original = Original(self._original.repaired, replace(self._options, **changes))
                self._trials[key] = original, trial(original, self._target)
            except OnnxFixError:
                self._trials[key] = None
        return self._trials[key]

    def _places_left(self, changes: Changes) -> set[str]:
        tried = self._try(changes)
        return set(map(_place, tried[1][1] if tried else self._left))

    def _take_if_it_helps(self, cure: _Cure) -> None:
        tried = self._try(cure.changes) if self._left else None
        if tried is None:
            return
        original, (attempt, left) = tried
        if self._is_checked and len(left) < len(self._left):
            try:
                left = checked_trial(original, self._target)
            except OnnxFixError:
                return
        removed = set(map(_place, self._left)) - set(map(_place, left))
        if not removed or len(left) >= len(self._left):
            return
        self.advised = [_with_cure(each, cure.sentence) if _place(each) in removed else each for each in self.advised]
        self._original = original
        self._options = original.options
        self._attempt = attempt
        self._left = left
        self._hows.append(cure.how)

    def remedy(self) -> Remedy | None:
        """The cures together, with a cut if they are not enough."""
        if not self._left:
            return Remedy(" and ".join(self._hows), self._options)
        first = (self._attempt, self._left) if self._attempt else None
        cut = cutting(self._original.repaired, self._options, self._target, first)
        return cut and Remedy(" and ".join([*self._hows, cut.how]), cut.options)

    def _dequantizing(self) -> Iterator[_Cure]:
        if not self._options.dequantize and any(_QUANTIZED.search(problem.operator) for problem in self._left):
            sentence = "Float arithmetic removes this: pass --dequantize."
            yield _Cure({"dequantize": True}, sentence, "in float arithmetic")

    def _fewer_limits(self) -> Iterator[_Cure]:
        """The user's own options may be what stands in the way."""
        if self._options.keep_io:
            yield _Cure({"keep_io": False}, "Leave out --keep-io, and this can be repaired.", "without --keep-io")
        if self._options.skip:
            yield _Cure({"skip": ()}, "Leave out --skip, and this can be repaired.", "without --skip")
        if self._options.passes is not None:
            yield _Cure({"passes": None}, "Leave out --passes, and this can be repaired.", "with all the passes")
        if self._options.opset is not None:
            yield _Cure({"opset": None}, "Leave out --opset, and this can be repaired.", "in another opset")

    def _fixed_switches(self) -> Iterator[_Cure]:
        for name, (value, other) in _switches(self._original.model).items():
            flag = _flags({"fix_value": {name: value}})
            sentence = f"A model for each branch removes this: pass {flag}, and then {other}."
            changes = {"fix_value": {**self._options.fix_value, name: value}, "keep_io": False}
            yield _Cure(changes, sentence, f"in the model for one value of {name}")

    def _fewer_outputs(self) -> Iterator[_Cure]:
        places = {problem.place for problem in self._left}
        named = [name for name in self._original.model.graph.output_names if f"output {name}" in places]
        if named:
            sentence = f"If you can do without it, pass {_flags({'drop_output': tuple(named)})}."
            changes = {"drop_output": (*self._options.drop_output, *named), "keep_io": False}
            yield _Cure(changes, sentence, "with fewer outputs")

    def _static_sizes(self) -> Iterator[_Cure]:
        """Fix all sizes, and then free each again that the blockers do not depend on."""
        shapes = self._working_shapes() if self._left else {}
        if not shapes:
            return
        best = self._places_left(self._fixing(shapes))
        if best >= set(map(_place, self._left)):
            return
        groups = _tied_axes(self._original.model.graph.inputs)
        for group in groups[:_SIZE_TRIALS] if len(groups) > 1 else ():
            freer = _freed(shapes, group)
            if self._places_left(self._fixing(freer)) <= best and self._try(self._fixing(freer)):
                shapes = freer
        changes = self._fixing(shapes)
        new = {name: shape for name, shape in changes["fix_shape"].items() if name in shapes}
        if not new:
            return
        sentence = f"Static sizes remove this: pass {_flags({'fix_shape': new})}, with the sizes that you will use."
        yield _Cure(changes, sentence, "with static sizes (put in the ones that you will use)")

    def _fixing(self, shapes: _Shapes) -> Changes:
        ports = {port.name: port for port in self._original.model.graph.inputs}
        fixed = {name: shape for name, shape in shapes.items() if _fixes_something(ports[name], shape)}
        ranges = {name: ends for name, ends in self._options.shape_range.items() if name not in fixed}
        return {"fix_shape": {**self._options.fix_shape, **fixed}, "shape_range": ranges, "keep_io": False}

    def _working_shapes(self) -> _Shapes:
        """Shapes for the dynamic inputs at which the model runs, the user's own if there are any."""
        original = self._original
        shapes = Sampler(original.model, original.given).first_shapes()
        if not shapes or original.options.no_verify:
            return shapes | _wished_shapes(original, shapes)
        for wished in (_wished_shapes(original, shapes), {}):
            try:
                options = replace(original.options, test_shape={**wished, **original.options.test_shape})
                feed = (Original(original.repaired, options) if wished else original).feeds()[0]
            except OnnxFixError:
                continue
            return {name: feed[name].shape for name in shapes}
        return shapes


def cutting(repaired: Model, given: Options, target: Target, first: Trial | None = None) -> Remedy | None:
    """A cut that leaves no blocker, if there is one that is worth having. `first` is a trial with the options."""
    options = replace(given, keep_io=False, drop_output=(), keep_output=(), allow_partial=False, cut_blockers=False)
    try:
        found = cut_before_blockers(repaired, options, target, first if options == given else None)
        if found.ends == options.cut_at or not found.cleared:
            return None
        options = replace(options, cut_at=found.ends)
        # The search leaves out the options that name outputs.
        if (options.rename or options.expected is not None) and trial(Original(repaired, options), target)[1]:
            return None
    except OnnxFixError:
        return None
    cut = found.cleared.cut
    assert cut
    kept, whole = cut.edited.model.graph, cut.before.graph
    if len(kept.nodes) < _SLIGHT_SHARE * len(whole.nodes) and kept.weight_bytes < _SLIGHT_SHARE * whole.weight_bytes:
        return None
    share = f"{len(kept.nodes):,} of {counted(len(whole.nodes), 'node')}"
    return Remedy(f"with a cut that keeps {share} (--cut-blockers finds such a cut; --rest saves the others)", options)


def _switches(model: Model) -> dict[str, tuple[str, str]]:
    """The inputs of one element that an If depends on, each with a value to try and words for the others."""
    graph = model.graph
    facts = facts_of(model)
    conditions = [node.inputs[0] for node in graph.nodes if node.kind == "If"]
    deciding = set(graph.index.walk_back(conditions))
    found = {}
    for port in graph.inputs:
        if port.name not in deciding or port.fact.static_shape not in ((), (1,)):
            continue
        later = graph.index.downstream([port.name])
        tests = (node for node in graph.index.upstream(conditions) if node.kind == "Equal" and node.result in later)
        compared = [tensor for node in tests for name in node.inputs if (tensor := facts[name].tensor)]
        if port.fact.dtype == dtypes.BOOL:
            found[port.name] = ("false", "true")
        elif compared and compared[0].size == 1:
            found[port.name] = (str(compared[0].array.item()), "each other value that you use")
    return found


def _fixes_something(port: Port, shape: Sequence[int]) -> bool:
    if port.fact.shape is None:
        return True
    return any(new != DYNAMIC and not isinstance(old, int) for old, new in zip(port.fact.shape, shape, strict=True))


def _wished_shapes(original: Original, made_up: _Shapes) -> _Shapes:
    """The largest of a range, and otherwise a batch of one: more likely to be wanted than the check's own sizes."""
    if original.given.data:
        return {}
    wished = {}
    for port in original.model.graph.inputs:
        if port.name in original.given.ranges:
            wished[port.name] = tuple(original.given.ranges[port.name][1])
        elif port.name in made_up and port.fact.shape and not isinstance(port.fact.shape[0], int):
            wished[port.name] = (1, *made_up[port.name][1:])
    return {name: shape for name, shape in wished.items() if name in made_up}


def _tied_axes(ports: Sequence[Port]) -> list[list[_Axis]]:
    """The dynamic axes, in groups that share a name. The first axes come first: a dynamic batch is wanted most."""
    groups: dict[object, list[_Axis]] = collections.defaultdict(list)
    for port in ports:
        for axis, size in enumerate(port.fact.shape or ()):
            if isinstance(size, str) and size[0].isalpha():
                groups[size].append((port.name, axis))
            elif not isinstance(size, int):
                groups[port.name, axis].append((port.name, axis))
    return sorted(groups.values(), key=lambda group: min(axis for _, axis in group))


def _freed(shapes: _Shapes, group: Sequence[_Axis]) -> _Shapes:
    return {
        name: tuple(DYNAMIC if (name, axis) in group else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
