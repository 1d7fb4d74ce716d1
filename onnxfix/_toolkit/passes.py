"""Writing a pass: its contract, the rewriter, errors and limits."""

from onnxfix._files.arrays import read_arrays
from onnxfix._files.save import exceeds_one_file
from onnxfix._graph.caveats import Caveats, Cost
from onnxfix._inputs.following import following_sizes, require_size_names
from onnxfix._pipeline.contract import Alias, Context, Evidence, Library, Outcome, Part, Pass, When
from onnxfix._pipeline.edit_contract import (
    BatchAxis,
    Batched,
    Edit,
    EditBlocked,
    EditContext,
    Edited,
    Excerpt,
    Narrower,
    Specialized,
)
from onnxfix._pipeline.interface import REMOVED_OUTPUT_PREFIX, Interface, SampleMap
from onnxfix._pipeline.option_kinds import DYNAMIC
from onnxfix._pipeline.options import Options
from onnxfix._pipeline.overridable import OVERRIDING_IR_VERSION, built_into
from onnxfix._rewrite.driver import Legalized, legalize, to_one_opset
from onnxfix._rewrite.editor import Editor
from onnxfix._rewrite.patch import CONVERSION, Goal, Patch
from onnxfix._rewrite.rewriter import Rewriter, Rewritten, richer_opsets, splice
from onnxfix._support.errors import InputError, UnsupportedError, VerificationError, brief, unknown_name
from onnxfix._support.limits import (
    FOLDED_GROWTH_BYTES,
    INLINED_NODES,
    RUN_SECONDS,
    SINGLE_FILE_BYTES,
    SUBGRAPH_DEPTH,
    UNROLLED_NODES,
    UNROLLED_STEPS,
)
from onnxfix._support.listing import import_all
from onnxfix._support.wording import counted, first_few, tally

__all__ = [
    "CONVERSION",
    "DYNAMIC",
    "FOLDED_GROWTH_BYTES",
    "INLINED_NODES",
    "OVERRIDING_IR_VERSION",
    "REMOVED_OUTPUT_PREFIX",
    "RUN_SECONDS",
    "SINGLE_FILE_BYTES",
    "SUBGRAPH_DEPTH",
    "UNROLLED_NODES",
    "UNROLLED_STEPS",
    "Alias",
    "BatchAxis",
    "Batched",
    "Caveats",
    "Context",
    "Cost",
    "Edit",
    "EditBlocked",
    "EditContext",
    "Edited",
    "Editor",
    "Evidence",
    "Excerpt",
    "Goal",
    "InputError",
    "Interface",
    "Legalized",
    "Library",
    "Narrower",
    "Options",
    "Outcome",
    "Part",
    "Pass",
    "Patch",
    "Rewriter",
    "Rewritten",
    "SampleMap",
    "Specialized",
    "UnsupportedError",
    "VerificationError",
    "When",
    "brief",
    "built_into",
    "counted",
    "exceeds_one_file",
    "first_few",
    "following_sizes",
    "import_all",
    "legalize",
    "read_arrays",
    "require_size_names",
    "richer_opsets",
    "splice",
    "tally",
    "to_one_opset",
    "unknown_name",
]  # fmt: skip
