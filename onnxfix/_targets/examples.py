"""The example of a restriction: a small model in ONNX's text syntax, with the obvious parts left out.

    opset 13 (float[n,4] x, int64[1] k = {2}) => (y, i) <float[4,3] w> { h = MatMul(x, w)  y, i = TopK(h, k) }

Outputs need no type. A weight without values is filled with noise, and too few values are repeated. Values on an
input are its sample, in which a size called n6 is 6. Float16 values may be written with a decimal point.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._support.errors import InputError, brief

# The sample's size along a dynamic axis.
DYNAMIC_SIZE = 4
_SAMPLE = re.compile(r"(\w+)(\[[^\]]*\])?\s+(\w+)\s*=\s*(\{[^}]*\})")
_HALVES = re.compile(r"(\bfloat16(?:\[[^\]]*\])?\s*\w*\s*=?\s*\{)([-+\w.,\s]*(?:\.|inf|nan)[-+\w.,\s]*)\}")


@dataclass(frozen=True)
class Example:
    """The model that shows a restriction, with inputs for it."""

    model: ModelProto
    inputs: dict[str, Array]


def build(text: str) -> Example:
    stated = re.fullmatch(r"\s*opset (\d+)\s*(\(.*?)(=>.*)", _HALVES.sub(_as_bits, text), re.DOTALL)
    if not stated:
        raise InputError(f"An example starts with its opset and its inputs, as in 'opset 13 (': {brief(text, 80)}")
    opset = int(stated[1])
    header = f'<ir_version: {max(4, schemas.ir_version_for(opset))}, opset_import: ["": {opset}]>'
    # The parser takes no values for an input with a dynamic size, so those are read apart.
    samples = ", ".join(f"{dtype}[1] {name} = {values}" for dtype, _, name, values in _SAMPLE.findall(stated[2]))
    ports = _SAMPLE.sub(r"\1\2 \3", stated[2])
    try:
        model = onnx.parser.parse_model(f"{header} example {ports}{stated[3]}")
        given = {tensor.name: tensor for tensor in onnx.parser.parse_graph(f"g ({samples}) => () {{}}").initializer}
    except onnx.parser.ParseError as error:
        raise InputError(f"The example {brief(text, 80)!r} cannot be read: {brief(error)}") from None
    graph = model.graph
    for domain in sorted({node.domain for each in _graphs(graph) for node in each.node} - {""}):
        model.opset_import.add(domain=domain, version=1)
    generator = np.random.default_rng(0)
    inputs = {}
    for port in graph.input:
        if port.name in given:
            inputs[port.name] = np.resize(_stated_values(given[port.name]), _sample_shape(port))
        else:
            inputs[port.name] = _noise(port, generator)
    _fill_weights(graph, generator)
    return Example(_with_output_types(model), inputs)


def _fill_weights(graph: GraphProto, generator: np.random.Generator) -> None:
    written = {name for node in graph.node for name in node.output}
    for tensor in graph.initializer:
        written.add(tensor.name)
        if tensor.data_type in dtypes.PLAIN and 0 < len(values := _stated_values(tensor)) < math.prod(tensor.dims):
            tensor.CopyFrom(numpy_helper.from_array(np.resize(values, tensor.dims), tensor.name))
    for port in [port for port in graph.value_info if port.name not in written]:
        graph.initializer.append(numpy_helper.from_array(_noise(port, generator), port.name))
        graph.value_info.remove(port)


def _as_bits(values: re.Match[str]) -> str:
    """ONNX's syntax takes a float16 only as the integer with the same bits."""
    numbers = np.array(values[2].split(","), np.float16)
    return f"{values[1]}{','.join(map(str, numbers.view(np.uint16)))}}}"


def _stated_values(tensor: TensorProto) -> Array:
    flat = TensorProto()
    flat.CopyFrom(tensor)
    flat.dims[:] = [len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))]
    return numpy_helper.to_array(flat)


def _sample_shape(port: ValueInfoProto) -> list[int]:
    sizes = []
    for size in Fact.from_proto(port.type).shape or ():
        named = re.fullmatch(r"n(\d{1,4})", size) if isinstance(size, str) else None
        sizes.append(size if isinstance(size, int) else int(named[1]) if named else DYNAMIC_SIZE)
    return sizes


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def _noise(port: ValueInfoProto, generator: np.random.Generator) -> Array:
    fact = Fact.from_proto(port.type)
    if not fact.dtype:
        raise InputError(f"In an example, {port.name!r} needs the type of a tensor.")
    shape = _sample_shape(port)
    values: Array
    if dtypes.is_floating(fact.dtype):
        values = generator.standard_normal(shape)
    elif fact.dtype == dtypes.BOOL:
        values = generator.integers(0, 2, shape)
    else:
        values = generator.integers(1, 5, shape)
    return np.asarray(values).astype(dtypes.to_numpy(fact.dtype))


def _with_output_types(model: ModelProto) -> ModelProto:
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for graph in _graphs(inferred.graph):
        known = {port.name: port for port in (*graph.input, *graph.value_info)}
        for port in graph.output:
            if not port.type.WhichOneof("value") and port.name in known:
                port.type.CopyFrom(known[port.name].type)
            for dim in port.type.tensor_type.shape.dim:
                if dim.dim_param.startswith("unk__"):
                    dim.Clear()
        del graph.value_info[:]
    return inferred
