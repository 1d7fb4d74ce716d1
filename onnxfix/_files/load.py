"""Open a model without reading its weights."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxfix._files import wire
from onnxfix._files.external import ExternalData, open_mapped
from onnxfix._files.formats import other_format
from onnxfix._graph.ir import Model
from onnxfix._graph.reading import read_model
from onnxfix._graph.tensor import MappedFile
from onnxfix._support.errors import InputError, memory_guard
from onnxfix._support.limits import SUBGRAPH_DEPTH

Source = str | os.PathLike[str] | ModelProto
_NO_OUTPUTS = "has no graph outputs, so it is truncated or not an ONNX model. Export it again."


def load(source: Source) -> Model:
    with memory_guard():
        if isinstance(source, ModelProto):
            return _load_proto(source)
        if isinstance(source, str | os.PathLike):
            return _load_file(Path(source))
    raise InputError(f"The model must be a path or an onnx.ModelProto, not a {type(source).__name__}.")


def require_unchanged(model: Model) -> None:
    """Raises InputError if a file that holds the model's weights was written to since it was loaded."""
    for file in _mapped_files(model):
        file.require_unchanged()


def _mapped_files(model: Model) -> set[MappedFile]:
    return {tensor.blob.file for tensor in model.graph.all_constants().values() if tensor.blob}


def _load_proto(source: ModelProto) -> Model:
    if not source.graph.output:
        raise InputError(f"The model {_NO_OUTPUTS}")
    # The caller may edit its own message between the check and the save.
    private = ModelProto()
    private.CopyFrom(source)
    return read_model(private)


def _load_file(path: Path) -> Model:
    file = open_mapped(path, f"{path} does not exist. Check the path.")
    external = ExternalData(file)
    model = read_model(_parse(file), external.locate)
    external.read_into_messages(model)
    data_files = frozenset(each.path.resolve() for each in external.files.values())
    return replace(model, external_data=bool(data_files), data_files=data_files)


def _parse(file: MappedFile) -> ModelProto:
    try:
        proto = ModelProto.FromString(wire.without_weights(file))
    except wire.WireError as error:
        raise _not_a_model(file, _damaged(str(error))) from None
    except DecodeError as error:
        if "alloc" in str(error).lower():
            raise MemoryError from None
        why = "protobuf cannot parse it"
        if "depth" in str(error).lower():
            why = f"its subgraphs are nested more than {SUBGRAPH_DEPTH} deep, which is the limit"
        raise _not_a_model(file, _damaged(why)) from None
    if not proto.graph.output:
        raise _not_a_model(file, _NO_OUTPUTS)
    return proto


def _damaged(why: str) -> str:
    return f"is truncated, damaged or not an ONNX model: {why}. Copy or export it again."


def _not_a_model(file: MappedFile, otherwise: str) -> InputError:
    """The first bytes are asked only now, as those of a sound model can look like another format's."""
    if what := other_format(file.read(0, min(file.size, 256))):
        return InputError(f"{file.path} is not an ONNX model: it is {what}")
    if file.path.suffix.lower() in (".engine", ".plan", ".trt"):
        return InputError(f"{file.path} looks like a TensorRT engine. Pass the ONNX file that it came from.")
    return InputError(f"{file.path} {otherwise}")
