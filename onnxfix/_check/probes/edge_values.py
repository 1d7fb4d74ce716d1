"""The values at which rewrites go wrong: ties, zeros, a region's own constants, extremes, and other indices."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxfix._check import valid_inputs
from onnxfix._check.probes.domains import Domain
from onnxfix._check.probes.probe import Probe, ProbeKind
from onnxfix._evaluate.evaluator import Feed
from onnxfix._graph import dtypes, op_classes, schemas
from onnxfix._graph.dtypes import Array
from onnxfix._graph.ir import Graph, Node

Shape = tuple[int, ...]
Random = np.random.Generator
Draw = Callable[[Shape, Domain, Random], Array]

_CONSTANTS_IN_A_PROBE = 3
_MOST_CONSTANTS = 18
_MOST_INPUTS_ALONE = 3
_DRAWN_ELEMENTS = 1 << 13
# Primes, so that no usual shift or stride maps a repeated axis onto itself.
_PERIODS = (1021, 251, 61, 23)
_SHORTEST_PERIOD = _PERIODS[-1]


@dataclass(frozen=True)
class Recipe:
    """How to draw one probe. Inputs that it does not name get plain noise."""

    kind: ProbeKind
    draw: Draw
    names: Sequence[str]

    def probe(self, feed: Feed, domains: Mapping[str, Domain], rng: Random) -> Probe:
        """`feed` has the shapes to draw in, and the values of the inputs that cannot be chosen."""
        drawn = dict(feed)
        for name in data_inputs(domains):
            draw = self.draw if name in self.names else noise
            drawn[name] = _drawn_in_tiles(draw, feed[name].shape, domains[name], rng)
        return Probe(self.kind, drawn)


def _drawn_in_tiles(draw: Draw, shape: Shape, domain: Domain, rng: Random) -> Array:
    """Drawing costs far more than copying, so the long axes of a large tensor repeat a shorter part."""
    part = list(shape)
    while math.prod(part) > _DRAWN_ELEMENTS and max(part) > _SHORTEST_PERIOD:
        longest = part.index(max(part))
        part[longest] = next(period for period in _PERIODS if period < part[longest])
    values = domain.fitted(draw(tuple(part), domain, rng))
    for axis in reversed(range(len(shape))):
        if part[axis] < shape[axis]:
            values = np.take(values, np.arange(shape[axis]) % part[axis], axis)
    return values


def data_inputs(domains: Mapping[str, Domain]) -> list[str]:
    return [name for name, domain in domains.items() if not domain.is_setting and not domain.is_measured]


def noise(shape: Shape, domain: Domain, rng: Random, scale: float = 1.0, mean: float = 0.0) -> Array:
    if domain.dtype in dtypes.INTEGERS:
        reach = 120 if scale > 1 else 9
        return np.asarray(rng.integers(-reach, reach + 1, shape))
    values = rng.standard_normal(shape, np.float64 if domain.dtype == dtypes.DOUBLE else np.float32) * scale + mean
    return np.clip(values, -3e4, 3e4) if domain.dtype == dtypes.FLOAT16 else np.asarray(values)


def scaled_noise(scale: float, mean: float = 0.0) -> Draw:
    return functools.partial(noise, scale=scale, mean=mean)


def with_noise(feed: Feed, domains: Mapping[str, Domain], rng: Random) -> Feed:
    """The noise grows along a long axis, so that its extremes lie at the far end."""
    drawn = dict(Recipe(ProbeKind.NOISE, noise, ()).probe(feed, domains, rng).feed)
    for name in data_inputs(domains):
        value = drawn[name]
        longest = max(value.shape, default=0)
        if longest > _PERIODS[0] and value.dtype.kind == "f":
            later_axes = (1,) * (value.ndim - value.shape.index(longest) - 1)
            ramp = np.linspace(0.1, 1, longest, dtype=value.dtype).reshape(longest, *later_axes)
            drawn[name] = domains[name].fitted(value * ramp)
    return drawn


def _multiples(step: float, count: int) -> Draw:
    """Few different values, all exact in binary, so that many are equal and arithmetic on them does not round."""

    def draw(shape: Shape, domain: Domain, rng: Random) -> Array:
        whole = np.asarray(rng.integers(-count, count + 1, shape))
        return whole * step if domain.is_float else whole

    return draw


def _beside(values: Array, domain: Domain, rng: Random) -> Array:
    """Each value, or the next one of its type above or below."""
    side = rng.integers(-1, 2, values.shape)
    if not domain.is_float:
        return np.asarray(values + side)
    # Doubles move as float32 does, since a rewrite may be allowed to compute in that.
    values = values.astype(np.float16 if domain.dtype == dtypes.FLOAT16 else np.float32)
    moved = np.nextafter(values, np.copysign(np.inf, side).astype(values.dtype))
    return np.where((side == 0) | (values == 0), values, moved)


def _beside_halves(shape: Shape, domain: Domain, rng: Random) -> Array:
    return _beside(np.asarray(rng.integers(-2, 3, shape) / 2), domain, rng)


def _filled(value: int) -> Draw:
    return lambda shape, domain, rng: np.full(shape, value)


def _constant_along(axis: int) -> Draw:
    def draw(shape: Shape, domain: Domain, rng: Random) -> Array:
        rows = tuple(1 if index == axis % len(shape) else size for index, size in enumerate(shape))
        return np.broadcast_to(rng.integers(-2, 3, rows), shape).copy()

    return draw


def _among(numbers: Sequence[float]) -> Draw:
    """The numbers, their negatives and their halves' odd multiples, where a quotient is a tie."""

    def draw(shape: Shape, domain: Domain, rng: Random) -> Array:
        pool = np.array(numbers) if domain.is_float else np.array([int(number) for number in numbers])
        factors = (1, 1, 1, 1, -1, -1, 2, 0.5, 2.5, -1.5) if domain.is_float else (1, 1, -1, 2, -2)
        values = np.asarray(rng.choice(pool, shape) * rng.choice(factors, shape))
        return np.where(rng.random(shape) < 0.4, values, _beside(values, domain, rng))

    return draw


def _sprinkled(values: Sequence[float], share: float) -> Draw:
    """Exact numbers with these among them: at least one, and about this share."""

    def draw(shape: Shape, domain: Domain, rng: Random) -> Array:
        drawn = np.array(rng.integers(-8, 9, shape) / 4)
        count = min(drawn.size, max(1, round(drawn.size * share)))
        drawn.reshape(-1)[rng.integers(0, max(drawn.size, 1), count)] = rng.choice(values, count)
        return drawn

    return draw


def _masked(shape: Shape, domain: Domain, rng: Random) -> Array:
    """As under an attention mask: a last column, and a first row, of minus infinity."""
    drawn = np.array(rng.integers(-8, 9, shape) / 4)
    if drawn.ndim and drawn.size:
        drawn[..., -1] = -np.inf
        drawn.reshape(-1, shape[-1])[0] = -np.inf
    return drawn


def _integers_near(power: int) -> Draw:
    def draw(shape: Shape, domain: Domain, rng: Random) -> Array:
        large = (1 << power) * rng.choice((1, 1, -1, 0), shape)
        return np.asarray(large + rng.integers(-3, 4, shape))

    return draw


def _whole_range(shape: Shape, domain: Domain, rng: Random) -> Array:
    """For narrow integers: any value, and often one at an end of the range."""
    limits = np.iinfo(dtypes.to_numpy(domain.dtype))
    anywhere = rng.integers(limits.min, limits.max + 1, shape)
    return np.where(rng.random(shape) < 0.3, rng.choice((limits.min, limits.max), shape), anywhere)


def _at_one_end(shape: Shape, domain: Domain, rng: Random) -> Array:
    """For narrow integers: all near the largest magnitude, so that nothing cancels in a sum."""
    limits = np.iinfo(dtypes.to_numpy(domain.dtype))
    offsets = rng.integers(0, 4, shape)
    return np.asarray(limits.min + offsets if limits.min else limits.max - offsets)


def numbers_in(graphs: Iterable[Graph]) -> list[float]:
    """The small constants and the float attributes, with their defaults."""
    found: list[float] = []
    for graph in graphs:
        for node in graph.all_nodes():
            schema = schemas.of(node)
            attributes = {**(schema.defaults if schema else {}), **node.attrs}
            found += [value for value in attributes.values() if isinstance(value, float)]
        for tensor in graph.all_constants().values():
            if not tensor.is_weight and tensor.dtype in dtypes.PLAIN - {dtypes.BOOL}:
                found += tensor.array.ravel()[:8].tolist()
    return list(dict.fromkeys(number for number in found if number and math.isfinite(number)))


def recipes(old: Graph, new: Graph, domains: Mapping[str, Domain], rank: int) -> list[Recipe]:
    """The recipes that suit a region. The kinds take turns, so that the first few cover them all."""
    data = data_inputs(domains)
    floats = [name for name in data if domains[name].is_float]
    integers = [name for name in data if domains[name].dtype in dtypes.INTEGERS]
    is_elementwise = all(node.op in op_classes.ELEMENTWISE | op_classes.COPY for node in old.all_nodes())
    may_sum = any(map(valid_inputs.may_sum, old.all_nodes()))
    by_kind = [
        [Recipe(ProbeKind.NOISE, scaled_noise(scale), data) for scale in (30, 1e-3, 4, 0.1)],
        [Recipe(ProbeKind.TIES, _multiples(step, count), data) for step, count in ((0.5, 7), (1, 1), (0.125, 10))],
        [Recipe(ProbeKind.TIES, _beside_halves, floats)],
        _zeros(data, rank),
        _constants(old, new, floats, integers),
        _infinities([name for name in floats if math.isinf(domains[name].magnitude)]),
        _nans([name for name in floats if domains[name].takes_nan]),
        _magnitudes(ProbeKind.LARGE, floats, domains, is_elementwise),
        _magnitudes(ProbeKind.TINY, floats, domains, is_elementwise),
        _big_integers(integers, domains, may_sum),
    ]
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_kind))
    return [recipe for recipe in in_turns if recipe and recipe.names]


def _each_alone(names: Sequence[str]) -> list[Sequence[str]]:
    """Nothing for a single input, which is alone already."""
    return [[name] for name in names[:_MOST_INPUTS_ALONE]] if len(names) > 1 else []


def _constants(old: Graph, new: Graph, floats: Sequence[str], integers: Sequence[str]) -> list[Recipe]:
    numbers = numbers_in([old, new])[:_MOST_CONSTANTS]
    usual = [number for number in numbers if 1e-7 < abs(number) < 1 << 40]
    groups = [usual[start : start + _CONSTANTS_IN_A_PROBE] for start in range(0, len(usual), _CONSTANTS_IN_A_PROBE)]
    found = [Recipe(ProbeKind.CONSTANTS, _among(group), [*floats, *integers]) for group in groups]
    # Arithmetic on extreme constants overflows or vanishes, so they are tried only where something is compared.
    ops = {node.op for graph in (old, new) for node in graph.all_nodes()}
    if ops <= op_classes.ELEMENTWISE and not ops.isdisjoint(op_classes.COMPARISONS):
        found += [
            Recipe(ProbeKind.CONSTANTS, _among([number]), floats[:1]) for number in numbers if number not in usual
        ]
    return found


def _zeros(names: Sequence[str], rank: int) -> list[Recipe]:
    found = [Recipe(ProbeKind.ZEROS, _filled(0), names), Recipe(ProbeKind.ZEROS, _filled(1), names)]
    found += [Recipe(ProbeKind.ZEROS, _filled(0), alone) for alone in _each_alone(names)]
    return found + [Recipe(ProbeKind.ZEROS, _constant_along(-1 - axis), names) for axis in range(min(rank, 4))]


def _infinities(names: Sequence[str]) -> list[Recipe]:
    both = (np.inf, -np.inf)
    found = [Recipe(ProbeKind.INFINITY, _sprinkled(both, 0.5), names), Recipe(ProbeKind.INFINITY, _masked, names[:1])]
    # A single one does not flood a sum, and shows where it spreads to.
    for chosen in _each_alone(names) or [names]:
        found += [Recipe(ProbeKind.INFINITY, _sprinkled([sign], 0), chosen) for sign in both]
    return found + [Recipe(ProbeKind.INFINITY, _sprinkled(both, 0.3), alone) for alone in _each_alone(names)]


def _nans(names: Sequence[str]) -> list[Recipe]:
    found = [Recipe(ProbeKind.NAN, _sprinkled([np.nan], 0.3), names)]
    return found + [Recipe(ProbeKind.NAN, _sprinkled([np.nan], 0), chosen) for chosen in _each_alone(names) or [names]]


def _magnitudes(
    kind: ProbeKind, names: Sequence[str], domains: Mapping[str, Domain], is_elementwise: bool
) -> list[Recipe]:
    wide = [name for name in names if domains[name].dtype in dtypes.FLOATS - {dtypes.FLOAT16}]
    if kind is ProbeKind.LARGE:
        # A large mean shows a variance that cancels, and an exponential without its shift.
        # A product of two such numbers leaves float16.
        safe = names if is_elementwise else wide
        found = [Recipe(kind, draw, safe) for draw in (scaled_noise(1e3), scaled_noise(1, 1e3), scaled_noise(1, -1e3))]
        found.append(Recipe(kind, _sprinkled([-1e9], 0.2), wide[:1]))
        scales = (1e6, 1e12, 1e30)
    else:
        found = []
        scales = (1e-6, 1e-12, 1e-30)
    found += [Recipe(kind, scaled_noise(scale), wide) for scale in scales[:2]]
    # The square of the last scale leaves float32, so the original itself goes wrong if it multiplies two of them.
    last = scales[2] if is_elementwise else scales[1]
    return found + [Recipe(kind, scaled_noise(last), alone) for alone in _each_alone(wide) or [wide]]


def _big_integers(names: Sequence[str], domains: Mapping[str, Domain], may_sum: bool) -> list[Recipe]:
    def of_width(*widths: int) -> list[str]:
        return [name for name in names if dtypes.bits(domains[name].dtype) in widths]

    found = [
        Recipe(ProbeKind.BIG_INTEGERS, draw, of_width(8, 16)) for draw in (_whole_range, _at_one_end, _whole_range)
    ]
    found += [Recipe(ProbeKind.BIG_INTEGERS, _integers_near(power), of_width(32, 64)) for power in (24, 12, 16)]
    found += [Recipe(ProbeKind.BIG_INTEGERS, _integers_near(power), of_width(64)) for power in (31, 40)]
    if not may_sum:  # ONNX does not say what a sum does that overflows.
        found.append(Recipe(ProbeKind.BIG_INTEGERS, _integers_near(30), of_width(32)))
        found.append(Recipe(ProbeKind.BIG_INTEGERS, _integers_near(53), of_width(64)))
    return found + [
        Recipe(ProbeKind.BIG_INTEGERS, _integers_near(24), alone) for alone in _each_alone(of_width(32, 64))
    ]


def other_settings(feed: Feed, nodes: Sequence[Node], domains: Mapping[str, Domain]) -> Iterator[Probe]:
    """The feed with one index, count or scale moved a little. The original refuses what is then out of range."""
    scatters = any(map(valid_inputs.needs_distinct_indices, nodes))
    for name, domain in domains.items():
        if not domain.is_setting or domain.dtype not in dtypes.FLOATS | dtypes.INTEGERS:
            continue
        value = feed[name].astype(np.float64 if domain.is_float else np.int64)
        if domain.is_float:
            variants = [value * 2, value * 0.5, value * 5, np.ceil(value * 4) / 2]
        elif any(schemas.of(node) is None for node in nodes):
            # These kernels trust their lengths and masks, so those stay valid: shorter, or with a last place masked.
            shorter = np.where(np.arange(value.shape[-1]) < value.shape[-1] - 1, 1, 0) if value.ndim > 1 else 1
            variants = [value * 0 + 1, value * 0 + shorter, np.where(value > 1, value - 1, value)]
        else:
            # An index that was in range still is when it is counted from the other end.
            variants = [-1 - value, value + 1, value - 1, value * 2 + 1]
            if not scatters:
                variants += [value * 0, value * 0 + 1, value * 0 - 1]
        variants += _long_ranges(name, nodes, feed)
        for variant in variants:
            yield Probe(ProbeKind.SETTINGS, {**feed, name: domain.fitted(np.asarray(variant))})


def _long_ranges(name: str, nodes: Sequence[Node], known: Feed) -> list[Array]:
    """Limits that lie at and just past a whole number of steps, where a count in floats is off by one."""
    found = []
    for node in nodes:
        if node.op == "Range" and node.inputs[1] == name and all(operand in known for operand in node.inputs):
            start, _, delta = (known[operand] for operand in node.inputs)
            found += [np.asarray(start + delta * steps + extra) for steps in (0, 100, 5003) for extra in (0, 1)]
    return found
