"""PyTorch's two exporters. Each writes a file, and returns the range that it assumed for each dynamic axis."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from onnxfix._torch.axes import DynamicAxes, InputAxis
from onnxfix._torch.call import Call, Tensors, borrowed, copies

# The smallest and the largest length; None where there is no limit.
Assumed = dict[InputAxis, tuple[int, int | None]]

_EXPORT_OPSET = 18
_TRACING_OPSET = 17


def _with_torch_export(call: Call, inputs: Tensors, axes: DynamicAxes, file: Path) -> Assumed:
    # Names would be ignored by torch 2.6. With AUTO, a size that cannot vary shows as a number in the file.
    hints = tuple(dict.fromkeys(axes.of_tensor(name), torch.export.Dim.AUTO) or None for name in inputs)
    with borrowed(call.module), _quiet():
        program = torch.onnx.export(
            call.flat_module(),
            copies(inputs),
            input_names=list(inputs),
            output_names=list(call.outputs),
            dynamo=True,
            opset_version=_EXPORT_OPSET,
            dynamic_shapes=(hints,) if axes.sizes else None,
            verbose=False,
        )
        _name_sizes(program.model, axes)
        program.save(os.fspath(file))
    return _assumed(program.exported_program, list(inputs))


def _with_tracing(call: Call, inputs: Tensors, axes: DynamicAxes, file: Path) -> Assumed:
    with borrowed(call.module), _quiet():
        module = call.flat_module()
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            # The exporter's own tracing cannot call into TorchScript.
            module = torch.jit.trace(module, copies(inputs), check_trace=False)
        torch.onnx.export(
            module,
            copies(inputs),
            os.fspath(file),
            input_names=list(inputs),
            output_names=list(call.outputs),
            dynamo=False,
            opset_version=_TRACING_OPSET,
            dynamic_axes={axis.tensor: axes.of_tensor(axis.tensor) for axis in axes.names},
        )
    return {}


# torch.export comes first, since it refuses the data-dependent branches that tracing would freeze.
EXPORTERS: dict[str, Callable[[Call, Tensors, DynamicAxes, Path], Assumed]] = {
    "torch.export": _with_torch_export,
    "tracing": _with_tracing,
}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "Converting a tensor to", torch.jit.TracerWarning)
            yield
    finally:
        logging.disable(disabled)


def _name_sizes(model: Any, axes: DynamicAxes) -> None:
    """Put the caller's names in place of the exporter's symbols, such as s77."""
    graph = model.graph
    names: dict[str, str] = {}
    for value in graph.inputs:
        for position, name in axes.of_tensor(value.name).items():
            names.setdefault(str(value.shape[position]), name)

    def renamed(size: Any) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"[a-z]\w*", lambda word: names.get(word[0], word[0]), size.value)

    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            chosen = axes.of_tensor(value.name)
            value.shape = type(value.shape)(
                size if isinstance(size, int) else chosen.get(position) or renamed(size)
                for position, size in enumerate(value.shape)
            )


def _assumed(program: Any, names: list[str]) -> Assumed:
    """Where forward compares a size with a number, torch.export follows one branch and narrows the size's range."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    assumed: Assumed = {}
    for name, placeholder in zip(names, program.graph_signature.user_inputs, strict=False):
        for position, size in enumerate(getattr(values.get(placeholder), "shape", ())):
            if isinstance(size, torch.SymInt) and (limits := program.range_constraints.get(size.node.expr)):
                largest = int(limits.upper) if limits.upper.is_Integer else None
                assumed[InputAxis(name, position)] = (int(limits.lower), largest)
    return assumed
