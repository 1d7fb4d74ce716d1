"""apply_passes and its result."""

from __future__ import annotations

import functools
import inspect
import json
import os
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxfix._commands.repair import Job
from onnxfix._files.load import Source
from onnxfix._files.save import save
from onnxfix._graph.ir import Model
from onnxfix._graph.writing import write_model
from onnxfix._pipeline.options import FLAGS, Options, PathOption
from onnxfix._report.text import summary_text
from onnxfix._support import tracing
from onnxfix._support.errors import disk_guard, memory_guard


class Result:
    """A repaired model. ``report`` is the JSON report as a dict, and ``str(result)`` is the summary."""

    def __init__(self, _model: Model, _job: Job) -> None:
        self._model = _model
        self._files = _job.files
        self.report: dict[str, Any] = _job.record.to_dict()

    @functools.cached_property
    def model(self) -> ModelProto:
        """A copy with all weights in memory. Changing it does not change what ``save`` writes."""
        with memory_guard():
            return write_model(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically, with external data if the input had it or if it is over 2 GB."""
        with memory_guard():
            self._files.require_free(Path(path))
            save(self._model, Path(path))

    def __str__(self) -> str:
        return summary_text(self.report)


def apply_passes(
    model: Source,
    target: PathOption = None,
    opset: int | None = None,
    **keywords: Any,
) -> Result:
    """Repair a model for a target and check the result. The model, a path or a ModelProto, is never changed.

    The keywords are the command's options. ``passes`` also takes functions that edit an
    ``onnx_graphsurgeon.Graph``, and ``"default"`` for the whole pipeline.

    Raises UnsupportedError if blockers remain, InputError for a bad option or file, and
    VerificationError if the numeric check fails or needs inputs that cannot be made up.
    """
    options = Options.parse({"target": target, "opset": opset, **keywords})
    with tracing.shown(options.trace), memory_guard(), disk_guard():
        job = Job(model, options)
        result = Result(job.execute(), job)
    if options.json:
        print(json.dumps(result.report, indent=2))
    return result


def _with_every_keyword(signature: inspect.Signature) -> inspect.Signature:
    """So that help() and a shell's completion show the options."""
    positional = list(signature.parameters.values())[:-1]
    keywords = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None if flag.kind.placeholder else False)
        for key, flag in FLAGS.items()
        if key not in signature.parameters
    ]
    return signature.replace(parameters=[*positional, *keywords])


apply_passes.__signature__ = _with_every_keyword(inspect.signature(apply_passes))  # type: ignore[attr-defined]
