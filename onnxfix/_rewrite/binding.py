"""Call a rule with the operands that its parameters name."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._graph.operands import Operands
from onnxfix._rewrite.builder import Builder, Outputs
from onnxfix._rewrite.declining import Declined, require
from onnxfix._rewrite.registry import Label, Rule
from onnxfix._rewrite.signatures import Need, Parameter
from onnxfix._rewrite.value import Value
from onnxfix._support.errors import OnnxFixError


class RuleCrashed(Exception):
    """A rule raised something other than Declined, which is this error's cause."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.name)
        self.rule = rule


def call(rule: Rule, g: Builder) -> Outputs:
    """A rule with a pattern gets each match in turn, until it does not decline."""
    if rule.pattern is None:
        return _called(rule, g)
    declined = Declined()
    for match in g.matches(rule.pattern):
        g.match = match
        try:
            return _called(rule, g)
        except Declined as error:
            declined = error
    raise declined


def _called(rule: Rule, g: Builder) -> Outputs:
    try:
        arguments = [_argument(g, parameter) for parameter in rule.parameters]
        if "*" not in rule.ignores:
            _require_all_read(g.operands, {*(parameter.name for parameter in rule.parameters), *rule.ignores})
        results = rule.function(g, *arguments)
        _require_declared(rule, g)
        return [results] if isinstance(results, Value) else list(results)
    except (Declined, OnnxFixError, MemoryError):
        raise
    except Exception as error:
        raise RuleCrashed(rule) from error


def _require_declared(rule: Rule, g: Builder) -> None:
    stated = {*g.conditions, *(cost.burden for cost in g.costs), *([Label.FEWER_DIGITS] if g.narrowed_to else [])}
    if undeclared := stated.difference(rule.conditions, rule.burdens, rule.labels):
        raise TypeError(f"its decorator does not declare {min(map(str, undeclared))}")


def _require_all_read(node: Operands, read: set[str]) -> None:
    """An operand that ONNX adds later must stop the rule, not vanish."""
    if node.schema is None:
        # Only a zero can be taken for a default: onnxruntime's options are off at zero.
        given = [name for name, value in node.node.attrs.items() if value != 0]
    else:
        given = [name for name, value in node.node.attrs.items() if value != node.schema.defaults.get(name)]
        if "inputs" not in read:
            given += [name for name, index in node.schema.positions.items() if index and node.tensor_name(name)]
    for name in given:
        require(name.lower() in read, f"the rewrite does not handle {name}")


def _argument(g: Builder, parameter: Parameter) -> Any:
    matched = g.match.tensors.get(parameter.name)
    match parameter.need:
        case Need.MATCHED_TENSOR:
            return g.value(matched) if matched else None
        case Need.MATCHED_NODE:
            return g.producer(g.value(matched)) if matched else None
        case Need.ALL_INPUTS:
            return g.inputs
        case Need.FIRST_INPUT:
            return g.value(g.node.inputs[0]) if g.node.inputs and g.node.inputs[0] else None
        case Need.TENSOR:
            tensor = g.operands.tensor_name(parameter.name)
            return g.value(tensor) if tensor else None
    return _constant(g.operands, parameter)


def _constant(node: Operands, parameter: Parameter) -> Any:
    if node.is_unknown(parameter.name):
        raise Declined(f"{parameter.name} is computed when the model runs")
    attributes = node.schema.attribute_types if node.schema else node.node.attrs
    name = next((key for key in attributes if key.lower() == parameter.name), parameter.name)
    value = node.get(name, parameter.default)
    if value is None:
        return None
    if parameter.need is Need.CONSTANT_LIST:
        return np.ravel(value).tolist()
    if not isinstance(value, tuple):
        return value
    require(np.size(value) == 1, f"{name} is not a single value")
    return np.asarray(value).item()
