"""Stand-ins for classic TensorRT's Python API and for the CUDA driver, which need a GPU.

They compute with onnxruntime, through raw addresses, and hold their caller to the rules in each release's NvInfer.h and
NvInferRuntime.h. An int64 input is a shape tensor, and so is the result of a Shape.
"""

import ctypes
import enum
import json
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
from helpers import run
from onnx import helper

DataType = enum.Enum("DataType", {"FLOAT": "f4", "HALF": "f2", "INT32": "i4", "INT64": "i8", "BOOL": "?"})


class Driver:
    """libcuda, on the host's memory."""

    def __init__(self):
        self.blocks = {}
        self.is_busy = False
        self.cuInit = self.cuDevicePrimaryCtxRetain = self.cuCtxSetCurrent = lambda *_: 0

    def cuCtxSynchronize(self):
        self.is_busy = False
        return 0

    def cuMemAlloc_v2(self, pointer, size):
        if not size.value:
            return 1
        block = ctypes.create_string_buffer(size.value + 256)
        pointer._obj.value = ctypes.addressof(block) + -ctypes.addressof(block) % 256
        self.blocks[pointer._obj.value] = block
        return 0

    def cuMemcpyHtoD_v2(self, to, source, size):
        assert not self.is_busy, "results are ready only once the stream is synchronized"
        ctypes.memmove(to.value, source.value, size.value)
        return 0

    cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2


def at(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype.value).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype.value).reshape(shape)


def tensor_of(port, release, is_shape_tensor):
    declared = port.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    if dtype == np.int64 and release < (10, 0):
        dtype = np.dtype("i4")
    shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in declared.shape.dim)
    dtype = next(each for each in DataType if np.dtype(each.value) == dtype)
    return SimpleNamespace(name=port.name, shape=shape, dtype=dtype, is_shape_tensor=is_shape_tensor)


class Layer:
    def __init__(self, node, types):
        self.node = node
        self.name = node.name
        self.num_outputs = len(node.output)
        self.is_float = [types.get(name) == onnx.TensorProto.FLOAT for name in node.output]
        self.precision = None
        self.output_types = {}

    def set_output_type(self, index, dtype):
        assert self.is_float[index] == (dtype is DataType.FLOAT), "this would change the type of a result"
        self.output_types[index] = dtype

    def nodes_in_float16(self):
        """A layer that is not pinned rounds its results."""
        node = onnx.NodeProto()
        node.CopyFrom(self.node)
        yield node
        for index, name in enumerate(self.node.output):
            if self.is_float[index] and not (self.precision and index in self.output_types):
                node.output[index] = f"{name}_full"
                yield helper.make_node("Cast", [f"{name}_full"], [f"{name}_half"], to=10)
                yield helper.make_node("Cast", [f"{name}_half"], [name], to=1)


class Network:
    def __init__(self, release, flags):
        assert bool(flags & 1) == (release < (10, 0)), "the parser needs an explicit batch, which is implied from 10 on"
        self.release = release
        self.is_strongly_typed = bool(flags & 2) or release >= (11, 0)

    def load(self, model):
        self.model = onnx.shape_inference.infer_shapes(model)
        graph = self.model.graph
        types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
        shapes = {node.output[0] for node in graph.node if node.op_type == "Shape"}
        self.inputs = [tensor_of(port, self.release, port.type.tensor_type.elem_type == 7) for port in graph.input]
        self.outputs = [tensor_of(port, self.release, port.name in shapes) for port in graph.output]
        self.layers = [Layer(node, types) for node in graph.node]
        self.has_float16 = onnx.TensorProto.FLOAT16 in types.values()
        self.num_inputs, self.get_input = len(self.inputs), self.inputs.__getitem__
        self.num_layers, self.get_layer = len(self.layers), self.layers.__getitem__
        return True


class Profile:
    def __init__(self):
        self.shapes, self.values = {}, {}

    def set_shape(self, name, low, best, high):
        assert np.all(np.less_equal(low, best) & np.less_equal(best, high))
        self.shapes[name] = (low, best, high)

    def set_shape_input(self, name, low, best, high):
        assert np.all(np.less_equal(low, best) & np.less_equal(best, high))
        self.values[name] = (low, best, high)


def is_within(span, values):
    return len(values) == len(span[0]) and bool(np.all(np.less_equal(span[0], values) & np.less_equal(values, span[2])))


class Config:
    def __init__(self, release):
        self.flags = {"TF32"}
        self.clear_flag, self.set_flag = self.flags.remove, self.flags.add
        self.profiles = []
        self.add_optimization_profile = self.profiles.append
        if release < (10, 0):
            self.max_workspace_size = 0
        if release >= (8, 4):
            self.set_memory_pool_limit = None


class Engine:
    def __init__(self, network, config, driver):
        self.network, self.driver = network, driver
        self.tensors = {tensor.name: tensor for tensor in (*network.inputs, *network.outputs)}
        self.names = list(self.tensors)
        self.profile = config.profiles[0] if config.profiles else Profile()
        for tensor in network.inputs:
            assert (tensor.name in self.profile.values) == tensor.is_shape_tensor
            for end in self.profile.shapes[tensor.name] if -1 in tensor.shape else ():
                assert all(stated in (-1, size) for stated, size in zip(tensor.shape, end, strict=True))
        assert network.is_strongly_typed or "FP16" in config.flags or not network.has_float16
        assert not (network.is_strongly_typed and config.flags - {"TF32"})
        self.model = network.model
        if "FP16" in config.flags:
            if "OBEY_PRECISION_CONSTRAINTS" not in config.flags:
                network.load(network.model)
            nodes = [node for layer in network.layers for node in list(layer.nodes_in_float16())]
            del self.model.graph.node[:]
            self.model.graph.node.extend(nodes)
        self.owner = lambda: None

    def serialize(self):
        return self

    def create_execution_context(self):
        """Before 10.0 a profile belongs to one live context."""
        has_profile = self.network.release >= (10, 0) or self.owner() is None
        context = self.context_type(self, self.profile if has_profile else Profile())
        if has_profile:
            self.owner = weakref.ref(context)
        return context


class Context:
    def __init__(self, engine, profile):
        self.engine, self.profile = engine, profile
        self.shapes = {tensor.name: tensor.shape for tensor in engine.network.inputs}
        self.values, self.addresses, self.allocators = {}, {}, {}

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        return name in self.profile.shapes and is_within(self.profile.shapes[name], shape)

    def set_values(self, name, values):
        self.values[name] = values
        return name in self.profile.values and is_within(self.profile.values[name], values)

    def results(self, is_run=False):
        """Without a run, only their shapes mean anything."""
        arrays = []
        for tensor in self.engine.network.inputs:
            shape = self.shapes[tensor.name]
            if tensor.is_shape_tensor:
                arrays.append(np.reshape(self.values[tensor.name], shape))
            else:
                arrays.append(at(self.addresses[tensor.name], shape, tensor.dtype) if is_run else np.zeros(shape))
        return dict(zip(self.engine.names[len(arrays) :], run(self.engine.model, *arrays), strict=True))

    def write(self, name, value):
        at(self.addresses[name], value.shape, self.engine.tensors[name].dtype)[...] = value


class ContextByName(Context):
    def get_tensor_shape(self, name):
        if any(node.op_type == "NonZero" and name in node.output for node in self.engine.model.graph.node):
            return self.engine.tensors[name].shape
        return self.results()[name].shape

    def set_tensor_address(self, name, address):
        tensor = self.engine.tensors[name]
        assert address and address % 256 == 0
        assert (address in self.engine.driver.blocks) != tensor.is_shape_tensor
        self.addresses[name] = address
        if tensor.is_shape_tensor and name in self.shapes:
            return self.set_values(name, at(address, tensor.shape, tensor.dtype).ravel().tolist())
        return True

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def infer_shapes(self):
        for name, value in self.results().items():
            if self.engine.tensors[name].is_shape_tensor:
                self.write(name, value)
        return []

    def execute_async_v3(self, stream):
        for name, value in self.results(is_run=True).items():
            if allocator := self.allocators.get(name):
                self.addresses[name] = allocator.reallocate_output(name, 0, max(value.nbytes, 1), 256)
                allocator.notify_shape(name, value.shape)
            if not self.engine.tensors[name].is_shape_tensor:
                self.write(name, value)
        self.engine.driver.is_busy = True
        return True


class EngineByName(Engine):
    """8.5 and later."""

    context_type = ContextByName
    num_io_tensors = property(lambda self: len(self.names))

    def get_tensor_name(self, index):
        return self.names[index]

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_mode(self, name):
        return "input" if self.names.index(name) < self.network.num_inputs else "output"

    def get_tensor_location(self, name):
        return "host" if self.tensors[name].is_shape_tensor else "device"


class ContextByBinding(Context):
    def set_binding_shape(self, index, shape):
        return self.set_input_shape(self.engine.names[index], shape)

    def set_shape_input(self, index, values):
        return self.set_values(self.engine.names[index], values)

    def get_binding_shape(self, index):
        return self.results()[self.engine.names[index]].shape

    def get_shape(self, index):
        return self.results()[self.engine.names[index]].tolist()

    def execute_v2(self, addresses):
        assert all(address in self.engine.driver.blocks for address in addresses)
        self.addresses = dict(zip(self.engine.names, addresses, strict=True))
        for name, value in self.results(is_run=True).items():
            if not self.engine.tensors[name].is_shape_tensor:
                self.write(name, value)
        return True


class EngineByBinding(Engine):
    """Before 8.5."""

    context_type = ContextByBinding
    num_bindings = property(lambda self: len(self.names))

    def get_binding_name(self, index):
        return self.names[index]

    def get_binding_dtype(self, index):
        return self.tensors[self.names[index]].dtype

    def get_binding_shape(self, index):
        return self.tensors[self.names[index]].shape

    def binding_is_input(self, index):
        return index < self.network.num_inputs

    def is_shape_binding(self, index):
        return self.tensors[self.names[index]].is_shape_tensor

    def is_execution_binding(self, index):
        return not self.is_shape_binding(index)


def module(release, driver, log):
    """What `import tensorrt` gives. Each build adds a line of JSON to the log."""

    def build(network, config):
        with open(log, "a") as file:
            settings = {
                "flags": sorted(config.flags),
                "workspace": getattr(config, "max_workspace_size", 0) >> 20,
                "shapes": config.profiles[0].shapes if config.profiles else {},
                "pinned": [layer.name for layer in network.layers if layer.precision],
                "typed": network.is_strongly_typed,
            }
            print(json.dumps(settings), file=file)
        return (EngineByName if release >= (8, 5) else EngineByBinding)(network, config, driver)

    def parser(network, logger):
        if release > (7, 1):
            return SimpleNamespace(parse_from_file=lambda path: network.load(onnx.load(path)))
        return SimpleNamespace(parse=lambda content: network.load(onnx.load_from_string(content)))

    builder = SimpleNamespace(
        create_network=lambda flags: Network(release, flags),
        create_builder_config=lambda: Config(release),
        create_optimization_profile=Profile,
        **{"build_serialized_network" if release >= (8, 0) else "build_engine": build},
    )
    flags = {"TF32": (7, 1), "FP16": (7, 0), "INT8": (7, 0), "OBEY_PRECISION_CONSTRAINTS": (8, 2)}
    flags = [name for name, since in flags.items() if since <= release and (release < (11, 0) or name == "TF32")]
    network_flags = {"EXPLICIT_BATCH": 0} if release < (11, 0) else {}
    network_flags |= {"STRONGLY_TYPED": 1} if release >= (10, 0) else {}
    return SimpleNamespace(
        __version__="{}.{}.1.9".format(*release),
        Logger=type("Logger", (), {"ERROR": 1, "__init__": lambda self, level: None}),
        init_libnvinfer_plugins=lambda logger, namespace: True,
        Builder=lambda logger: builder,
        OnnxParser=parser,
        BuilderFlag=SimpleNamespace(**{name: name for name in flags}),
        NetworkDefinitionCreationFlag=SimpleNamespace(**network_flags),
        DataType=DataType,
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: plan),
        TensorIOMode=SimpleNamespace(INPUT="input"),
        TensorLocation=SimpleNamespace(HOST="host"),
        IOutputAllocator=object,
    )
