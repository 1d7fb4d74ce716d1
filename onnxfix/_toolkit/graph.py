"""The graph, what is known about it, and the classes of operators."""

from onnxfix._graph import dtypes, schemas, symbolic
from onnxfix._graph.dtypes import (
    BFLOAT16,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    Array,
)
from onnxfix._graph.edits import (
    Namer,
    instantiate,
    map_graphs,
    map_nodes,
    prune,
    prune_orphans,
    read_names,
    rename,
    rename_clear,
    rename_node,
    without_trailing,
)
from onnxfix._graph.extract import between
from onnxfix._graph.facts import UNKNOWN, Fact, shapes_clash
from onnxfix._graph.foreign import with_original_details
from onnxfix._graph.functions import body_for
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.op_classes import (
    BROADCASTING,
    ORDERINGS,
    REARRANGE,
    REDUCTIONS,
    RESHAPES,
    ROUNDING,
    SELECT,
    SHAPE_READERS,
    SIZED_BY_VALUES,
    SUMS_OF_PRODUCTS,
    UNARY,
    Operators,
    operators,
)
from onnxfix._graph.operands import MOVED, Operands
from onnxfix._graph.reading import copy_without, read_model, standard_domain
from onnxfix._graph.shape_tensors import reads_data, size_operands
from onnxfix._graph.shapes import listed, zero_hazards
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim, Shape, declared_size
from onnxfix._graph.tensor import Tensor
from onnxfix._graph.values import elements
from onnxfix._graph.writing import write_model, write_node

__all__ = [
    "BFLOAT16",
    "BROADCASTING",
    "DOUBLE",
    "FLOAT",
    "FLOAT16",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "MOVED",
    "ORDERINGS",
    "REARRANGE",
    "REDUCTIONS",
    "RESHAPES",
    "ROUNDING",
    "SELECT",
    "SHAPE_READERS",
    "SIZED_BY_VALUES",
    "SUMS_OF_PRODUCTS", "UINT8",
    "UINT16",
    "UINT32",
    "UNARY",
    "UNKNOWN",
    "Array",
    "Dim",
    "Fact",
    "Facts",
    "Graph",
    "Model",
    "Namer",
    "Node",
    "Operands",
    "Operators",
    "Port",
    "Shape",
    "Size",
    "Tensor",
    "between",
    "body_for",
    "copy_without",
    "declared_size",
    "dtypes",
    "elements",
    "facts_of",
    "instantiate",
    "listed",
    "map_graphs",
    "map_nodes",
    "operators",
    "prune",
    "prune_orphans",
    "read_model",
    "read_names", "reads_data",
    "rename",
    "rename_clear",
    "rename_node",
    "schemas",
    "shapes_clash",
    "size_operands",
    "standard_domain",
    "symbolic",
    "with_original_details",
    "without_trailing",
    "write_model",
    "write_node",
    "zero_hazards",
]  # fmt: skip
