"""Call a rule: its parameters carry ONNX's names, and their annotations say what it needs."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np

from onnxfix._graph.operands import Operands
from onnxfix._rules.builder import Builder, Outputs, Value
from onnxfix._rules.declining import Declined, require
from onnxfix._rules.registry import Rule


@functools.cache
def _parameters(rule: Rule) -> list[inspect.Parameter]:
    return list(inspect.signature(rule.function).parameters.values())[1:]


def call(rule: Rule, g: Builder) -> Outputs:
    parameters = _parameters(rule)
    arguments = [_argument(g, parameter) for parameter in parameters]
    if "*" not in rule.ignores:
        _require_all_read(g.operands, {*(parameter.name.lower() for parameter in parameters), *rule.ignores})
    results = rule.function(g, *arguments)
    return [results] if isinstance(results, Value) else list(results)


def _require_all_read(node: Operands, read: set[str]) -> None:
    """An operand that ONNX adds later must stop the rule, not vanish."""
    defaults = node.schema.defaults if node.schema else {}
    # Without a schema, only a zero can be taken for a default: onnxruntime's options are off at zero.
    unread = [
        name for name, value in node.node.attrs.items() if value != defaults.get(name, None if node.schema else 0)
    ]
    if node.schema and "inputs" not in read:
        unread += [name for name, index in node.schema.positions.items() if index and node.tensor_name(name)]
    for name in unread:
        require(name.lower() in read, f"the rewrite does not handle {name}")


def _argument(g: Builder, parameter: inspect.Parameter) -> Any:
    name, kind = parameter.name, str(parameter.annotation).removesuffix(" | None")
    if name == "inputs":
        return g.inputs
    if name == "x":
        return g.inputs[0]
    node = g.operands
    if kind == "Value":
        return g.value(tensor) if (tensor := node.tensor_name(name)) else None
    if node.is_unknown(name):
        raise Declined(f"{name} is computed when the model runs")
    attribute = next(
        (key for key in (node.schema.attribute_types if node.schema else node.node.attrs) if key.lower() == name), name
    )
    value = node.get(attribute, None if parameter.default is parameter.empty else parameter.default)
    if value is None:
        return None
    if kind.startswith("list"):
        return np.ravel(value).tolist()
    return np.asarray(value).item() if isinstance(value, tuple) else value
