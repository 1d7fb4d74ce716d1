"""Asking what a target objects to."""

from onnxfix._targets import catalogue
from onnxfix._targets.importers import import_faults, is_raw_source, needed_at_import
from onnxfix._targets.objections import (
    QUANTIZERS,
    Problem,
    cautions,
    fitted_domains,
    is_allowed,
    misleading_size_names,
    needed_ir_version,
    node_objections,
    problems,
)
from onnxfix._targets.placement import fallbacks, partitions, without_cpu
from onnxfix._targets.predicates.tensorrt import activations_by_direction
from onnxfix._targets.predicates.values import LARGEST_EXPONENT, RAISED, bytes_behind
from onnxfix._targets.shape_tensors import size_faults, takes_operator, tensor_fault
from onnxfix._targets.target import Target
from onnxfix._targets.use import Use
from onnxfix._targets.wiring import constant_uses, shared_constants, unread_inputs

__all__ = [
    "LARGEST_EXPONENT", "QUANTIZERS", "RAISED", "Problem", "Target", "Use", "activations_by_direction", "bytes_behind",
    "catalogue", "cautions", "constant_uses", "fallbacks", "fitted_domains", "import_faults", "is_allowed",
    "is_raw_source", "misleading_size_names", "needed_at_import", "needed_ir_version", "node_objections", "partitions",
    "problems", "shared_constants", "size_faults", "takes_operator", "tensor_fault", "unread_inputs", "without_cpu",
]  # fmt: skip
