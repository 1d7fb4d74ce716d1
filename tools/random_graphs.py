"""Seeded graphs of the operators that exports are made of, written as examples of restrictions are.

Sizes are small and often 1 or equal, since that is where a runtime takes one axis for another.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from onnxfix._graph.facts import Fact
from onnxfix._targets import examples

Shape = tuple[int, ...]
SIZES = (1, 2, 3, 4, 4, 5, 6, 8)
RANKS = (1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
MOST_ELEMENTS = 6000
HIGHEST_RANK = 6
# Those that are smooth or piecewise linear, so that rounding cannot make a large difference.
ACTIVATIONS = "Abs Elu Erf HardSigmoid HardSwish Identity LeakyRelu Neg Relu Relu Sigmoid Sin Softplus Tanh"


@dataclass
class Step:
    """A few nodes with one result. Any of a graph's steps make a graph again."""

    result: str
    nodes: str = ""
    reads: dict[str, Shape] = field(default_factory=dict)
    constants: list[str] = field(default_factory=list)
    is_output: bool = False


def declared(name: str, shape: Sequence[int | str], dtype: str = "float") -> str:
    return f"{dtype}[{','.join(map(str, shape))}] {name}" if shape else f"{dtype} {name}"


def example(steps: Sequence[Step], dynamic_axes: Collection[int] = ()) -> str:
    reads = {name: shape for step in steps for name, shape in step.reads.items()}
    results = {step.result for step in steps}
    inputs = ", ".join(
        declared(name, [f"n{size}" if axis in dynamic_axes else size for axis, size in enumerate(shape)])
        for name, shape in reads.items()
        if name not in results
    )
    outputs = ", ".join(step.result for step in steps if step.is_output or step.result not in reads)
    constants = ", ".join(constant for step in steps for constant in step.constants)
    nodes = "  ".join(step.nodes for step in steps)
    return f"opset 17 ({inputs}) => ({outputs}) {f'<{constants}> ' if constants else ''}{{ {nodes} }}"


class Draw(random.Random):
    """The random choices for one graph, and the operands of the step that is being made."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.tensors: dict[str, Shape] = {}
        self.step = Step("")
        self._numbers = itertools.count()

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def word(self, words: str) -> str:
        return self.choice(words.split())

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def axis(self, shape: Shape) -> int:
        return self.randrange(len(shape)) - len(shape) * self.chance(0.3)

    def broadcast(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        if self.chance(0.3):
            return shape
        return tuple(self.choice((size, 1)) for size in shape)[self.choice((0, 0, 1, self.randint(0, len(shape)))) :]

    def computed(self, shape: Shape) -> str:
        """An earlier tensor of this shape, or else a new input."""
        earlier = [name for name, each in self.tensors.items() if each == shape and name not in self.step.reads]
        name = self.choice(earlier) if earlier and self.chance(0.8) else self.name("x")
        self.step.reads[name] = shape
        return name

    def inner(self, call: str) -> str:
        name = self.name("t")
        self.step.nodes += f"{name} = {call}  "
        return name

    def weight(self, shape: Sequence[int], values: object = None, dtype: str = "float") -> str:
        name = self.name("w")
        self.step.constants.append(declared(name, shape, dtype) + ("" if values is None else f" = {{{values}}}"))
        return name

    def integers(self, values: int | Sequence[int]) -> str:
        name = self.name("i")
        if isinstance(values, int):
            self.step.constants.append(f"int64 {name} = {{{values}}}")
        else:
            self.step.constants.append(f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}")
        return name

    def in_any_order(self, *names: str) -> str:
        return ", ".join(self.sample(names, len(names)))


# Gives the call that computes a step's result from a tensor of some shape.
Maker = Callable[[Draw, str, Shape], str]
# Each with the ranks that it takes.
Makers = list[tuple[Maker, range]]
MAKERS: Makers = []


def maker(
    lowest_rank: int, highest_rank: int = HIGHEST_RANK, times: int = 1, among: Makers = MAKERS
) -> Callable[[Maker], Maker]:
    def register(function: Maker) -> Maker:
        among.extend([(function, range(lowest_rank, highest_rank + 1))] * times)
        return function

    return register


@maker(0, times=3)
def activation(draw: Draw, x: str, shape: Shape) -> str:
    return f"{draw.word(ACTIVATIONS)}({x})"


@maker(0)
def bounded_function(draw: Draw, x: str, shape: Shape) -> str:
    op = draw.word("Clip Exp Pow Sqrt")
    if op == "Clip":
        return f"Clip({x}, {draw.weight((), draw.word('0 -1 0.2'))}, {draw.weight((), 1.5)})"
    if op == "Pow":
        return f"Pow({x}, {draw.weight((), draw.word('2 3'))})"
    return f"{op}({draw.inner(f'Sigmoid({x})')})"


@maker(0, times=5)
def arithmetic(draw: Draw, x: str, shape: Shape) -> str:
    op = draw.word("Add Add Div Max Min Mul Mul Sub")
    if op == "Div":
        sizes = draw.broadcast(shape)
        return f"Div({x}, {draw.weight(sizes, '1.7, -0.6' if math.prod(sizes) > 1 else 1.7)})"
    other = draw.weight(draw.broadcast(shape)) if draw.chance(0.4) else draw.computed(draw.broadcast(shape) or (1,))
    return f"{op}({draw.in_any_order(x, other)})"


@maker(0)
def masking(draw: Draw, x: str, shape: Shape) -> str:
    mask = draw.inner(f"{draw.word('Greater Less')}({x}, {draw.weight((), 0.123)})")
    return f"Where({mask}, {x}, {draw.computed(draw.broadcast(shape) or (1,))})"


@maker(1, times=2)
def reduction(draw: Draw, x: str, shape: Shape) -> str:
    axes = sorted(draw.sample(range(len(shape)), min(len(shape), draw.choice((1, 1, 1, 2)))))
    if draw.chance(0.3):
        axes = [axis - len(shape) for axis in axes]
    op = draw.word("ReduceL2 ReduceMax ReduceMean ReduceMean ReduceMin ReduceSum ReduceSum")
    keepdims = draw.randint(0, 1)
    if op == "ReduceSum":
        return f"ReduceSum<keepdims = {keepdims}>({x}, {draw.integers(axes)})"
    return f"{op}<axes = {axes}, keepdims = {keepdims}>({x})"


@maker(2, times=2)
def transposition(draw: Draw, x: str, shape: Shape) -> str:
    return f"Transpose<perm = {draw.sample(range(len(shape)), len(shape))}>({x})"


@maker(0, times=2)
def reshaping(draw: Draw, x: str, shape: Shape) -> str:
    rest = math.prod(shape)
    sizes = []
    for _ in range(draw.choice(RANKS) - 1):
        sizes.append(draw.choice([size for size in SIZES if rest % size == 0]))
        rest //= sizes[-1]
    return f"Reshape({x}, {draw.integers([*sizes, rest])})"


@maker(1, times=2)
def axis_of_one(draw: Draw, x: str, shape: Shape) -> str:
    op = draw.word("Expand Flatten Squeeze Tile Unsqueeze Unsqueeze") if 1 in shape else "Unsqueeze"
    repeats = [draw.choice((1, 3)) if size == 1 else 1 for size in shape]
    operands = {
        "Expand": [size * count for size, count in zip(shape, repeats, strict=True)],
        "Squeeze": [axis for axis, size in enumerate(shape) if size == 1][:1],
        "Tile": repeats,
        "Unsqueeze": [draw.randint(0, len(shape))],
    }
    return f"{op}({x}, {draw.integers(operands[op])})" if op in operands else f"Flatten({x})"


@maker(3, 5, times=2)
def convolution(draw: Draw, x: str, shape: Shape) -> str:
    count = len(shape) - 2
    kernel = [draw.choice((1, 3))] * count
    groups = draw.choice((1, 1, shape[1]))
    channels = shape[1] if groups > 1 or draw.chance(0.5) else draw.choice(SIZES)
    weights = draw.weight([channels, shape[1] // groups, *kernel])
    bias = f", {draw.weight([channels])}" if draw.chance(0.7) else ""
    window = f"kernel_shape = {kernel}, pads = {[kernel[0] // 2] * 2 * count}"
    return f"Conv<{window}, strides = {[draw.choice((1, 1, 2))] * count}, group = {groups}>({x}, {weights}{bias})"


@maker(3, 4)
def upsampling(draw: Draw, x: str, shape: Shape) -> str:
    twos = [2] * (len(shape) - 2)
    if len(shape) == 3 or draw.chance(0.4):
        weights = draw.weight([shape[1], 3, *twos])
        return f"ConvTranspose<kernel_shape = {twos}, strides = {twos}>({x}, {weights}, {draw.weight([3])})"
    mode, coordinates = draw.choice((("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")))
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "floor"'
    return f'Resize<{attributes}>({x}, "", {draw.weight([4], "1, 1, 2, 2")})'


@maker(3, 5)
def pooling(draw: Draw, x: str, shape: Shape) -> str:
    count = len(shape) - 2
    op = draw.word("AveragePool MaxPool")
    if draw.chance(0.35):
        return f"Global{op}({x})"
    if min(shape[2:]) > 1 and draw.chance(0.5):
        return f"{op}<kernel_shape = {[2] * count}, strides = {[2] * count}>({x})"
    return f"{op}<kernel_shape = {[3] * count}, pads = {[1] * 2 * count}>({x})"


@maker(2, times=2)
def product(draw: Draw, x: str, shape: Shape) -> str:
    columns = draw.choice(SIZES)
    if len(shape) == 2 and draw.chance(0.4):
        return f"Gemm<transB = 1>({x}, {draw.weight([columns, shape[1]])}, {draw.weight([columns])})"
    if draw.chance(0.6):
        return f"MatMul({x}, {draw.weight([shape[-1], columns])})"
    return f"MatMul({x}, {draw.computed((*shape[:-2], shape[-1], columns))})"


@maker(1)
def softmax(draw: Draw, x: str, shape: Shape) -> str:
    return f"{draw.word('LogSoftmax Softmax Softmax')}<axis = {draw.choice((-1, draw.axis(shape)))}>({x})"


@maker(2)
def normalization(draw: Draw, x: str, shape: Shape) -> str:
    op = draw.word("BatchNormalization InstanceNormalization LayerNormalization PRelu")
    if op == "LayerNormalization" and shape[-1] > 2:
        return f"{op}<axis = -1, epsilon = 0.01>({x}, {draw.weight(shape[-1:])}, {draw.weight(shape[-1:])})"
    if op == "PRelu":
        return f"PRelu({x}, {draw.weight([shape[1]] + [1] * (len(shape) - 2))})"
    scale_and_bias = f"{draw.weight(shape[1:2])}, {draw.weight(shape[1:2])}"
    if op == "InstanceNormalization" and math.prod(shape[2:]) > 3:
        return f"{op}<epsilon = 0.01>({x}, {scale_and_bias})"
    return f"BatchNormalization({x}, {scale_and_bias}, {draw.weight(shape[1:2])}, {draw.weight(shape[1:2], 1.5)})"


@maker(1)
def joining(draw: Draw, x: str, shape: Shape) -> str:
    other = draw.weight(shape) if draw.chance(0.2) else draw.computed(shape)
    return f"Concat<axis = {draw.axis(shape)}>({draw.in_any_order(x, other)})"


@maker(1, times=3)
def selection(draw: Draw, x: str, shape: Shape) -> str:
    axis = draw.axis(shape)
    size = shape[axis]
    start = draw.randrange(size)
    op = draw.word("Gather Slice Split")
    if op == "Split" and size % 2 == 0:
        halves = f"{draw.name('t')}, {draw.name('t')}"
        draw.step.nodes += f"{halves} = Split<axis = {axis}>({x}, {draw.integers([size // 2] * 2)})  "
        return f"Mul({halves})"
    if op == "Gather":
        indices = draw.choice((start, -1, draw.choices(range(size), k=draw.randint(1, 3))))
        return f"Gather<axis = {axis}>({x}, {draw.integers(indices)})"
    end = draw.choice((draw.randint(start + 1, size), 2**63 - 1))
    bounds = (draw.integers([number]) for number in (start, end, axis, draw.choice((1, 1, 2))))
    return f"Slice({x}, {', '.join(bounds)})"


@maker(2)
def padding(draw: Draw, x: str, shape: Shape) -> str:
    count = min(2, len(shape) - 1)
    mode = draw.word("constant constant edge" + " reflect" * (min(shape[-count:]) > 1))
    kept = [0] * (len(shape) - count)
    pads = [*kept, *draw.choices((0, 1), k=count), *kept, *[1] * count]
    return f'Pad<mode = "{mode}">({x}, {draw.integers(pads)})'


def steps_of(seed: int, count: int) -> list[Step]:
    draw = Draw(seed)
    sizes = draw.choices(SIZES, k=draw.choice(RANKS))
    if len(sizes) > 1 and draw.chance(0.6):
        sizes[0] = 1
    return steps_from(draw, tuple(sizes), MAKERS, count)


def steps_from(draw: Draw, first: Shape, makers: Makers, count: int) -> list[Step]:
    """Most steps go on from the one before. A few start further back, or are outputs although they are read."""
    draw.tensors["x"] = first
    steps: list[Step] = []
    while len(steps) < count:
        names = list(draw.tensors)
        x = names[-1] if draw.chance(0.8) else draw.choice(names)
        shape = draw.tensors[x]
        make = draw.choice([function for function, ranks in makers if len(shape) in ranks])
        draw.step = step = Step(draw.name("y"), reads={x: shape}, is_output=draw.chance(0.08))
        call = make(draw, x, shape)
        step.nodes += f"{step.result} = {call}"
        result = Fact.from_proto(examples.build(example([step])).model.graph.output[0].type).static_shape
        if result is not None and len(result) <= HIGHEST_RANK and math.prod(result) <= MOST_ELEMENTS:
            draw.tensors[step.result] = result
            steps.append(step)
    return steps
