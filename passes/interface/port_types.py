"""Give another element type to inputs and outputs whose own the target computes with, but cannot bind."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from onnxfix._toolkit.graph import Graph, Model, Namer, Node, Port, dtypes, rename_node
from onnxfix._toolkit.passes import Context, Interface
from onnxfix._toolkit.precision import WHOLE
from onnxfix._toolkit.rules import Condition

# For each type that a target may lack, the one that usually stands in for it.
CARRIERS = {
    dtypes.UINT8: dtypes.INT32,
    dtypes.INT8: dtypes.INT32,
    dtypes.INT16: dtypes.INT32,
    dtypes.UINT16: dtypes.INT32,
    dtypes.UINT32: dtypes.INT64,
    dtypes.INT64: dtypes.INT32,
    dtypes.DOUBLE: dtypes.FLOAT,
    dtypes.BFLOAT16: dtypes.FLOAT,
    dtypes.FLOAT16: dtypes.FLOAT,
}
# float32 holds every integer of this many bits.
_BITS_IN_A_FLOAT = 16


@dataclass
class Retyped:
    """A graph whose inputs or outputs got other element types."""

    graph: Graph
    # The new type for each old one.
    changes: dict[int, int] = field(default_factory=dict)
    # The results of the nodes next to those inputs and outputs.
    tensors: set[str] = field(default_factory=set)
    conditions: dict[str, frozenset[Condition]] = field(default_factory=dict)


def with_port_types(model: Model, context: Context, narrowed: Mapping[str, int]) -> Retyped:
    """`narrowed` has the inputs that the target binds, but holds in the narrower type."""
    graph = model.graph
    target = context.target
    if not context.allows(Interface.RETYPE):
        return Retyped(graph)
    computed = {name for node in graph.nodes for name in node.outputs}
    own_inputs = (port for port in graph.inputs if port.name not in graph.output_names)
    own_outputs = (port for port in graph.outputs if port.name in computed)
    inputs = _substitutes(own_inputs, target.absent_input_types, target.absent_types)
    inputs = {name: to for name, to in narrowed.items() if name not in graph.output_names} | inputs
    outputs = _substitutes(own_outputs, target.absent_output_types, target.absent_types)
    if not inputs and not outputs:
        return Retyped(graph)
    old_types = {port.name: port.fact.dtype for port in (*graph.inputs, *graph.outputs)}
    namer = Namer.for_tensors(graph)
    cast_inputs = [name for name in inputs if not _serves_as_indices(name, inputs[name], graph)]
    inner = {name: namer.fresh(f"{name}/~uncast") for name in (*cast_inputs, *outputs)}
    first = [Node("Cast", (name,), (inner[name],), {"to": old_types[name]}, model.opset) for name in cast_inputs]
    first = [node.with_marks([WHOLE]) if _is_held_as_floats(node, inputs) else node for node in first]
    last = [Node("Cast", (inner[name],), (name,), {"to": to}, model.opset) for name, to in outputs.items()]
    nodes = (*first, *(rename_node(node, inner) for node in graph.nodes), *last)
    new_types = inputs | outputs
    retyped = Retyped(
        replace(
            graph, nodes=nodes, inputs=_retyped(graph.inputs, new_types), outputs=_retyped(graph.outputs, new_types)
        ),
        {old_types[name]: to for name, to in new_types.items()},
    )
    for node in graph.all_nodes():
        touched = [name for name in (*node.inputs, *node.outputs) if name in inner]
        if touched:
            retyped.tensors.update(node.outputs)
        if any(old_types[name] == dtypes.INT64 for name in touched):
            retyped.conditions[node.result] = frozenset({Condition.INTEGERS_BELOW_2_31})
        if any(narrowed.get(name) == dtypes.FLOAT and old_types[name] in dtypes.INTEGERS for name in touched):
            retyped.conditions[node.result] = frozenset({Condition.INTEGERS_BELOW_2_24})
    return retyped


def _is_held_as_floats(cast: Node, inputs: Mapping[str, int]) -> bool:
    return inputs[cast.inputs[0]] == dtypes.FLOAT and cast.attrs["to"] in dtypes.INTEGERS


def _substitutes(ports: Iterable[Port], refused: Collection[int], absent: Collection[int]) -> dict[str, int]:
    found = {}
    for port in ports:
        dtype = port.fact.dtype
        if dtype not in refused or dtype in absent:
            continue
        choices = [dtypes.INT32 if dtype == dtypes.BOOL else CARRIERS.get(dtype)]
        if choices[0] and dtypes.bits(dtype) <= _BITS_IN_A_FLOAT:
            choices.append(dtypes.FLOAT)
        taken = [choice for choice in choices if choice and choice not in refused and choice not in absent]
        if taken:
            found[port.name] = taken[0]
    return found


def _serves_as_indices(name: str, new_type: int, graph: Graph) -> bool:
    """Gather takes int32 as it takes int64, so it needs no Cast."""
    other_uses = (node.inputs[:1] if node.kind == "Gather" else node.inputs for node in graph.all_nodes())
    is_handed_on = any(name in inner.output_names for inner in graph.graphs())
    return new_type == dtypes.INT32 and not is_handed_on and not any(name in inputs for inputs in other_uses)


def _retyped(ports: Iterable[Port], types: Mapping[str, int]) -> tuple[Port, ...]:
    return tuple(
        replace(port, fact=port.fact.with_dtype(types[port.name])) if port.name in types else port for port in ports
    )
