"""From a call of a module to the job that repairs its export."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from onnxfix._commands.repair import Job
from onnxfix._files.load import load
from onnxfix._pipeline.options import Options
from onnxfix._support.errors import InputError, VerificationError, brief
from onnxfix._torch.axes import DynamicAxes
from onnxfix._torch.call import Call, arrays
from onnxfix._torch.exporters import EXPORTERS
from onnxfix._torch.other_sizes import BakedIn, OtherSizes, example_for_export, require_symbolic


def exported_job(call: Call, axes: DynamicAxes, options: Options, folder: Path) -> Job:
    """The job for the first export in which the dynamic sizes are dynamic."""
    example = example_for_export(call, axes)
    errors = []
    baked = []
    for way, exporter in EXPORTERS.items():
        file = folder / f"{way}.onnx"
        try:
            assumed = exporter(call, example, axes, file)
        except Exception as error:
            errors.append(f"With {way}: {brief(error.__cause__ or error, 300)}")
            continue
        exported = load(file)
        try:
            require_symbolic(exported, axes)
            job = Job(file, _with_example(options, call, exported.graph.input_names))
            is_checked = axes.sizes and not options.no_verify
            unchecked = OtherSizes(call, example, axes, options).check(job.repaired, assumed) if is_checked else ""
        except BakedIn as error:
            baked.append(f"With {way}, {error}")
            continue
        job.record.source = type(call.module).__name__
        job.record.left_out = call.left_out
        job.record.notes += filter(None, [unchecked, _counter_warning(call)])
        return job
    if baked:
        raise VerificationError(f"A dynamic size was baked into the export. {baked[0]}")
    raise InputError(f"PyTorch cannot export the module. {' '.join(errors)}")


def _with_example(options: Options, call: Call, used: list[str]) -> Options:
    """Tracing drops the inputs that forward does not use."""
    if options.no_verify:
        return options
    inputs = {name: tensor for name, tensor in call.inputs.items() if name in used}
    return dataclasses.replace(options, input_data=arrays(inputs), expected=arrays(call.outputs))


def _counter_warning(call: Call) -> str:
    if not call.counters:
        return ""
    return (
        f"forward changes {call.counters[0]}, which is a Python number and so no input of the file. If it counts the "
        "tokens of a sliding-window cache, pass position_ids too, or the positions stop once the window is full."
    )
