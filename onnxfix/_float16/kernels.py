"""Run one node at a time, in float32. Nodes of one form share a session."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._evaluate.evaluator import Evaluator
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.edits import rename_node
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port

_LISTED_SIZE = 16
_CAST_OPSET = 13


def is_single(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def widened(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float16 else value


class Kernels:
    """Runs single nodes in float32."""

    def __init__(self, model: Model, seconds: float | None) -> None:
        self._model = model
        self._facts = facts_of(model)
        self._seconds = seconds
        self._sessions: dict[Hashable, Evaluator] = {}
        self.evaluators: set[str] = set()
        # numpy's own conversion takes many times as long.
        self._down = self._cast(dtypes.FLOAT, dtypes.FLOAT16)
        self._up = self._cast(dtypes.FLOAT16, dtypes.FLOAT)

    def _cast(self, source: int, to: int) -> Evaluator:
        node = Node("Cast", ("x",), ("y",), {"to": to}, _CAST_OPSET)
        graph = Graph((node,), (Port("x", Fact(source)),), (Port("y", Fact(to)),), {})
        return Evaluator(Model(graph, node.opset, self._model.ir_version), self._seconds)

    def rounded(self, array: Array) -> Array:
        """The nearest float16 values, as float32. They overflow and vanish as they would in a float16 tensor."""
        (half,) = self._down.run({"x": array})
        single: Array = self._up.run({"x": half})[0]
        return single

    def run(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` has what the node reads. Its float16 tensors are carried as float32."""
        written = [name for name in node.outputs if name]
        if node.op == "Cast" and node.attrs["to"] == dtypes.FLOAT16:
            node = node.with_attrs(to=dtypes.FLOAT)
        # The names in a body are part of the node's form.
        names = {name: name if node.bodies else f"t{index}" for index, name in enumerate([*values, *written])}
        plain = replace(rename_node(node, names), name="")
        inputs = tuple(Port(names[name], self._fact(name, value, node)) for name, value in values.items())
        key = (plain.kind, plain.inputs, plain.outputs, plain.attrs_key, tuple(port.fact.key for port in inputs))
        if key not in self._sessions:
            outputs = tuple(Port(names[name], self._facts[name]) for name in written)
            part = replace(self._model, graph=Graph((plain,), inputs, outputs, {}), listed_weights=())
            self._sessions[key] = Evaluator(part, self._seconds)
        session = self._sessions[key]
        results = session.run({names[name]: value for name, value in values.items()})
        self.evaluators.add(session.name)
        return dict(zip(written, map(widened, results), strict=True))

    def _fact(self, name: str, value: Any, reader: Node) -> Fact:
        declared = self._facts[name]
        if declared.container or not isinstance(value, np.ndarray):
            return Fact(container=declared.container)
        # ONNX's inference needs the length of a list of sizes or scales.
        is_list = value.ndim == 1 and value.size <= _LISTED_SIZE
        keeps_type = bool(reader.bodies) or reader.op.startswith(("Sequence", "Optional", "BitCast"))
        dtype = declared.dtype if keeps_type and declared.dtype else dtypes.from_numpy(value.dtype)
        return Fact(dtype, value.shape if is_list else (None,) * value.ndim)
