"""Operators that no rule spells with others, and why. A test holds every newer operator to a rule or to this list."""

from onnxfix._toolkit.rules import refuse

from .contrib.fused import MS
from .ml.scores import ML

refuse(
    "NonMaxSuppression NonZero",
    "the size of its result depends on the data, so it can go only where that result is used for a masked update, "
    "reduced, or padded to a fixed count: otherwise do this step outside the model",
)
refuse(
    "Unique",
    "the size of its result depends on the data, which no other operator can express: do this step outside the model",
)
refuse(
    "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
    "no numeric operator can do this: do this step outside the model",
)
refuse(
    "Optional SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence",
    "a sequence or optional can be removed only if each use of it has fixed positions",
)
refuse("BitCast DequantizePacked", "it reads the bits of a value as another type, which no other operator can")
refuse(
    f"ConvInteger {MS}DynamicQuantizeLSTM {MS}GatherBlockQuantized {MS}MatMulBnb4 {MS}MatMulNBits {MS}QMoE",
    "only floats can stand in for it, which are slower or larger: pass --dequantize to allow that",
)
refuse("DynamicQuantizeLinear", "pass --dequantize to compute it, and what reads it, in floats")
refuse(
    f"{MS}PagedAttention {MS}SparseAttention {MS}VarlenCausalConvWithState",
    "it keeps its state in blocks that onnxruntime-genai manages: build the model with a plain cache",
)
refuse(
    f"{MS}BeamSearch {MS}GreedySearch {MS}Sampling {MS}WhisperBeamSearch",
    "it is the whole loop of text generation: export the decoder alone, and call it for each token",
)
refuse("Erf", "other operators can only approximate it")
refuse("Scatter", "it is ScatterElements under its older name")
refuse("Acosh Asinh Atanh Det MelWeightMatrix", "onnxfix has no rewrite for it")
refuse(
    f"{ML}CastMap {ML}CategoryMapper {ML}DictVectorizer",
    "no numeric operator reads strings or dictionaries: encode them outside the model, and begin it with --start-at",
)
refuse(f"{ML}ZipMap", "only a matrix can stand in for its dictionaries, which changes the model's outputs")
