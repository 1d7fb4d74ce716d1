"""The run with float16's rounding. It stands apart so that other repairs need not import it."""

from onnxfix._float16.extremes import Extreme, Extremes, Stated
from onnxfix._float16.lockstep import Measurement, Simulator

__all__ = [
    "Extreme", "Extremes", "Measurement", "Simulator", "Stated",
]  # fmt: skip
