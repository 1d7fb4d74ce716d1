"""Constants that only repeat a smaller one. Rules and folding make them, and the runtime can do that as it loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import (
    BROADCASTING,
    Array,
    Graph,
    Model,
    Namer,
    Node,
    Tensor,
    dtypes,
    facts_of,
    map_graphs,
    operators,
)
from onnxfix._toolkit.passes import Context, Outcome, counted
from onnxfix._toolkit.targets import fallbacks

_FIRST_OPSET_WITH_EXPAND = 8
# A smaller saving is not worth a node.
_LEAST_SAVED_BYTES = 1 << 15
# They read all their operands as data. A product or a quantizer may be slower unless it sees a stored constant.
_READERS = BROADCASTING | operators("Concat Gather GatherElements ScatterElements ScatterND")

# By the name of a constant: the part of it that the rest repeats.
_Cores = Mapping[str, Array]


def leave_broadcasts_to_runtime(model: Model, context: Context) -> Outcome | None:
    """Store each such constant once, for its readers or else an Expand to broadcast. The user's own stay."""
    cores = dict(_cores(model, context))
    implied = {name: core for name, core in cores.items() if _is_implied(model, name, cores)}
    result, done = _as_far_as_taken(model, implied, _shrunk, context)
    if model.opset >= _FIRST_OPSET_WITH_EXPAND:
        rest = {name: core for name, core in cores.items() if name not in done}
        result, expanded = _as_far_as_taken(result, rest, _expanding, context)
        done |= expanded
    return Outcome(result, f"left {counted(len(done), 'broadcast')} to the runtime") if done else None


def _as_far_as_taken(
    model: Model, cores: _Cores, change: Callable[[Model, _Cores], Model], context: Context
) -> tuple[Model, set[str]]:
    """The model with the change for each constant at which the target takes it, and the names of those."""
    if not cores:
        return model, set()
    result = change(model, cores)
    objects = context.objector(result)
    on_cpu = {problem.tensor for problem in fallbacks(context.target, result)}
    touched = (node for node in result.graph.all_nodes() if any(name in cores for name in (*node.inputs, node.result)))
    refused = (node for node in touched if objects(node) or node.result in on_cpu)
    if names := {name for node in refused for name in (*node.inputs, node.result)}:
        return _as_far_as_taken(model, {name: cores[name] for name in cores if name not in names}, change, context)
    return result, set(cores)


def _cores(model: Model, context: Context) -> Iterator[tuple[str, Array]]:
    users = context.original.graph.all_constants()
    for name, tensor in model.graph.all_constants().items():
        if tensor.nbytes < _LEAST_SAVED_BYTES or tensor.dtype not in dtypes.PLAIN or name in users:
            continue
        index = model.graph.index
        if not index.is_output(name) and all(reader.kind in _READERS for reader in index.readers(name)):
            core = _core(tensor.array)
            if tensor.nbytes - core.nbytes >= _LEAST_SAVED_BYTES:
                yield name, core


def _core(array: Array) -> Array:
    """With a size of 1 along each axis that only repeats. Bits are compared, for the sake of NaN and -0."""
    bits = array.view(f"u{array.itemsize}")
    for axis in range(bits.ndim):
        first = bits.take([0], axis)
        if (bits == first).all():
            bits = first
    return bits.view(array.dtype)


def _is_implied(model: Model, name: str, cores: _Cores) -> bool:
    """Whether each reader has another operand of the whole shape."""
    facts = facts_of(model)
    return all(
        node.kind in BROADCASTING - {"PRelu"}
        and (shape := facts[node.result].shape) is not None
        and any(other not in cores and facts[other].shape == shape for other in node.inputs)
        for node in model.graph.index.readers(name)
    )


def _shrunk(model: Model, cores: _Cores) -> Model:
    def shrink(graph: Graph) -> Graph:
        return graph.with_nodes(list(graph.nodes), {n: Tensor(cores[n]) for n in graph.constants if n in cores})

    return model.with_graph(map_graphs(model.graph, shrink))


def _expanding(model: Model, cores: _Cores) -> Model:
    namer = Namer.for_tensors(model.graph)

    def expand(graph: Graph) -> Graph:
        constants = dict(graph.constants)
        nodes = []
        for name in filter(cores.__contains__, graph.constants):
            core = namer.fresh(f"{name}/~core")
            shape = namer.fresh(f"{name}/~shape")
            constants[core] = Tensor(cores[name])
            constants[shape] = Tensor(np.array(constants.pop(name).shape, np.int64))
            nodes.append(Node("Expand", (core, shape), (name,), {}, model.opset))
        return replace(graph, nodes=(*nodes, *graph.nodes), constants=constants) if nodes else graph

    return model.with_graph(map_graphs(model.graph, expand))
