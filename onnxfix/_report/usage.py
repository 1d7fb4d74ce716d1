"""The next command or call, from the target's templates. Paths and names are quoted here, whatever those say."""

from __future__ import annotations

import keyword
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from string import Template

from onnxfix._graph.ir import Model, Port
from onnxfix._graph.symbolic import declared_size
from onnxfix._targets.objections import QUANTIZERS
from onnxfix._targets.shape_tensors import size_inputs
from onnxfix._targets.target import Language, Target, Usage

# The smallest and the largest shape of an input.
Ranges = Mapping[str, Sequence[Sequence[int]]]


def usage(
    target: Target,
    model: Model,
    path: str,
    *,
    ranges: Ranges | None = None,
    fp16: bool = False,
    kept: Sequence[str] = (),
) -> str | None:
    """`kept` names the nodes that must stay in float32."""
    stated = target.usage
    if not stated.text:
        return None
    varying = [] if target.implicit_batch else _varying_inputs(model)
    templates = [stated.text]
    if varying:
        templates.append(stated.if_dynamic)
    if any(node.kind in QUANTIZERS for node in model.graph.all_nodes()):
        templates.append(stated.if_quantized)
    if fp16:
        templates.append(stated.if_fp16)
    if kept:
        templates.append(stated.if_kept_in_float32)
    inputs = model.graph.inputs
    paths = {"model": path, "stem": os.path.splitext(path)[0]}
    if stated.language is Language.PYTHON:
        names = {"input_names": model.graph.input_names, "output_names": model.graph.output_names, "layers": list(kept)}
        return _python(stated, templates, inputs, {**paths, **names})
    values = {**paths, "layers": ",".join(f"{name}:fp32" for name in kept)}
    return _shell(templates, inputs, values, varying, ranges or {})


def _varying_inputs(model: Model) -> list[Port]:
    """The inputs with a dynamic size, and those whose values are sizes."""
    sizes = size_inputs(model)
    return [port for port in model.graph.inputs if port.fact.static_shape is None or port.name in sizes]


def _shell(
    templates: list[str], inputs: Sequence[Port], known: Mapping[str, str], varying: list[Port], ranges: Ranges
) -> str:
    largest = _profile(varying, ranges, "max")
    values = {
        **known,
        "min_shapes": _profile(varying, ranges, "min"),
        "opt_shapes": largest if all(port.name in ranges for port in varying) else _profile(varying, ranges, "opt"),
        "max_shapes": largest,
        "shapes": largest,
    }
    words = [Template(word).safe_substitute(values) for template in templates for word in shlex.split(template)]
    remarks = []
    if any("shapes" in name for template in templates for name in Template(template).get_identifiers()):
        remarks = _remarks_on_profile(varying, ranges)
    # A static input takes no shape flag, so a comment names it.
    bound = ", ".join(f"{_escaped(port.name)} {_escaped(str(port.fact))}" for port in inputs)
    return "\n".join([*(f"# {remark}" for remark in remarks), f"{shlex.join(words)}  # inputs: {bound}"])


def _escaped(text: str) -> str:
    return ascii(text)[1:-1]


def _remarks_on_profile(varying: list[Port], ranges: Ranges) -> list[str]:
    remarks = []
    if any(port.name not in ranges and port.fact.static_shape is None for port in varying):
        remarks.append("Replace each <...> by a size that you will use, or give onnxfix --shape-range to fill them in.")
    for port in varying:
        if port.fact.static_shape is not None:
            remarks.append(f"{_escaped(port.name)} holds sizes, so its <...> stand for its values, not its shape.")
        if "," in port.name:
            remarks.append(f"These flags cannot name {_escaped(port.name)}, for its comma. Change that with --rename.")
    return remarks


def _profile(varying: list[Port], ranges: Ranges, end: str) -> str:
    """Such as "x:1x3x<min height>x<min width>", for the "min", "opt" or "max" end."""
    specs = []
    for port in varying:
        # A name with a colon is read whole only in single quotes.
        name = f"'{port.name}'" if ":" in port.name else port.name
        if port.fact.static_shape is not None:
            count = port.fact.static_shape[0] if port.fact.rank else 1
            sizes = [f"<{end}_value_{index}>" for index in range(count)]
        elif port.name in ranges:
            sizes = [str(size) for size in ranges[port.name][0 if end == "min" else 1]]
        else:
            sizes = [_size_to_choose(declared_size(size), axis, end) for axis, size in enumerate(port.fact.shape or ())]
        specs.append(f"{name}:{'x'.join(sizes)}")
    return ",".join(specs)


def _size_to_choose(size: int | str | None, axis: int, end: str) -> str:
    if isinstance(size, int):
        return str(size)
    return f"<{end}_{size}>" if size and re.fullmatch(r"\w+", size, re.ASCII) else f"<{end}_axis_{axis}>"


def _python(stated: Usage, templates: list[str], inputs: Sequence[Port], known: Mapping[str, object]) -> str:
    variables = [_variable(port.name, index) for index, port in enumerate(inputs)]
    shapes = []
    for port, variable in zip(inputs, variables, strict=True):
        static = port.fact.static_shape
        shapes.append(f"{port.name!r}: {f'list({variable}.shape)' if static is None else list(static)}")
    values = {
        **{key: repr(value) for key, value in known.items()},
        "shapes": "{" + ", ".join(shapes) + "}",
        "arguments": ", ".join(Template(stated.argument).safe_substitute(name=name) for name in variables),
    }
    return "\n".join(Template(template).safe_substitute(values).strip() for template in templates if template)


def _variable(name: str, index: int) -> str:
    if keyword.iskeyword(name):
        return f"{name}_"
    return name if name.isidentifier() else f"input_{index}"
