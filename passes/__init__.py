"""The built-in rewrites. Private: users name passes and rules with strings."""

from onnxfix._toolkit.passes import Alias, Edit, Interface, Library, Pass, When, import_all

from . import element_types, legalize
from .cleanup.fold import fold_after_lowering, fold_constants
from .cleanup.functions import inline_functions
from .cleanup.no_ops import remove_dead_code, remove_identities
from .cleanup.omitted_inputs import drop_omitted_inputs
from .cleanup.simplify import simplify
from .edits import cut, fix_sizes, fix_values, free_batch
from .float16 import NEAR_TIES, prepare_for_float16
from .interface.class_scores import unzip_class_scores
from .interface.finishing import finish
from .interface.names import stabilize_names
from .interface.outputs import remove_outputs
from .lower.control.sequence_loops import remove_sequence_loops
from .placement.lowering import keep_on_accelerator
from .quantized import change_signedness, compute_in_floats, compute_lstm_in_floats, restate_as_blocked, restate_as_qdq
from .repair import repair
from .sizes.data_dependent import fix_selected_sizes
from .sizes.importers import restate_sizes
from .sizes.padding import keep_padding
from .sizes.ranks import fix_ranks
from .sizes.shape_tensors import restate_size_arithmetic

__all__ = ["LIBRARY"]

import_all(f"{__name__}.lower")
import_all(f"{__name__}.opset")

# Sizes come before the cut, so that they reach its ends and the rest. The cut may remove what stands in their way.
_EDITS = (
    Edit("dynamic-batch", free_batch, may_wait=True),
    Edit("fix-shape", fix_sizes, may_wait=True),
    Edit("fix-value", fix_values, may_wait=True),
    Edit("cut", cut),
)

_PIPELINE = (
    Pass("inline-functions", inline_functions),
    Pass("omitted-inputs", drop_omitted_inputs),
    Pass("fold", fold_constants, avoids_failures=True),
    Pass("identity", remove_identities),
    Pass("dead-code", remove_dead_code),
    Pass("simplify", simplify, when=When.ON_REQUEST, asked_by=lambda options: options.simplify, foreign=True),
    Pass(
        "outputs",
        remove_outputs,
        Interface.REMOVE_OUTPUTS,
        asked_by=lambda options: bool(options.drop_output or options.drop_int_outputs),
    ),
    Pass("class-scores", unzip_class_scores, Interface.RETYPE | Interface.RESIZE),
    Pass("sequence-loops", remove_sequence_loops, avoids_failures=True),
    Pass("fixed-ranks", fix_ranks, avoids_failures=True),
    Pass("fixed-sizes", fix_selected_sizes, avoids_failures=True),
    Pass("keep-padding", keep_padding, avoids_failures=True),
    Pass("qdq", restate_as_qdq, avoids_failures=True),
    Pass("signedness", change_signedness, avoids_failures=True),
    Pass("blocked-weights", restate_as_blocked, avoids_failures=True),
    Pass("quantized-to-float", compute_in_floats, asked_by=lambda options: options.dequantize, avoids_failures=True),
    Pass("quantized-lstm", compute_lstm_in_floats, asked_by=lambda options: options.dequantize),
    Pass(
        legalize.LOWER,
        legalize.legalize_for_target,
        Interface.RETYPE,
        aliases=(
            Alias(
                element_types.NAME,
                "Carry a type that the target lacks, such as uint8, in a wider one. It runs together with lower.",
            ),
            Alias(
                legalize.OPSET,
                "Convert to the opset that --opset or the target asks for. It runs together with lower.",
                asked_by=lambda options: options.opset is not None,
            ),
        ),
        runs_rules=True,
        avoids_failures=True,
    ),
    Pass("placement", keep_on_accelerator, Interface.RETYPE, avoids_failures=True),
    Pass("tidy", fold_after_lowering, avoids_failures=True),
    Pass(
        "float16",
        prepare_for_float16,
        asked_by=lambda options: options.fp16 or options.to_fp16,
        aliases=(
            Alias(
                NEAR_TIES,
                "For a target that computes only in float16: refuse a decision, such as a TopK, that rounding often "
                "tips. It runs together with float16.",
            ),
        ),
    ),
    Pass("size-arithmetic", restate_size_arithmetic),
    Pass("import-sizes", restate_sizes),
    Pass("names", stabilize_names, Interface.RENAME, asked_by=lambda options: bool(options.rename)),
    Pass("layout", finish, Interface.RENAME | Interface.RESIZE, When.ALWAYS),
)

LIBRARY = Library(repair, "repair", _EDITS, _PIPELINE)
