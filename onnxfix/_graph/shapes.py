"""Result shapes that ONNX's own inference leaves open, worked out from partly known operands."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from onnxfix._graph import symbolic
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.operands import Operands
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim, Shape
from onnxfix._graph.values import elements, formulas

_TO_THE_END = (1 << 31) - 1


def listed(node: Operands, name: str, read: Callable[[Fact], Array | None] = elements) -> list[Dim] | None:
    """A list operand, with None for each entry that only the run decides."""
    fact = node.fact(name)
    if fact is None:
        return list(node.get(name)) if node.given(name) else None
    known = read(fact)
    return None if known is None else list(known.flat)


def _reshape(node: Operands) -> Shape | None:
    wanted = listed(node, "shape")
    old = node.input(0).shape
    if wanted is None:
        return None
    if not node.get("allowzero"):
        wanted = [size if size != 0 else old[i] if old and i < len(old) else None for i, size in enumerate(wanted)]
    if -1 in wanted:
        rest = symbolic.product(size for size in wanted if size != -1)
        filled = None if old is None else symbolic.quotient(symbolic.product(old), rest)
        wanted = [filled if size == -1 else size for size in wanted]
    return tuple(wanted)


def zero_hazards(old: Shape | None, wanted: Sequence[Dim]) -> list[int]:
    """The axes on which a Reshape without allowzero could take a size of 0 for the input's size, which is not."""
    if old is not None and all(isinstance(size, int) and size for size in old):
        return []  # The input has elements, so the result has.
    padded = [*(old or ()), *[None] * len(wanted)]
    return [axis for axis, size in enumerate(wanted) if not symbolic.vanishes_with(size, padded[axis])]


def broadcast(first: Sequence[Dim], second: Sequence[Dim]) -> Shape:
    def merge(a: Dim, b: Dim) -> Dim:
        if a == 1 or b == 1:
            return b if a == 1 else a
        if a == b or isinstance(a, int):
            return a
        return b if isinstance(b, int) or (a is not None and symbolic.by_name(a) == symbolic.by_name(b)) else None

    rank = max(len(first), len(second))
    return tuple(map(merge, *((1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second))))


def _expand(node: Operands) -> Shape | None:
    wanted = listed(node, "shape")
    old = node.input(0).shape
    return None if wanted is None or old is None else broadcast(old, wanted)


def _as_listed(name: str) -> Callable[[Operands], Shape | None]:
    return lambda node: None if (sizes := listed(node, name)) is None else tuple(sizes)


def _range(node: Operands) -> Shape | None:
    start, limit = (listed(node, name, formulas) or [None] for name in ("start", "limit"))
    return (symbolic.clipped(symbolic.computed(operator.sub, limit[0], start[0])) if node.get("delta") == 1 else None,)


def _concat(node: Operands) -> Shape | None:
    axis = node.get("axis")
    shapes = [node.facts[name].shape for name in node.node.inputs]
    joined: list[Dim] = [None] * len(shapes[0] or ())
    joined[axis] = symbolic.total(shape[axis] if shape else None for shape in shapes)
    return tuple(joined)


def _slice_length(size: Size, start: Size, end: Size) -> Size:
    """With a step of 1. Raises ArithmeticError for a bound whose sign is not known."""

    def position(bound: Size) -> Size:
        if bound.least < 0 <= bound.most:
            raise ArithmeticError
        return bound if bound.least >= 0 else (size + bound).larger(Size.of(0))

    last = size if end.least >= _TO_THE_END else position(end).smaller(size)
    return (last - position(start)).larger(Size.of(0))


def _slice(node: Operands) -> Shape | None:
    old = node.input(0).shape
    starts = listed(node, "starts")
    ends = listed(node, "ends")
    if old is None or starts is None or ends is None or node.is_unknown("axes"):
        return None if old is None else (None,) * len(old)
    shape = list(old)
    axes = node.get("axes") or range(len(starts))
    steps = listed(node, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            shape[axis] = len(range(size)[max(start, -size) : end : step])
        else:
            shape[axis] = symbolic.computed(_slice_length, size, start, end) if step == 1 else None
    return tuple(shape)


def _pad(node: Operands) -> Shape | None:
    old = node.input(0).shape
    pads = listed(node, "pads", formulas)
    if old is None or pads is None or node.is_unknown("axes"):
        return None if old is None else (None,) * len(old)
    shape = list(old)
    axes = node.get("axes") or range(len(old))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        padded = symbolic.total((shape[axis], before, after))
        shape[axis] = padded if isinstance(padded, int) else symbolic.clipped(padded)
    return tuple(shape)


def _resize(node: Operands) -> Shape | None:
    old = node.input(0).shape
    sizes = listed(node, "sizes")
    scales = node.get("scales")
    if old is None:
        return None
    shape = list(old)
    axes = node.get("axes") or range(len(old))
    for index, axis in enumerate(axes):
        if sizes and node.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            shape[axis] = sizes[index]
        elif scales and 0 < scales[index] == int(scales[index]) and not node.get("roi"):
            shape[axis] = symbolic.product((old[axis], int(scales[index])))
        else:
            shape[axis] = None
    return tuple(shape)


def _tile(node: Operands) -> Shape | None:
    old = node.input(0).shape
    repeats = listed(node, "repeats")
    return None if old is None or repeats is None else tuple(map(symbolic.product, zip(old, repeats, strict=True)))


def _flatten(node: Operands) -> Shape | None:
    old = node.input(0).shape
    axis = node.get("axis")
    return (None, None) if old is None else (symbolic.product(old[:axis]), symbolic.product(old[axis:]))


def _selection(node: Operands) -> Shape | None:
    """Nothing is selected from nothing."""
    if node.node.op == "NonZero":
        return (None, 0) if 0 in (node.input(0).shape or ()) else None
    return (0, 3) if 0 in (node.input(1).shape or ()) else None


_RULES: dict[str, Callable[[Operands], Shape | None]] = {
    "Concat": _concat,
    "ConstantOfShape": _as_listed("input"),
    "Expand": _expand,
    "Flatten": _flatten,
    "NonMaxSuppression": _selection,
    "NonZero": _selection,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "Upsample": _resize,
}


def refined(node: Operands, inferred: Shape | None) -> Shape | None:
    rule = _RULES.get(node.node.op)
    try:
        better = rule(node) if rule else None
    except (IndexError, TypeError, ValueError, OverflowError):
        return inferred  # The operands are invalid; the runtime reports that.
    if better is None or any(isinstance(size, int) and size < 0 for size in better):
        return inferred
    if inferred is None or len(inferred) != len(better):
        return better
    return tuple(a if isinstance(a, int) or b is None else b for a, b in zip(inferred, better, strict=True))
