"""Run a model in onnxruntime, or in the ONNX reference evaluator where onnxruntime lacks a kernel or the opset."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto

from onnxfix._evaluate.documented.registry import meaning_of
from onnxfix._evaluate.documented.stages import Stages, documented_operators
from onnxfix._evaluate.unpacking import with_unpacked_attention
from onnxfix._evaluate.unsigned_weights import with_unsigned_weights
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.edits import map_graphs, map_nodes
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._graph.op_classes import RECURRENT
from onnxfix._graph.writing import write_model, write_skeleton
from onnxfix._support import limits
from onnxfix._support.errors import InputError, brief
from onnxfix._support.isolation import time_limit

ONNXRUNTIME = "onnxruntime"
REFERENCE = "the ONNX reference evaluator"
_CANNOT_LOAD = ("NOT_IMPLEMENTED", "under development", "not a registered function", "No Op registered", "layout == 1")
# The newest that the oldest supported onnxruntime reads. It ties no feature to a later one.
_IR_VERSION = 10
# The last opset in which onnxruntime has the operators that ONNX retired, such as ImageScaler.
_LAST_WITH_RETIRED = 9
_CANNOT_RUN = ("NOT_IMPLEMENTED", "not implemented for CPU")
_THREADED_BYTES = 1 << 20
_REFERENCE_SLOWNESS = 4

Feed = Mapping[str, Any]


class CannotRun(Exception):
    """No evaluator has all the operators."""


class RunFailed(Exception):
    """The model is invalid, or does not take these inputs."""

    def __init__(self, reason: str, loading: bool = False) -> None:
        super().__init__(reason)
        self.loading = loading


@functools.cache
def _extra_kernels() -> frozenset[tuple[str, str]]:
    state = onnxruntime.capi._pybind_state
    try:
        kernels = state.get_all_opkernel_def()
    except RuntimeError:
        # A build for GPUs lists its kernels only where CUDA loads. Its schemas also cover TensorRT's plugins.
        return frozenset((s.domain, s.name) for s in state.get_all_operator_schema() if not s.name.endswith("_TRT"))
    return frozenset((kernel.domain, kernel.op_name) for kernel in kernels)


@functools.cache
def has_float64_kernel(op: str, version: int) -> bool:
    """False for the recurrent operators, whose kernels are listed and do not run."""
    return op not in RECURRENT and any(low <= version <= high for low, high in _float64_kernels().get(op, ()))


@functools.cache
def _float64_kernels() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    with contextlib.suppress(RuntimeError):
        for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def():
            is_wide = any("tensor(double)" in types for types in kernel.type_constraints.values())
            if is_wide and kernel.provider == "CPUExecutionProvider" and not kernel.domain:
                found.setdefault(kernel.op_name, []).append(kernel.version_range)
    return found


def has_plugins(model: Model) -> bool:
    return any(is_plugin(node, model) for node in model.graph.all_nodes())


def quantizes_activations(node: Node) -> bool:
    """At this level onnxruntime rounds the float operand to int8, where other runtimes do not."""
    return node.kind == "com.microsoft.MatMulNBits" and node.attrs.get("accuracy_level") == 4


def is_plugin(node: Node, model: Model) -> bool:
    if schemas.of(node) or (node.domain, node.op) in _extra_kernels() or meaning_of(node):
        return False
    return not any((function.domain, function.name) == (node.domain, node.op) for function in model.header.functions)


def _is_all_retired(model: Model) -> bool:
    """Whether ONNX has none of the nodes, so that the opset means nothing to them."""
    nodes = model.graph.nodes
    return model.opset > _LAST_WITH_RETIRED and bool(nodes) and not any(n.domain or schemas.of(n) for n in nodes)


def _repeatable(node: Node) -> Node:
    """With a seed and a fresh session, both sides of a check draw the same numbers."""
    if node.kind == "TopK":  # Unsorted results come in any order.
        return node.with_attrs(sorted=None)
    return node.with_attrs(seed=1 if node.op == "Dropout" else 1.0) if schemas.is_random(node) else node


def _without_hint(node: Node) -> Node:
    return node.with_attrs(accuracy_level=None) if node.kind == "com.microsoft.MatMulNBits" else node


def _is_exotic(dtype: int) -> bool:
    return bool(dtype) and dtype not in dtypes.PLAIN and dtype != dtypes.STRING


def _with_plain_boundary(model: Model) -> Model:
    """onnxruntime's Python API cannot carry bfloat16, float8 or int4, so those cross as float32."""
    graph = model.graph
    before = []
    after = []
    inputs = list(graph.inputs)
    outputs = list(graph.outputs)
    for index, port in enumerate(inputs):
        if _is_exotic(port.fact.dtype):
            inputs[index] = Port(f"{port.name}\x01in", port.fact.with_dtype(dtypes.FLOAT))
            before.append(Node("Cast", (inputs[index].name,), (port.name,), {"to": port.fact.dtype}, model.opset))
    for index, port in enumerate(outputs):
        if _is_exotic(port.fact.dtype):
            outputs[index] = Port(f"{port.name}\x01out{index}", UNKNOWN)
            after.append(Node("Cast", (port.name,), (outputs[index].name,), {"to": dtypes.FLOAT}, model.opset))
        else:
            outputs[index] = Port(port.name, UNKNOWN)
    nodes = (*before, *graph.nodes, *after)
    return replace(model, graph=replace(graph, nodes=nodes, inputs=tuple(inputs), outputs=tuple(outputs)))


class Evaluator:
    """A model that is loaded and ready to run. Weights are fed as inputs, straight from their mapped files."""

    def __init__(
        self, model: Model, seconds: float | None = None, in_reference: bool = False, takes_hints: bool = False
    ) -> None:
        """With `takes_hints`, onnxruntime rounds as coarsely as a node's `accuracy_level` allows."""
        if plugins := sorted({node.kind for node in model.graph.all_nodes() if is_plugin(node, model)}):
            raise CannotRun(f"no evaluator has {', '.join(plugins)}")
        self._inputs = model.graph.inputs
        self._outputs = model.graph.outputs
        self._seconds = seconds
        self._is_random = any(map(schemas.is_random, model.graph.all_nodes()))
        graph = with_unpacked_attention(with_unsigned_weights(model))
        graph = map_graphs(graph, lambda g: replace(g, nodes=tuple(map(_repeatable, g.nodes)), hints={}))
        if not takes_hints and any(node.op == "MatMulNBits" for node in graph.all_nodes()):
            graph = map_nodes(graph, _without_hint)
        model = _with_plain_boundary(model.with_graph(graph))
        self._input_names = model.graph.input_names
        # Only weights that are in the file get packed for the int8 kernels.
        self._proto, weights = (write_model(model), {}) if takes_hints else write_skeleton(model)
        self._proto.ir_version = _IR_VERSION
        if _is_all_retired(model):
            self._proto.opset_import[0].version = _LAST_WITH_RETIRED
        self._weights = {name: tensor.array for name, tensor in weights.items()}
        self._weight_bytes = sum(tensor.nbytes for tensor in weights.values())
        self._node_count = len(model.graph.nodes)
        self.name = ONNXRUNTIME
        self._is_fresh = True
        # The CPU time of the last run, in all threads. Unlike the time on the clock, other processes hardly change it.
        self.run_seconds = 0.0
        if documented := documented_operators(model):
            self.name = f"onnxfix's reference for {', '.join(documented)} (written from the documentation)"
            self._session: Any = Stages(model, lambda part: Evaluator(part, seconds, takes_hints=takes_hints).outputs)
            return
        if in_reference:
            self.name = REFERENCE
            self._session = _reference(self._proto, model.opset, "it was not asked")
            return
        try:
            self._session = self._open()
        except MemoryError:
            raise
        except Exception as error:
            if "Unsupported model IR version" in str(error):
                raise InputError(
                    f"onnxfix needs onnxruntime 1.18 or later for its check, and {onnxruntime.__version__} is "
                    "installed. Give onnxfix an environment of its own: pipx install PATH-OF-THE-CLONE."
                ) from None
            if not any(sign in str(error) for sign in _CANNOT_LOAD):
                raise RunFailed(brief(error), loading=True) from None
            self.name = REFERENCE
            self._session = _reference(self._proto, model.opset, brief(error, 200))

    def _limit(self, input_bytes: int) -> float:
        scaled = self._weight_bytes / 5e6 + input_bytes / 5e4 + self._node_count / 500
        return self._seconds or limits.RUN_SECONDS + scaled

    def _open(self) -> Any:
        options = onnxruntime.SessionOptions()
        # Its optimizations move results, and believe stale shapes.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        options.intra_op_num_threads = 0 if self._weight_bytes > _THREADED_BYTES else 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with time_limit(self._limit(0)):
            return onnxruntime.InferenceSession(self._proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, feed: Feed) -> list[Any]:
        ports = zip(self._input_names, self._inputs, strict=True)
        given = {name: _fed(feed[port.name], port.fact) for name, port in ports}
        if self._is_random and not self._is_fresh and self.name == ONNXRUNTIME:
            self._session = self._open()
        self._is_fresh = False
        seconds = self._limit(sum(getattr(value, "nbytes", 0) for value in given.values()))
        if self.name != ONNXRUNTIME and not self._seconds:
            seconds *= _REFERENCE_SLOWNESS
        how = onnxruntime.RunOptions()
        start = time.process_time()
        try:
            with time_limit(seconds, lambda: setattr(how, "terminate", True)), np.errstate(all="ignore"):
                results = self._session.run(None, self._weights | given, *([how] if self.name == ONNXRUNTIME else []))
        except (MemoryError, CannotRun):
            raise
        except Exception as error:
            if any(sign in str(error) for sign in _CANNOT_RUN) or isinstance(error, NotImplementedError):
                raise CannotRun(brief(error)) from None
            raise RunFailed(brief(error)) from None
        self.run_seconds = time.process_time() - start
        return [_received(value, port.fact) for value, port in zip(results, self._outputs, strict=True)]

    def outputs(self, feed: Feed) -> dict[str, Any]:
        return dict(zip((port.name for port in self._outputs), self.run(feed), strict=True))


def values_of(model: Model, names: Sequence[str], feed: Feed, seconds: float | None) -> dict[str, Any]:
    """Any tensors of the main graph."""
    return Evaluator(with_outputs(model, names), seconds).outputs(feed)


def computed_types(model: Model) -> set[int]:
    facts = facts_of(model)
    return {facts[name].dtype for node in model.graph.all_nodes() for name in node.outputs}


def _fed(value: Any, fact: Fact) -> Any:
    if fact.container or fact.dtype == dtypes.STRING:
        return value
    return np.asarray(value).astype(np.float32 if _is_exotic(fact.dtype) else dtypes.to_numpy(fact.dtype), copy=False)


def _received(value: Any, fact: Fact) -> Any:
    if _is_exotic(fact.dtype):
        return np.asarray(value).astype(dtypes.to_numpy(fact.dtype))
    return np.asarray(value) if isinstance(value, np.generic | bool | int | float) else value


def _reference(proto: ModelProto, opset: int, why: str) -> Any:
    from onnxfix._evaluate.reference import reference_evaluator

    try:
        return reference_evaluator(proto, opset)
    except Exception as error:
        raise CannotRun(f"onnxruntime cannot load it ({why}), nor can {REFERENCE} ({brief(error, 200)})") from None
