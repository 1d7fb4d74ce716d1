"""What the check knows of operators: which values they take, and which inputs could make a rewrite go wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.operands import Operands
from onnxfix._graph.shapes import listed


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# They read the sizes of their input, and none of its values.
SHAPE_READERS = _named("Shape Size")
# Each element of the result is an element of the first input.
REARRANGE = _named(
    """Compress DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape ReverseSequence Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"""
)
# They copy values without looking at them.
COPY = REARRANGE | _named("Concat ConcatFromSequence Constant Pad SequenceAt SequenceConstruct SplitToSequence")
COMPARISONS = _named("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
ELEMENTWISE = COMPARISONS | _named(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike
    Ceil Celu Clip Cos Cosh Div Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Log Log1p Max Mean
    Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
)
# They do the same along an axis whatever its length, and take no operand that could hold one.
ANY_LENGTH = ELEMENTWISE | _named(
    """ArgMax ArgMin BatchNormalization Conv Gemm InstanceNormalization LayerNormalization LogSoftmax MatMul
    RMSNormalization ReduceMax ReduceMean ReduceMin ReduceSum Softmax Squeeze Transpose Unsqueeze"""
)
# They pick by order. ONNX does not say where NaN stands in it, and onnxruntime's answer depends on its position.
PICK_BY_ORDER = _named(
    """ArgMax ArgMin GlobalMaxPool Hardmax MaxPool MaxRoiPool NonMaxSuppression ReduceMax ReduceMin TopK Unique"""
)
# Their results are positions or truth values, which are valid whatever the input was.
FIND = SHAPE_READERS | COMPARISONS | _named("ArgMax ArgMin NonMaxSuppression NonZero TopK")
# The smallest change of an input can change the result outright.
STEPS = (
    COMPARISONS
    | PICK_BY_ORDER - _named("GlobalMaxPool ReduceMax ReduceMin")
    | _named("Cast CastLike Ceil DynamicQuantizeLinear Floor Mod NonZero QuantizeLinear Round Shrink Sign")
    | _named("ThresholdedRelu")
)
# Near 0 they are computed as a difference from a number near 1, so their error does not shrink with their input.
ABSOLUTELY_PRECISE = _named(
    "Acos Celu Cos Cosh Elu Erf Exp GRU LSTM Log LogSoftmax RNN ReduceLogSumExp Selu Sigmoid Softplus Tanh"
)
# They exist in order to be precise near 0.
PRECISE_NEAR_ZERO = _named("Expm1 Log1p")
SUMS_OF_PRODUCTS = _named("Conv ConvTranspose DFT Einsum FusedConv FusedGemm FusedMatMul Gemm MatMul STFT")
PRODUCTS = SUMS_OF_PRODUCTS | _named("CumProd Pow ReduceL2 ReduceProd ReduceSumSquare")
# onnxruntime's kernels clip inside these, which turns NaN and infinity into numbers.
RECURRENT = _named("GRU LSTM RNN")
# onnxruntime kills the process on some of their empty inputs.
_FATAL_IF_EMPTY = RECURRENT | _named("Einsum InstanceNormalization")
# onnxruntime tests whether their inputs' sizes fit together. Other kernels may read past the end of one.
TEST_THEIR_SIZES = ELEMENTWISE | COPY | _named("Gemm GridSample MatMul Range Resize ScatterElements")
# They give the largest finite number where their neighbours give infinity.
SATURATE = _named("Clip MaxPool")
_SCATTERS = _named("Scatter ScatterElements ScatterND MaxUnpool")
SIZED_BY_VALUES = _named("Compress NonMaxSuppression NonZero Unique")

# Operands that are no indices or sizes by their type, but decide a shape or must be positive.
_SETTING_NAMES = _named(
    """a_scale b_scale delta depth indices input_var iou_threshold limit ratio roi rois scales start var w_scale x_scale
    y_scale"""
)
_INDEX_TYPES = frozenset({dtypes.INT32, dtypes.INT64})


def is_setting(node: Node, index: int, dtype: int) -> bool:
    """Whether an input steers the node, as a size, an index or a scale does, so that most values are invalid there."""
    schema = schemas.of(node)
    if schema is None or not schema.inputs or node.bodies:
        return dtype in _INDEX_TYPES
    if node.op == "OneHot" and index == 0:  # Every index has a meaning.
        return False
    if node.op in ("Pow", "BitShift") and index == 1:
        return dtype in dtypes.INTEGERS
    formal = schema.input(index)
    return formal.name in _SETTING_NAMES or bool(formal.dtypes and formal.dtypes <= _INDEX_TYPES)


def is_undefined_on_nan(node: Node, index: int) -> bool:
    if node.op == "Clip":
        return index > 0
    return node.op in PICK_BY_ORDER or "Quant" in node.op or node.attrs.get("reduction") in ("max", "min")


def is_undefined_if_empty(node: Node, facts: Mapping[str, Fact]) -> bool:
    if node.op == "Reshape" and node.attrs.get("allowzero"):
        # ONNX forbids a size of 0 beside a -1.
        return -1 in (listed(Operands(node, facts), "shape") or ())
    return node.op in _FATAL_IF_EMPTY


def takes_shapes(node: Node, shapes: Sequence[Sequence[int] | None]) -> bool:
    """False for shapes of inputs that ONNX rules out and a kernel takes all the same. None is an unknown shape."""
    if node.op == "ScatterElements":
        return None in shapes[1:] or shapes[1] == shapes[2]
    return not shapes or shapes[0] is None or _fits_window(node, shapes[0])


def _fits_window(node: Node, shape: Sequence[int]) -> bool:
    """False for a pooling whose window is larger than its padded input, where the opsets disagree."""
    kernel = node.attrs.get("kernel_shape")
    if not node.op.endswith("Pool") or not kernel or node.attrs.get("auto_pad", "").startswith("SAME"):
        return True
    pads = node.attrs.get("pads") or (0,) * 2 * len(kernel)
    dilations = node.attrs.get("dilations") or (1,) * len(kernel)
    return all(
        size > 0 and size + pads[axis] + pads[axis + len(kernel)] > (kernel[axis] - 1) * dilations[axis]
        for axis, size in enumerate(shape[2:])
    )


def needs_distinct_indices(node: Node) -> bool:
    """ONNX does not say which of two updates of one place wins."""
    return node.op in _SCATTERS and node.attrs.get("reduction", "none") == "none"


def may_sum(node: Node) -> bool:
    """Whether the node may add or multiply many elements, so that large integers overflow."""
    if node.op in _SCATTERS:
        return node.attrs.get("reduction") in ("add", "mul")
    return node.op not in ELEMENTWISE and node.op not in COPY and node.op not in PICK_BY_ORDER


def is_step(node: Node) -> bool:
    return node.op in STEPS or (node.op == "GridSample" and node.attrs.get("mode") == "nearest")


def is_quantized(node: Node) -> bool:
    """Integers in and out, with a rounding in between that ONNX leaves to the runtime."""
    return node.op.startswith("QLinear") or node.op == "QGemm"
