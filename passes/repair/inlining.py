"""Replace calls of model-local functions by their bodies."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from onnx import FunctionProto

from onnxfix._toolkit.graph import (
    Graph,
    Model,
    Namer,
    Node,
    Tensor,
    body_for,
    copy_without,
    instantiate,
    map_nodes,
    rename,
    schemas,
    standard_domain,
    without_trailing,
)
from onnxfix._toolkit.passes import INLINED_NODES, SUBGRAPH_DEPTH, InputError
from onnxfix._toolkit.targets import is_allowed

from .structure import repair_structure


def inlined(model: Model, kept: Collection[str] = ()) -> tuple[Model, int]:
    """The model and the number of calls replaced. Functions named in `kept` stay, for a plugin to take over."""
    if not model.header.functions:
        return model, 0
    inliner = _Inliner(model, kept)
    inliner.require_within_limits()
    graph = inliner.graph(model.graph)
    header = model.header if inliner.any_kept else copy_without(model.header, "functions")
    used = {node.domain for node in graph.all_nodes()}
    own = {standard_domain(function.domain) for function in model.header.functions}
    domains = {
        name: v for name, v in inliner.domains.items() if name and (inliner.any_kept or name in used or name not in own)
    }
    return replace(model, graph=graph, header=header, domains=domains), inliner.calls


_Key = tuple[str, str, str]


class _Size(NamedTuple):
    nodes: int
    depth: int


def _key(call: Node) -> _Key:
    return call.domain, call.op, call.notes.overload if call.notes else ""


def _require_small(call: Node, size: _Size) -> None:
    if size.depth > SUBGRAPH_DEPTH or size.nodes > INLINED_NODES:
        raise InputError(
            f"The function {call.op} calls itself, nests more than {SUBGRAPH_DEPTH} deep, "
            f"or expands to more than {INLINED_NODES:,} nodes, which are the limits."
        )


class _Inliner:
    def __init__(self, model: Model, kept: Collection[str]) -> None:
        self._model = model
        self._kept = kept
        self._functions = {(standard_domain(f.domain), f.name, f.overload): f for f in model.header.functions}
        self._names = Namer.for_tensors(model.graph)
        self._node_names = Namer(node.name for node in model.graph.all_nodes())
        self._sizes: dict[_Key, _Size] = {}
        self._nodes = 0
        self.calls = 0
        self.any_kept = False
        self.domains = dict(model.domains)

    def require_within_limits(self) -> None:
        """Work out the size of the expansion from the functions alone, before anything is copied."""
        nodes = 0
        for node in self._model.graph.all_nodes():
            if self._called_by(node):
                nodes += self._size_of(node, 0).nodes
                _require_small(node, _Size(nodes, 0))

    def _called_by(self, node: Node) -> FunctionProto | None:
        return None if is_allowed(node, self._kept) else self._functions.get(_key(node))

    def _size_of(self, call: Node, depth: int) -> _Size:
        _require_small(call, _Size(0, depth))
        key = _key(call)
        if key not in self._sizes:
            body = list(body_for(self._functions[key], call).all_nodes())
            inner = [self._size_of(node, depth + 1) for node in body if self._called_by(node)]
            deepest = max((size.depth + 1 for size in inner), default=0)
            self._sizes[key] = _Size(len(body) + sum(size.nodes for size in inner), deepest)
            _require_small(call, self._sizes[key])
        return self._sizes[key]

    def graph(self, graph: Graph, depth: int = 0) -> Graph:
        nodes: list[Node] = []
        constants: dict[str, Tensor] = {}
        for node in graph.nodes:
            function = self._called_by(node)
            if function is None:
                self.any_kept |= _key(node) in self._functions
                nodes.append(node.map_bodies(lambda body: self.graph(body, depth)))
                continue
            self.calls += 1
            # A graph that is passed as an attribute can still make a call larger than its function.
            self._nodes += len(function.node)
            _require_small(node, _Size(self._nodes, depth))
            self.domains = {entry.domain: entry.version for entry in function.opset_import} | self.domains
            self.domains.pop("ai.onnx", None)
            body = self.graph(self._copy_for(node, body_for(function, node)), depth + 1)
            nodes += body.nodes
            constants.update(body.constants)
        return graph.with_nodes(nodes, constants)

    def _copy_for(self, call: Node, body: Graph) -> Graph:
        body = repair_structure(replace(self._model, graph=body), []).graph
        nodes, constants, results = instantiate(
            body, call.inputs, lambda name: self._names.fresh(f"{call.result}/{name}")
        )
        written = {name for node in nodes for name in node.outputs}
        names: dict[str, str] = {}
        copies = []
        for result, output in zip(results, call.outputs, strict=False):
            if output and result in written and result not in names:
                names[result] = output
            elif output:
                copies.append(Node("Identity", (result,), (output,), {}, self._model.opset))

        def adopted(node: Node) -> Node:
            # A function may import another opset. Where that changes an operator, the repair of forms converts it.
            same = not node.domain and schemas.of(node) is schemas.find(node.op, self._model.opset)
            name = node.name and self._node_names.fresh(f"{call.name or call.op}/{node.name}")
            return replace(
                node, name=name, inputs=without_trailing(node.inputs), opset=self._model.opset if same else node.opset
            )

        return map_nodes(rename(Graph((*nodes, *copies), (), (), constants), names), adopted)
