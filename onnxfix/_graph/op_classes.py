"""The classes of operators. Whoever needs a slightly different one writes it as one of these and its exceptions."""

from __future__ import annotations

from onnxfix._graph.ir import Node

# A class of operators, or their names with spaces between them.
Operators = str | frozenset[str]


def operators(names: Operators) -> frozenset[str]:
    return frozenset(names.split()) if isinstance(names, str) else names


# They read the sizes of their input, and none of its values.
SHAPE_READERS = operators("Shape Size")
CONTROL_FLOW = operators("If Loop Scan")
# They keep the elements of their first input in their order.
RESHAPES = operators("Flatten Identity Reshape Squeeze Unsqueeze")
# Each element of the result is an element of the first input.
REARRANGE = RESHAPES | operators(
    """Compress DepthToSpace Expand Gather GatherElements GatherND ReverseSequence Slice SpaceToDepth Split Tile
    Transpose"""
)
# Each element of the result is an element of some input, or a zero.
SELECT = REARRANGE | operators("Clip Concat Max MaxPool Min Pad ReduceMax ReduceMin Relu Where")
# They copy values without looking at them.
COPY = REARRANGE | operators("Concat ConcatFromSequence Constant Pad SequenceAt SequenceConstruct SplitToSequence")
ORDERINGS = operators("Equal Greater GreaterOrEqual Less LessOrEqual")
COMPARISONS = ORDERINGS | operators("IsInf IsNaN")
# Element by element, on one tensor.
UNARY = operators(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
# Element by element, on tensors that are broadcast to one shape.
BROADCASTING = ORDERINGS | operators(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
COMMUTATIVE = operators("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor")
ELEMENTWISE = UNARY | BROADCASTING | operators("CastLike Expm1 Identity Log1p")
REDUCTIONS = operators(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
# They take floats to whole numbers.
ROUNDING = operators("Ceil Floor Round")
QUANTIZING = operators("DynamicQuantizeLinear QuantizeLinear")
# They give positions by order. Among equal values, runtimes choose differently.
RANKING = operators("ArgMax ArgMin Hardmax NonMaxSuppression TopK")
# They do the same along an axis whatever its length, and take no operand that could hold one.
ANY_LENGTH = ELEMENTWISE | operators(
    """ArgMax ArgMin BatchNormalization Conv Gemm InstanceNormalization LayerNormalization LogSoftmax MatMul
    RMSNormalization ReduceMax ReduceMean ReduceMin ReduceSum Softmax Squeeze Transpose Unsqueeze"""
)
# They pick by order. ONNX does not say where NaN stands in it, and onnxruntime's answer depends on its position.
PICK_BY_ORDER = RANKING | operators("GlobalMaxPool MaxPool MaxRoiPool ReduceMax ReduceMin Unique")
# Their results are positions or truth values, which are valid whatever the input was.
FIND = SHAPE_READERS | COMPARISONS | operators("ArgMax ArgMin NonMaxSuppression NonZero TopK")
# They round nothing, and the smallest change of an input can change their result outright.
DECIDING = COMPARISONS | RANKING | ROUNDING | operators("NonZero Sign ThresholdedRelu Unique")
# So it can for these, in some of their forms or outputs.
STEPS = DECIDING | QUANTIZING | operators("Cast CastLike MaxPool MaxRoiPool Mod Shrink")
# Near 0 they are computed as a difference from a number near 1, so their error does not shrink with their input.
ABSOLUTELY_PRECISE = operators(
    "Acos Celu Cos Cosh Elu Erf Exp GRU LSTM Log LogSoftmax RNN ReduceLogSumExp Selu Sigmoid Softplus Tanh"
)
# They exist in order to be precise near 0.
PRECISE_NEAR_ZERO = operators("Expm1 Log1p")
SUMS_OF_PRODUCTS = operators("Conv ConvTranspose DFT Einsum FusedConv FusedGemm FusedMatMul Gemm MatMul STFT")
PRODUCTS = SUMS_OF_PRODUCTS | operators("CumProd Pow ReduceL2 ReduceProd ReduceSumSquare")
# onnxruntime's kernels clip inside these, which turns NaN and infinity into numbers.
RECURRENT = operators("GRU LSTM RNN")
# onnxruntime tests whether their inputs' sizes fit together. Other kernels may read past the end of one.
TEST_THEIR_SIZES = ELEMENTWISE | COPY | operators("Gemm GridSample MatMul Range Resize ScatterElements")
# They give the largest finite number where their neighbours give infinity.
SATURATE = operators("Clip MaxPool")
SCATTERS = operators("Scatter ScatterElements ScatterND MaxUnpool")
SIZED_BY_VALUES = operators("Compress NonMaxSuppression NonZero Unique")
# Products of quantized tensors, with the positions of each weight and of its zero point.
QUANTIZED_WEIGHTS = {
    "ConvInteger": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
    "com.microsoft.DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "com.microsoft.DynamicQuantizeMatMul": [(1, 3)],
    "com.microsoft.MatMulIntegerToFloat": [(1, 5)],
    "com.microsoft.QAttention": [(1, 7)],
    "com.microsoft.QGemm": [(3, 5)],
    "com.microsoft.QLinearConv": [(3, 5)],
}


def is_step(node: Node) -> bool:
    return node.op in STEPS or (node.op == "GridSample" and node.attrs.get("mode") == "nearest")


def is_quantized(node: Node) -> bool:
    """Integers in and out, with a rounding in between that ONNX leaves to the runtime."""
    return node.op.startswith("QLinear") or node.op == "QGemm"
