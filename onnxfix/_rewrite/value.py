"""A tensor as a rule sees it: what is known about it, and arithmetic that emits nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.symbolic import Shape
from onnxfix._rewrite.declining import Declined

if TYPE_CHECKING:
    from onnxfix._rewrite.builder import Builder


class Value:
    """A tensor as a rule sees it, with arithmetic that emits nodes.

    A property that cannot be answered declines the rule.
    """

    # Makes numpy hand `array * value` to the methods below.
    __array_ufunc__ = None

    def __init__(self, builder: Builder, name: str) -> None:
        self._g = builder
        self.name = name

    @property
    def fact(self) -> Fact:
        return self._g.facts[self.name]

    @property
    def dtype(self) -> int:
        if not self.fact.dtype:
            raise Declined("the type of an operand cannot be inferred")
        return self.fact.dtype

    @property
    def shape(self) -> Shape:
        if self.fact.shape is None:
            raise Declined("the rank of an operand cannot be inferred")
        return self.fact.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> list[int]:
        return [self.size(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> int:
        size = self.shape[self.axis(axis)]
        if not isinstance(size, int):
            raise Declined(f"the size of axis {axis % self.rank} is not static")
        return size

    def is_static(self, axis: int) -> bool:
        return self.fact.shape is not None and isinstance(self.shape[self.axis(axis)], int)

    def axis(self, axis: int) -> int:
        """The axis counted from the front."""
        if self.fact.rank is not None and not -self.rank <= axis < self.rank:
            raise Declined(f"an operand of rank {self.rank} has no axis {axis}")
        return axis if axis >= 0 else axis + self.rank

    @property
    def known(self) -> Array | None:
        return self.fact.tensor.array if self.fact.tensor else None

    def cast(self, dtype: int) -> Value:
        return self if self.fact.dtype == dtype else self._g.Cast(self, to=dtype)

    def _unless(self, neutral: int, op: str, other: Any) -> Value:
        known = other.known if isinstance(other, Value) else None
        if known is not None and known.size == 1 and known.ndim <= (self.fact.rank or 0):
            other_is_neutral = known.item() == neutral
        else:
            other_is_neutral = isinstance(other, int | float) and other == neutral
        return self if other_is_neutral else self._g.op(op, self, other)

    def __add__(self, other: Any) -> Value:
        return self._unless(0, "Add", other)

    def __sub__(self, other: Any) -> Value:
        return self._unless(0, "Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self._unless(1, "Mul", other)

    def __truediv__(self, other: Any) -> Value:
        """ONNX's Div, which truncates integers toward zero."""
        return self._unless(1, "Div", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Any) -> Value:
        return self._g.Sub(other, self)

    def __rtruediv__(self, other: Any) -> Value:
        return self._g.Div(other, self)

    def __matmul__(self, other: Any) -> Value:
        return self._g.MatMul(self, other)

    def __neg__(self) -> Value:
        return self._g.Neg(self)

    def __lt__(self, other: Any) -> Value:
        return self._g.Less(self, other)

    def __gt__(self, other: Any) -> Value:
        return self._g.Greater(self, other)

    def __and__(self, other: Any) -> Value:
        return self._g.And(self, other)

    def __or__(self, other: Any) -> Value:
        return self._g.Or(self, other)

    def __invert__(self) -> Value:
        return self._g.Not(self)
