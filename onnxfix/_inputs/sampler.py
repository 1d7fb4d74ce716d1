"""Find inputs that the original model runs on."""

from __future__ import annotations

import itertools
import math
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxfix._evaluate.evaluator import CannotRun, Feed, RunFailed
from onnxfix._graph import dtypes
from onnxfix._graph.ir import Model
from onnxfix._inputs.constraints import SizeConstraints, first_misfit
from onnxfix._inputs.roles import roles
from onnxfix._inputs.shapes import Chooser, Plan, Shapes
from onnxfix._inputs.specification import InputSpec
from onnxfix._inputs.values import Style, is_length, made_up, within
from onnxfix._support.errors import InputError, VerificationError
from onnxfix._support.limits import MADE_UP_INPUT_BYTES

Run = Callable[[Feed], list[Any]]

# Later plans have large sizes, at which many dynamic axes multiply to more than is worth trying.
_SPECULATIVE_ELEMENTS = 1 << 22
_VERY_LONG_AXIS = 10_000
# So many sets of sizes are tried with every style first, since either can be what the model objects to.
_FIRST_SIZES = 3
# The search by inference for the one size that a model takes: its reach, its nodes in all, and its runs.
_LARGEST_SQUARE = 1024
_INFERRED_NODES = 40_000
_SQUARES_RUN = 8
# A failing run of a graph this small takes well under a millisecond, so many guesses cost little.
_GUESSED_NODES = 50
_GUESSES = 3000
_GUESS_SECONDS = 1.5
_GUESSED_ELEMENTS = 1 << 16
# Results of NaN are worth one more try, with positive inputs.
_STYLES_AGAINST_NAN = (Style.NATURAL, Style.POSITIVE)


@dataclass
class Sample:
    """The inputs of one run, with the original's outputs."""

    feed: Feed
    # What the run returned.
    results: list[Any]


class _Attempt(NamedTuple):
    # None for shapes that were guessed.
    plan: Plan | None
    shapes: Shapes
    style: Style


class _Found(NamedTuple):
    attempt: _Attempt
    sample: Sample


class _NoneRuns(Exception):
    """Has the first attempt's shapes, and its error."""

    def __init__(self, shapes: Shapes, error: str) -> None:
        super().__init__(error)
        self.shapes = shapes


def shape_flags(option: str, shapes: Mapping[str, Sequence[int | str]]) -> str:
    return " ".join(f"{option} {shlex.quote(f'{name}:' + ','.join(map(str, shape)))}" for name, shape in shapes.items())


class Sampler:
    """Finds inputs that a model runs on."""

    def __init__(self, model: Model, given: InputSpec) -> None:
        self._model = model
        self._ports = model.graph.inputs
        self._given = given
        self._roles = roles(model)
        self._demands = SizeConstraints(model)
        self._dynamic = [p.name for p in self._ports if not p.fact.container and p.fact.static_shape is None]
        settled = {**given.shapes, **{name: array.shape for name, array in given.data.items()}}
        self._chooser = Chooser(self._ports, self._demands, settled, given.ranges)

    def first_shapes(self) -> Shapes:
        """The first shapes that `find` tries for the dynamic inputs."""
        shapes = self._chooser.shapes(next(self._chooser.plans()), 0)
        return {name: shapes[name] for name in self._dynamic}

    def find(self, run: Run, outputs: int) -> list[Sample]:
        """One sample, a second where sizes or branches can differ, and one for each end of the ranges.

        The first `outputs` results of a run are the model's.
        """
        ends = self._at_range_ends(run, outputs)
        try:
            first = self._first_that_runs(self._attempts(self._chooser, 0, None), self._given.data, 0, run, outputs)
        except _NoneRuns as failure:
            if ends:
                return ends
            raise self._error_for(failure) from None
        second = [] if ends else self._second_sample(first.attempt, run, outputs)
        return [first.sample, *second, *ends]

    def resized(self, feed: Feed, shapes: Shapes) -> Feed | None:
        """Inputs like these, in other shapes. None for shapes outside the user's ranges."""
        if not all(self._given.allows(name, shape) for name, shape in shapes.items()):
            return None
        if sum(map(math.prod, shapes.values())) * 4 > MADE_UP_INPUT_BYTES // 2:
            raise CannotRun("the inputs would be too large")
        resized = dict(feed)
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                resized[name] = np.resize(value, shapes[name])
                if value.dtype.kind == "i" and is_length(name, value.shape, self._roles[name]):
                    resized[name] = np.minimum(resized[name], _sequence_length(shapes))
        return resized

    def _second_sample(self, first: _Attempt, run: Run, outputs: int) -> list[Sample]:
        has_branches = any(node.bodies for node in self._model.graph.nodes)
        attempts = self._attempts(self._chooser, 1, first)
        if self._chooser.has_choice:
            attempts = (attempt for attempt in attempts if attempt.shapes != first.shapes)
        elif self._given.data or not has_branches:
            return []
        try:
            return [self._first_that_runs(attempts, self._given.data, 1, run, outputs).sample]
        except _NoneRuns:
            return []

    def _at_range_ends(self, run: Run, outputs: int) -> list[Sample]:
        ranges = self._given.ranges
        samples: list[Sample] = []
        for end, word in enumerate(("smallest", "largest") if ranges else ()):
            shapes = {name: ends[end] for name, ends in ranges.items()}
            if samples and all(samples[0].feed[name].shape == shape for name, shape in shapes.items()):
                continue
            chooser = Chooser(self._ports, self._demands, shapes, {})
            data = {name: array for name, array in self._given.data.items() if name not in self._dynamic}
            try:
                samples.append(
                    self._first_that_runs(self._attempts(chooser, end, None), data, end, run, outputs).sample
                )
            except _NoneRuns as failure:
                raise VerificationError(
                    f"The model does not run at the {word} sizes of --shape-range ({_listed(shapes)}): {failure}"
                ) from None
        return samples

    def _first_that_runs(
        self, attempts: Iterator[_Attempt], data: Mapping[str, Any], number: int, run: Run, outputs: int
    ) -> _Found:
        """Results that are mostly NaN prove little, so they are taken only if other values do no better."""
        with_nan: _Found | None = None
        first_failure: _NoneRuns | None = None
        for attempt in attempts:
            if with_nan and (attempt.shapes != with_nan.attempt.shapes or attempt.style not in _STYLES_AGAINST_NAN):
                continue
            feed = self._feed(attempt, data, number)
            try:
                found = _Found(attempt, Sample(feed, run(feed)))
            except RunFailed as error:
                first_failure = first_failure or _NoneRuns(attempt.shapes, str(error))
                continue
            if not _mostly_nan(found.sample.results[:outputs]):
                return found
            with_nan = with_nan or found
            if attempt.style is _STYLES_AGAINST_NAN[-1]:
                break
        if with_nan:
            return with_nan
        raise first_failure or _NoneRuns({}, "")

    def _feed(self, attempt: _Attempt, data: Mapping[str, Any], number: int) -> Feed:
        made = [port.name for port in self._ports if port.name not in data]
        elements = sum(math.prod(attempt.shapes[name]) for name in made)
        if elements * 4 > MADE_UP_INPUT_BYTES:
            raise VerificationError(
                f"Made-up inputs would hold {elements:,} values, past the limit of {MADE_UP_INPUT_BYTES >> 30} GB. "
                "Pass --input-data FILE.npz, or --no-verify."
            )
        rng = np.random.default_rng(number)
        length = _sequence_length(attempt.shapes)
        feed = {}
        for port in self._ports:
            name = port.name
            if name in made:
                feed[name] = made_up(
                    name, port.fact, attempt.shapes[name], self._roles[name], attempt.style, length, rng
                )
                if name in self._given.values:
                    feed[name] = within(feed[name], self._given.values[name], attempt.style, rng)
            elif port.fact.dtype:
                feed[name] = data[name].astype(dtypes.to_numpy(port.fact.dtype))
            else:
                feed[name] = data[name]
        return feed

    def _attempts(self, chooser: Chooser, number: int, earlier: _Attempt | None) -> Iterator[_Attempt]:
        """From the cheapest and most telling on. What worked for an earlier sample goes first."""
        has_all_data = len(self._given.data) == len(self._ports) and chooser is self._chooser
        styles = [Style.NATURAL] if has_all_data else list(Style)
        plans = itertools.chain([earlier.plan] if earlier and earlier.plan else [], chooser.plans())
        candidates = self._distinct(chooser, plans, number)

        def in_every_style(sizes: Iterator[tuple[Plan, Shapes]]) -> Iterator[_Attempt]:
            seen = []
            for plan, shapes in sizes:
                seen.append((plan, shapes))
                yield _Attempt(plan, shapes, styles[0])
            yield from (_Attempt(plan, shapes, style) for style in styles[1:] for plan, shapes in seen)

        yield from in_every_style(itertools.islice(candidates, _FIRST_SIZES))
        rest = list(candidates)
        yield from in_every_style(pair for pair in rest if pair[0].is_modest)
        if not chooser.has_choice:
            return
        # Large sizes can take long to run, so they are tried only while there is no sample at all.
        if earlier is None and chooser.has_image:
            yield from in_every_style(itertools.islice(self._squares_that_fit(chooser), _SQUARES_RUN))
        yield from (_Attempt(None, shapes, style) for shapes in self._guesses(chooser) for style in styles[:2])
        if earlier is None:
            yield from in_every_style(pair for pair in rest if not pair[0].is_modest)
        if earlier is None and not chooser.has_image:
            yield from in_every_style(itertools.islice(self._squares_that_fit(chooser), _SQUARES_RUN))

    def _distinct(self, chooser: Chooser, plans: Iterator[Plan], number: int) -> Iterator[tuple[Plan, Shapes]]:
        seen: list[Shapes] = []
        for plan in plans:
            shapes = chooser.shapes(plan, number)
            if shapes not in seen and (not seen or self._is_affordable(shapes)):
                seen.append(shapes)
                yield plan, shapes

    def _is_affordable(self, shapes: Shapes) -> bool:
        """One very long axis is a waveform; two could mean a product of both."""
        long_axes = sum(size > _VERY_LONG_AXIS for name in self._dynamic for size in shapes[name])
        return sum(map(math.prod, shapes.values())) <= _SPECULATIVE_ELEMENTS and long_axes < 2

    def _squares_that_fit(self, chooser: Chooser) -> Iterator[tuple[Plan, Shapes]]:
        """A Gemm behind a Flatten, or a table of positions, takes one size of image. Inference finds it."""
        inferred = 0
        for plan in chooser.squares(_LARGEST_SQUARE):
            shapes = chooser.shapes(plan, 0)
            if inferred > _INFERRED_NODES:
                return
            if not self._is_affordable(shapes):
                continue
            misfit = first_misfit(self._model, shapes)
            inferred += len(self._model.graph.nodes) if misfit is None else misfit + 1
            if misfit is None:
                yield plan, shapes

    def _guesses(self, chooser: Chooser) -> Iterator[Shapes]:
        if len(self._model.graph.nodes) > _GUESSED_NODES:
            return
        deadline = time.process_time() + _GUESS_SECONDS
        seen = set()
        for shapes in itertools.islice(chooser.guesses(_numbers_in(self._model)), _GUESSES):
            if time.process_time() > deadline:
                return
            is_new = tuple(shapes.values()) not in seen
            seen.add(tuple(shapes.values()))
            if is_new and sum(map(math.prod, shapes.values())) <= _GUESSED_ELEMENTS:
                yield shapes

    def _error_for(self, failure: _NoneRuns) -> Exception:
        given = self._given
        if "bad_alloc" in str(failure) or "Failed to allocate" in str(failure):
            return MemoryError()
        if self._ports and len(given.data) == len(self._ports):
            return VerificationError(f"The model does not run on --input-data: {failure}")
        if not self._dynamic and all(p.fact.dtype in dtypes.FLOATS and (p.fact.rank or 0) > 1 for p in self._ports):
            return InputError(f"The model does not run as it is, and onnxfix has no repair for this: {failure}")
        ports = [port for port in self._ports if port.name in self._dynamic and port.name not in given.data]
        unsettled = Chooser(self._ports, self._demands, {}, {})
        ways = f"real inputs with --input-data FILE.npz (arrays named {', '.join(port.name for port in self._ports)})"
        first_try = "The first try"
        if ports:
            flags = shape_flags("--test-shape", {port.name: unsettled.pattern(port) for port in ports})
            ways = f"{flags}, with sizes that the model takes in place of the words, or {ways}"
            first_try += f" ({_listed({port.name: failure.shapes[port.name] for port in ports})})"
        at = " at the sizes of --test-shape" if given.shapes else ""
        return VerificationError(
            f"No made-up inputs run on this model{at}, so nothing can be checked. Pass {ways}. "
            f"{first_try} failed with: {failure}"
        )


def _listed(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())


def _sequence_length(shapes: Shapes) -> int:
    """The size that an input such as `lengths` is taken to describe."""
    for shape in shapes.values():
        if len(shape) > 1:
            return shape[-1] if len(shape) == 2 else shape[0]
    return 1


def _numbers_in(model: Model) -> list[int]:
    found = {2, 3, 4, 5, 6, 8}
    for tensor in model.graph.all_constants().values():
        found.update(tensor.shape)
        if tensor.dtype == dtypes.INT64 and tensor.size <= 8:
            numbers = tensor.array.ravel().tolist()
            found.update([*numbers, sum(numbers)])
    return sorted(number for number in found if 1 < number <= 1024)


def _mostly_nan(results: Sequence[Any]) -> bool:
    floats = [value for value in results if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size]
    return any(np.isnan(value).mean() > 0.9 for value in floats)
