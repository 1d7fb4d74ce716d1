"""Constants, whether they live in memory or stay in the file that they came from."""

from __future__ import annotations

import functools
import math
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._support.errors import InputError
from onnxfix._support.limits import WEIGHT_BYTES

# Small enough to stay in the processor's cache between the read and the write.
_CHUNK_BYTES = 1 << 18


class MappedFile:
    """A file held open, so that its weights outlive a rename over its path."""

    def __init__(self, path: Path, copied: bool = False) -> None:
        """With `copied`, what is held is a temporary copy."""
        self.path = path
        self._absolute = path.absolute()
        self._file = _temporary_copy(path) if copied else open(path, "rb", buffering=0)  # noqa: SIM115 (see below)
        weakref.finalize(self, self._file.close)
        self._as_opened = os.fstat(self._file.fileno())
        self.size = self._as_opened.st_size
        self.view = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b"")

    def read(self, offset: int, length: int) -> bytes:
        """Copy bytes out without leaving the file's pages mapped into this process."""
        if sys.platform != "win32" and hasattr(os, "pread"):
            data = os.pread(self._file.fileno(), length, offset)
        else:
            data = bytes(self.view[offset : offset + length])
        self.require_unchanged()
        return data

    def require_unchanged(self) -> None:
        if self._was_written():
            raise InputError(
                f"{self.path} changed while it was in use, so its weights are not the ones that were checked. "
                "Run again once nothing writes to it."
            )

    def _was_written(self) -> bool:
        before = self._as_opened
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        if now.st_ctime_ns == before.st_ctime_ns:
            return False
        # `cp -p` writes and then sets the time back. A move, a link or a chmod changes the ctime too, harmlessly.
        is_in_place = self._absolute.exists() and os.path.samestat(now, self._absolute.stat())
        return is_in_place and _links_and_rights(now) == _links_and_rights(before)


def _temporary_copy(path: Path) -> IO[bytes]:
    with open(path, "rb") as original:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        shutil.copyfileobj(original, copy, _CHUNK_BYTES)
    copy.flush()
    return copy


def _links_and_rights(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


@dataclass(frozen=True)
class Blob:
    """The place of a tensor's bytes in a file."""

    file: MappedFile
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.length, _CHUNK_BYTES):
            yield self.file.read(self.offset + start, min(_CHUNK_BYTES, self.length - start))


class Tensor:
    """An immutable constant without a name. Its source is an array, a full proto, or a proto and a blob."""

    def __init__(self, source: Array | TensorProto, blob: Blob | None = None) -> None:
        self._source = source
        self.blob = blob
        if isinstance(source, TensorProto):
            self.dtype = int(source.data_type)
            self.shape = tuple(source.dims)
        else:
            self.dtype = dtypes.from_numpy(source.dtype)
            self.shape = tuple(source.shape)
        self.size = math.prod(self.shape)

    def __reduce__(self) -> tuple[type[Tensor], tuple[Array | TensorProto]]:
        """A pickle holds the values, as the file may be gone when it is read."""
        return Tensor, (self.to_proto("") if self.blob else self._source,)

    @property
    def nbytes(self) -> int:
        return self.blob.length if self.blob else self.size * dtypes.to_numpy(self.dtype).itemsize

    @property
    def is_weight(self) -> bool:
        # onnxruntime needs shapes and indices inline; none of those come near this size.
        return self.nbytes >= WEIGHT_BYTES and self.dtype != dtypes.STRING

    @functools.cached_property
    def array(self) -> Array:
        if not isinstance(self._source, TensorProto):
            return np.asarray(self._source)  # Arithmetic on an array without axes gives a scalar.
        if self.blob and self.dtype in dtypes.PLAIN | {dtypes.BFLOAT16}:
            flat = np.frombuffer(self.blob.file.view, dtypes.to_numpy(self.dtype), self.size, self.blob.offset)
            return flat.reshape(self.shape)
        return numpy_helper.to_array(self.to_proto("") if self.blob else self._source)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for equal small tensors. A weight equals only itself, so that it is never read for this."""
        if self.is_weight:
            return self
        content = tuple(self.array.flat) if self.dtype == dtypes.STRING else self.array.tobytes()
        return self.dtype, self.shape, content

    def header(self, name: str) -> TensorProto:
        """The proto without its data."""
        proto = TensorProto(name=name, data_type=self.dtype, dims=self.shape)
        if isinstance(self._source, TensorProto):
            if self._source.doc_string:
                proto.doc_string = self._source.doc_string
            proto.metadata_props.extend(self._source.metadata_props)
        return proto

    def raw(self) -> Blob | bytes:
        if self.blob:
            return self.blob
        if isinstance(self._source, TensorProto) and self._source.HasField("raw_data"):
            return self._source.raw_data
        return numpy_helper.from_array(self.array).raw_data

    def to_proto(self, name: str) -> TensorProto:
        proto = self.header(name)
        if self.dtype == dtypes.STRING:
            full = self._source if isinstance(self._source, TensorProto) else numpy_helper.from_array(self._source)
            proto.string_data.extend(full.string_data)
        else:
            raw = self.raw()
            proto.raw_data = b"".join(raw.chunks()) if isinstance(raw, Blob) else raw
        return proto
