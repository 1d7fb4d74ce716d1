"""Whether a refusal was needless: the runtime gets the unchanged model right, and not only by luck.

Nothing here imports onnxfix.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import judge
import numpy as np
import onnx

Arrays = list[np.ndarray]
# What a runtime gets wrong about the model, given inputs and their right outputs; None for nothing.
Objection = Callable[[Arrays, Arrays], str | None]
# So many find, 19 times in 20, a fault that one input in ten meets.
FURTHER_INPUTS = 30


def redrawn(array: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Other values within the range of these. Integers may be positions that must not repeat, so they only move."""
    if array.dtype == bool:
        return np.asarray(generator.random(array.shape) < 0.5)
    if array.dtype.kind != "f" or not array.size or not np.isfinite(array).all():
        return generator.permutation(array.ravel()).reshape(array.shape)
    return np.asarray(generator.uniform(array.min(), array.max(), array.shape), array.dtype)


def further_inputs(inputs: Arrays) -> Iterator[Arrays]:
    generator = np.random.default_rng(1)
    for _ in range(FURTHER_INPUTS):
        yield [redrawn(array, generator) for array in inputs]


def why_needed(model: onnx.ModelProto, inputs: Arrays, outputs: Arrays, objection: Objection) -> str | None:
    """What the runtime gets wrong about the unchanged model, on its own inputs or on further ones. None for nothing."""
    # An input on which the reference raises is not one that the model takes.
    further = ((each, judge.isolated(functools.partial(judge.run, model, each))) for each in further_inputs(inputs))
    for number, (fed, want) in enumerate(itertools.chain([(inputs, outputs)], further)):
        if want is not None and (why := _answer(objection, fed, want)):
            return f"on further input {number}, {why}" if number else why
    return None


def _answer(objection: Objection, inputs: Arrays, outputs: Arrays) -> str | None:
    (why,) = judge.isolated(lambda: [objection(inputs, outputs)], 300) or ["it raises, dies or hangs"]
    return why


def verdict(
    said: str, model: onnx.ModelProto, inputs: Arrays, outputs: Arrays, objection: Objection
) -> tuple[str, str]:
    """The state of a model that a tool refused with these words."""
    why = why_needed(model, inputs, outputs, objection)
    return ("refused", f"{said} Unchanged: {why}") if why else ("needless", said)
