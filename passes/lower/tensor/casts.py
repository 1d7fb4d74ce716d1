"""Cast and CastLike."""

from __future__ import annotations

from onnxfix._toolkit.cases import BOOL, F32, I32, I64, U8, Case
from onnxfix._toolkit.graph import FLOAT, dtypes
from onnxfix._toolkit.rules import Builder, Value, applies, lower

from ...idioms import truncated
from ..equivalents.retyping import wrapped_like


@lower("CastLike", Case(F32(2, 3), BOOL(1)), ignores="*")
def cast_like(g: Builder, x: Value, target_type: Value) -> Value:
    """Cast to the type that the other operand has."""
    return x if x.dtype == target_type.dtype else g.Cast(x, to=target_type.dtype, **g.node.attrs)


@lower("Cast", Case(F32(2, 3), to=dtypes.FLOAT), ignores="*", priority=50)
def needless_cast(g: Builder, x: Value, to: int) -> Value:
    """Leave out a Cast to the type that its input has."""
    applies(x.dtype == to)
    return x


@lower("Cast", Case(I64(2, 3, low=0), to=dtypes.UINT8), ignores="*", priority=40)
def cast_through_float(g: Builder, x: Value, to: int) -> Value:
    """Cast uint8 by way of float32, its only partner in TensorRT 8.5."""
    applies(dtypes.UINT8 in (x.dtype, to) and not {x.dtype, to} & dtypes.FLOATS)
    applies(dtypes.STRING not in (x.dtype, to))
    if to == dtypes.UINT8 and x.dtype != dtypes.BOOL:
        x = g.Mod(x, 256)
    return x.cast(dtypes.FLOAT).cast(to)


@lower("Cast", Case(BOOL(2, 3), to=dtypes.INT64), Case(U8(2, 3), to=dtypes.FLOAT), ignores="*", priority=35)
def cast_through_int32(g: Builder, x: Value, to: int) -> Value:
    """Widen bytes or truth values by way of int32."""
    applies(x.dtype in (dtypes.BOOL, dtypes.INT8, dtypes.UINT8) and to in (FLOAT, dtypes.INT64))
    return g.Cast(g.Cast(x, to=dtypes.INT32), to=to)


@lower(
    "Cast", Case(F32(2, 3), to=dtypes.BOOL), Case(I32(2, 3, low=-2, high=2), to=dtypes.BOOL), ignores="*", priority=30
)
def cast_by_comparison(g: Builder, x: Value, to: int) -> Value:
    """True is whatever does not equal zero."""
    applies(to == dtypes.BOOL and x.dtype in dtypes.FLOATS | dtypes.INTEGERS)
    return ~g.Equal(x, 0)


@lower("Cast", Case(F32(2, 3), to=dtypes.INT32), ignores="*", priority=20)
def cast_after_truncating(g: Builder, x: Value, to: int) -> Value:
    """Cut the fraction off with Floor first, for a runtime whose Cast leaves it."""
    applies(to in dtypes.INTEGERS and x.dtype in dtypes.FLOATS)
    return g.kept(x=truncated(g, x)).first


@lower("Cast", Case(I32(2, 3, low=-300, high=300), to=dtypes.INT8), ignores="*", priority=10)
def cast_after_wrapping(g: Builder, x: Value, to: int) -> Value:
    """Bring integers into the range of a small type first, for a runtime whose Cast does not wrap around."""
    applies(x.dtype in dtypes.INTEGERS and to in dtypes.INTEGERS and dtypes.bits(to) <= 16)
    wide = x.cast(dtypes.INT32 if dtypes.bits(x.dtype) <= 16 else x.dtype)
    applies(wide.dtype in dtypes.SIGNED)
    return wrapped_like(g, wide, to).cast(FLOAT).cast(to)
