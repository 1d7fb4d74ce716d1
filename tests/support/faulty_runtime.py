"""A runtime with planted faults, for --runtime-command: faulty_runtime.py SOCKET serves it.

It is onnxruntime behind an error message that says nothing. Importing that would take most of each run, so one server
does the work, and the command is faulty_client.py SOCKET FAULT,... MODEL IN OUT.
"""

import json
import socketserver
import sys

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FAULTS = {}


class Failure(Exception):
    """Its argument is what the client does: refuse, crash or hang."""


class Seen:
    """A model, with what the faults ask about it."""

    def __init__(self, path):
        self.saved = onnx.load(path, load_external_data=False)
        self.model = onnx.load(path)
        self.graph = self.model.graph
        self.opset = next(entry.version for entry in self.model.opset_import if not entry.domain)
        inferred = onnx.shape_inference.infer_shapes(self.model).graph
        self.types, self.constants, self.places, self.producers, self.outputs = {}, {}, [], {}, set()
        self._collect(inferred, self.graph, ())

    def _collect(self, inferred, graph, owners):
        self.types |= {v.name: v.type.tensor_type for v in (*inferred.input, *inferred.value_info, *inferred.output)}
        self.constants |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.outputs |= {value.name for value in graph.output}
        for twin, node in zip(inferred.node, graph.node, strict=True):
            self.places.append((node, owners))
            self.producers |= dict.fromkeys(node.output, node)
            for a, b in zip(twin.attribute, node.attribute, strict=True):
                if b.HasField("g"):
                    self._collect(a.g, b.g, (*owners, node.op_type))

    def nodes(self, op, inside=None):
        return [node for node, owners in self.places if node.op_type == op and (inside is None or inside in owners)]

    def shape(self, name):
        if name in self.constants:
            return self.constants[name].shape
        return tuple(dim.dim_value or None for dim in self.types[name].shape.dim) if name in self.types else ()

    def chains(self, *ops):
        """The last node of each row of these operators that a runtime could fuse."""

        def ends(node, before):
            feeders = [self.producers[n] for n in node.input if n in self.producers and n not in self.outputs]
            return not before or any(each.op_type == before[-1] and ends(each, before[:-1]) for each in feeders)

        return [node for node in self.nodes(ops[-1]) if ends(node, ops[:-1])]


def attribute(node, name, default=None):
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def fault(function):
    FAULTS[function.__name__.replace("_", "-")] = function
    return function


def refuse(found):
    if found:
        raise Failure("refuse")


def turn_into(nodes, op):
    for node in nodes:
        node.op_type = op
        del node.attribute[:]


@fault
def no_hardswish(seen):
    refuse(seen.nodes("HardSwish"))


@fault
def no_reflect(seen):
    refuse([node for node in seen.nodes("Pad") if attribute(node, "mode") == b"reflect"])


@fault
def crashes_on_softplus(seen):
    if seen.nodes("Softplus"):
        raise Failure("crash")


@fault
def hangs_on_softsign(seen):
    if seen.nodes("Softsign"):
        raise Failure("hang")


@fault
def wrong_leaky_relu(seen):
    turn_into(seen.nodes("LeakyRelu"), "Relu")


@fault
def needs_kernel_shape(seen):
    refuse([node for node in seen.nodes("Conv") if attribute(node, "kernel_shape") is None])


@fault
def negative_axis(seen):
    refuse([node for node in seen.nodes("Concat") if attribute(node, "axis") < 0])


@fault
def negative_index(seen):
    for node in seen.nodes("Gather"):
        for tensor in seen.graph.initializer:
            if tensor.name == node.input[1]:
                tensor.CopyFrom(numpy_helper.from_array(np.maximum(seen.constants[tensor.name], 0), tensor.name))


@fault
def unequal_ranks(seen):
    refuse([node for node in seen.nodes("Div") if len({len(seen.shape(name)) for name in node.input}) > 1])


@fault
def rank_five(seen):
    refuse([node for node in seen.nodes("Softmax") if len(seen.shape(node.input[0])) > 4])


@fault
def new_sqrt(seen):
    refuse(seen.opset >= 13 and seen.nodes("Sqrt") + seen.nodes("Pow"))


@fault
def elu_in_if(seen):
    refuse(seen.nodes("Elu", "If"))


@fault
def abs_in_loop(seen):
    turn_into(seen.nodes("Abs", "Loop"), "Identity")


@fault
def fused_pair(seen):
    turn_into(seen.chains("Sin", "Cos"), "Identity")


@fault
def fused_triple(seen):
    refuse(seen.chains("Atan", "Floor", "Sinh"))


@fault
def dynamic_selu(seen):
    refuse([node for node in seen.nodes("Selu") if None in seen.shape(node.input[0])])


@fault
def opset_ceiling(seen):
    refuse(seen.opset > 14)


@fault
def ir_ceiling(seen):
    refuse(seen.model.ir_version > 7)


@fault
def external_weights(seen):
    refuse([tensor for tensor in seen.saved.graph.initializer if tensor.data_location == TensorProto.EXTERNAL])


@fault
def constant_output(seen):
    refuse({value.name for value in seen.graph.output} & seen.constants.keys())


@fault
def int64_output(seen):
    refuse([value for value in seen.graph.output if value.type.tensor_type.elem_type == TensorProto.INT64])


@fault
def no_float64(seen):
    refuse([each for each in seen.types.values() if each.elem_type == TensorProto.DOUBLE])


@fault
def no_det(seen):
    refuse(seen.nodes("Det"))


@fault
def wrong_det(seen):
    for node in seen.nodes("Det"):
        seen.graph.node.append(helper.make_node("Neg", [f"{node.output[0]} right"], [node.output[0]]))
        node.output[0] += " right"


@fault
def dynamic_det(seen):
    refuse([node for node in seen.nodes("Det") if None in seen.shape(node.input[0])])


@fault
def det_of_rank_four(seen):
    refuse([node for node in seen.nodes("Det") if len(seen.shape(node.input[0])) > 3])


@fault
def gather_from_constant(seen):
    refuse([node for node in seen.nodes("Gather") if node.input[0] in seen.constants])


@fault
def float16(seen):
    """No fault: it rounds every tensor."""
    nodes = []
    for node in seen.graph.node:
        nodes.append(node)
        name = node.output[0]
        if name in seen.types and seen.types[name].elem_type == TensorProto.FLOAT:
            node.output[0] = f"{name} exact"
            nodes.append(helper.make_node("Cast", [f"{name} exact"], [f"{name} half"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name} half"], [name], to=TensorProto.FLOAT))
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del seen.graph.node[:]
    seen.graph.node.extend(copies)


@fault
def last_of_ties(seen):
    """No fault: it breaks ties the other way."""
    for node in seen.nodes("ArgMax"):
        node.attribute.append(helper.make_attribute("select_last_index", 1))


def scale_outputs(seen, gain):
    for value in seen.graph.output:
        next(node for node in seen.graph.node if node.output[0] == value.name).output[0] += " right"
        seen.graph.node.append(helper.make_node("Mul", [f"{value.name} right", "gain"], [value.name]))
    seen.graph.initializer.append(numpy_helper.from_array(np.float32(gain), "gain"))


@fault
def slightly_off(seen):
    """As small as float16's error, but no rounding."""
    scale_outputs(seen, 1.003)


@fault
def last_bit_off(seen):
    """No fault."""
    scale_outputs(seen, 1.0000001)


def run(faults, path, inputs, outputs):
    seen = Seen(path)
    for name in filter(None, faults.split(",")):
        FAULTS[name](seen)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(seen.model.SerializeToString(), options)
    names = [value.name for value in seen.graph.input if value.name not in seen.constants]
    with np.load(inputs) as arrays:
        np.savez(outputs, *session.run(None, {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}))


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        try:
            run(*json.loads(self.rfile.readline()))
            outcome = "ran"
        except Failure as failure:
            outcome = failure.args[0]
        except Exception:
            outcome = "refuse"
        self.wfile.write(outcome.encode())


if __name__ == "__main__":
    with socketserver.UnixStreamServer(sys.argv[1], Handler) as server:
        print("ready", flush=True)
        server.serve_forever()
