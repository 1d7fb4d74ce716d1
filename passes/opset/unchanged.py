"""The versions at which an operator kept its meaning, each read against the version before it."""

from onnxfix._toolkit.rules import unchanged

_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
_CARRY_ANY_TYPE = (
    "Constant ConstantOfShape Flatten Identity If Loop Pad Reshape Scan Shape Size Squeeze Transpose Unsqueeze"
)

unchanged(8, "MaxPool")
unchanged(9, "BatchNormalization Cast Constant Flatten Gemm Greater Less MatMul PRelu Upsample")
unchanged(10, "AveragePool Dropout TopK")
unchanged(
    11, "AveragePool Constant Conv ConvTranspose DepthToSpace Equal LpPool MaxPool MaxUnpool NonMaxSuppression Pad"
)
unchanged(12, "ArgMax ArgMin Constant GatherND Max MaxPool Min Pow ReduceMax ReduceMin")
unchanged(
    13,
    f"""{_REDUCTIONS} Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace Div Dropout Equal Erf Exp Expand
    Flatten Floor Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN Less Log Loop MatMul Max Mean
    MeanVarianceNormalization Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow Reciprocal Relu Reshape
    ScatterElements ScatterND Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Split Sqrt Squeeze Sub
    Sum Tanh Tile Transpose Unsqueeze""",
)
unchanged(14, "Add BatchNormalization CumSum Div GRU Identity LSTM Mul RNN Relu Sub")
unchanged(15, "BatchNormalization Pow")
unchanged(16, "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where")
unchanged(18, "OptionalGetElement OptionalHasElement Pad")
unchanged(19, "Constant DequantizeLinear Equal Identity If Loop Reshape Scan Shape Size")
unchanged(20, "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin")
unchanged(21, f"{_CARRY_ANY_TYPE} Cast CastLike DequantizeLinear QLinearMatMul")
unchanged(
    22,
    """Acos Acosh Asin Asinh Atan Atanh Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det Dropout Elu EyeLike GRU
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LSTM
    LpNormalization LpPool MaxRoiPool MaxUnpool Mish Multinomial NegativeLogLikelihoodLoss RNN RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike RoiAlign Round Selu Sin Sinh Softplus Softsign Tan
    ThresholdedRelu""",
)
unchanged(23, f"{_CARRY_ANY_TYPE} Cast CastLike QuantizeLinear")
unchanged(24, f"{_CARRY_ANY_TYPE} DequantizeLinear QuantizeLinear SplitToSequence TopK")
unchanged(25, f"{_CARRY_ANY_TYPE} Attention Cast CastLike DequantizeLinear QuantizeLinear")
unchanged(27, "Range")
unchanged(
    28,
    """Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional OptionalGetElement OptionalHasElement
    QuantizeLinear ReduceLogSum ReduceLogSumExp ReverseSequence SpaceToDepth Unique""",
)
unchanged(29, "CausalConvWithState GatherND HammingWindow LinearAttention")
