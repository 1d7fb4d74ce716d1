"""Convert a model to float16, but for some nodes. Every graph keeps the types of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import (
    SHAPE_READERS,
    Graph,
    Model,
    Namer,
    Node,
    Tensor,
    dtypes,
    facts_of,
    prune,
    read_names,
    rename,
)
from onnxfix._toolkit.numbers import LARGEST, halved, short_shape_tensors

# By a tensor's name and a type: the name of its version in that type.
_Versions = dict[tuple[str, int], str]


class Conversion:
    """The conversion of a model to float16.

    `model` is the result. `origins` maps its nodes to the old ones, by their first outputs.
    """

    def __init__(self, model: Model, kept: Collection[str]) -> None:
        self._facts = facts_of(model)
        self._opset = model.opset
        self._names = Namer.for_tensors(model.graph)
        self._wide = short_shape_tensors(model).union(kept)
        # The name and the type that a tensor is written with, where that is not as before.
        self._written: dict[str, tuple[str, int]] = {}
        self._constants: dict[str, Tensor] = {}
        self._constant_versions: _Versions = {}
        self.origins: dict[str, str] = {}
        self.converted_count = 0
        self.model = self._whole(model)

    def _whole(self, model: Model) -> Model:
        graph = self._graph(model.graph, {})
        unread = {name for inner in model.graph.graphs() for name in inner.own_names} - read_names(model.graph)
        graph = prune(graph.with_nodes(list(graph.nodes), self._constants), unread)
        # A weight that is needed in one type only keeps its name.
        left = graph.all_constants()
        names = {new: old for (old, _), new in self._constant_versions.items() if old not in left}
        types = {old: left[new].dtype for new, old in names.items() if new in left}
        listed = tuple(
            replace(port, fact=port.fact.with_dtype(types.get(port.name, port.fact.dtype)))
            for port in model.listed_weights
        )
        return replace(model, graph=rename(graph, names), listed_weights=listed)

    def _graph(self, graph: Graph, outer: Mapping[tuple[str, int], str]) -> Graph:
        versions = dict(outer)
        nodes: list[Node] = []
        for node in graph.nodes:
            node = node.map_bodies(lambda body: self._graph(body, versions))
            self._convert(node, graph.output_names, versions, nodes)
        hints = {name: port for name, port in graph.hints.items() if name not in self._written}
        return replace(graph, nodes=tuple(nodes), hints={n: p for n, p in hints.items() if not self._facts[n].stored})

    def _convert(self, node: Node, ports: Collection[str], versions: _Versions, nodes: list[Node]) -> None:
        half = halved(node, self._facts)
        dtype = dtypes.FLOAT if node.result in self._wide else dtypes.FLOAT16
        if node.op in SHAPE_READERS | {"Cast"}:
            inputs = [self._written.get(name, (name,))[0] for name in node.inputs]
        else:
            inputs = [
                self._version(name, dtype if index in half.inputs else self._facts[name].dtype, versions, nodes)
                for index, name in enumerate(node.inputs)
            ]
        outputs = list(node.outputs)
        restoring = []
        for index in sorted(half.outputs):
            name = outputs[index]
            if self._facts[name].dtype != dtype:
                if name in ports:
                    outputs[index] = self._fresh(name, dtype)
                    restoring.append(self._cast(outputs[index], name, self._facts[name].dtype))
                    versions[name, self._facts[name].dtype] = name
                self._written[name] = (outputs[index], dtype)
        new = replace(node, inputs=tuple(inputs), outputs=tuple(outputs))
        if half.outputs:
            new = self._retyped(new, node, dtype)
        self.origins[new.result] = node.result
        if dtype == dtypes.FLOAT16 and any(half) and node.op not in SHAPE_READERS:
            self.converted_count += 1
        nodes += [new, *restoring]

    def _retyped(self, node: Node, old: Node, dtype: int) -> Node:
        if node.op == "ConstantOfShape":
            return node.with_attrs(value=_converted(node.attrs.get("value") or Tensor(np.zeros(1, np.float32)), dtype))
        if node.op != "Cast":
            return node
        # Old runtimes refuse a Cast that changes nothing.
        source = self._written.get(old.inputs[0], ("", self._facts[old.inputs[0]].dtype))[1]
        return replace(node, op="Identity", attrs={}) if source == dtype else node.with_attrs(to=dtype)

    def _version(self, name: str, dtype: int, versions: _Versions, nodes: list[Node]) -> str:
        fact = self._facts[name]
        source, has = self._written.get(name, (name, fact.dtype))
        if has == dtype:
            return source
        if fact.stored and fact.tensor:
            if (name, dtype) not in self._constant_versions:
                self._constant_versions[name, dtype] = self._fresh(name, dtype)
                self._constants[self._constant_versions[name, dtype]] = _converted(fact.tensor, dtype)
            return self._constant_versions[name, dtype]
        if (name, dtype) not in versions:
            versions[name, dtype] = self._fresh(name, dtype)
            nodes.append(self._cast(source, versions[name, dtype], dtype))
        return versions[name, dtype]

    def _fresh(self, name: str, dtype: int) -> str:
        return self._names.fresh(f"{name}/~{dtypes.name(dtype)}")

    def _cast(self, source: str, result: str, dtype: int) -> Node:
        return Node("Cast", (source,), (result,), {"to": dtype}, self._opset)


def _converted(tensor: Tensor, dtype: int) -> Tensor:
    """A finite number stays finite. One beyond float16 gets here only as a bound or a fill that nothing reaches."""
    array = tensor.array
    if dtype == dtypes.FLOAT16:
        array = np.where(np.isinf(array), array, np.clip(array, -LARGEST, LARGEST))
    return Tensor(array.astype(dtypes.to_numpy(dtype)))
