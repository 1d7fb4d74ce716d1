"""The next call in JavaScript. Whatever a model or its path is called stays text in it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from string import Template
from urllib.parse import quote

from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.symbolic import declared_size
from onnxfix._targets.target import Target
from onnxfix._targets.use import Use

_RESERVED = """arguments await break case catch class const continue debugger default delete do else enum eval export
    extends false finally for function if implements import in Infinity instanceof interface let NaN new null package
    private protected public return static super switch this throw true try typeof undefined var void while with
    yield"""
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def javascript_usage(target: Target, model: Model, path: str, use: Use, is_short: bool) -> str:
    """The short form does not write out each input."""
    templates = use.templates(target, model)
    declared = re.findall(r"\b(?:as|const|let|var) (\w+)", "\n".join(templates))
    variables = _Variables([*_RESERVED.split(), *declared])
    argument = Template(target.usage.argument)
    ports = model.graph.inputs
    arguments = [argument.safe_substitute(variables.for_input(port, index)) for index, port in enumerate(ports)]
    files = [f"{{ path: {_literal(name)}, data: {_url(name)} }}" for name in use.data_files]
    values = {
        "model": _url(os.path.basename(path)),
        "stem": _url(os.path.splitext(os.path.basename(path))[0]),
        "external_data": f", externalData: [{', '.join(files)}]" if files else "",
        "arguments": ", ".join(arguments) if len(ports) < 2 else "".join(f"\n  {each}," for each in arguments) + "\n",
        "input_names": _literal(model.graph.input_names),
        "output_names": _literal(model.graph.output_names),
        "chip": _literal(target.chip),
    }
    if is_short:
        templates.insert(0, "// `inputs` has the tensors by name.")
        values["arguments"] = "...inputs"
    text = "\n".join(Template(template).safe_substitute(values).strip() for template in templates)
    return text.replace(" \n", "\n").replace("\n }", "\n}")


class _Variables:
    """Names for the values that the caller supplies: the data of each input, and each dynamic size."""

    def __init__(self, taken: Sequence[str]) -> None:
        self._names = Namer(taken)
        self._sizes: dict[str, str] = {}

    def for_input(self, port: Port, index: int) -> dict[str, str]:
        name = self._fresh(port.name, f"input_{index}")
        sizes = [self._size(declared_size(size), f"{name}_{axis}") for axis, size in enumerate(port.fact.shape or ())]
        return {
            "name": name,
            # In an object literal, this key would set the prototype.
            "key": f"[{_literal(port.name)}]" if port.name == "__proto__" else _literal(port.name),
            "type": _literal(dtypes.name(port.fact.dtype)),
            "shape": self._names.fresh(f"{name}_shape") if port.fact.shape is None else f"[{', '.join(sizes)}]",
        }

    def _size(self, size: int | str | None, otherwise: str) -> str:
        if isinstance(size, int):
            return str(size)
        if not size or not _WORD.fullmatch(size):
            return self._names.fresh(otherwise)
        if size not in self._sizes:
            self._sizes[size] = self._names.fresh(size)
        return self._sizes[size]

    def _fresh(self, wanted: str, otherwise: str) -> str:
        word = wanted.replace(".", "_")
        return self._names.fresh(word if _WORD.fullmatch(word) else otherwise)


def _literal(value: object) -> str:
    """It may be pasted into a page, where "</script>" would end the script."""
    return json.dumps(value).replace("<", "\\u003c")


def _url(name: str) -> str:
    """A file beside the page."""
    return _literal(quote(os.fsencode(name)))
