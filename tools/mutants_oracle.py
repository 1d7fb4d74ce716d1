"""Whether a mutant changes behaviour, by hundreds of random inputs. It shares no code with the product's check.

An input counts if the original takes it and the rule as it stands gets it right, so that whatever a mutant then gets
wrong is the mutation's doing.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from onnxfix._graph.caveats import Condition
from onnxfix._rewrite.cases import Case, Fed
from onnxfix._support.isolation import Crashed, isolated, time_limit

INPUTS = 300
# The documented tolerances. A mutant must miss one by this factor, and the rule itself meet it by the same.
_TOLERANCES = {np.dtype("float16"): 1e-2, np.dtype("float32"): 1e-4, np.dtype("float64"): 1e-6}
_MARGIN = 2
_SIZES = (0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 11, 16, 23, 32, 50, 100, 700, 3000)
_MOST_ELEMENTS = 20_000
_SECONDS = 20
# The ranges that a case has unless it names the values that its operator takes.
_OPEN_RANGES = ((-3, 3), (-50, 50))


class Runner:
    def __init__(self, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self._names = [port.name for port in model.graph.input]
        try:
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        except Exception as error:
            if not any(sign in str(error) for sign in ("NOT_IMPLEMENTED", "under development", "layout == 1")):
                raise
            self._session = ReferenceEvaluator(model)

    def __call__(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        with time_limit(_SECONDS), np.errstate(all="ignore"):
            return list(map(np.asarray, self._session.run(None, {name: feed[name] for name in self._names})))


def _floats(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    style = rng.integers(8)
    values = np.array(rng.standard_normal(shape))
    if style == 0:
        values *= 10.0 ** rng.uniform(-12, 12)
    elif style == 1:
        values *= 10.0 ** rng.uniform(-2, 2)
    elif style == 2:
        values = np.round(values * 4) / rng.choice([1, 2, 4, 8])
    elif style == 3:
        values = np.round(values)
    elif style == 4:
        values = np.where(rng.random(shape) < rng.choice([0.05, 0.3]), rng.choice([np.inf, -np.inf, np.nan]), values)
    elif style == 5:
        values = np.full(shape, rng.choice([0, 0, 1, -1, 0.5, 3]))
    elif style == 6:
        values = np.round(values * 20) / 10
    return values


def _integers(shape: Sequence[int], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    limits = np.iinfo(dtype)
    reach = min(int(rng.choice([1, 3, 10, 100, 2 ** rng.integers(8, 56)])), limits.max)
    return np.array(rng.integers(-reach if limits.min else 0, reach, shape, endpoint=True))


def _values(spec: Fed, shape: Sequence[int], rng: np.random.Generator, is_wild: bool) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(spec.dtype)
    is_open = is_wild and (spec.low, spec.high) in _OPEN_RANGES
    if dtype.kind == "f" and is_open:
        values = _floats(shape, rng)
    elif dtype.kind == "f":
        values = np.array(rng.uniform(spec.low, spec.high, shape))
        if rng.random() < 0.3:
            values = np.clip(np.round(values * 4) / 4, spec.low, spec.high)
    elif is_open:
        values = _integers(shape, dtype, rng)
    else:
        values = np.array(rng.integers(spec.low, spec.high, shape, endpoint=True))
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def _feeds(model: onnx.ModelProto, case: Case) -> Iterator[dict[str, np.ndarray]]:
    specs = [spec for spec in case.inputs if isinstance(spec, Fed)]
    for number in range(INPUTS if specs else 1):
        rng = np.random.default_rng([7, number])
        share_of_sizes = rng.choice([0, 0.4, 1])
        sizes: dict[str, int] = {}
        shapes = []
        for port, spec in zip(model.graph.input, specs, strict=True):
            shape = list(spec.shape)
            for axis, dim in enumerate(port.type.tensor_type.shape.dim):
                if dim.dim_param:
                    other = int(rng.choice(_SIZES)) if rng.random() < share_of_sizes else shape[axis]
                    shape[axis] = sizes.setdefault(dim.dim_param, other)
            shapes.append(shape)
        if all(np.prod(shape) <= _MOST_ELEMENTS for shape in shapes):
            ports = zip(model.graph.input, specs, shapes, strict=True)
            yield {port.name: _values(spec, shape, rng, rng.random() < 0.75) for port, spec, shape in ports}


def _excess(want: np.ndarray, got: np.ndarray) -> float:
    """The error, in tolerances."""
    if want.shape != got.shape or want.dtype != got.dtype:
        return np.inf
    if np.array_equal(want, got, equal_nan=want.dtype.kind == "f"):
        return 0
    if want.dtype not in _TOLERANCES:
        return np.inf
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    old = want[finite].astype(np.float64)
    scale = np.abs(old) + np.sqrt(np.mean(old * old)) + np.finfo(want.dtype).tiny
    return float((np.abs(old - got[finite]) / scale).max()) / _TOLERANCES[want.dtype]


def _is_within(conditions: Collection[Condition], feed: dict[str, np.ndarray], want: list[np.ndarray]) -> bool:
    floats = np.concatenate([[0], *(np.abs(value).ravel() for value in feed.values() if value.dtype.kind == "f")])
    integers = [
        np.abs(value.astype(float)).max(initial=0) for value in (*feed.values(), *want) if value.dtype.kind in "iu"
    ]
    holds = {
        Condition.FINITE: np.isfinite(floats).all(),
        Condition.NO_NAN: not np.isnan(floats).any(),
        Condition.MODERATE: not (floats >= 1e4).any(),
        Condition.NOT_EMPTY: all(value.size for value in feed.values()),
    }
    return all(
        max(integers, default=0) < c.integer_bound if c.integer_bound else holds.get(c, True) for c in conditions
    )


class Oracle:
    def __init__(self, original: onnx.ModelProto, unmutated: onnx.ModelProto, case: Case) -> None:
        self._original = original
        self._unmutated = unmutated
        self.known = self._surviving(list(_feeds(original, case)))

    def _surviving(self, feeds: list[dict[str, np.ndarray]]) -> list[tuple[dict[str, np.ndarray], list[np.ndarray]]]:
        """onnxruntime dies on some inputs. If it does, the empty ones go first, and then halving finds the rest."""
        try:
            return isolated(functools.partial(self._agreed, feeds))
        except Crashed:
            filled = [feed for feed in feeds if all(value.size for value in feed.values())]
        if len(filled) < len(feeds):
            return self._surviving(filled)
        half = len(feeds) // 2
        return self._surviving(feeds[:half]) + self._surviving(feeds[half:]) if half > 8 else []

    def _agreed(self, feeds: list[dict[str, np.ndarray]]) -> list[tuple[dict[str, np.ndarray], list[np.ndarray]]]:
        original = Runner(self._original)
        unmutated = Runner(self._unmutated)
        agreed = []
        for feed in feeds:
            try:
                want = original(feed)
                got = unmutated(feed)
            except Exception:  # Not an input that counts.
                continue
            if max(map(_excess, want, got)) < 1 / _MARGIN:
                agreed.append((feed, want))
        return agreed

    def witness(self, mutated: onnx.ModelProto, conditions: Collection[Condition]) -> str | None:
        """An input, in words, on which the mutant is wrong although it claims to be exact there."""
        try:
            return isolated(functools.partial(self._witness, mutated, conditions))
        except Crashed as crash:
            return f"onnxruntime {crash}"

    def _witness(self, mutated: onnx.ModelProto, conditions: Collection[Condition]) -> str | None:
        try:
            runner = Runner(mutated)
        except Exception:
            return "it does not load"
        for feed, want in self.known:
            if conditions and not _is_within(conditions, feed, want):
                continue
            try:
                excess = max(map(_excess, want, runner(feed)))
            except Exception:
                return f"it does not run on {_in_words(feed)}"
            if excess > _MARGIN:
                return f"{excess:.3g} tolerances off on {_in_words(feed)}"
        return None


def _in_words(feed: dict[str, np.ndarray]) -> str:
    def extent(value: np.ndarray) -> str:
        return f" from {float(value.min()):.3g} to {float(value.max()):.3g}" if value.size else ""

    return ", ".join(f"{list(value.shape)}{extent(value)}" for value in feed.values())
