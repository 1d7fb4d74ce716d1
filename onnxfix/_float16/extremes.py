"""Inputs that reach as far as real ones may. Made-up samples are near 1 and small, which hides every overflow."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import Feed
from onnxfix._float16.implied import Spread, implied_spread
from onnxfix._float16.kernels import Kernels
from onnxfix._float16.large_sizes import large_shapes
from onnxfix._float16.lockstep import Simulator
from onnxfix._float16.operands import mask_sums
from onnxfix._float16.ranges import Ranges
from onnxfix._float16.scales import Scale, is_ruled_out, possible_scale
from onnxfix._graph.dtypes import Array
from onnxfix._graph.ir import Model
from onnxfix._inputs.sampler import Sampler
from onnxfix._inputs.shapes import Shapes
from onnxfix._inputs.specification import InputSpec

# Incomes and prices have long tails.
_DEVIATIONS = 6
# A bare divisor, such as 255 or 32,768, is the end of the range, which the values stay just short of.
_FULL_SCALE = 0.99
# Up to this many elements, all of an input stands at one end of its range.
_FEW = 16


@dataclass(frozen=True)
class Extreme:
    """The inputs of one run, with the ranges that they gave in float32."""

    feed: Feed
    ranges: Ranges
    # What was assumed of the inputs, such as "'x' as 16-bit audio".
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stated:
    """What the user said about the inputs."""

    # The inputs that have real data.
    real: Collection[str] = ()
    values: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    largest_shapes: Shapes = field(default_factory=dict)


class Extremes:
    """Finds the inputs that a model's samples fall short of."""

    def __init__(self, model: Model, simulator: Simulator, stated: Stated) -> None:
        self._model = model
        self._simulator = simulator
        self._stated = stated
        self._rng = np.random.default_rng(0)
        self._sample = max(simulator.feeds, key=_size)
        self._numeric = {name: value for name, value in self._sample.items() if _is_numeric(value)}
        self._open = [name for name in self._numeric if name not in stated.real and name not in stated.values]
        implied = guarded(self._implied_spreads, "float16") if self._open else {}
        self._spreads = {name: spread for name, spread in implied.items() if spread.is_wide}
        known = {name for name, spread in implied.items() if spread.is_wide or spread.is_narrow}
        self._scales = {name: possible_scale(model, name) for name in self._open if name not in known}
        is_made_up = any(name not in stated.real for name in self._numeric)
        # Runs the extreme inputs, and the models that are rewritten for them.
        self.simulator = Simulator((), simulator.tolerance, simulator.seconds, fills_masks=is_made_up)

    def _implied_spreads(self) -> dict[str, Spread]:
        kernels = Kernels(self._model, self._simulator.seconds)
        found = {name: implied_spread(self._model, name, self._sample[name].shape, kernels) for name in self._open}
        return {name: spread for name, spread in found.items() if spread}

    def typical(self) -> list[Feed]:
        """A sample of the values that the constants imply, if they imply any and the model runs on them."""
        if not self._spreads:
            return []
        feed = self.redrawn(len(self._simulator.feeds), 0)
        return [feed] if self._tried(feed, ()) else []

    def redrawn(self, number: int, seed: int) -> Feed:
        """Other values like those of the sample with this number. The typical one comes after the simulator's."""
        self._rng = np.random.default_rng(seed)
        if number == len(self._simulator.feeds):
            return self._with({name: self._drawn(spread, is_far=False) for name, spread in self._spreads.items()})
        feed = dict(self._simulator.feeds[number])
        for name, value in feed.items():
            if name in self._numeric and name not in self._stated.real and value.ndim and "mask" not in name.lower():
                is_free = name in self._open and value.dtype.kind == "f"
                shuffled = self._rng.permuted(value, axis=-1)
                feed[name] = _like(value, shuffled * self._rng.uniform(0.5, 1.5)) if is_free else shuffled
        return feed

    def far(self, usual: Ranges) -> list[Extreme]:
        """The runs at the largest values and sizes. `usual` has the samples' ranges."""
        ends = [self._at_end(end) for end in (0, 1)] if self._stated.values else []
        found = [extreme for extreme in ends if extreme]
        widest = max(found, key=lambda extreme: max(map(extreme.ranges.peak, self._stated.values)), default=None)
        last = widest or Extreme(self._sample, usual)
        if self._spreads:
            values = {name: self._drawn(spread, is_far=True) for name, spread in self._spreads.items()}
            assumed = (f"{name!r} up to {np.abs(values[name]).max():,.0f}, as the constants imply" for name in values)
            last = self._tried(self._with(values, last.feed), (*last.assumptions, *assumed)) or last
        for scale in Scale:
            if names := [name for name, possible in self._scales.items() if possible is scale]:
                last = self._at_scale(last, scale, names) or last
        if self.simulator.fills_masks and mask_sums(self._model):
            last = self._tried(last.feed, (*last.assumptions, "every mask that is summed all set")) or last
        found += [last] if last.assumptions and last is not widest else []
        return found + self._at_large_sizes(last)

    def _drawn(self, spread: Spread, is_far: bool) -> Array:
        share = self._rng.uniform(-1, 1, spread.width.shape)
        if is_far:
            sides = np.where(spread.centre, np.sign(spread.centre), 1)
            share = sides if share.size <= _FEW else np.where(share > 0, sides, share)
        reach = np.where(spread.centre, _DEVIATIONS if is_far else math.sqrt(3), _FULL_SCALE)
        return np.asarray(spread.centre + share * reach * np.maximum(spread.width, spread.width == 0))

    def _at_end(self, end: int) -> Extreme | None:
        values = {}
        for name, ends in self._stated.values.items():
            if name in self._numeric and name not in self._stated.real:
                sample = self._sample[name]
                moved = self._rng.random(sample.shape) < (1 if sample.size <= _FEW else 0.9)
                values[name] = np.where(moved, float(ends[end]), sample)
        assumed = tuple(f"{name!r} at {self._stated.values[name][end]:g}" for name in values)
        return self._tried(self._with(values), assumed) if values else None

    def _at_scale(self, last: Extreme, scale: Scale, names: list[str]) -> Extreme | None:
        values = {name: scale.values(self._sample[name].shape, self._rng) for name in names}
        assumed = (*last.assumptions, *(f"{name!r} as {scale.value}" for name in names))
        extreme = self._tried(self._with(values, last.feed), assumed)
        return None if extreme and is_ruled_out(self._model, names, last.ranges, extreme.ranges) else extreme

    def _at_large_sizes(self, last: Extreme) -> list[Extreme]:
        for shapes in large_shapes(self._model, self._stated.largest_shapes):
            feed = Sampler(self._model, InputSpec()).resized(last.feed, shapes)
            if not feed or _size(feed) <= _size(last.feed):
                break
            grown = [name for name in self._numeric if shapes[name] != self._sample[name].shape]
            assumed = (f"{name!r} of the shape {list(shapes[name])}" for name in grown)
            if extreme := self._tried(feed, (*last.assumptions, *assumed)):
                return [extreme]
        return []

    def _with(self, values: Mapping[str, Array], feed: Feed | None = None) -> Feed:
        return {**(feed or self._sample), **{name: _like(self._sample[name], each) for name, each in values.items()}}

    def _tried(self, feed: Feed, assumptions: tuple[str, ...]) -> Extreme | None:
        """None for inputs that the model does not run on."""
        ranges = replace(self.simulator, feeds=[feed]).ranges(self._model)
        return None if ranges is None else Extreme(feed, ranges, assumptions)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.size > 0


def _size(feed: Feed) -> int:
    return sum(value.size for value in feed.values() if isinstance(value, np.ndarray))


def _like(sample: Array, values: Array) -> Array:
    """The values in the sample's shape and type, as far as that holds them."""
    limits = np.finfo(sample.dtype) if sample.dtype.kind == "f" else np.iinfo(sample.dtype)
    # The largest int64 is no float64.
    highest = float(limits.max) if sample.dtype.itemsize < 8 else math.nextafter(float(limits.max), 0)
    return np.asarray(np.clip(values, float(limits.min), highest)).reshape(sample.shape).astype(sample.dtype)
