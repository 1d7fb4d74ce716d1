"""Export straight from PyTorch, for the failures that come before any file exists."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxfix._commands.apply_passes import Result
from onnxfix._pipeline.option_kinds import names
from onnxfix._pipeline.options import Options, PathOption
from onnxfix._support.errors import InputError, memory_guard
from onnxfix._support.wording import install_command


def export(
    module: Any,
    args: Any,
    path: str | os.PathLike[str],
    target: PathOption = None,
    opset: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    **options: Any,
) -> Result:
    """Export a torch.nn.Module, repair it for the target, check it against PyTorch's outputs, and write it.

    ``forward`` may take and return dicts, lists, tuples, dataclasses and objects that hold tensors, such as a
    key-value cache. Inputs are named after its parameters and outputs after the keys, unless ``input_names`` and
    ``output_names`` name the first ones. Returned values that are not tensors are left out and listed in the report.

    ``dynamic_axes`` names the sizes that may vary, as in ``{"image": {0: "batch"}}`` or ``{"image": [0]}``. The name
    of a parameter stands for all the tensors in it. Each size is checked against PyTorch at other values, and one
    that the export baked in is a VerificationError. The other keywords are those of ``apply_passes``.

    The module and the arguments are left as they were.
    """
    try:
        import torch
    except ImportError:
        raise InputError(f"onnxfix.export needs torch: {install_command('torch', 'onnxscript')}") from None
    from onnxfix._commands.export_job import exported_job
    from onnxfix._torch.axes import DynamicAxes
    from onnxfix._torch.call import Call

    if not isinstance(module, torch.nn.Module):
        what = "a tensor" if isinstance(module, torch.Tensor) else f"a {type(module).__name__}"
        raise InputError(
            f"export needs the module itself, and got {what}. Pass model, not its result model(x); "
            "for a checkpoint, load it into the module first."
        )
    if taken := {"input_data", "expected"} & options.keys():
        raise InputError(f"export takes no {min(taken)}: it checks with args and PyTorch's own outputs.")
    settings = Options.parse({**options, "target": target, "opset": opset})
    positional = args if isinstance(args, tuple) else (args,)
    call = Call(module, positional, kwargs or {}, _names("input", input_names), _names("output", output_names))
    axes = DynamicAxes(dynamic_axes or {}, call)
    with memory_guard(), tempfile.TemporaryDirectory() as folder:
        job = exported_job(call, axes, settings, Path(folder))
        return Result(job.execute(Path(path)), job)


def _names(side: str, given: Sequence[str] | None) -> tuple[str, ...]:
    if not all(isinstance(name, str) and name for name in names(given)):
        raise InputError(f"{side}_names takes a list of names, not {given!r}.")
    return names(given)
