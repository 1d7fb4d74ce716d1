"""Seeded graphs of the blocks that real models are made of, in the spellings of their exporters and quantizers.

A runtime fuses such a block by its pattern, and fails on the variants that its authors did not think of.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import random_graphs
from random_graphs import Draw, Makers, Shape, Step

BLOCKS: Makers = []
block = functools.partial(random_graphs.maker, among=BLOCKS)


def trained(draw: Draw, shape: Sequence[int], terms: int) -> str:
    """Weights that keep a sum of so many terms near 1."""
    values = (f"{draw.gauss(0, terms**-0.5):.2f}" for _ in range(min(7, math.prod(shape))))
    return draw.weight(shape, ",".join(values))


def number(draw: Draw, value: float) -> str:
    return draw.weight((), value)


def transposed(draw: Draw, x: str, *perm: int) -> str:
    return draw.inner(f"Transpose<perm = {list(perm)}>({x})")


def reshaped(draw: Draw, x: str, sizes: Sequence[int], like: str = "") -> str:
    """`like` has the same first size, which an export with a dynamic batch reads from there."""
    if not like or draw.chance(0.7):
        return draw.inner(f"Reshape({x}, {draw.integers(sizes)})")
    batch = draw.inner(f"Gather({draw.inner(f'Shape({like})')}, {draw.integers(0)})")
    first = draw.inner(f"Unsqueeze({batch}, {draw.integers([0])})")
    shape = draw.inner(f"Concat<axis = 0>({first}, {draw.integers([*sizes[1:-1], -1])})")
    return draw.inner(f"Reshape({x}, {shape})")


def parts(draw: Draw, x: str, axis: int, sizes: Sequence[int]) -> list[str]:
    names = [draw.name("t") for _ in sizes]
    draw.step.nodes += f"{', '.join(names)} = Split<axis = {axis}>({x}, {draw.integers(sizes)})  "
    return names


def sliced(draw: Draw, x: str, axis: int, start: int, end: int = 2**63 - 1, step: int = 1) -> str:
    return draw.inner(f"Slice({x}, {', '.join(draw.integers([each]) for each in (start, end, axis, step))})")


def linear(draw: Draw, x: str, before: int, after: int) -> str:
    product = draw.inner(f"MatMul({x}, {trained(draw, [before, after], before)})")
    return draw.inner(f"Add({draw.in_any_order(product, draw.weight([after]))})") if draw.chance(0.7) else product


def conv(draw: Draw, x: str, shape: Shape, channels: int, side: int = 1, more: str = "") -> str:
    kernel = [side] * (len(shape) - 2)
    weights = trained(draw, [channels, shape[1], *kernel], shape[1] * math.prod(kernel))
    bias = f", {draw.weight([channels])}" if draw.chance(0.7) else ""
    return draw.inner(f"Conv<kernel_shape = {kernel}{more}>({x}, {weights}{bias})")


def last_call(draw: Draw, name: str) -> str:
    """Take back the newest node, which computes this tensor, so that it can give the step's result."""
    draw.step.nodes, _, call = draw.step.nodes.rpartition(f"{name} = ")
    return call.strip()


def attended(draw: Draw, q: str, k: str, v: str, scores: Shape, is_v_transposed: bool = False) -> str:
    """The keys come transposed. `scores` is the shape of their product with the queries."""
    scaled = draw.word("nothing queries both scores scores quotient")
    if scaled in ("queries", "both"):
        q = draw.inner(f"Mul({q}, {number(draw, 0.5)})")
    if scaled == "both":
        k = draw.inner(f"Mul({k}, {number(draw, 0.5)})")
    x = draw.inner(f"MatMul({q}, {k})")
    if scaled in ("scores", "quotient"):
        x = draw.inner(f"Mul({x}, {number(draw, 0.3)})" if scaled == "scores" else f"Div({x}, {number(draw, 3)})")
    padding = (scores[0], *[1] * (len(scores) - 2), scores[-1])
    for mask in draw.choice(("", "", "", "bias", "padding", "causal", "bias padding", "filled")).split():
        if mask == "bias":
            x = draw.inner(f"Add({x}, {draw.weight(draw.choice((scores[-2:], scores[1:], (1, *scores[1:]))))})")
        elif mask == "padding":
            x = draw.inner(f"Add({x}, {draw.computed(draw.choice((padding, (*padding[:-2], *scores[-2:]))))})")
        elif mask == "causal":
            x = draw.inner(f"Add({x}, {draw.inner(f'Trilu({draw.weight(scores[-2:], -100)}, {draw.integers(1)})')})")
        else:
            hidden = draw.inner(f"Greater({draw.computed(padding)}, {number(draw, 1)})")
            x = draw.inner(f"Where({hidden}, {number(draw, -100)}, {x})")
    x = draw.inner(f"Softmax<axis = {draw.choice((-1, len(scores) - 1))}>({x})")
    if draw.chance(0.15):
        x = draw.inner(f"Where({draw.inner(f'IsNaN({x})')}, {number(draw, 0)}, {x})")
    if is_v_transposed:
        *front, rows, columns = range(len(scores))
        return draw.inner(f"MatMul({v}, {transposed(draw, x, *front, columns, rows)})")
    return draw.inner(f"MatMul({x}, {v})")


def rotated(draw: Draw, x: str, length: int, size: int) -> str:
    front, back = sliced(draw, x, 3, 0, size // 2), sliced(draw, x, 3, size // 2)
    turned = draw.inner(f"Concat<axis = -1>({draw.inner(f'Neg({back})')}, {front})")
    terms = [draw.inner(f"Mul({each}, {trained(draw, [1, 1, length, size], 2)})") for each in (x, turned)]
    return draw.inner(f"Add({', '.join(terms)})")


@block(3, 3, times=6)
def attention(draw: Draw, x: str, shape: Shape) -> str:
    batch, length, width = shape
    heads, size = draw.choice((1, 2, 2, 4)), draw.choice((4, 8, 16, 32))
    kind = draw.word("self self packed cross learned rotary one-head")
    keys = draw.choice((3, 8, 16)) if kind == "cross" else length
    source = draw.computed((batch, keys, width)) if kind == "cross" else x
    if kind == "one-head":
        q, k, v = (linear(draw, x, width, size) for _ in "qkv")
        return last_call(draw, attended(draw, q, transposed(draw, k, 0, 2, 1), v, (batch, length, length)))
    if kind == "packed":
        packed = reshaped(draw, linear(draw, x, width, 3 * heads * size), [batch, length, 3, heads, size], x)
        packed = transposed(draw, packed, 2, 0, 3, 1, 4)
        q, k, v = (draw.inner(f"Gather({packed}, {draw.integers(index)})") for index in range(3))
    else:
        q, k, v = (
            reshaped(draw, linear(draw, each, width, heads * size), [batch, count, heads, size], x)
            for each, count in ((x, length), (source, keys), (source, keys))
        )
        q, v = (transposed(draw, each, 0, 2, 1, 3) for each in (q, v))
    if kind == "learned":
        q = draw.inner(f"Add({q}, {draw.weight([1, heads, length, size])})")
        q = draw.weight([1, heads, length, size]) if draw.chance(0.6) else q
    if kind == "rotary":
        q, k = (rotated(draw, each, length, size) for each in (q, transposed(draw, k, 0, 2, 1, 3)))
    k = transposed(draw, k, *((0, 1, 3, 2) if kind in ("packed", "rotary") else (0, 2, 3, 1)))
    mixed = attended(draw, q, k, v, (batch, heads, length, keys))
    if draw.chance(0.1):
        return last_call(draw, mixed)
    joined = reshaped(draw, transposed(draw, mixed, 0, 2, 1, 3), [batch, length, heads * size], x)
    return f"Add({x}, {linear(draw, joined, heads * size, width)})"


@block(4, 4, times=3)
def attention_on_pixels(draw: Draw, x: str, shape: Shape) -> str:
    batch, _, height, width = shape
    heads, size, pixels = draw.choice((1, 2)), draw.choice((4, 16, 32)), height * width
    sizes = [size, size, size * draw.choice((1, 2))]
    packed = reshaped(draw, conv(draw, x, shape, heads * sum(sizes)), [batch, heads, sum(sizes), pixels], x)
    q, k, v = parts(draw, packed, 2, sizes)
    kind = draw.word("rows columns columns linear")
    if kind == "linear":
        q, k = (draw.inner(f"Sigmoid({each})") for each in (q, k))
        context = draw.inner(f"MatMul({v}, {transposed(draw, k, 0, 1, 3, 2)})")
        total = draw.inner(f"ReduceSum({q}, {draw.integers([2])})")
        mixed = draw.inner(f"Div({draw.inner(f'MatMul({context}, {q})')}, {total})")
    else:
        v = transposed(draw, v, 0, 1, 3, 2) if kind == "rows" else v
        mixed = attended(draw, transposed(draw, q, 0, 1, 3, 2), k, v, (batch, heads, pixels, pixels), kind != "rows")
        mixed = transposed(draw, mixed, 0, 1, 3, 2) if kind == "rows" else mixed
    image = (batch, heads * sizes[2], height, width)
    if kind != "columns" or draw.chance(0.5):
        return f"Reshape({mixed}, {draw.integers([batch, -1, height, width])})"
    return f"Add({reshaped(draw, mixed, image)}, {conv(draw, reshaped(draw, v, image), image, image[1])})"


def activated(draw: Draw, x: str) -> str:
    kind = draw.word("Relu Relu LeakyRelu HardSwish six silu silu gelu quick-gelu tanh-gelu mish hard")
    if kind[0].isupper():
        return draw.inner(f"{kind}({x})")
    if kind == "six":
        return draw.inner(f"Clip({x}, {number(draw, 0)}, {number(draw, 6)})")
    if kind == "hard":
        gate = draw.inner(f"HardSigmoid<alpha = 0.16666667>({x})")
    elif kind == "mish":
        gate = draw.inner(f"Tanh({draw.inner(f'Softplus({x})')})")
    elif kind in ("silu", "quick-gelu"):
        gate = draw.inner(f"Sigmoid({x if kind == 'silu' else draw.inner(f'Mul({x}, {number(draw, 1.702)})')})")
    else:
        if kind == "gelu":
            step = draw.inner(f"Erf({draw.inner(f'Div({x}, {number(draw, 1.4142135)})')})")
        else:
            cube = draw.inner(f"Mul({draw.inner(f'Pow({x}, {number(draw, 3)})')}, {number(draw, 0.044715)})")
            step = draw.inner(f"Mul({draw.inner(f'Add({x}, {cube})')}, {number(draw, 0.7978846)})")
            step = draw.inner(f"Tanh({step})")
        factors = draw.sample([x, draw.inner(f"Add({step}, {number(draw, 1)})"), number(draw, 0.5)], 3)
        x, gate = factors[0], draw.inner(f"Mul({factors[1]}, {factors[2]})")
    return draw.inner(f"Mul({draw.in_any_order(x, gate)})")


@block(3, 5, times=2)
def gate(draw: Draw, x: str, shape: Shape) -> str:
    """Squeeze-and-excitation, or a gate for each pixel."""
    spatial = list(range(2, len(shape)))
    if draw.chance(0.25):
        pooled = [draw.inner(f"{op}<axes = [1]>({x})") for op in ("ReduceMean", "ReduceMax")]
        both = draw.inner(f"Concat<axis = 1>({', '.join(pooled)})")
        logits = conv(draw, both, (shape[0], 2, *shape[2:]), 1, 3, f", pads = {[1] * 2 * len(spatial)}")
    elif draw.chance(0.3):
        pooled = draw.inner(f"ReduceMean<axes = {spatial}, keepdims = 0>({x})")
        logits = linear(draw, activated(draw, linear(draw, pooled, shape[1], 4)), 4, shape[1])
        logits = reshaped(draw, logits, [*shape[:2], *[1] * len(spatial)], x)
    else:
        pooled = draw.inner(draw.choice((f"GlobalAveragePool({x})", f"ReduceMean<axes = {spatial}>({x})")))
        logits = conv(draw, activated(draw, conv(draw, pooled, shape, 4)), (shape[0], 4, *shape[2:]), shape[1])
    opening = draw.inner(f"{draw.word('Sigmoid HardSigmoid')}({logits})")
    return f"Mul({draw.in_any_order(x, opening)})"


@block(2, 4, times=2)
def feed_forward(draw: Draw, x: str, shape: Shape) -> str:
    width = shape[-1]
    hidden = linear(draw, x, width, 16)
    kind = draw.word("plain gated halves")
    if kind == "plain":
        hidden = activated(draw, hidden)
    else:
        first, second = (hidden, linear(draw, x, width, 16)) if kind == "gated" else parts(draw, hidden, -1, [8, 8])
        hidden = draw.inner(f"Mul({activated(draw, first)}, {second})")
    result = linear(draw, hidden, 8 if kind == "halves" else 16, width)
    result = draw.inner(f"Mul({result}, {draw.weight([width])})") if draw.chance(0.3) else result
    return f"Add({draw.in_any_order(x, result)})"


@block(3, 4, times=2)
def spelled_normalization(draw: Draw, x: str, shape: Shape) -> str:
    kind = draw.word("layer layer rms group length")
    axis = 1 if kind == "group" or (len(shape) == 4 and draw.chance(0.6)) else -1
    affine = [shape[axis], *[1] * (len(shape) - 2)] if axis == 1 else shape[-1:]
    if kind == "length":
        length = draw.inner(f"Clip({draw.inner(f'ReduceL2<axes = [{axis}]>({x})')}, {number(draw, 0.1)})")
        sizes = draw.inner(f"Shape({x})")
        return f"Div({x}, {draw.inner(f'Expand({length}, {sizes})')})"
    if kind == "group":
        groups = math.gcd(shape[1], 2)
        rows = reshaped(draw, x, [0, groups, -1])
        ones_and_zeros = f"{draw.weight([groups], 1)}, {draw.weight([groups], 0)}"
        normal = draw.inner(f"InstanceNormalization<epsilon = 0.01>({rows}, {ones_and_zeros})")
        normal = draw.inner(f"Reshape({normal}, {draw.inner(f'Shape({x})')})")
    else:
        mean = f"ReduceMean<axes = [{axis}]>"
        centred = draw.inner(f"Sub({x}, {draw.inner(f'{mean}({x})')})") if kind == "layer" else x
        squares = draw.inner(f"Pow({centred}, {number(draw, 2)})" if draw.chance(0.7) else f"Mul({centred}, {centred})")
        variance = draw.inner(f"{mean}({squares})")
        root = draw.inner(f"Sqrt({draw.inner(f'Add({variance}, {number(draw, 0.01)})')})")
        inverse = draw.choice((None, f"Reciprocal({root})", f"Div({number(draw, 1)}, {root})"))
        normal = draw.inner(f"Mul({centred}, {draw.inner(inverse)})" if inverse else f"Div({centred}, {root})")
    scaled = draw.inner(f"Mul({draw.in_any_order(normal, draw.weight(affine))})")
    return last_call(draw, scaled) if kind == "rms" else f"Add({scaled}, {draw.weight(affine)})"


@block(3, 5, times=3)
def residual(draw: Draw, x: str, shape: Shape) -> str:
    count = len(shape) - 2
    result = x
    for _ in range(draw.randint(1, 2)):
        if min(shape[2:]) > 1 and draw.chance(0.5):
            pads = draw.integers([0, 0, *[1] * count] * 2)
            padded = draw.inner(f'Pad<mode = "{draw.word("reflect reflect edge constant")}">({result}, {pads})')
            result = conv(draw, padded, shape, shape[1], 3)
        else:
            gap = draw.choice((1, 1, 2))
            result = conv(
                draw, result, shape, shape[1], 3, f", pads = {[gap] * 2 * count}, dilations = {[gap] * count}"
            )
        if math.prod(shape[2:]) > 3 and draw.chance(0.3):
            affine = f"{draw.weight(shape[1:2])}, {draw.weight(shape[1:2])}"
            result = draw.inner(f"InstanceNormalization<epsilon = 0.01>({result}, {affine})")
        result = activated(draw, result)
    return f"Add({x}, {result})" if draw.chance(0.6) else last_call(draw, result)


@block(4, 4, times=2)
def rearrangement(draw: Draw, x: str, shape: Shape) -> str:
    """Patches as tokens, a shuffle of channels, shifted windows, or every second pixel."""
    batch, channels, height, width = shape
    kind = draw.word("tokens shuffle windows focus") if channels % 2 == height % 2 == width % 2 == 0 else "tokens"
    if kind == "tokens":
        return last_call(draw, transposed(draw, reshaped(draw, x, [batch, channels, height * width], x), 0, 2, 1))
    if kind == "shuffle":
        groups = reshaped(draw, x, [batch, 2, channels // 2, height, width], x)
        return f"Reshape({transposed(draw, groups, 0, 2, 1, 3, 4)}, {draw.integers(shape)})"
    if kind == "focus":
        corners = [
            sliced(draw, sliced(draw, x, 2, row, step=2), 3, column, step=2) for column in (0, 1) for row in (0, 1)
        ]
        return f"Concat<axis = 1>({', '.join(corners)})"
    rolled = transposed(draw, x, 0, 2, 3, 1)
    for axis in (1, 2):
        rolled = draw.inner(
            f"Concat<axis = {axis}>({sliced(draw, rolled, axis, 1)}, {sliced(draw, rolled, axis, 0, 1)})"
        )
    windows = reshaped(draw, rolled, [batch, height // 2, 2, width // 2, 2, channels], x)
    return f"Reshape({transposed(draw, windows, 0, 1, 3, 2, 4, 5)}, {draw.integers([-1, 4, channels])})"


@block(4, 4)
def pyramid(draw: Draw, x: str, shape: Shape) -> str:
    """A coarser level, resized to the shape of the finer one."""
    pool = (
        f"{draw.word('MaxPool AveragePool')}<kernel_shape = [2,2], strides = [2,2], ceil_mode = {draw.randint(0, 1)}>"
    )
    coarse = draw.inner(f"{pool}({x})" if min(shape[2:]) > 1 and draw.chance(0.7) else f"GlobalAveragePool({x})")
    sides = draw.inner(f"Shape<start = 2>({x})")
    sizes = draw.inner(f"Concat<axis = 0>({draw.inner(f'Shape<end = 2>({coarse})')}, {sides})")
    mode, coordinates = draw.choice((("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")))
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "floor"'
    fine = draw.inner(f'Resize<{attributes}>({conv(draw, coarse, shape, shape[1])}, "", "", {sizes})')
    return f"{draw.choice(('Add', 'Concat<axis = 1>'))}({x}, {fine})"


@block(3, 4, times=3)
def constant_subgraph(draw: Draw, x: str, shape: Shape) -> str:
    """What an exporter leaves unfolded: a table of positions, a class token, or a weight that is computed."""
    one = (1, *shape[1:])
    kind = draw.word("resized sliced looked-up waves token transposed normalized projected filled")
    if kind == "resized":
        sizes = draw.integers(one)
        mode = draw.word("nearest linear" + " cubic" * (len(shape) == 4))
        table = draw.inner(f'Resize<mode = "{mode}">({draw.weight([*one[:2], *[5] * len(one[2:])])}, "", "", {sizes})')
    elif kind == "sliced":
        length = draw.inner(f"Shape<start = 1, end = 2>({x})")
        longer = draw.weight([1, shape[1] + 3, *shape[2:]])
        table = draw.inner(f"Slice({longer}, {draw.integers([0])}, {length}, {draw.integers([1])})")
    elif kind in ("looked-up", "waves"):
        length = draw.inner(f"Gather({draw.inner(f'Shape({x})')}, {draw.integers(len(shape) - 2)})")
        positions = draw.inner(f"Range({draw.integers(0)}, {length}, {draw.integers(1)})")
        if kind == "looked-up":
            table = draw.inner(f"Gather({draw.weight([shape[-2] + 2, shape[-1]])}, {positions})")
        else:
            column = draw.inner(f"Unsqueeze({draw.inner(f'Cast<to = 1>({positions})')}, {draw.integers([1])})")
            table = draw.inner(f"Sin({draw.inner(f'Mul({column}, {trained(draw, shape[-1:], 50)})')})")
    elif kind == "token":
        sizes = draw.inner(
            f"Concat<axis = 0>({draw.inner(f'Shape<end = 1>({x})')}, {draw.integers([1] * len(one[1:]))})"
        )
        return f"Concat<axis = 1>({draw.inner(f'Expand({draw.weight([1, 1, *shape[2:]])}, {sizes})')}, {x})"
    elif kind == "transposed":
        return f"MatMul({x}, {transposed(draw, trained(draw, [8, shape[-1]], shape[-1]), 1, 0)})"
    elif kind == "normalized":
        kernel = [1] * len(shape[2:])
        weights = draw.weight([8, shape[1], *kernel])
        length = draw.inner(f"ReduceL2<axes = {list(range(1, len(shape)))}>({weights})")
        return f"Conv<kernel_shape = {kernel}>({x}, {draw.inner(f'Div({weights}, {length})')})"
    elif kind == "projected":
        table = activated(draw, linear(draw, draw.weight([*one[:-1], 8]), 8, shape[-1]))
    else:
        ones = draw.inner(f"ConstantOfShape<value = float[1] {{0.1}}>({draw.inner(f'Shape({x})')})")
        table = draw.inner(f"CumSum({ones}, {draw.integers(draw.randrange(1, len(shape)))})")
    return f"{draw.word('Add Add Mul')}({draw.in_any_order(x, table)})"


class Quantizer:
    """Writes the pairs and the weights of one quantized run of nodes, as onnxruntime's static quantizer does."""

    def __init__(self, draw: Draw) -> None:
        self.draw = draw
        self.dtype, self.is_symmetric = draw.choice((("uint8", False), ("int8", False), ("int8", True)))
        self.is_per_channel = draw.chance(0.4)
        self.scales: dict[str, float] = {}
        self.parameters: dict[str, str] = {}

    def pair(self, x: str, like: str = "", is_fraction: bool = False) -> str:
        """A node that only moves values has the parameters of its operand, `like`."""
        draw = self.draw
        scale = self.scales.get(like) or (0.004 if is_fraction else draw.choice((0.021, 0.033, 0.047)))
        zero = (0 if is_fraction else draw.choice((0, 117, 128))) - 128 * (self.dtype == "int8")
        zero = 0 if self.is_symmetric else zero
        parameters = self.parameters.get(like) or f"{number(draw, scale)}, {draw.weight((), zero, self.dtype)}"
        result = draw.inner(f"DequantizeLinear({draw.inner(f'QuantizeLinear({x}, {parameters})')}, {parameters})")
        self.scales[result] = scale
        self.parameters[result] = parameters
        return result

    def weights(self, x: str, shape: Sequence[int], axis: int, has_bias: bool) -> str:
        draw = self.draw
        channels = shape[axis : axis + 1] if self.is_per_channel else ()
        scales = [round(each * (math.prod(shape) / shape[axis]) ** -0.5, 4) for each in (0.015, 0.01, 0.02)]
        scales = scales[: math.prod(channels)]
        values = ",".join(str(draw.randint(-127, 127)) for _ in range(min(7, math.prod(shape))))
        parameters = f"{draw.weight(channels, ','.join(map(str, scales)))}, {draw.weight(channels, 0, 'int8')}"
        result = draw.inner(f"DequantizeLinear<axis = {axis}>({draw.weight(shape, values, 'int8')}, {parameters})")
        kind = draw.word("none float int32 int32 int32") if has_bias else "none"
        if kind == "none":
            return result
        steps = [each * self.scales[x] for each in scales]
        if kind == "float":  # A runtime may round it to whole steps.
            return f"{result}, {draw.weight([shape[axis]], ','.join(f'{900 * each:.9f}' for each in steps))}"
        products = draw.weight(channels, ",".join(f"{each:.9f}" for each in steps))
        bias = draw.weight([shape[axis]], ",".join(["900", "-2000", "40"][: shape[axis]]), "int32")
        zero = draw.weight(channels, 0, "int32")
        return f"{result}, {draw.inner(f'DequantizeLinear<axis = 0>({bias}, {products}, {zero})')}"

    def layer(self, x: str, shape: Shape, earlier: str) -> str:
        """One node that keeps the shape, with its pair. `earlier` has that shape too."""
        draw = self.draw
        count = len(shape) - 2
        kinds = "MatMul Add Mul bias Sigmoid Relu LeakyRelu Tanh HardSwish Softmax silu Concat"
        kind = draw.word(
            f"{kinds} {'Conv Conv Conv Conv Conv MaxPool AveragePool gate gate' if count else 'Gemm Gemm'}"
        )
        if kind == "Conv":
            side, groups = draw.choice((1, 3)), draw.choice((1, 1, shape[1]))
            weights = self.weights(x, [shape[1], shape[1] // groups, *[side] * count], 0, True)
            window = f"kernel_shape = {[side] * count}, pads = {[side // 2] * 2 * count}, group = {groups}"
            result = draw.inner(f"Conv<{window}>({x}, {weights})")
            return self.pair(draw.inner(f"Relu({result})") if draw.chance(0.2) else result)
        if kind in ("MatMul", "Gemm"):
            weights = self.weights(x, [shape[-1]] * 2, int(kind == "MatMul"), kind == "Gemm")
            return self.pair(draw.inner(f"{kind}{'<transB = 1>' * (kind == 'Gemm')}({x}, {weights})"))
        if kind in ("MaxPool", "AveragePool"):
            return self.pair(draw.inner(f"{kind}<kernel_shape = {[3] * count}, pads = {[1] * 2 * count}>({x})"), x)
        if kind in ("silu", "gate"):
            logits = self.pair(draw.inner(f"GlobalAveragePool({x})")) if kind == "gate" else x
            opening = self.pair(draw.inner(f"{draw.word('Sigmoid Sigmoid HardSigmoid')}({logits})"), is_fraction=True)
            return self.pair(draw.inner(f"Mul({draw.in_any_order(x, opening)})"))
        if kind == "bias":
            return self.pair(draw.inner(f"Add({x}, {self.weights(x, shape[-1:], 0, False)})"))
        if kind == "Concat":
            both = self.pair(draw.inner(f"Concat<axis = 1>({x}, {earlier})"))
            return self.pair(sliced(draw, both, 1, 1, shape[1] + 1), both)
        operands = draw.in_any_order(x, earlier) if kind in ("Add", "Mul") else x
        return self.pair(draw.inner(f"{kind}({operands})"), is_fraction=kind in ("Sigmoid", "Softmax"))


@block(2, 4, times=4)
def quantized(draw: Draw, x: str, shape: Shape) -> str:
    quantizer = Quantizer(draw)
    first = result = quantizer.pair(x)
    for _ in range(draw.randint(1, 3)):
        result = quantizer.layer(result, shape, first)
    return last_call(draw, result)


def graph_of(seed: int, count: int, only: str = "") -> tuple[list[Step], tuple[int, ...]]:
    """About two blocks to one small step, and the axes on which the inputs are dynamic."""
    draw = Draw(seed)
    channels = draw.choice((4, 8, 16))
    side = draw.choice((1, 4, 4, 6, 7))
    image = (channels, side, draw.choice((side, side, 8)))
    tokens = (draw.choice((1, 5, 8, 16)), draw.choice((8, 16, 32)))
    sizes = draw.choice((image, image, image, tokens, tokens, tokens, (4, 3, 4, 6), (channels,)))
    blocks = [(function, ranks) for function, ranks in BLOCKS if only in function.__name__]
    makers = blocks * (2 * len(random_graphs.MAKERS) // len(blocks)) + random_graphs.MAKERS
    steps = random_graphs.steps_from(draw, (draw.choice((1, 1, 2)), *sizes), makers, count)
    return steps, draw.choice(((), (), (0,), (0, 1) if sizes == tokens else (0, 2, 3)))
