"""Compute a node in another element type, where the opset or the target lacks its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfix._toolkit.cases import F16, F64, I8, I32, Case, weights
from onnxfix._toolkit.graph import (
    BFLOAT16,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    dtypes,
    operators,
    schemas,
)
from onnxfix._toolkit.rules import Builder, Condition, Label, Outputs, Stage, Value, applies, lower

from ...idioms import clip_bounds

# Their results can leave the range of an integer type.
WRAPPING_OPS = operators(
    """Abs Add Cast CastLike CumProd CumSum Einsum Gemm MatMul Mul Neg Pow PRelu ReduceL1 ReduceProd ReduceSum
    ReduceSumSquare Sub"""
)
_INTEGER_MEANING = WRAPPING_OPS | {"Div", "Mod", "ReduceMean", "ReduceL2", "Resize"}
# The type is part of what these compute.
_TYPED = operators(
    """BitCast BitShift BitwiseNot Cast CastLike ConvInteger DequantizePacked MatMulInteger Pack Unpack"""
)
_QUANTIZED = frozenset({"QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMatMul"})

# The types that hold every value of a type, the most widely supported first.
_EXACT = {
    **dict.fromkeys((dtypes.BOOL, INT8, UINT8, INT16, UINT16), (INT32, FLOAT, INT64)),
    **dict.fromkeys((INT32, UINT32), (INT64, DOUBLE)),
    **dict.fromkeys((FLOAT16, BFLOAT16), (FLOAT,)),
}
_LOSSY = {DOUBLE: (FLOAT,), INT64: (INT32, FLOAT), INT32: (FLOAT,)}


def wrapped_like(g: Builder, x: Value, dtype: int) -> Value:
    """Wide integers, wrapped around as the narrow type would. A Cast may saturate instead."""
    span = 1 << dtypes.bits(dtype)
    low = -span // 2 if dtype in dtypes.SIGNED else 0
    shifted = x - x / span * span + (span - low)
    return shifted - shifted / span * span + low


def _refused(g: Builder) -> int:
    applies(g.refused_type)
    assert g.refused_type
    return g.refused_type


def _computed_in(g: Builder, choices: tuple[int, ...], rank: int) -> Outputs:
    node = g.node
    old = _refused(g)
    applies(rank < len(choices) and schemas.is_standard(node) and not node.bodies and not schemas.is_random(node))
    applies(node.op not in _TYPED and (node.op not in _QUANTIZED or old in dtypes.FLOATS))
    new = choices[rank]
    schema = g.operands.schema
    assert schema
    # Products of whole numbers are worth a loss of range; a quotient or a wrapped sum would simply be wrong.
    is_product = node.op in ("MatMul", "Gemm") and dtypes.bits(old) >= 32
    applies(old in dtypes.FLOATS or new in dtypes.INTEGERS or node.op not in _INTEGER_MEANING or is_product)
    operands = g.inputs
    if node.op == "Clip" and old in dtypes.HALVES:
        x, low, high = [*operands, None, None][:3]
        assert x
        operands = [x, *clip_bounds(g, x, low, high)]  # The default bounds depend on the type.
    # Indices stay integers where the data, of the same type, become floats.
    taken = [schema.input(index).dtypes for index in range(len(operands))]
    fixed = [len(each) == 1 or (new in dtypes.FLOATS and each == {INT32, INT64}) for each in taken]
    chosen = [bool(value and value.fact.dtype == old and not fixed[i]) for i, value in enumerate(operands)]
    applies(any(chosen) and all(new in schema.input(i).dtypes for i, is_chosen in enumerate(chosen) if is_chosen))
    inputs = [
        _converted(g, value, new) if value and is_chosen else value
        for value, is_chosen in zip(operands, chosen, strict=True)
    ]
    results: list[Value | None] = []
    for name, value in zip(node.outputs, g.multi(node.op, len(node.outputs), *inputs, **node.attrs), strict=True):
        wanted = g.facts[name].dtype or value.dtype
        if (
            node.op in WRAPPING_OPS
            and wanted == old in dtypes.INTEGERS
            and new in dtypes.INTEGERS
            and dtypes.bits(old) < 32
        ):
            value = wrapped_like(g, value, old)
        results.append(value.cast(wanted) if name else None)
    return results


def _converted(g: Builder, value: Value, dtype: int) -> Value:
    if value.known is not None and (value.dtype, dtype) == (INT64, INT32):  # "To the end" must stay large.
        return g.const(np.clip(value.known, -(1 << 31), (1 << 31) - 1), INT32)
    return value.cast(dtype)


def _register(rank: int, widening_cases: Sequence[Case] = (), narrowing_cases: Sequence[Case] = ()) -> None:
    """Each choice of type is a rule of its own, so that the driver goes on to the next if the target lacks one."""

    @lower("*", *widening_cases, ignores="*", stage=Stage.WIDENING, priority=20 - 10 * rank)
    def cast_around(g: Builder) -> Outputs:
        """Compute in a wider type that holds every value, and cast back."""
        return _computed_in(g, _EXACT.get(_refused(g), ()), rank)

    @lower(
        "*",
        *narrowing_cases,
        ignores="*",
        stage=Stage.NARROWING,
        priority=30 - 10 * rank,
        labels=[Label.FEWER_DIGITS],
        conditions=[Condition.INTEGERS_BELOW_2_24, Condition.INTEGERS_BELOW_2_31],
    )
    def narrow_around(g: Builder) -> Outputs:
        """Compute in a narrower type where the target has no other, unless the integers outgrow it."""
        old = _refused(g)
        results = _computed_in(g, _LOSSY.get(old, ()), rank)
        new = _LOSSY[old][rank]
        if old == DOUBLE:
            g.narrows_to(new)
            g.warn(f"float64 is computed in float32 at {g.node.op} {g.node.label!r}. Check it with --input-data.")
            return results
        bound = Condition.INTEGERS_BELOW_2_31 if new == INT32 else Condition.INTEGERS_BELOW_2_24
        g.exact_for(bound)
        return results


_register(
    0,
    [Case(I8(2, 3), I8(2, 3), op="Mul", opset=14), Case(F16(2, 3), op="Celu", opset=28)],
    [Case(F64(1, 2, 4, 4), weights(3, 2, 2, 2, dtype="float64"), op="Conv", opset=17)],
)
_register(1)
_register(2)


@lower(
    "Add Gather Mul Sub",
    Case(I32(2, 3), I32(3)),
    Case(I32(4, 3), I32(2, low=0, high=3), op="Gather"),
    stage=Stage.NARROWING,
    ignores="*",
    conditions=[Condition.INTEGERS_BELOW_2_24],
)
def integers_in_floats(g: Builder, x: Value, inputs: list[Value]) -> Value:
    """Compute wide integers in float32, where the target has no other type."""
    applies(x.dtype in dtypes.INTEGERS and dtypes.bits(x.dtype) > 16)
    g.exact_for(Condition.INTEGERS_BELOW_2_24)
    second = inputs[1] if g.node.op == "Gather" else inputs[1].cast(FLOAT)
    return g.op(g.node.op, x.cast(FLOAT), second, **g.node.attrs).cast(x.dtype)
