"""What is known about one tensor before the model runs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from onnx import TypeProto

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.symbolic import Shape, as_parameter, declared_size, from_parameter, is_symbolic
from onnxfix._graph.tensor import Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Fact:
    """What is known about one tensor before the model runs: its type, its shape, and perhaps its value."""

    dtype: int = 0
    shape: Shape | None = None
    # The serialized type of a sequence, map or optional.
    container: bytes | None = None
    # The whole value, where it is known; `stored` if the file holds it as an initializer.
    tensor: Tensor | None = None
    stored: bool = False
    # For a small integer tensor that is known in part: an object array of Dim.
    symbols: Array | None = None

    @staticmethod
    def of(tensor: Tensor, stored: bool = True) -> Fact:
        return Fact(tensor.dtype, tensor.shape, tensor=tensor, stored=stored)

    @staticmethod
    def from_proto(proto: TypeProto) -> Fact:
        kind = proto.WhichOneof("value")
        if kind != "tensor_type":
            return Fact(container=proto.SerializeToString() if kind else None)
        declared = proto.tensor_type
        if not declared.HasField("shape"):
            return Fact(declared.elem_type)
        sizes = (
            dim.dim_value if dim.HasField("dim_value") else from_parameter(dim.dim_param) for dim in declared.shape.dim
        )
        return Fact(declared.elem_type, tuple(sizes))

    def to_proto(self) -> TypeProto:
        proto = TypeProto()
        if self.container:
            proto.ParseFromString(self.container)
        elif self.dtype:
            proto.tensor_type.elem_type = self.dtype
            if self.shape is not None:
                proto.tensor_type.shape.SetInParent()
                for size in self.shape:
                    dim = proto.tensor_type.shape.dim.add()
                    if is_symbolic(size):
                        dim.dim_param = as_parameter(size)
                    elif isinstance(size, int):
                        dim.dim_value = size
        return proto

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape or () if isinstance(size, int))
        return sizes if len(sizes) == self.rank else None

    @property
    def key(self) -> Hashable:
        small = self.tensor.key if self.tensor and not self.tensor.is_weight else None
        return self.dtype, self.shape, self.container, small

    def declaration(self) -> Fact:
        """The type alone, as a file can state it."""
        return Fact(self.dtype, self.shape and tuple(map(declared_size, self.shape)), self.container)

    def with_dtype(self, dtype: int) -> Fact:
        return replace(self, dtype=dtype)

    def __str__(self) -> str:
        if self.container:
            return str(self.to_proto().WhichOneof("value")).removesuffix("_type")
        shape = self.declaration().shape
        sizes = "..." if shape is None else ",".join("?" if size is None else str(size) for size in shape)
        return f"{dtypes.name(self.dtype)}[{sizes}]"


UNKNOWN = Fact()


def shapes_clash(first: Shape | None, second: Shape | None) -> bool:
    if first is None or second is None:
        return False
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def either(first: Fact, second: Fact) -> Fact:
    """What holds for a value that may be the first or the second."""
    shape = None
    if first.shape is not None and second.shape is not None and first.rank == second.rank:
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    container = first.container or second.container
    if first.container != second.container and container:
        container = _without_shapes(container)
    return Fact(first.dtype or second.dtype, shape, container)


def _without_shapes(container: bytes) -> bytes:
    proto = inner = TypeProto.FromString(container)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return proto.SerializeToString()
