"""The scales that an input could have by its shape and name, and the signs that a model was not made for one."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Iterator

import numpy as np

from onnxfix._float16.ranges import Range, Ranges
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import RESHAPES, SUMS_OF_PRODUCTS
from onnxfix._graph.shape_tensors import deciding_shapes

_AUDIO_NAMES = re.compile("audio|wav|pcm|speech|sound|signal|samples")
_COORDINATE_NAMES = re.compile("box|coord|point|size|shape|width|height")
_OTHER_NAMES = re.compile("mask|embed|hidden|state|cache|past|latent|logit|score|prob")
_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 8
# 10 ms at 16 kHz.
_LEAST_SAMPLES = 160
_MOST_COORDINATES = 4

# Behind learned layers, no input that the model was made for drives these operators that far.
_SATURATED = {"Exp": 30, "Sigmoid": 1000, "Softmax": 1000, "LogSoftmax": 1000, "Tanh": 1000, "HardSigmoid": 1000}
_LOUD_LAYER = 8192
_LOUD_OUTPUT = 1000
# Products this far out have run away, even if a normalization at the end hides that.
_RUNAWAY = 2**30
# A front end of fewer layers, such as a Fourier transform, is as loud as its input.
_DEEP = 3
_GROWTH = 16


class Scale(enum.Enum):
    """A scale that inputs often have. Each value completes "'x' as ..."."""

    PIXELS = "pixels up to 255"
    AUDIO = "16-bit audio"
    COORDINATES = "sizes or coordinates up to 4,096"

    def values(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Bright and loud ones. None is 0, of which a model may well take the logarithm."""
        share = rng.random(shape, np.float32)
        if self is Scale.AUDIO:
            return np.asarray(np.copysign(np.ceil(np.abs(2 * share - 1) ** 3 * 32_000), share - 0.5))
        if self is Scale.PIXELS:
            return np.asarray(np.ceil(255 * np.sqrt(share)))
        return np.asarray(np.ceil(4096 * share**0.25))


def possible_scale(model: Model, name: str) -> Scale | None:
    fact = facts_of(model)[name]
    words = name.lower()
    if _OTHER_NAMES.search(words) or fact.container:
        return None
    if not dtypes.is_floating(fact.dtype):
        if fact.dtype not in dtypes.SIGNED - {dtypes.INT8} or not _becomes_float(model, name):
            return None
        if _is_image(fact) or (fact.dtype == dtypes.INT16 and _is_waveform(fact)):
            return Scale.PIXELS if _is_image(fact) else Scale.AUDIO
    elif _AUDIO_NAMES.search(words) and (fact.rank or 0) < 4:
        return Scale.AUDIO
    elif _is_image(fact) or _is_waveform(fact):
        return Scale.PIXELS if _is_image(fact) else Scale.AUDIO
    last = (fact.shape or (1,))[-1]
    is_short = isinstance(last, int) and last <= _MOST_COORDINATES
    could_be = _COORDINATE_NAMES.search(words) or (is_short and not dtypes.is_floating(fact.dtype))
    return Scale.COORDINATES if could_be and name not in deciding_shapes(model.graph, facts_of(model)) else None


def _becomes_float(model: Model, name: str) -> bool:
    return any(
        dtypes.is_floating(facts_of(model)[node.result].dtype) or any(_becomes_float(model, n) for n in node.outputs)
        for node in model.graph.index.readers(name)
        if node.inputs[0] == name and node.kind in RESHAPES | {"Cast", "Gather", "Slice", "Split", "Transpose"}
    )


def _is_image(fact: Fact) -> bool:
    def fits(channels: object, *sides: object) -> bool:
        return (channels in _CHANNELS or not isinstance(channels, int)) and all(
            not isinstance(side, int) or side >= _LEAST_SIDE for side in sides
        )

    shape = fact.shape or ()
    if len(shape) == 3:
        return (shape[0] == 3 and fits(*shape)) or (shape[2] == 3 and fits(*shape[::-1]))
    return len(shape) in (4, 5) and (fits(shape[1], *shape[-2:]) or fits(*shape[-3:]) or fits(*shape[:-4:-1]))


def _is_waveform(fact: Fact) -> bool:
    shape = fact.shape or ()
    has_few_rows = len(shape) in (1, 2) or (len(shape) == 3 and shape[1] in (1, 2))
    return has_few_rows and (not isinstance(shape[-1], int) or shape[-1] >= _LEAST_SAMPLES)


def is_ruled_out(model: Model, names: list[str], usual: Ranges, scaled: Ranges) -> bool:
    """Whether the float32 model itself makes nonsense of these inputs at a scale. Then nobody feeds it that."""
    outputs = [name for name in model.graph.output_names if name in usual and name in scaled]
    if any(_is_finite(usual[name]) and not _is_finite(scaled[name]) for name in outputs):
        return True

    def passes(name: str, limit: float) -> bool:
        return scaled.peak(name) > max(limit, _GROWTH * usual.peak(name))

    layers = list(_learned_layers(model))
    learned = model.graph.index.downstream(node.result for node in layers)
    squashing = (node for node in model.graph.all_nodes() if node.kind in _SATURATED and node.inputs[0] in learned)
    if any(passes(node.inputs[0], _SATURATED[node.kind]) for node in squashing):
        return True
    is_likely = any(_AUDIO_NAMES.search(name.lower()) or not _is_waveform(facts_of(model)[name]) for name in names)
    loud = sum(passes(node.result, _LOUD_LAYER) for node in layers)
    products = (node for node in model.graph.all_nodes() if node.kind in SUMS_OF_PRODUCTS)
    if min(loud, sum(passes(node.result, _RUNAWAY) for node in products)) >= _DEEP:
        return True
    return loud >= (_DEEP if is_likely else 1) and any(passes(name, _LOUD_OUTPUT) for name in learned & {*outputs})


def _is_finite(measured: Range) -> bool:
    return not measured.has_nan and math.isfinite(measured.most - measured.least)


def _learned_layers(model: Model) -> Iterator[Node]:
    facts = facts_of(model)
    for node in model.graph.all_nodes():
        if node.kind in SUMS_OF_PRODUCTS and any(facts[name].stored for name in node.inputs[:2]):
            yield node
