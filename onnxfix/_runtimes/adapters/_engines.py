"""Build and run an engine, in any release of TensorRT or TensorRT-RTX. `trt` is the vendor's module."""

import os
import re
from typing import Any, Dict, List

import numpy as np

from onnxfix._runtimes.adapters._cuda import Gpu
from onnxfix._runtimes.protocol import Request, Trouble

_NUMPY_TYPES = {"FLOAT": "f4", "HALF": "f2", "INT8": "i1", "INT32": "i4", "INT64": "i8", "BOOL": "?", "UINT8": "u1"}
# trtexec's default before 8.4.
_WORKSPACE_MEGABYTES = 16
_PRECISION_FLAGS = {"--fp16": "FP16", "--int8": "INT8"}
_ALIGNMENT = 256
# Without a GPU, TensorRT-RTX adds this to errors that have nothing to do with it.
_NO_GPU = re.compile(r"(?s)\s*\[checkMacros\.cpp::catchCudaError.*")

Feed = Dict[str, Any]


def _name(member: Any) -> str:
    """FLOAT for DataType.FLOAT. The enums of old bindings have no `name`."""
    return str(member).rpartition(".")[2]


def reason(error: str, log: str) -> str:
    """The builder gives its reason only in the log."""
    lines = [re.sub(r"^(\[[^\]]*\] )+", "", line) for line in log.splitlines() if "CUDA driver" not in line]
    first = next((line for line in lines if line.strip()), "")
    said = _NO_GPU.sub("", error) if "cudaError 35" in error else error
    return said if said.startswith("it does not parse") else f"{said} {first}".strip()


def flags_of(request: Request) -> Dict[str, str]:
    """The flags of the printed command, with their values."""
    return {word.partition("=")[0]: word.partition("=")[2] for word in request.settings["words"]}


def build(
    trt: Any, logger: Any, network_flags: int, request: Request, flags: Dict[str, str], capability: Any = None
) -> Any:
    """The serialized engine that trtexec builds with these flags. `capability` is the GPU that RTX builds for."""
    try:
        builder = trt.Builder(logger)
    except TypeError:  # How the bindings say that CUDA did not start.
        raise Trouble("its builder does not start, as the GPU is missing or busy") from None
    network = builder.create_network(network_flags)
    parser = trt.OnnxParser(network, logger)
    if not _parse(parser, request.model):
        raise RuntimeError(f"it does not parse it: {parser.get_error(0) if parser.num_errors else ''}")
    config = builder.create_builder_config()
    if not hasattr(config, "set_memory_pool_limit"):
        config.max_workspace_size = int(flags.get("--workspace", _WORKSPACE_MEGABYTES)) << 20
    if "--noTF32" in flags and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    for flag, name in _PRECISION_FLAGS.items():
        if flag in flags and hasattr(trt.BuilderFlag, name):  # Strongly typed releases have none.
            config.set_flag(getattr(trt.BuilderFlag, name))
    constraints = flags.get("--precisionConstraints", "none").upper() + "_PRECISION_CONSTRAINTS"
    if hasattr(trt.BuilderFlag, constraints):
        config.set_flag(getattr(trt.BuilderFlag, constraints))
        _pin_layers(trt, network, flags)
    if capability is not None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(capability, 0)
    _add_profile(builder, network, config, request)
    if hasattr(builder, "build_serialized_network"):
        plan = builder.build_serialized_network(network, config)
    else:
        engine = builder.build_engine(network, config)
        plan = None if engine is None else engine.serialize()
    if plan is None:
        raise RuntimeError("it parses it, but does not build it:")
    return plan


def _parse(parser: Any, path: str) -> bool:
    if hasattr(parser, "parse_from_file"):
        return bool(parser.parse_from_file(path))
    os.chdir(os.path.dirname(path))  # Where it then looks for external weights.
    with open(path, "rb") as file:
        return bool(parser.parse(file.read()))


def _pin_layers(trt: Any, network: Any, flags: Dict[str, str]) -> None:
    """As in trtexec, a name that no layer has is ignored, and a single output type stands for all of a layer's."""
    types = {"fp32": trt.DataType.FLOAT, "fp16": trt.DataType.HALF, "int32": trt.DataType.INT32}
    precisions, results = (
        dict(entry.rsplit(":", 1) for entry in flags.get(flag, "").split(",") if entry)
        for flag in ("--layerPrecisions", "--layerOutputTypes")
    )
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in precisions:
            layer.precision = types[precisions[layer.name]]
        if layer.name in results:
            names = results[layer.name].split("+")
            for index, name in enumerate(names if len(names) > 1 else names * layer.num_outputs):
                layer.set_output_type(index, types[name])


def _add_profile(builder: Any, network: Any, config: Any, request: Request) -> None:
    """One that covers the stated ranges and all the feeds. Like the printed one, it is tuned for a range's top."""
    profile = None
    for tensor in map(network.get_input, range(network.num_inputs)):
        is_dynamic = any(size < 0 for size in tuple(tensor.shape))
        if not (is_dynamic or tensor.is_shape_tensor):
            continue
        if profile is None:
            profile = builder.create_optimization_profile()
        values = [_fed(feed, tensor.name) for feed in request.feeds]
        if is_dynamic:
            ends = [end for end in request.settings["ranges"].get(tensor.name, ()) if _fits(end, tuple(tensor.shape))]
            profile.set_shape(tensor.name, *_span(ends[::-1] + [value.shape for value in values]))
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *_span([value.ravel() for value in values]))
    if profile is not None:
        config.add_optimization_profile(profile)


def _fits(shape: List[int], declared: Any) -> bool:
    """A search for a fault may have fixed some sizes."""
    return len(shape) == len(declared) and all(stated in (-1, size) for size, stated in zip(shape, declared))


def _span(rows: List[Any]) -> List[List[int]]:
    """The least, the one to tune for, and the greatest."""
    table = np.array(rows, np.int64)
    return [table.min(0).tolist(), table[0].tolist(), table.max(0).tolist()]


def _fed(feed: Feed, name: str) -> Any:
    """The parser puts two underscores before an input that is also an output."""
    return feed[name] if name in feed else feed[name[2:]]


def run_engine(trt: Any, logger: Any, plan: Any, request: Request) -> List[List[Any]]:
    gpu = Gpu()
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    # One for all feeds: before 10.0, a second context would get no profile.
    context = None if engine is None else engine.create_execution_context()
    if context is None:
        raise RuntimeError("it builds it, but does not load the engine:")
    results = []
    for feed in request.feeds:
        if hasattr(engine, "num_io_tensors"):
            outputs = _run_by_name(trt, gpu, engine, context, feed)
        else:
            outputs = _run_by_binding(gpu, engine, context, feed)
        results.append([outputs[output.name] for output in request.outputs])
    return results


def _require_success(succeeded: bool) -> None:
    if not succeeded:
        raise RuntimeError("it builds it, but the engine does not run:")


def _run_by_name(trt: Any, gpu: Gpu, engine: Any, context: Any, feed: Feed) -> Dict[str, Any]:
    """8.5 and later."""
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    types = {name: _NUMPY_TYPES[_name(engine.get_tensor_dtype(name))] for name in names}
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
    arrays = {}
    addresses = {}

    def bind(name: str, array: Any) -> None:
        arrays[name] = _aligned(array) if name in on_host else array
        addresses[name] = arrays[name].ctypes.data if name in on_host else gpu.upload(array)
        _require_success(context.set_tensor_address(name, addresses[name]) is not False)

    for name in inputs:
        bind(name, np.array(_fed(feed, name), types[name], order="C"))
        if -1 in tuple(engine.get_tensor_shape(name)):
            _require_success(context.set_input_shape(name, arrays[name].shape) is not False)
    allocators = {}
    outputs = [name for name in names if name not in inputs]
    for name in outputs:
        shape = tuple(context.get_tensor_shape(name))
        if -1 in shape:
            allocators[name] = _allocator(trt, gpu)
            context.set_output_allocator(name, allocators[name])
        else:
            bind(name, np.zeros(shape, types[name]))
    if on_host.intersection(outputs):  # This is what writes them.
        _require_success(not context.infer_shapes())
    _require_success(context.execute_async_v3(0))
    gpu.synchronize()
    results = {}
    for name in outputs:
        if name in allocators:
            results[name] = gpu.download(allocators[name].address, allocators[name].shape, types[name])
        elif name in on_host:
            results[name] = arrays[name]
        else:
            results[name] = gpu.download(addresses[name], arrays[name].shape, types[name])
    return results


def _aligned(array: Any) -> Any:
    """A copy at an address that setTensorAddress takes."""
    block = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, block.data, -block.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def _allocator(trt: Any, gpu: Gpu) -> Any:
    """For an output whose size depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            self.address = gpu.allocate(size)
            return self.address

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


def _run_by_binding(gpu: Gpu, engine: Any, context: Any, feed: Feed) -> Dict[str, Any]:
    """Before 8.5. A binding may be a shape, which lives on the host, a tensor on the GPU, or both."""
    indices = range(engine.num_bindings)
    types = [_NUMPY_TYPES[_name(engine.get_binding_dtype(index))] for index in indices]
    addresses = [0] * engine.num_bindings
    for index in filter(engine.binding_is_input, indices):
        array = np.array(_fed(feed, engine.get_binding_name(index)), types[index], order="C")
        if -1 in tuple(engine.get_binding_shape(index)):
            _require_success(context.set_binding_shape(index, array.shape) is not False)
        if engine.is_shape_binding(index):
            _require_success(context.set_shape_input(index, array.ravel().tolist()) is not False)
        addresses[index] = gpu.upload(array)
    outputs = [index for index in indices if not engine.binding_is_input(index)]
    shapes = {index: tuple(context.get_binding_shape(index)) for index in outputs}
    for index in outputs:
        _require_success(-1 not in shapes[index])  # The sizes of the inputs do not go together.
        addresses[index] = gpu.upload(np.zeros(shapes[index], types[index]))
    _require_success(context.execute_v2(addresses))
    results = {}
    for index in outputs:
        if engine.is_execution_binding(index):
            value = gpu.download(addresses[index], shapes[index], types[index])
        else:
            value = np.array(context.get_shape(index), types[index]).reshape(shapes[index])
        results[engine.get_binding_name(index)] = value
    return results
