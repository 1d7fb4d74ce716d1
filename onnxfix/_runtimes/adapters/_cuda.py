"""Memory on an NVIDIA GPU, through the driver's own library, so that neither pycuda nor PyTorch is needed."""

import ctypes
import os
from typing import Any, Tuple

import numpy as np

from onnxfix._runtimes.protocol import Trouble

_DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
# The driver's errors that no model is to blame for.
_TROUBLES = {2: "the GPU is out of memory", 46: "the GPU is busy", 100: "there is no GPU"}


class Gpu:
    """The memory of an NVIDIA GPU. Nothing is freed: the process ends with the run."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL(_DRIVER)
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name: str, *arguments: Any) -> None:
        code = getattr(self._driver, name)(*arguments)
        if code in _TROUBLES:
            raise Trouble(_TROUBLES[code])
        if code:
            raise OSError(f"{name} gave CUDA error {code}")

    def attribute(self, number: int) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), number, 0)
        return value.value

    def allocate(self, size: int) -> int:
        pointer = ctypes.c_uint64()
        # An empty tensor needs an address too.
        self._call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(max(size, 16)))
        return pointer.value

    def upload(self, array: Any) -> int:
        address = self.allocate(array.nbytes)
        if array.nbytes:
            source = ctypes.c_void_p(array.ctypes.data)
            self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), source, ctypes.c_size_t(array.nbytes))
        return address

    def download(self, address: int, shape: Tuple[int, ...], dtype: str) -> Any:
        array = np.empty(shape, dtype)
        if array.nbytes:
            destination = ctypes.c_void_p(array.ctypes.data)
            self._call("cuMemcpyDtoH_v2", destination, ctypes.c_uint64(address), ctypes.c_size_t(array.nbytes))
        return array

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")


def compute_capability() -> str:
    """Such as "86". It is empty without a GPU."""
    try:
        gpu = Gpu()
        return f"{gpu.attribute(_CAPABILITY_MAJOR)}{gpu.attribute(_CAPABILITY_MINOR)}"
    except (OSError, Trouble):
        return ""
