"""Run an ONNX model in one runtime, in float32 where the runtime allows it.

    python runtimes.py RUNTIME model.onnx in.npz out.npz

in.npz holds arr_0, arr_1, ... by input position (initializers do not count); out.npz gets the same, in the model's
output order. Exit 0: it ran. Exit 1: the runtime refused, and its message is on stderr. Exit 2: bad usage,
or the runtime is not installed.
Several of these runtimes abort or hang on some models, so call this in a child process, with a timeout.

Needs Python 3.8 or later, numpy and the one runtime. It never changes the model's file.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator, List, NamedTuple

import numpy as np
import providers

Arrays = List[np.ndarray]


class Refused(Exception):
    """The runtime reported a failure by a return code or a log line, not by an exception."""


# A model's inputs and outputs, read straight from the protobuf so that onnx need not be installed.


class Port(NamedTuple):
    name: str
    rank: int | None


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[at]
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at


def _fields(data: memoryview, *path: int) -> Iterator[memoryview]:
    """The length-delimited fields found by following these field numbers."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == 0:
            _, at = _varint(data, at)
        elif key & 7 == 2:
            size, at = _varint(data, at)
            if key >> 3 == path[0]:
                body = data[at : at + size]
                yield from _fields(body, *path[1:]) if path[1:] else [body]
            at += size
        else:
            at += 8 if key & 7 == 1 else 4


def ports(model: Path) -> tuple[list[Port], list[Port]]:
    """The inputs that must be fed, and the outputs."""
    graph_field, initializer_field, input_field, output_field = 7, 5, 11, 12

    def port(info: memoryview) -> Port:
        shape = next(_fields(info, 2, 1, 2), None)  # type.tensor_type.shape
        return Port(bytes(next(_fields(info, 1))).decode(), None if shape is None else len(list(_fields(shape, 1))))

    graph = next(_fields(memoryview(model.read_bytes()), graph_field))
    weights = {bytes(name).decode() for name in _fields(graph, initializer_field, 8)}
    inputs = [p for p in map(port, _fields(graph, input_field)) if p.name not in weights]
    return inputs, [port(info) for info in _fields(graph, output_field)]


def _with_rank(array: np.ndarray, port: Port) -> np.ndarray:
    """Undo the padding of a scalar or a vector by a runtime that has no such rank. Other shapes are left alone."""
    if port.rank == 0 and array.size == 1:
        return array.reshape(())
    if port.rank == 1 and array.ndim > 1 and array.size in array.shape:
        return array.reshape(-1)
    return array


@contextlib.contextmanager
def _scratch_copy(model: Path) -> Iterator[Path]:
    """Work on a copy in a fresh working directory: converters write beside the model, or over it."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copyfile(model, Path(folder, "model.onnx")))
        for entry in _fields(memoryview(model.read_bytes()), 7, 5, 13):  # graph.initializer.external_data
            if bytes(next(_fields(entry, 1))) == b"location":
                name = Path(bytes(next(_fields(entry, 2))).decode()).name
                if not Path(folder, name).exists():
                    shutil.copyfile(model.parent / name, Path(folder, name))
        os.chdir(folder)
        try:
            yield copy
        finally:
            os.chdir(before)


# The runtimes.


def opencv(model: Path, arrays: Arrays) -> Arrays:
    """OpenCV 4.5 to 5.x, with the engine that readNetFromONNX picks by default."""
    import cv2

    inputs, outputs = ports(model)
    net = cv2.dnn.readNetFromONNX(str(model))
    for port, array in zip(inputs, arrays):
        if cv2.__version__.startswith("4") and array.dtype != np.float32:
            array = array.astype(np.float32)  # 4.x computes everything in float32, and takes no int64 array.
        if array.ndim == 3 and hasattr(cv2, "Mat"):
            array = cv2.Mat(array, wrap_channels=False)  # Or the last axis is taken for colour channels.
        net.setInput(array, port.name)
    results = net.forward([port.name for port in outputs])
    if any(result is None for result in results):
        raise Refused("OpenCV returned no array for an output")
    return [_with_rank(np.array(result), port) for result, port in zip(results, outputs)]


def openvino(model: Path, arrays: Arrays) -> Arrays:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or the import below sends an event.
    import openvino as ov

    # Without the hint it computes in bfloat16 or float16 on CPUs that have them.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}
    core = ov.Core()
    compiled = core.compile_model(core.read_model(str(model)), "CPU", settings)
    given = {port.name: array for port, array in zip(ports(model)[0], arrays)}
    feed = {}
    for index, port in enumerate(compiled.inputs):  # It drops unused inputs, and may rename the others.
        names = sorted(port.get_names() & given.keys())
        feed[index] = given[names[0]] if names else arrays[index]
    results = compiled(feed)
    return [np.array(results[index]) for index in range(len(compiled.outputs))]


def rknn(model: Path, arrays: Arrays) -> Arrays:
    """Rockchip's compiler for the RK3588, then its simulator. There is no float32 mode: expect float16's error."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from rknn.api import RKNN

    with _scratch_copy(model) as copy:
        toolkit = RKNN()
        steps: dict[str, Callable[[], Any]] = {
            "config": lambda: toolkit.config(target_platform="rk3588"),
            "load_onnx": lambda: toolkit.load_onnx(str(copy)),
            "build": lambda: toolkit.build(do_quantization=False),
            "init_runtime": lambda: toolkit.init_runtime(target=None),  # The simulator. A name looks for a board.
        }
        for name, step in steps.items():
            if step():
                raise Refused(f"RKNN's {name} failed; its reason is in the log above")
        results = toolkit.inference(list(arrays), data_format=["nchw"] * len(arrays))
        if results is None:
            raise Refused("RKNN's inference failed; its reason is in the log above")
        return [_with_rank(np.array(result), port) for result, port in zip(results, ports(model)[1])]


RUNTIMES: dict[str, Callable[[Path, Arrays], Arrays]] = {run.__name__: run for run in (opencv, openvino, rknn)}
RUNTIMES.update({name: functools.partial(providers.run, name) for name in providers.PLUGINS})


def main(argv: list[str]) -> int:
    if len(argv) != 4 or argv[0] not in RUNTIMES:
        print(f"usage: runtimes.py {{{','.join(RUNTIMES)}}} model.onnx in.npz out.npz", file=sys.stderr)
        return 2
    runtime, model, source, destination = argv
    with np.load(source) as data:
        arrays = [data[f"arr_{index}"] for index in range(len(data.files))]
    try:
        results = RUNTIMES[runtime](Path(model).resolve(), arrays)
    except ImportError as error:
        print(f"{runtime} is not installed: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        print(f"{runtime}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    with open(destination, "wb") as file:
        np.savez(file, *results)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
