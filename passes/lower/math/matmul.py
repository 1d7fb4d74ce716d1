"""Matrix products."""

from __future__ import annotations

import collections
import string

from onnxfix._toolkit.cases import F32, I64, Case, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower, require

from ...idioms import (
    Length,
    along,
    arange,
    dim,
    dims,
    expanded,
    filled,
    move_axis,
    product,
    reshape,
    static_shape,
    transpose,
    vector,
    widened,
)


@lower(
    "Gemm",
    Case(F32(2, 4, 3), weights(5, 4), weights(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    Case(F32(3), weights(3, 2)),
)
def gemm_to_matmul(
    g: Builder, x: Value, b: Value, c: Value | None, alpha: float, beta: float, transa: int, transb: int
) -> Value:
    """MatMul and Add."""
    require(x.dtype in dtypes.FLOATS or (alpha % 1 == 0 and beta % 1 == 0), "it scales integers by a fraction")
    a = move_axis(g, x, -1, -2) if transa and x.rank > 1 else x
    y = (a @ (transpose(g, b, [1, 0]) if transb else b)) * alpha
    return y + c * beta if c and beta else y


@lower("MatMul", Case(F32(4), F32(2, 4, 3)), Case(F32(2, 3, 4), F32(4)), priority=30)
def matmul_of_matrices(g: Builder, x: Value, b: Value) -> Value:
    """Make a vector a one-row or one-column matrix."""
    applies(1 in (x.rank, b.rank))
    rank = max(x.rank, b.rank, 2)
    added = []
    if x.rank == 1:
        x = g.Unsqueeze(x, [0])
        added.append(rank - 2)
    if b.rank == 1:
        b = g.Unsqueeze(b, [1])
        added.append(rank - 1)
    return g.Squeeze(x @ b, added)


_Term = tuple[Value, str]


def _labelled(equation: str, inputs: list[Value]) -> tuple[list[_Term], str]:
    """Each operand with one label per axis, and the result's labels. An ellipsis gets digits and signs."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    spare = string.digits + "!#$%&"
    counts = [x.rank - len(term) + 3 if "..." in term else 0 for x, term in zip(inputs, left.split(","), strict=True)]
    shared = spare[: max(counts)]
    terms = [term.replace("...", shared[len(shared) - n :]) for term, n in zip(left.split(","), counts, strict=True)]
    once = sorted(label for label, n in collections.Counter(left).items() if n == 1 and label.isalpha())
    return list(zip(inputs, terms, strict=True)), right.replace("...", shared) if arrow else shared + "".join(once)


def _arranged(g: Builder, term: _Term, labels: str) -> Value:
    return transpose(g, term[0], map(term[1].index, labels))


def _reduced(g: Builder, term: _Term, needed: str) -> _Term:
    """Take diagonals, and sum over the labels that nothing else has."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), ""):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        rest = [axis for axis in range(x.rank) if axis not in (first, second)]
        size = dim(g, x, first)
        flat = reshape(g, transpose(g, x, [*rest, first, second]), *[0] * len(rest), size * size)
        x = g.Gather(flat, arange(g, size) * (size + 1), axis=len(rest))
        labels = "".join(labels[axis] for axis in rest) + repeated
    if summed := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = g.ReduceSum(x, summed, keepdims=0)
    return x, "".join(label for label in labels if label in needed)


def _stretched(g: Builder, term: _Term, other: _Term, inner: str) -> _Term:
    """Einsum broadcasts a dynamic size that turns out to be 1 along a summed label, which MatMul does not."""
    x, labels = term
    sizes: list[Length] = [1] * x.rank
    for label in inner:
        axis = labels.index(label)
        other_axis = other[1].index(label)
        if not x.is_static(axis) and x.shape[axis] != other[0].shape[other_axis]:
            sizes[axis] = dim(g, other[0], other_axis)
    if all(isinstance(size, int) for size in sizes):
        return term
    return g.Expand(x, vector(g, *sizes)), labels


def _contracted(g: Builder, first: _Term, second: _Term, needed: str) -> _Term:
    first = _reduced(g, first, needed + second[1])
    second = _reduced(g, second, needed + first[1])
    a, a_labels = first
    b, b_labels = second
    batch = "".join(label for label in a_labels if label in b_labels and label in needed)
    inner = "".join(label for label in a_labels if label in b_labels and label not in needed)
    rows, columns = (
        "".join(label for label in labels if label not in batch + inner) for labels in (a_labels, b_labels)
    )
    if any((a.shape[a_labels.index(label)] == 1) != (b.shape[b_labels.index(label)] == 1) for label in inner):
        return _reduced(g, _contracted(g, first, second, needed + inner), needed)  # MatMul cannot broadcast these.
    first, second = _stretched(g, first, second, inner), _stretched(g, second, first, inner)

    def sizes(term: _Term, labels: str) -> list[Value]:
        return [dim(g, term[0], term[1].index(label)) for label in labels]

    def matrix(term: _Term, down: str, across: str) -> Value:
        x = _arranged(g, term, batch + down + across)
        if len(down) == len(across) == 1:
            return x
        return reshape(g, x, *[0] * len(batch), product(g, sizes(term, down)), product(g, sizes(term, across)))

    left = matrix(first, rows, inner)
    right = matrix(second, inner, columns)
    y = left @ right if inner else left * right
    if (len(rows), len(columns)) != (1, 1):
        y = reshape(g, y, *[0] * len(batch), *sizes(first, rows), *sizes(second, columns))
    return y, batch + rows + columns


@lower(
    "Einsum",
    Case(F32(2, 3, 4, 5), F32(2, 3, 6, 5), equation="bhid,bhjd->bhij"),
    Case(F32(2, 4, 4), equation="...ii->...i"),
    Case(F32(2, 3), F32(3, 4), F32(4, 5), equation="ij,jk,kl"),
    Case(F32(3), F32(3), equation="i,i"),
    Case(F32(2, 3, 4), F32(5), equation="abc,d->dba"),
)
def einsum(g: Builder, inputs: list[Value], equation: str) -> Value:
    """Contract the operands pair by pair with Transpose, Reshape and MatMul."""
    terms, result = _labelled(equation, inputs)
    term = terms[0]
    for index, other in enumerate(terms[1:], 2):
        term = _contracted(g, term, other, result + "".join(labels for _, labels in terms[index:]))
    return _arranged(g, _reduced(g, term, result), result)


@lower("GroupedMatMul", Case(F32(3, 4), F32(5, 2, 4), I64(3, 2, low=0, high=4), F32(5, 2), transB=1))
def grouped_matmul(
    g: Builder, x: Value, weights: Value, group_indices: Value, bias: Value | None, transb: int
) -> Value:
    """Multiply by every group's matrix, and gather the chosen rows. That copies no weights."""
    if 0 in g.result().shape:
        return filled(g, 0, x.dtype, *g.result().sizes)
    every = widened(x) @ transpose(g, widened(weights), [0, 2, 1] if transb else [0, 1, 2])
    if bias:
        every = every + g.Unsqueeze(widened(bias), [1])
    groups, rows, width = dims(g, every)
    chosen = group_indices.cast(dtypes.INT64) * rows + along(g, arange(g, rows), 0, 2)
    return g.Gather(reshape(g, every, groups * rows, width), chosen, axis=0).cast(x.dtype)


@lower("MatMul", Case(F32(2, 3, 1), F32(1, 4), static=True), priority=20)
def outer_product(g: Builder, x: Value, b: Value) -> Value:
    """A column times a row is a broadcast Mul."""
    applies(min(x.rank, b.rank) > 1 and x.shape[-1] == 1)
    return x * b


@lower("MatMul", Case(weights(3, 4), F32(2, 4, 5), static=True), priority=10)
def matmul_transposed(g: Builder, x: Value, b: Value) -> Value:
    """Transpose both operands and the product, so that a constant matrix comes second."""
    applies(x.known is not None and x.rank == 2 and b.rank > 1)
    order = [*range(b.rank - 2), b.rank - 1, b.rank - 2]
    return transpose(g, transpose(g, b, order) @ transpose(g, x, [1, 0]), order)


@lower("MatMul", Case(F32(2, 1, 3, 4), F32(3, 4, 5), static=True))
def matmul_of_equal_stacks(g: Builder, x: Value, b: Value) -> Value:
    """Expand both operands to the same stack of matrices."""
    applies(min(x.rank, b.rank) > 1 and x.shape[:-2] != b.shape[:-2])
    stack = static_shape(g.result())[:-2]
    return expanded(g, x, stack + static_shape(x)[-2:]) @ expanded(g, b, stack + static_shape(b)[-2:])


@lower(
    "Einsum",
    Case(F32(2, 3), F32(3, 4), equation="iJ,Jk->ik"),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def einsum_small_labels(g: Builder, equation: str) -> Outputs:
    """Label the axes with small letters, in the order that an implicit result has."""
    labels = sorted({label for label in equation if label.isalpha()})
    applies(equation != equation.lower() and len(labels) <= len(string.ascii_lowercase))
    return g.kept(equation=equation.translate(str.maketrans("".join(labels), string.ascii_lowercase[: len(labels)])))
