"""--runtime-command: a program that takes MODEL.onnx IN.npz OUT.npz. No target file can name this adapter."""

import os
import subprocess
import tempfile
from typing import Any, List, Optional

from onnxfix._runtimes.protocol import Request, Tail, crash_name, load_values, save_values

TITLE = "the runtime command"
PACKAGES = ()
BUILT = "accepted it"
RAN = "ran it"
_SAID_BYTES = 1 << 16


def release() -> str:
    return ""


def run(request: Request) -> Optional[List[List[Any]]]:
    results = []
    for feed in request.feeds:
        folder = tempfile.mkdtemp()
        inputs = os.path.join(folder, "in.npz")
        outputs = os.path.join(folder, "out.npz")
        save_values(inputs, list(feed.values()))
        _call([*request.settings["command"], request.model, inputs, outputs])
        if os.path.exists(outputs):
            results.append(_outputs(outputs))
    if 0 < len(results) < len(request.feeds):
        raise RuntimeError("it wrote OUT.npz for some inputs, and not for others")
    return results or None


def _call(words: List[str]) -> None:
    errors = Tail(_SAID_BYTES)
    try:
        process = subprocess.Popen(words, stderr=errors.write_end)
    finally:
        errors.start()
    code = process.wait()
    if crash_name(code):
        raise ChildProcessError(f"{crash_name(code)} {errors.text().strip()}")
    if code:
        raise RuntimeError(errors.text().strip() or f"exit code {code}")


def _outputs(path: str) -> List[Any]:
    try:
        with open(path, "rb") as file:
            return load_values(file.read())
    except Exception as error:
        raise RuntimeError(f"its OUT.npz does not hold plain arrays called arr_0, arr_1, ... ({error})") from None
