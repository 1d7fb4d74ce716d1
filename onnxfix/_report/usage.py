"""The next command or call, from the target's templates. Paths and names are quoted here, whatever those say."""

from __future__ import annotations

import keyword
import os
import re
import shlex
import uuid
from collections.abc import Mapping, Sequence
from string import Template

from onnxfix._graph.ir import Model, Port
from onnxfix._report.javascript import javascript_usage
from onnxfix._report.profiles import profile, profile_for_bash
from onnxfix._support.wording import first_few
from onnxfix._targets.target import Language, Target, Usage
from onnxfix._targets.use import Ranges, Use, is_comment, varying_inputs

_NAMED_INPUTS = 8
_MANY_INPUTS = 12


def usage(target: Target, model: Model, path: str, use: Use, is_short: bool = False) -> str | None:
    stated = target.usage
    if not stated.text:
        return None
    if stated.language is Language.JAVASCRIPT:
        return javascript_usage(target, model, path, use, is_short)
    paths = {"model": path, "stem": os.path.splitext(path)[0]}
    if stated.language is Language.SHELL:
        return _shell(target, model, use, paths, is_short and os.name == "posix")
    graph = model.graph
    names = {"input_names": graph.input_names, "output_names": graph.output_names, "layers": list(use.kept)}
    values = {key: repr(value) for key, value in {**paths, **names, "chip": target.chip}.items()}
    values |= _from_a_dict(stated) if is_short else _from_variables(stated, graph.inputs)
    lines = [Template(template).safe_substitute(values).strip() for template in use.templates(target, model)]
    return "\n".join(["# `inputs` has the arrays by name, in the model's order."] * is_short + lines)


def short_usage(target: Target, model: Model, path: str, use: Use) -> str | None:
    """For a model with many inputs, a form that does not write each of them out."""
    return usage(target, model, path, use, is_short=True) if len(model.graph.inputs) > _MANY_INPUTS else None


def usage_of_rest(rest: Model, path: str) -> str:
    return "\n".join(
        (
            "# `values` has the first part's inputs and outputs, by name.",
            f"rest = onnxruntime.InferenceSession({path!r})",
            f"outputs = rest.run(None, {{name: values[name] for name in {rest.graph.input_names!r}}})",
        )
    )


def _shell(target: Target, model: Model, use: Use, paths: Mapping[str, str], for_bash: bool) -> str:
    varying = varying_inputs(target, model)
    ends = {"min_shapes": "min", "opt_shapes": "opt", "max_shapes": "max", "shapes": "max"}
    if for_bash:
        # A profile is quoted already, so a mark that no name can hold keeps its place while the words are.
        marks = {key: uuid.uuid4().hex for key in ends}
        quoted = {marks[key]: profile_for_bash(varying, use.ranges, end) for key, end in ends.items()}
        words = (re.split(f"({'|'.join(quoted)})", word) for word in use.words(target, model, {**paths, **marks}))
        line = " ".join("".join(quoted.get(part) or shlex.quote(part) for part in word if part) for word in words)
    else:
        profiles = {key: profile(varying, use.ranges, end) for key, end in ends.items()}
        line = shlex.join(use.words(target, model, {**paths, **profiles}))
    templates = use.templates(target, model)
    comments = [line for template in templates for line in template.splitlines() if is_comment(line)]
    if any("shapes" in name for template in templates for name in Template(template).get_identifiers()):
        comments += [f"# {remark}" for remark in _remarks_on_profile(varying, use.ranges)]
    # A static input takes no shape flag, so a comment names it.
    bound = first_few(
        [f"{_escaped(port.name)} {_escaped(str(port.fact))}" for port in model.graph.inputs], _NAMED_INPUTS
    )
    return "\n".join([*dict.fromkeys(comments), f"{line}  # inputs: {bound}"])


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


def _from_variables(stated: Usage, inputs: Sequence[Port]) -> dict[str, str]:
    """Python for the inputs, where each is a variable of its name."""
    variables = [_variable(port.name, index) for index, port in enumerate(inputs)]
    shapes = []
    for port, variable in zip(inputs, variables, strict=True):
        static = port.fact.static_shape
        shapes.append(f"{port.name!r}: {f'list({variable}.shape)' if static is None else list(static)}")
    return {
        "shapes": "{" + ", ".join(shapes) + "}",
        "arguments": ", ".join(Template(stated.argument).safe_substitute(name=name) for name in variables),
    }


def _from_a_dict(stated: Usage) -> dict[str, str]:
    return {
        "input_names": "list(inputs)",
        "shapes": "{name: list(array.shape) for name, array in inputs.items()}",
        "arguments": f"*({Template(stated.argument).safe_substitute(name='array')} for array in inputs.values())",
    }


def _variable(name: str, index: int) -> str:
    if keyword.iskeyword(name):
        return f"{name}_"
    return name if name.isidentifier() else f"input_{index}"
