"""Run a user's onnx-graphsurgeon function as a pass, and put back what a round trip through graphsurgeon loses."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, helper, numpy_helper

from onnxfix._graph import dtypes
from onnxfix._graph.caveats import EVERY_NODE, Caveats, Condition
from onnxfix._graph.edits import map_graphs
from onnxfix._graph.facts import Fact
from onnxfix._graph.foreign import with_original_details
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Port
from onnxfix._graph.reading import read_model
from onnxfix._graph.tensor import Tensor
from onnxfix._graph.writing import write_model
from onnxfix._pipeline.contract import Context, Outcome, Pass, built_in
from onnxfix._pipeline.interface import Interface, SampleMap
from onnxfix._pipeline.option_kinds import names
from onnxfix._pipeline.options import UserPass
from onnxfix._support.errors import InputError, VerificationError, brief, unknown_name

_PLACEHOLDER = np.zeros(0, np.float32)


def as_pass(function: UserPass) -> Pass:
    # A functools.partial has no name of its own.
    named = getattr(function, "func", function)
    name = str(getattr(function, "__name__", None) or getattr(named, "__name__", repr(function)))
    conditions = _stated_conditions(function, name)

    def run(model: Model, context: Context) -> Outcome:
        try:
            edited = built_in().repair(_edited(model, function))[0]
        except _Raised as raised:
            raise InputError(f"The pass {name} raised {raised.__cause__!r}.") from raised.__cause__
        except InputError as error:
            raise VerificationError(f"The pass {name} leaves an invalid model. {error}") from None
        samples = SampleMap(renamed=_interface_renames(model.graph, edited.graph))
        gone = [output for output in model.graph.output_names if samples.name(output) not in edited.graph.output_names]
        if len(gone) == len(model.graph.outputs):
            raise VerificationError(
                f"The pass {name} keeps none of the outputs, so the model no longer computes what it did."
            )
        return Outcome(
            edited,
            f"your function: {_node_count(model):,} nodes before, {_node_count(edited):,} after",
            tuple(f"The pass {name} removed the output {output!r}." for output in gone),
            samples,
            Caveats(conditions={EVERY_NODE: conditions} if conditions else {}),
        )

    return Pass(name, run, ~Interface.ADD_INPUTS, foreign=True)


class _Raised(Exception):
    pass


def _node_count(model: Model) -> int:
    return sum(1 for _ in model.graph.all_nodes())


def _stated_conditions(function: UserPass, name: str) -> frozenset[Condition]:
    """A function may say which inputs it is exact for, as in `function.exact_for = ["finite"]`."""
    known = {condition.name.lower(): condition for condition in Condition}
    stated = names(getattr(function, "exact_for", None))
    for word in stated:
        if not isinstance(word, str) or word not in known:
            raise unknown_name(f"condition for {name}.exact_for called", word, known)
    return frozenset(known[word] for word in stated)


def _interface_renames(before: Graph, after: Graph) -> dict[str, str]:
    """A name that is gone, in whose place stands one that is new."""
    renamed = {}
    for old_names, new_names in ((before.input_names, after.input_names), (before.output_names, after.output_names)):
        if len(old_names) != len(new_names):
            continue
        for old, new in zip(old_names, new_names, strict=True):
            if old not in new_names and new not in old_names:
                renamed[old] = new
    return renamed


def _digestible(model: Model) -> Model:
    """Inferred shapes for the user to read, and nothing that graphsurgeon drops or chokes on."""
    facts = facts_of(model)

    def plain(port: Port) -> Port:
        return port if port.fact.dtype else Port(port.name, Fact(dtypes.FLOAT))

    def prepare(graph: Graph) -> Graph:
        written = (name for node in graph.nodes for name in node.outputs if name not in graph.output_names)
        nodes = (
            n.with_attrs(**{k: None for k, v in n.attrs.items() if isinstance(v, AttributeProto)}) for n in graph.nodes
        )
        hints = {name: Port(name, facts[name]) for name in written if name and facts[name].dtype}
        return Graph(
            tuple(nodes),
            tuple(map(plain, graph.inputs)),
            tuple(map(plain, graph.outputs)),
            graph.constants,
            hints,
            graph.header,
        )

    return replace(model, graph=map_graphs(model.graph, prepare), listed_weights=(), header=ModelProto())


def _edited(model: Model, function: UserPass) -> Model:
    import onnx_graphsurgeon as gs
    from onnx_graphsurgeon.ir.tensor import LazyValues

    class Lazy(LazyValues):  # type: ignore[misc]
        """A constant that is copied out of its file only if the function reads it."""

        def __init__(self, source: Tensor) -> None:
            self.source = source
            self.shape = list(source.shape)
            self.nbytes = source.nbytes
            self.dtype = LazyValues(source.header("")).dtype

        @property
        def tensor(self) -> Any:
            """Graphsurgeon's own exporter, which fold_constants calls, takes the proto without loading it."""
            return self.source.to_proto("")

        def load(self) -> Any:
            return np.array(self.source.array)

    originals = model.graph.all_constants()
    graph = gs.import_onnx(write_model(_digestible(model), lambda name, _: numpy_helper.from_array(_PLACEHOLDER, name)))
    for constant in _constants(graph, gs):
        if constant.name in originals:
            constant.values = Lazy(originals[constant.name])
    try:
        returned = function(graph)
    except Exception as error:
        raise _Raised from error
    graph = returned if isinstance(returned, gs.Graph) else graph
    tensors: dict[str, Tensor] = {}
    for constant in _constants(graph, gs):
        held = constant._values  # Reading .values would load every weight.
        tensor = held.source if isinstance(held, Lazy) else Tensor(np.array(constant.values))
        if tensors.setdefault(constant.name, tensor).key != tensor.key:
            raise InputError(f"Two different constants are called {constant.name!r}.")
        constant.values = _PLACEHOLDER
    domains = {
        "": model.opset,
        **model.domains,
        **{entry.domain: entry.version for entry in graph.import_domains or () if entry.domain},
    }
    try:
        imports = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        proto = gs.export_onnx(graph, do_type_check=False, opset_imports=imports, ir_version=model.ir_version)
    except Exception as error:
        raise InputError(f"graphsurgeon cannot export it: {brief(error)}") from error
    edited = read_model(proto)
    return with_original_details(edited.with_graph(_with_values(edited.graph, tensors, model.graph)), model)


def _constants(graph: Any, gs: Any) -> list[Any]:
    found = {id(tensor): tensor for tensor in graph.outputs}
    for node in graph.nodes:
        found.update((id(tensor), tensor) for tensor in node.inputs)
        for body in node.attrs.values():
            if isinstance(body, gs.Graph):
                found.update((id(tensor), tensor) for tensor in _constants(body, gs))
    return [tensor for tensor in found.values() if isinstance(tensor, gs.Constant)]


def _with_values(graph: Graph, tensors: Mapping[str, Tensor], original: Graph) -> Graph:
    """Graphsurgeon copies an outer constant into each subgraph that reads it; such a one goes to the main graph."""
    homes = collections.Counter(name for inner in graph.graphs() for name in inner.constants)
    hoisted = {name for name, count in homes.items() if count > 1 or name in original.constants}

    def restore(inner: Graph) -> Graph:
        own = {name: tensors.get(name, tensor) for name, tensor in inner.constants.items() if name not in hoisted}
        return replace(inner, constants=own)

    restored = map_graphs(graph, restore)
    return replace(
        restored, constants={name: tensors[name] for name in homes if name in hoisted} | dict(restored.constants)
    )
