"""Write a model so that one rename makes all of it appear, weights file included."""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto

from onnxfix._files import wire
from onnxfix._graph.ir import Model
from onnxfix._graph.tensor import Blob, MappedFile, Tensor
from onnxfix._graph.writing import write_model
from onnxfix._support import limits
from onnxfix._support.errors import InputError

# onnx.proto asks for offsets that are multiples of the page size, so that runtimes can map the weights.
_ALIGNMENT = 4096
_BYTES_PER_NODE = 512

# The offset and the length of each weight.
_Places = dict[str, tuple[int, int]]


def exceeds_one_file(model: Model) -> bool:
    size = model.graph.weight_bytes
    return size + _BYTES_PER_NODE * sum(1 for _ in model.graph.all_nodes()) > limits.SINGLE_FILE_BYTES


def require_writable(path: Path) -> None:
    """Fail before the work instead of after it."""
    try:
        if path.exists() and not path.is_file():
            kind = "directory" if path.is_dir() else "device or pipe"
            raise InputError(f"{path} is a {kind}. Name a file to write.")
        if not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: the folder {path.parent} does not exist. Create it first.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path} cannot be written: it is read-only. Choose another path.")
        tempfile.TemporaryFile(dir=path.parent).close()
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: Exception) -> InputError:
    why = getattr(error, "strerror", None) or error
    return InputError(f"{path} cannot be written: {why}. Nothing was changed; make room or choose another path.")


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    require_writable(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxfix-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise _unwritable(path, error) from None


def _take_permissions(staged: Path, path: Path) -> None:
    """Those who may read `path` may read the new file, and nobody else."""
    if not path.exists():
        return
    status = path.stat()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # Only a member may give a file to a group.
            os.chown(staged, -1, status.st_gid)
    os.chmod(staged, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)


def _commit(staged: Path, path: Path) -> None:
    _take_permissions(staged, path)
    os.replace(staged, path)


def save_text(path: Path, text: str) -> None:
    with _staging(path) as folder:
        (folder / "text").write_text(text, encoding="utf-8", errors="backslashreplace")
        _commit(folder / "text", path)


def save_beside(path: Path, suffix: str, content: bytes) -> Path:
    """Write a file that goes with `path` and that the user did not name. Returns the name that was free for it."""
    with _staging(path) as folder:
        staged = folder / "content"
        staged.write_bytes(content)
        _take_permissions(staged, path)
        while True:
            beside = path.with_name(_free_name(staged, path.parent, path.stem, suffix))
            if _added(staged, beside) or _is_copy(beside, staged):
                return beside


def save(model: Model, path: Path, accept: Callable[[Path], None] | None = None) -> Path | None:
    """Returns the weights file, if there is one; none is ever removed or written over.

    `accept` sees the finished model first, and may raise.
    """
    has_weights = any(tensor.is_weight for tensor in model.graph.all_constants().values())
    with _staging(path) as folder:
        staged = folder / path.name
        if not (has_weights and (model.external_data or exceeds_one_file(model))):
            _write_single(model, staged)
            if accept:
                accept(staged)
            _commit(staged, path)
            return None
        weights = staged.with_name(staged.name + ".data")
        places = _write_weights(model, weights)
        _take_permissions(weights, path)
        # The model names its weights file, so if another run takes that name meanwhile, it is written again.
        while True:
            name = _free_name(weights, path.parent, path.name, ".data", lambda name: _is_read(name, path))
            weights = weights.rename(weights.with_name(name))
            _write_without_weights(model, staged, name, places)
            if accept:
                accept(staged)
            if _published(staged, weights, path):
                return path.with_name(name)


def _published(staged: Path, weights: Path, path: Path) -> bool:
    """Move the weights and then the model into place. False if other weights have their name by now."""
    beside = path.with_name(weights.name)
    is_new = _added(weights, beside)
    if not (is_new or _is_copy(beside, weights)):
        return False
    try:
        _commit(staged, path)
    except BaseException:
        if is_new and not _names(path, beside.name):
            beside.unlink(missing_ok=True)
        raise
    return True


def _added(staged: Path, path: Path) -> bool:
    """Move a file to a name that nothing has. Of two runs that try at once, one fails."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        os.replace(staged, path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return True


def _is_copy(file: Path, staged: Path) -> bool:
    try:
        return not file.is_symlink() and filecmp.cmp(file, staged, shallow=False)
    except OSError:
        return False


def _is_read(name: str, path: Path) -> bool:
    """Whether a model beside `path`, such as a copy of an earlier one, would take a file of this name for its own."""
    others = (file for file in path.parent.iterdir() if file.name != path.name)
    return any(_names(file, name) for file in others if ".onnx" in file.name.lower() and file.suffix != ".data")


def _names(model: Path, weights: str) -> bool:
    try:
        return model.is_file() and os.fsencode(weights) in wire.without_weights(MappedFile(model))
    except (OSError, InputError, wire.WireError):
        return False


def _free_name(
    staged: Path, folder: Path, stem: str, suffix: str, is_reserved: Callable[[str], bool] = lambda name: False
) -> str:
    """The name of a file with the same content; or else the plain name if it is free; or else one with a hash."""
    pattern = re.compile(re.escape(stem) + r"(\.[0-9a-f]{12})?" + re.escape(suffix))
    for file in sorted(folder.iterdir()):
        if pattern.fullmatch(file.name) and _is_copy(file, staged):
            return file.name
    name = stem + suffix
    if not (os.path.lexists(folder / name) or is_reserved(name)):
        return name
    with open(staged, "rb") as content:
        digest = hashlib.file_digest(content, "sha256")
    while os.path.lexists(folder / (name := f"{stem}.{digest.hexdigest()[:12]}{suffix}")):
        digest.update(b"taken")
    return name


def _chunks(raw: Blob | bytes) -> Iterable[bytes]:
    return raw.chunks() if isinstance(raw, Blob) else [raw]


def _finish(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _write_single(model: Model, staged: Path) -> None:
    """Protobuf appends to a repeated field, so weights can follow the rest of the graph one by one."""
    streamed = {name: tensor for name, tensor in model.graph.constants.items() if tensor.is_weight}
    proto = write_model(model, lambda name, tensor: None if name in streamed else tensor.to_proto(name))
    pieces: list[Blob | bytes] = [proto.graph.SerializeToString()]
    for name, tensor in streamed.items():
        raw = tensor.raw()
        head = tensor.header(name).SerializeToString() + wire.sized_field(wire.TENSOR_RAW_DATA, _length(raw))
        pieces += [wire.sized_field(wire.GRAPH_INITIALIZER, len(head) + _length(raw)) + head, raw]
    proto.ClearField("graph")
    # The fields stay in protobuf's order: OpenVINO takes a file for ONNX only if its first three are all different.
    front = {field.name: value for field, value in proto.ListFields() if field.number < wire.MODEL_GRAPH}
    for name in front:
        proto.ClearField(name)
    with open(staged, "wb") as file:
        file.write(
            ModelProto(**front).SerializeToString() + wire.sized_field(wire.MODEL_GRAPH, sum(map(_length, pieces)))
        )
        for piece in pieces:
            file.writelines(_chunks(piece))
        file.write(proto.SerializeToString())
        _finish(file)


def _length(raw: Blob | bytes) -> int:
    return raw.length if isinstance(raw, Blob) else len(raw)


def _write_weights(model: Model, data: Path) -> _Places:
    places = {}
    with open(data, "wb") as file:
        for name, tensor in model.graph.all_constants().items():
            if tensor.is_weight:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                raw = tensor.raw()
                places[name] = file.tell(), _length(raw)
                file.writelines(_chunks(raw))
        _finish(file)
    return places


def _write_without_weights(model: Model, staged: Path, location: str, places: _Places) -> None:
    def store(name: str, tensor: Tensor) -> TensorProto:
        return wire.external(tensor.header(name), location, *places[name]) if name in places else tensor.to_proto(name)

    with open(staged, "wb") as file:
        file.write(write_model(model, store).SerializeToString())
        _finish(file)
