"""Asking which values a target gets wrong, and marking the nodes that avoid them."""

from onnxfix._graph.input_uses import Reliance, reliance_on
from onnxfix._graph.op_classes import QUANTIZED_WEIGHTS
from onnxfix._graph.value_ranges import Declared, ValueRanges
from onnxfix._targets.precision import CORRECTED, PrecisionSurvey
from onnxfix._targets.predicates.values import GUARDED, WHOLE

__all__ = [
    "CORRECTED",
    "GUARDED",
    "QUANTIZED_WEIGHTS",
    "WHOLE",
    "Declared",
    "PrecisionSurvey",
    "Reliance",
    "ValueRanges",
    "reliance_on",
]
