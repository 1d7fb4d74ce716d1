"""Repair an ONNX model for the runtime that has to load it, and check every rewrite.

The names in ``__all__`` are the whole public interface. Every submodule is private.
"""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

from onnxfix._support.errors import InputError, OnnxFixError, UnsupportedError, VerificationError

__version__ = "0.2.0"
__all__ = ["InputError", "OnnxFixError", "Result", "UnsupportedError", "VerificationError", "apply_passes", "export"]

# onnxruntime reads this when it is first imported.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# In a checkout, passes/ sits beside this package instead of inside it.
_root = _os.path.dirname(_os.path.dirname(_os.path.abspath(__file__)))
if _os.path.isfile(_os.path.join(_root, "setup.cfg")):
    __path__.append(_root)

# Importing onnx takes most of a second, which --help and explain must not pay.
_LAZY = {"apply_passes": "apply_passes", "Result": "apply_passes", "export": "export"}

if _TYPE_CHECKING:
    from onnxfix._commands.apply_passes import Result, apply_passes
    from onnxfix._commands.export import export
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'onnxfix' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"onnxfix._commands.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
