"""A rule's parameters: they carry ONNX's names, and their annotations say what the rule needs."""

from __future__ import annotations

import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from onnx import defs

from onnxfix._graph import schemas
from onnxfix._graph.ir import Graph
from onnxfix._graph.operands import Operands
from onnxfix._graph.tensor import Tensor
from onnxfix._rewrite.builder import Builder
from onnxfix._rewrite.value import Value


class Need(enum.Enum):
    """What a rule's parameter is filled with."""

    FIRST_INPUT = enum.auto()
    ALL_INPUTS = enum.auto()
    TENSOR = enum.auto()
    # An attribute, or an input whose value is known.
    CONSTANT = enum.auto()
    CONSTANT_LIST = enum.auto()
    # A variable of the rule's pattern: its tensor, or the node that computes that.
    MATCHED_TENSOR = enum.auto()
    MATCHED_NODE = enum.auto()

    @property
    def is_matched(self) -> bool:
        return self in (Need.MATCHED_TENSOR, Need.MATCHED_NODE)


@dataclass(frozen=True)
class Parameter:
    """One parameter of a rule's function."""

    name: str
    need: Need
    default: Any = None


_BY_NAME = {"x": Need.FIRST_INPUT, "inputs": Need.ALL_INPUTS}
_BY_TYPE: dict[Any, Need] = {
    Value: Need.TENSOR,
    **dict.fromkeys((int, float, str, Graph, Tensor), Need.CONSTANT),
    **dict.fromkeys((list[int], list[float], list[str]), Need.CONSTANT_LIST),
}
_OF_VARIABLES: dict[Any, Need] = {Value: Need.MATCHED_TENSOR, Operands: Need.MATCHED_NODE}
_KNOWN_TYPES = {kind.__name__: kind for kind in (Builder, Graph, Operands, Tensor, Value)}


def parameters_of(function: Callable[..., Any], variables: Collection[str] = ()) -> tuple[Parameter, ...]:
    """The parameters after the builder. Raises TypeError for one that the driver could not fill."""
    declared = list(inspect.signature(function).parameters.values())
    if not declared or _resolved(declared[0].annotation) not in (Builder, inspect.Parameter.empty):
        raise TypeError(f"The first parameter of the rule {function.__name__} must be the Builder.")
    found = []
    for parameter in declared[1:]:
        kind = _resolved(parameter.annotation)
        if parameter.name in variables:
            need = _OF_VARIABLES.get(kind)
        else:
            need = _BY_NAME.get(parameter.name) or _BY_TYPE.get(kind)
        if need is None or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise TypeError(
                f"The parameter {parameter.name} of the rule {function.__name__} must be a plain one, annotated as "
                "Value, int, float, str, Graph, Tensor, or a list of int, float or str. "
                "A variable of its pattern is a Value or Operands."
            )
        default = None if parameter.default is parameter.empty else parameter.default
        found.append(Parameter(parameter.name, need, default))
    return tuple(found)


@functools.cache
def _resolved(annotation: Any) -> Any:
    """The type that an annotation names, without its `| None`. Few annotations are distinct, hence the cache."""
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, dict(_KNOWN_TYPES))
        except NameError:
            return None
    if typing.get_origin(annotation) not in (types.UnionType, typing.Union):
        return annotation
    members = [member for member in typing.get_args(annotation) if member is not types.NoneType]
    return members[0] if len(members) == 1 else None


def check_names(rule: str, names: Iterable[str], subjects: Iterable[str]) -> None:
    """Raises TypeError for a name that is an operand of no subject, which would always arrive as None."""
    unknown = set(names) - _BY_NAME.keys() - {"*"}
    for subject in subjects:
        if not unknown:
            return
        op, _, boundary = subject.partition("-")
        if not defs.has(op):
            return  # ONNX does not define it, so any name may be right.
        for opset in (int(boundary), int(boundary) - 1) if boundary else (schemas.RULE_OPSET,):
            unknown -= _operand_names(op, opset)
    if unknown:
        raise TypeError(f"The rule {rule} names {min(unknown)}, which is an operand of none of its operators.")


@functools.cache
def _operand_names(op: str, opset: int) -> frozenset[str]:
    if not defs.has(op, opset):
        return frozenset()
    native = defs.get_schema(op, opset)
    return frozenset(name.lower() for name in (*native.attributes, *(formal.name for formal in native.inputs)))
