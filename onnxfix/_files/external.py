"""Find the data of tensors that lies outside their messages."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto

from onnxfix._files import wire
from onnxfix._files.formats import GIT_LFS_POINTER
from onnxfix._graph import dtypes
from onnxfix._graph.ir import Model
from onnxfix._graph.tensor import Blob, MappedFile
from onnxfix._support import limits
from onnxfix._support.errors import InputError


def open_mapped(path: Path, if_missing: str) -> MappedFile:
    try:
        if path.is_dir():
            inside = sorted(child.name for child in path.iterdir() if child.suffix.lower() == ".onnx")
            examples = f": {', '.join(inside[:5])}" if inside else ""
            raise InputError(f"{path} is a directory. Name a file in it{examples}.")
        if not path.exists():
            raise InputError(if_missing)
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the model to a file first.")
        # Windows, which has no pread, cannot rename or replace an open file. A save does that to IN and to its draft.
        return MappedFile(path, copied=not hasattr(os, "pread"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None


class ExternalData:
    """The weights files of one model, opened as its tensors name them."""

    def __init__(self, model_file: MappedFile) -> None:
        self._model_file = model_file
        self.files: dict[str, MappedFile] = {}

    def locate(self, tensor: TensorProto) -> Blob:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location != wire.THIS_FILE and location not in self.files:
            self.files[location] = self._open_beside_model(location)
        file = self.files.get(location, self._model_file)
        needed = _stored_bytes(tensor)
        try:
            offset = int(entries.get("offset", 0))
            # As in onnxruntime, a length of 0 means that none is stated.
            length = int(entries.get("length", 0)) or needed
        except ValueError:
            raise InputError(f"The external data entry of {tensor.name!r} is damaged. Export it again.") from None
        if min(offset, length) < 0 or offset + length > file.size:
            raise InputError(
                f"The weights file {file.path} is too short: it has {file.size:,} bytes, and {tensor.name!r} "
                f"ends at byte {offset + length:,}. Copy it again, from the same export as the model."
            )
        if length != needed:
            raise InputError(
                f"The data of {tensor.name!r} does not fit its shape {list(tensor.dims)}: "
                f"it needs {needed} bytes and has {length}. Copy or export the model again."
            )
        return Blob(file, offset, length)

    def read_into_messages(self, model: Model) -> None:
        """Functions and rare kinds of attribute stay protobuf messages, which are saved as they are."""
        attributes = (value for node in model.graph.all_nodes() for value in node.attrs.values())
        messages = [model.header, *(value for value in attributes if type(value) is AttributeProto)]
        found = [(tensor, self.locate(tensor)) for message in messages for tensor in _external_tensors(message)]
        if sum(blob.length for _, blob in found) > limits.SINGLE_FILE_BYTES:
            raise InputError(
                f"The functions of {self._model_file.path} hold more than 2 GB of constants, which is the limit. "
                "Pass the weights to the functions as inputs."
            )
        for tensor, blob in found:
            tensor.raw_data = b"".join(blob.chunks())
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    def _open_beside_model(self, location: str) -> MappedFile:
        model = self._model_file.path
        outside = InputError(
            f"{model} keeps its weights in {location!r}, which is outside the model's folder. "
            "Save the model again with its weights beside it."
        )
        if not isinstance(location, str) or not location or "\x00" in location:
            raise InputError(f"{model} has an external data entry without a usable location. Export it again.")
        if PureWindowsPath(location).anchor or ".." in PurePosixPath(location.replace("\\", "/")).parts:
            raise outside
        # In the Hugging Face cache, the model and its weights are both links into one other folder.
        folders = [model.parent.resolve(), model.resolve().parent]
        path = next((f / location for f in folders if os.path.lexists(f / location)), model.parent / location)
        if not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders):
            raise outside
        file = open_mapped(path, f"The weights file {path} is missing. Copy it beside the model, or export again.")
        if file.read(0, min(file.size, len(GIT_LFS_POINTER))) == GIT_LFS_POINTER:
            raise InputError(f"The weights file {path} is a Git LFS pointer. Run `git lfs pull`.")
        return file


def _stored_bytes(tensor: TensorProto) -> int:
    if tensor.data_type in dtypes.PLAIN:
        bits = dtypes.bits(tensor.data_type)
    else:
        # Types of less than a byte are packed. The first number in a type's name is its width, as in float4e2m1.
        width = re.search(r"\d+", dtypes.name(tensor.data_type))
        if width is None or tensor.data_type not in dtypes.KNOWN:
            raise InputError(f"{tensor.name!r} has a type that cannot be stored as raw data. Export the model again.")
        bits = int(width[0])
    return (math.prod(tensor.dims) * bits + 7) // 8


def _external_tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(inner)
