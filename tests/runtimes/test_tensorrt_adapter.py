"""The adapter's way of running an engine, which needs a GPU, against stand-ins for the driver and for both APIs.

They compute with onnxruntime, through raw addresses, and hold the adapter to the rules that NVIDIA documents.
"""

import ctypes
import enum
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal, parse, run

from onnxfix._runtimes.adapters import tensorrt as adapter
from onnxfix._runtimes.protocol import Output, Request

DataType = enum.Enum("DataType", {"FLOAT": "f4", "INT32": "i4"})
TEXT = """g (float[n,6] x, int64[2] sizes) => (float[?,?] y, int64[2] shape, int64[2,?] where) {
    y = Reshape(x, sizes)  shape = Shape(y)  r = Relu(x)  where = NonZero(r) }"""
# Old releases bind int64 as int32. `sizes` and `shape` are shape tensors, which live on the host.
TYPES = {
    "x": DataType.FLOAT,
    "sizes": DataType.INT32,
    "y": DataType.FLOAT,
    "shape": DataType.INT32,
    "where": DataType.INT32,
}
DECLARED = {"x": (-1, 6), "sizes": (2,)}
ON_HOST = ("sizes", "shape")


class Driver:
    """libcuda, on the host's memory."""

    def __init__(self):
        self.blocks = {}
        self.cuInit = self.cuDevicePrimaryCtxRetain = self.cuCtxSetCurrent = self.cuCtxSynchronize = lambda *_: 0
        self.cuMemcpyHtoD_v2 = self.cuMemcpyDtoH_v2 = lambda to, source, size: (
            ctypes.memmove(to.value, source.value, size.value) and 0
        )

    def cuMemAlloc_v2(self, pointer, size):
        block = ctypes.create_string_buffer(size.value)
        pointer._obj.value = ctypes.addressof(block)
        self.blocks[pointer._obj.value] = block
        return 0


def at(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype.value).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype.value).reshape(shape)


class Engine:
    """It is its own execution context."""

    def __init__(self, model, ranges, driver):
        self.model, self.ranges, self.driver = model, ranges, driver
        self.names = [*DECLARED, *(info.name for info in model.graph.output)]
        self.given, self.addresses, self.allocators = {}, {}, {}

    def create_execution_context(self):
        return type(self)(self.model, self.ranges, self.driver)

    def accept(self, name, values):
        low, _, high = self.ranges[name]
        assert np.all(np.less_equal(low, values)) and np.all(np.less_equal(values, high))
        self.given[name] = tuple(values)

    def outputs(self, x=None):
        x = np.zeros(self.given["x"], "f4") if x is None else x
        return dict(zip(self.names[2:], run(self.model, x, self.given["sizes"]), strict=True))


class ByName(Engine):
    num_io_tensors = 5

    def get_tensor_name(self, index):
        return self.names[index]

    def get_tensor_dtype(self, name):
        return TYPES[name]

    def get_tensor_mode(self, name):
        return "input" if name in DECLARED else "output"

    def get_tensor_location(self, name):
        return "host" if name in ON_HOST else "device"

    def get_tensor_shape(self, name):
        return DECLARED.get(name) or ((2, -1) if name == "where" else self.outputs()[name].shape)

    def set_input_shape(self, name, shape):
        self.accept(name, shape)
        return True

    def set_tensor_address(self, name, address):
        assert (address in self.driver.blocks) == (name not in ON_HOST)
        self.addresses[name] = address
        if name == "sizes":
            self.accept(name, at(address, (2,), TYPES[name]).tolist())

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def execute_async_v3(self, stream):
        for name, value in self.outputs(at(self.addresses["x"], self.given["x"], TYPES["x"])).items():
            if name in self.allocators:
                self.addresses[name] = self.allocators[name].reallocate_output(name, 0, value.nbytes, 256)
                self.allocators[name].notify_shape(name, value.shape)
            at(self.addresses[name], value.shape, TYPES[name])[...] = value
        return True


class ByBinding(Engine):
    num_bindings = 4

    def serialize(self):
        return self

    def get_binding_name(self, index):
        return self.names[index]

    def get_binding_dtype(self, index):
        return TYPES[self.names[index]]

    def binding_is_input(self, index):
        return self.names[index] in DECLARED

    def is_shape_binding(self, index):
        return self.names[index] in ON_HOST

    def is_execution_binding(self, index):
        return self.names[index] not in ON_HOST

    def get_binding_shape(self, index):
        return DECLARED.get(self.names[index]) or self.outputs()[self.names[index]].shape

    def set_binding_shape(self, index, values):
        self.accept(self.names[index], values)

    set_shape_input = set_binding_shape

    def get_shape(self, index):
        return self.outputs()[self.names[index]].tolist()

    def execute_v2(self, addresses):
        y = self.outputs(at(addresses[0], self.given["x"], TYPES["x"]))["y"]
        at(addresses[2], y.shape, TYPES["y"])[...] = y
        return True


def stand_in(release, model, driver):
    ranges, flags = {}, {"TF32"}
    tensors = [
        SimpleNamespace(name=n, shape=s, dtype=TYPES[n], is_shape_tensor=n in ON_HOST) for n, s in DECLARED.items()
    ]
    config = SimpleNamespace(clear_flag=flags.remove, set_flag=flags.add, add_optimization_profile=lambda profile: 0)

    def create_network(explicit_batch):
        assert explicit_batch == (release < (10, 0))
        return SimpleNamespace(num_inputs=2, get_input=tensors.__getitem__, num_layers=0)

    def build(network, config):
        assert not flags and (release >= (8, 4) or config.max_workspace_size)
        return (ByName if release >= (8, 5) else ByBinding)(model, ranges, driver)

    def set_range(name, *rows):
        ranges[name] = rows

    builder = SimpleNamespace(
        create_network=create_network,
        create_builder_config=lambda: config,
        create_optimization_profile=lambda: SimpleNamespace(set_shape=set_range, set_shape_input=set_range),
        **{"build_serialized_network" if release >= (8, 0) else "build_engine": build},
    )
    if release >= (8, 4):
        config.set_memory_pool_limit = None
    parser = SimpleNamespace(**{"parse_from_file" if release > (7, 1) else "parse": bool})
    trt = SimpleNamespace(
        __version__="{}.{}.0".format(*release),
        Logger=type("Logger", (), {"ERROR": 1, "__init__": lambda self, level: None}),
        init_libnvinfer_plugins=lambda logger, namespace: True,
        Builder=lambda logger: builder,
        OnnxParser=lambda network, logger: parser,
        BuilderFlag=SimpleNamespace(TF32="TF32"),
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: plan),
        TensorIOMode=SimpleNamespace(INPUT="input"),
        TensorLocation=SimpleNamespace(HOST="host"),
        IOutputAllocator=object,
    )
    if release < (11, 0):
        trt.NetworkDefinitionCreationFlag = SimpleNamespace(EXPLICIT_BATCH=0)
    return trt


@pytest.mark.parametrize("release", [(7, 1), (8, 2), (8, 4), (8, 6), (10, 3), (11, 0)], ids=str)
def test_an_engine_runs_on_two_feeds(release, tmp_path, monkeypatch):
    model, driver = parse(TEXT), Driver()
    if release < (8, 5):  # No size may depend on the data.
        del model.graph.output[2]
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", stand_in(release, model, driver))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    feeds = [{"x": normal(2, 6), "sizes": np.array([3, 4])}, {"x": normal(5, 6), "sizes": np.array([15, 2])}]
    outputs = [Output(info.name, None) for info in model.graph.output]
    results = adapter.run(Request(str(tmp_path / "model.onnx"), feeds, outputs, True, {"fp16": False}))
    for feed, got in zip(feeds, results, strict=True):
        assert_close(got, run(model, *feed.values()))
