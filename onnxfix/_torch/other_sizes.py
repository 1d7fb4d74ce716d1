"""Check that the sizes declared dynamic are dynamic in an export, by running it beside the module at other sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, RunFailed, computed_types
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph.ir import Model
from onnxfix._pipeline.options import Options
from onnxfix._support.errors import VerificationError
from onnxfix._torch.axes import DynamicAxes, DynamicSize, Shapes, element_count, resized
from onnxfix._torch.call import Call, Tensors, arrays
from onnxfix._torch.exporters import Assumed

# Up to here a size is a batch or a count of tokens, which is often 1. Nobody feeds an image of one pixel.
_COUNT = 32
# The longest axis that is tried just past a limit that the exporter assumed.
_LONGEST = 4200
_MOST_ELEMENTS = 1 << 24
_CAUSES = "A Python loop over a size, an `if` on it, len() or int() does this."


class BakedIn(VerificationError):
    """The export holds only for some values of a size that was declared dynamic."""


@dataclass(frozen=True)
class _Trial:
    where: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]


def example_for_export(call: Call, axes: DynamicAxes) -> Tensors:
    """Exporters take a size of 0 or 1 for a constant, so such sizes are made larger where the module allows."""
    inputs = call.inputs
    for size in axes.free_sizes:
        if size.of(inputs) < 2:
            # Sizes that happen to be equal could be taken for one.
            taken = {length for tensor in inputs.values() for length in tensor.shape}
            length = min(set(range(2, len(taken) + 3)) - taken)
            larger = (resized(inputs, shapes) for shapes in axes.shapes_with(size, length, inputs))
            inputs = next((each for each in larger if call.outputs_for(each)), inputs)
    return inputs


def require_symbolic(model: Model, axes: DynamicAxes) -> None:
    shapes = {port.name: port.fact.shape for port in model.graph.inputs}
    for size in axes.sizes:
        for name, position in size.axes:
            if (shape := shapes.get(name)) and isinstance(shape[position], int):
                raise BakedIn(f"{size} is declared dynamic, but the export works only for {shape[position]}. {_CAUSES}")


class OtherSizes:
    """The check that the sizes declared dynamic are dynamic in an export."""

    def __init__(self, call: Call, example: Tensors, axes: DynamicAxes, options: Options) -> None:
        self._call = call
        self._example = example
        self._axes = axes
        self._options = options

    def check(self, model: Model, assumed: Assumed) -> str:
        """Raises BakedIn. Returns a warning if nothing can run the export."""
        trials = list(self._given_trials())
        if not self._options.test_shape:
            trials += [trial for size in self._axes.free_sizes for trial in self._trials_of(size, assumed)]
        return guarded(functools.partial(self._compare, model, trials), "the export at other sizes")

    def _given_trials(self) -> Iterator[_Trial]:
        ranges = self._options.shape_range
        for given in (
            self._options.test_shape,
            {name: limits.smallest for name, limits in ranges.items()},
            {name: limits.largest for name, limits in ranges.items()},
        ):
            if given:
                where = ", ".join(f"{name} is {list(shape)}" for name, shape in given.items())
                trial = self._trial(where, self._completed(dict(given)))
                if trial is None:
                    raise VerificationError(f"The module itself does not run where {where}.")
                yield trial

    def _completed(self, given: Shapes) -> Shapes:
        """The other inputs follow in the sizes that they share with these."""
        inputs = self._example
        for size in self._axes.free_sizes:
            if lengths := [given[name][position] for name, position in size.axes if name in given]:
                inputs = resized(inputs, next(self._axes.shapes_with(size, lengths[0], inputs)))
        return {name: given.get(name, tuple(tensor.shape)) for name, tensor in inputs.items()}

    def _lengths(self, size: DynamicSize, assumed: Assumed) -> list[int]:
        now = size.of(self._example)
        lengths = {size.of(self._call.inputs), now + 1, 2 * now, 1 if now <= _COUNT else now // 2}
        if now <= _COUNT:
            lengths.add(4 * now + 3)
        for axis in size.axes:
            smallest, largest = assumed.get(axis, (0, None))
            if smallest > 2 and 8 * smallest > now:
                lengths.add(smallest - 1)
            if largest is not None and largest < _LONGEST:
                lengths.add(largest + 1)
            if limits := self._options.shape_range.get(axis.tensor):
                allowed = range(limits.smallest[axis.position], limits.largest[axis.position] + 1)
                lengths = {length for length in lengths if length in allowed}
        return sorted(lengths - {now})

    def _trials_of(self, size: DynamicSize, assumed: Assumed) -> list[_Trial]:
        lengths = self._lengths(size, assumed)
        most = max(_MOST_ELEMENTS, 4 * sum(tensor.numel() for tensor in self._example.values()))
        trials = []
        for length in lengths:
            choices = self._axes.shapes_with(size, length, self._example)
            tried = (self._trial(f"{size} is {length}", each) for each in choices if element_count(each) <= most)
            if trial := next(filter(None, tried), None):
                trials.append(trial)
        if not trials and not any(axis.tensor in self._options.shape_range for axis in size.axes):
            raise VerificationError(
                f"In dynamic_axes, {size} may vary, but the module itself fails where it is "
                f"{', '.join(map(str, lengths))}. Leave it out, or give other sizes that work with test_shape."
            )
        return trials

    def _trial(self, where: str, shapes: Shapes) -> _Trial | None:
        inputs = resized(self._example, shapes)
        outputs = self._call.outputs_for(inputs)
        return _Trial(where, arrays(inputs), arrays(outputs)) if outputs else None

    def _compare(self, model: Model, trials: list[_Trial]) -> str:
        tolerance = Tolerance(self._options.rtol, self._options.atol, retyped=True).after(computed_types(model))
        try:
            evaluator = Evaluator(model, self._options.time_limit)
            for trial in trials:
                if fault := _fault(evaluator, trial, tolerance):
                    raise BakedIn(
                        f"the export is wrong where {trial.where}: {fault}. {_CAUSES} If that size never occurs, "
                        "say which do, with shape_range or test_shape."
                    )
        except (CannotRun, RunFailed) as error:
            return f"The dynamic sizes are NOT checked against PyTorch: {error}."
        return ""


def _fault(evaluator: Evaluator, trial: _Trial, tolerance: Tolerance) -> str:
    try:
        comparison = Comparison.by_name(trial.outputs, evaluator.outputs(trial.inputs), tolerance)
    except RunFailed as error:
        return f"PyTorch runs, and the export does not ({error})"
    return f"in the {comparison.failure().reason}" if comparison.wrong else ""
