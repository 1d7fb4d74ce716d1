"""What is known while the pass walks one graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from onnxfix._toolkit.graph import INT32, Array, Operators, Size, operators
from onnxfix._toolkit.passes import Editor
from onnxfix._toolkit.rules import Value, require

from ...idioms import dim, dims, product, reshape, take, vector
from .padded import Padded, Rows
from .sizes import depends_on_data, described

# A plain Value is a result whose sizes no longer depend on the data.
Results = Sequence[Padded | Value]
Handler = Callable[["Flow"], Results]
_H = TypeVar("_H", bound=Handler)

# How each operator is computed on padded tensors, or with sizes that depend on the data.
HANDLERS: dict[str, Handler] = {}


def handles(ops: Operators) -> Callable[[_H], _H]:
    def register(handler: _H) -> _H:
        HANDLERS.update(dict.fromkeys(operators(ops), handler))
        return handler

    return register


@dataclass(frozen=True)
class SizeOperand:
    """One element of an operand that gives sizes."""

    # None for an ordinary dynamic size.
    count: Size | None
    value: Value

    @property
    def depends_on_data(self) -> bool:
        return depends_on_data(self.count)

    def is_number(self, number: int) -> bool:
        return self.count == Size.of(number)


@dataclass
class Flow:
    """What is known about padded tensors and their counts, while the pass walks one graph."""

    g: Editor
    # By a NonMaxSuppression's output: how many of its first rows the model is expected to read.
    rows_read: Mapping[str, int]
    padded: dict[str, Padded] = field(default_factory=dict)
    sizes: dict[str, Array] = field(default_factory=dict)
    # Other tensors that were computed from the length of a selection.
    from_counts: set[str] = field(default_factory=set)
    # Rows that were made before, by what they select. Tensors with the same Rows need no alignment.
    rows: dict[Hashable, Rows] = field(default_factory=dict)
    # The first mask that gave each of those.
    masks: dict[Hashable, Value] = field(default_factory=dict)

    def operand(self, index: int) -> Padded | Value | None:
        inputs = self.g.inputs
        x = inputs[index] if index < len(inputs) else None
        return self.padded.get(x.name, x) if x else None

    def only_padded(self, index: int = 0) -> Padded:
        """The operand at this position, which must be the only padded one."""
        positions = [position for position, name in enumerate(self.g.node.inputs) if name in self.padded]
        require(positions == [index], "the rewrite does not handle a selection as that operand")
        return self.padded[self.g.node.inputs[index]]

    def again(self, *first: Value | None) -> list[Value]:
        """The node on these first inputs, and its own further ones."""
        g = self.g
        further = g.node.inputs[len(first) :]
        require(not any(map(self.is_followed, further)), "an operand that gives sizes or positions depends on the data")
        return g.again(g.node, [*first, *g.inputs[len(first) :]])

    def is_followed(self, name: str) -> bool:
        if name in self.sizes:
            return any(map(depends_on_data, self.sizes[name].ravel()))
        return name in self.padded or name in self.from_counts

    def size_list(self, name: str) -> list[SizeOperand] | None:
        """The elements of an operand, by its ONNX name, whether it is an input or an attribute."""
        g = self.g
        tensor = g.operands.tensor_name(name)
        if not tensor:
            numbers = g.operands.get(name)
            if numbers is None:
                return None
            numbers = numbers if isinstance(numbers, tuple) else (numbers,)
            return [SizeOperand(Size.of(number), g.const([number])) for number in numbers]
        x = g.value(tensor)
        elements = described(g, x, self.sizes)
        require(elements is not None and tensor not in self.from_counts, f"its {name} cannot be followed")
        assert elements is not None
        flat = x if x.rank == 1 else reshape(g, x, elements.size)
        sizes = []
        for index, element in enumerate(elements.ravel()):
            if isinstance(element, Value):
                sizes.append(SizeOperand(None, element))
            elif element and element.is_fixed:
                sizes.append(SizeOperand(element, g.const([element.offset])))
            else:
                sizes.append(SizeOperand(element, take(g, flat, 0, index, index + 1)))
        return sizes

    def size(self, name: str) -> SizeOperand:
        sizes = self.size_list(name) or []
        require(len(sizes) == 1, f"its {name} is not a single number")
        return sizes[0]

    def repeated(self, rows: Rows, like: Value, axis: int) -> Rows:
        """Each row as many times as `like` has elements from this axis on."""
        g = self.g
        sizes = like.shape[axis:]
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        dynamic = tuple(size for size in sizes if not isinstance(size, int))
        if fixed == 1 and not dynamic:
            return rows
        key = "repeated", rows, fixed, dynamic
        if key not in self.rows:
            times = product(g, dims(g, like)[axis:])
            kept = g.Expand(g.Unsqueeze(rows.kept.cast(INT32), [1]), vector(g, self.capacity(rows), times))
            count = Size.between(key, 0, math.inf) if dynamic else rows.count * Size.of(fixed)
            length = self.capacity(rows) * times
            right = rows.right * fixed if fixed else math.inf
            self.rows[key] = Rows(reshape(g, kept, length) > 0, count, rows.in_front, right, length)
        return self.rows[key]

    def capacity(self, rows: Rows) -> Value:
        return rows.length or dim(self.g, rows.kept, 0)
