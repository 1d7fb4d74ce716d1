"""Just enough of protobuf's wire format to leave weights in the file and to stream them back out."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import StringStringEntryProto, TensorProto

from onnxfix._graph.tensor import MappedFile
from onnxfix._support.limits import SUBGRAPH_DEPTH, WEIGHT_BYTES

# The location of a weight that stays in the model's own file. No real path can hold a NUL.
THIS_FILE = "\x00"

MODEL_GRAPH = 7
GRAPH_INITIALIZER = 5
TENSOR_RAW_DATA = 9

_VARINT = 0
_FIXED64 = 1
_SIZED = 2
_GROUP_START = 3
_GROUP_END = 4
_FIXED32 = 5
# For each message, the fields on the way to a tensor.
_ROUTES = {
    "model": {MODEL_GRAPH: "graph"},
    "graph": {1: "node", GRAPH_INITIALIZER: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


class WireError(ValueError):
    """The bytes are no protobuf message."""

    pass


def sized_field(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a message or bytes field."""
    return _encode(number << 3 | _SIZED) + _encode(length)


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def without_weights(file: MappedFile) -> bytes:
    """The serialized model, with each large raw_data replaced by a reference to where it lies."""
    return _strip(_Window(file), 0, file.size, "model", 0)


class _Window:
    """Buffered reads. Walking the mapping instead would pull the pages around every header into memory."""

    def __init__(self, file: MappedFile) -> None:
        self.file = file
        self._start = 0
        self._data = b""

    def varint(self, position: int, end: int) -> tuple[int, int]:
        if not self._start <= position <= self._start + len(self._data) - 10:
            self._start = position
            self._data = self.file.read(position, min(8192, self.file.size - position))
        value = 0
        for count in range(min(10, end - position)):
            byte = self._data[position - self._start + count]
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, position + count + 1
        raise WireError("it ends in the middle of a number")


def _large_fields(window: _Window, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, start, payload start and end of each field that could hold a weight."""
    # ONNX has no groups, so whatever lies in one is unknown, and is left to protobuf.
    open_groups = 0
    while position < end:
        start = position
        tag, position = window.varint(position, end)
        kind = tag & 7
        length = 0
        if kind == _VARINT:
            _, position = window.varint(position, end)
        elif kind == _SIZED:
            length, position = window.varint(position, end)
        elif kind in (_FIXED64, _FIXED32):
            length = 8 if kind == _FIXED64 else 4
        elif kind == _GROUP_START and open_groups < SUBGRAPH_DEPTH:
            open_groups += 1
        elif kind == _GROUP_END and open_groups:
            open_groups -= 1
        else:
            raise WireError("it is not in protobuf format")
        if position + length > end:
            raise WireError(f"it ends {position + length - end:,} bytes early")
        if length >= WEIGHT_BYTES and not open_groups:
            yield tag >> 3, start, position, position + length
        position += length


def _strip(window: _Window, begin: int, end: int, message: str, depth: int) -> bytes:
    if depth > 3 * SUBGRAPH_DEPTH + 4:
        raise WireError(f"its subgraphs are nested more than {SUBGRAPH_DEPTH} deep")
    pieces = []
    copied = begin
    reference = b""
    for number, start, payload, stop in _large_fields(window, begin, end):
        if message == "tensor" and number == TENSOR_RAW_DATA:
            reference = _reference(payload, stop - payload)
            replacement = b""
        elif inner := _ROUTES[message].get(number):
            stripped = _strip(window, payload, stop, inner, depth + 1)
            replacement = sized_field(number, len(stripped)) + stripped
        else:
            continue
        pieces += [window.file.read(copied, start - copied), replacement]
        copied = stop
    # The reference goes last, since a later data_location field would override it.
    return b"".join([*pieces, window.file.read(copied, end - copied), reference])


def _reference(offset: int, length: int) -> bytes:
    return external(TensorProto(), THIS_FILE, offset, length).SerializeToString()


def external(tensor: TensorProto, location: str, offset: int, length: int) -> TensorProto:
    entries = {"location": location, "offset": str(offset), "length": str(length)}
    tensor.external_data.extend(StringStringEntryProto(key=key, value=value) for key, value in entries.items())
    tensor.data_location = TensorProto.EXTERNAL
    return tensor
