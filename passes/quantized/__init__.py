"""Passes for quantized models. They run before the lowering, in this order."""

from .blocked import restate_as_blocked
from .floats import compute_in_floats
from .qdq import restate_as_qdq
from .recurrent import compute_lstm_in_floats
from .signedness import change_signedness

__all__ = ["change_signedness", "compute_in_floats", "compute_lstm_in_floats", "restate_as_blocked", "restate_as_qdq"]
