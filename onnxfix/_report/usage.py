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
from onnxfix._support.wording import first_few
from onnxfix._targets.target import Language, Target, Usage
from onnxfix._targets.use import Ranges, Use, is_comment, varying_inputs

_NAMED_INPUTS = 8


def usage(target: Target, model: Model, path: str, use: Use) -> str | None:
    stated = target.usage
    if not stated.text:
        return None
    paths = {"model": path, "stem": os.path.splitext(path)[0]}
    if stated.language is Language.SHELL:
        return _shell(target, model, use, paths)
    graph = model.graph
    names = {"input_names": graph.input_names, "output_names": graph.output_names, "layers": list(use.kept)}
    return _python(stated, use.templates(target, model), graph.inputs, {**paths, **names, "chip": target.chip})


def usage_of_rest(rest: Model, path: str) -> str:
    return "\n".join(
        (
            "# `values` has the first part's inputs and outputs, by name.",
            f"rest = onnxruntime.InferenceSession({path!r})",
            f"outputs = rest.run(None, {{name: values[name] for name in {rest.graph.input_names!r}}})",
        )
    )


def _shell(target: Target, model: Model, use: Use, paths: Mapping[str, str]) -> str:
    varying = varying_inputs(target, model)
    shapes = {f"{end}_shapes": _profile(varying, use.ranges, end) for end in ("min", "opt", "max")}
    words = use.words(target, model, {**paths, **shapes, "shapes": shapes["max_shapes"]})
    templates = use.templates(target, model)
    comments = [line for template in templates for line in template.splitlines() if is_comment(line)]
    if any("shapes" in name for template in templates for name in Template(template).get_identifiers()):
        comments += [f"# {remark}" for remark in _remarks_on_profile(varying, use.ranges)]
    # A static input takes no shape flag, so a comment names it.
    bound = first_few(
        [f"{_escaped(port.name)} {_escaped(str(port.fact))}" for port in model.graph.inputs], _NAMED_INPUTS
    )
    return "\n".join([*dict.fromkeys(comments), f"{shlex.join(words)}  # inputs: {bound}"])


def _escaped(text: str) -> str:
    return ascii(text)[1:-1]


def _remarks_on_profile(varying: list[Port], ranges: Ranges) -> list[str]:
    remarks = []
    if any(port.name not in ranges and port.fact.static_shape is None for port in varying):
        remarks.append("Replace each <...> by a size that you will use, or give onnxfix --size-range or --shape-range.")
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
