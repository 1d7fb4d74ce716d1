"""Running a model and comparing its outputs, and float16's ranges."""

from onnxfix._evaluate.compare import verify
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, RunFailed
from onnxfix._evaluate.tolerance import MASK_SHARE, Tolerance
from onnxfix._evaluate.verdict import FAILED, PASSED, Verdict, unchecked
from onnxfix._float16.operands import SINGLE_OR_HALF, halved, index_arithmetic, short_shape_tensors
from onnxfix._float16.ranges import LARGEST, SAFE, SMALLEST, SMALLEST_NORMAL, WHOLE_RTOL, Range, Ranges, vanishes
from onnxfix._support.isolation import Crashed, isolated, time_limit

__all__ = [
    "FAILED", "LARGEST", "MASK_SHARE", "PASSED", "SAFE", "SINGLE_OR_HALF", "SMALLEST", "SMALLEST_NORMAL", "WHOLE_RTOL",
    "CannotRun", "Crashed", "Evaluator", "Range", "Ranges", "RunFailed", "Tolerance", "Verdict", "guarded", "halved",
    "index_arithmetic", "isolated", "short_shape_tensors", "time_limit", "unchecked", "vanishes", "verify",
]  # fmt: skip
