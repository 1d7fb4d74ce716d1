"""The `when` of a restriction: a short expression about a node, such as `rank(X) > 4 and size(X, -1) % 2 == 1`.

Python's parser reads the text, and this module walks the tree. Nothing is ever run as code. A value that is not known
before the model runs is None: arithmetic passes it on, and every comparison with it is false.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from onnxfix._graph import dtypes
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._support.errors import InputError, brief, unknown_name
from onnxfix._targets.subject import Subject

_LONGEST = 2000
_DEEPEST = 40
_SIDES = ("inputs", "outputs")


@dataclass(frozen=True)
class _Operand:
    """An input, output or attribute. Where a number or a list is wanted, it stands for its value."""

    node: Subject
    name: str

    @property
    def fact(self) -> Fact:
        return self.node.fact(self.name) or UNKNOWN


def _entries(value: Any) -> list[Any] | None:
    if isinstance(value, _Operand):
        return value.node.entries(value.name)
    return value if value is None or isinstance(value, list) else [value]


def _value(value: Any, index: Any = None) -> Any:
    """The one entry of an operand or a list, or all of them if there are more."""
    entries = _entries(value)
    if index is not None:
        return _pick(entries, _value(index))
    if entries is None or len(entries) != 1:
        return entries
    return _value(entries[0]) if isinstance(entries[0], _Operand) else entries[0]


def _number(value: Any) -> int | float | None:
    value = _value(value)
    return value if isinstance(value, int | float) else None


def _pick(entries: list[Any] | None, index: Any) -> Any:
    if entries is None or not isinstance(index, int) or not -len(entries) <= index < len(entries):
        return None
    return entries[index]


def _fact(value: Any) -> Fact:
    return value.fact if isinstance(value, _Operand) else UNKNOWN


def _shape(value: Any) -> list[int | None] | None:
    shape = _fact(value).shape
    return None if shape is None else [size if isinstance(size, int) else None for size in shape]


def _count(value: Any) -> int | None:
    if isinstance(value, _Operand) and value.node.tensor_name(value.name):
        shape = value.fact.static_shape
        return None if shape is None else math.prod(shape)
    entries = _entries(value)
    return None if entries is None else len(entries)


def _reduction(reduce: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        entries: list[Any] | None = list(values)
        if len(values) == 1:
            (value,) = values
            wants_an_end = reduce in (min, max) and isinstance(value, _Operand)
            entries = value.node.extremes(value.name) if wants_an_end else _entries(value)
        numbers = [_number(entry) for entry in entries or ()]
        if entries is None or None in numbers or (not numbers and reduce in (min, max)):
            return None
        return reduce(numbers)

    return apply


def _is_unknown(value: Any) -> bool:
    if isinstance(value, _Operand):
        return value.node.is_unknown(value.name)
    entries = _entries(value)
    return entries is None or None in entries


def _is_constant(value: Any) -> bool:
    return _is_given(value) and (value.fact.stored or not value.node.tensor_name(value.name))


def _is_given(value: Any) -> bool:
    return isinstance(value, _Operand) and value.node.given(value.name)


def _absolute(value: Any) -> int | float | None:
    number = _number(value)
    return None if number is None else abs(number)


def _truth(value: Any) -> bool:
    return bool(_number(value))


# Each function with the fewest and the most arguments that it takes.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int, int]] = {
    "rank": (lambda operand: _fact(operand).rank, 1, 1),
    "shape": (_shape, 1, 1),
    "size": (lambda operand, axis: _pick(_shape(operand), _number(axis)), 2, 2),
    "elements": (_count, 1, 1),
    "count": (_count, 1, 1),
    "type": (lambda operand: dtypes.name(_fact(operand).dtype) if _fact(operand).dtype else None, 1, 1),
    "value": (_value, 1, 2),
    "min": (_reduction(min), 1, 8),
    "max": (_reduction(max), 1, 8),
    "sum": (_reduction(sum), 1, 1),
    "product": (_reduction(math.prod), 1, 1),
    "abs": (_absolute, 1, 1),
    "any": (lambda values: any(map(_truth, _entries(values) or ())), 1, 1),
    "all": (lambda values: _entries(values) is not None and all(map(_truth, _entries(values) or ())), 1, 1),
    "unknown": (_is_unknown, 1, 1),
    "constant": (_is_constant, 1, 1),
    "given": (_is_given, 1, 1),
}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ORDERINGS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_SYNTAX = (
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, *_ARITHMETIC),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.In, ast.NotIn, *_ORDERINGS),
    *(ast.Call, ast.Name, ast.Load, ast.Store, ast.Constant, ast.Tuple, ast.List, ast.Subscript, ast.Slice),
    *(ast.GeneratorExp, ast.comprehension),
)


@dataclass(frozen=True)
class Expression:
    """The `when` of a restriction."""

    text: str

    def holds(self, node: Subject) -> bool:
        return _truth(_Interpreter(node, {}).visit(_parsed(self.text)))

    @property
    def operands(self) -> list[str]:
        """The names that must be operands of the operator."""
        parts = list(ast.walk(_parsed(self.text)))
        called = {part.func for part in parts if isinstance(part, ast.Call)}
        names = [part for part in parts if isinstance(part, ast.Name) and part not in called]
        bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        return [name.id for name in names if name.id not in bound and name.id not in _SIDES]


def parse(text: str) -> Expression:
    _parsed(text)
    return Expression(text)


@functools.cache
def _parsed(text: str) -> ast.expr:
    try:
        if len(text) > _LONGEST:
            raise InputError(f"It is longer than {_LONGEST} characters.")
        tree = ast.parse(" ".join(text.split()), mode="eval").body
        _require_allowed(tree, 0)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(
            f"The condition {brief(text, 120)!r} cannot be read: {getattr(error, 'msg', error)}."
        ) from None
    except InputError as error:
        raise InputError(f"In the condition {brief(text, 120)!r}: {error}") from None
    return tree


def _require_allowed(part: ast.AST, depth: int, in_loop: bool = False) -> None:
    if depth > _DEEPEST:
        raise InputError("It is nested too deeply.")
    if not isinstance(part, _SYNTAX):
        raise InputError(f"A condition cannot use Python's {type(part).__name__}.")
    match part:
        case ast.Call(func=ast.Name(id=name), args=arguments):
            if name not in FUNCTIONS:
                raise unknown_name("function", name, FUNCTIONS)
            if not FUNCTIONS[name][1] <= len(arguments) <= FUNCTIONS[name][2]:
                raise InputError(f"{ast.unparse(part)} has the wrong number of arguments.")
        case ast.Call():
            raise InputError(f"{ast.unparse(part.func)} is no function.")
        case ast.Constant(value=value) if not isinstance(value, int | float | str):
            raise InputError(f"{value!r} is no number or text.")
        case ast.GeneratorExp(generators=loops):
            if in_loop or len(loops) > 1 or not isinstance(loops[0].target, ast.Name):
                raise InputError("A loop has one variable, and no loop inside it.")
            in_loop = True
        case ast.Compare(left=ast.Call(func=ast.Name(id="type")), comparators=others):
            _require_type_names(others)
    for child in ast.iter_child_nodes(part):
        _require_allowed(child, depth + 1, in_loop)


def _require_type_names(parts: list[ast.expr]) -> None:
    valid = sorted(map(dtypes.name, dtypes.KNOWN))
    for part in (inner for outer in parts for inner in ast.walk(outer)):
        if isinstance(part, ast.Constant) and isinstance(part.value, str) and part.value not in valid:
            raise unknown_name("element type", part.value, valid)


def _compared(comparison: ast.cmpop, left: Any, right: Any) -> bool:
    if isinstance(comparison, ast.In):
        return any(_compared(ast.Eq(), left, entry) for entry in _entries(right) or ())
    if isinstance(comparison, ast.NotIn):
        entries = _entries(right)
        return entries is not None and all(_compared(ast.NotEq(), left, entry) for entry in entries)
    if type(comparison) in _ORDERINGS:
        numbers = _number(left), _number(right)
        return None not in numbers and _ORDERINGS[type(comparison)](*numbers)
    first, second = _entries(left), _entries(right)
    if first is None or second is None:
        return False
    pairs = [(_value(a), _value(b)) for a, b in zip(first, second, strict=False)]
    differ = len(first) != len(second) or any(a != b for a, b in pairs if None not in (a, b))
    if isinstance(comparison, ast.NotEq):
        return differ
    return not differ and all(None not in pair for pair in pairs)


class _Interpreter(ast.NodeVisitor):
    """Works out the value of a tree that has passed `_require_allowed`."""

    def __init__(self, node: Subject, variables: Mapping[str, Any]) -> None:
        self._node = node
        self._variables = variables

    def visit_Constant(self, part: ast.Constant) -> Any:
        return part.value

    def visit_Name(self, part: ast.Name) -> Any:
        if part.id in self._variables:
            return self._variables[part.id]
        if part.id in _SIDES:
            tensors = self._node.node.inputs if part.id == "inputs" else self._node.node.outputs
            return [_Operand(self._node, f"{part.id}[{index}]") for index in range(len(tensors))]
        return _Operand(self._node, part.id)

    def visit_Tuple(self, part: ast.Tuple) -> Any:
        return [self.visit(entry) for entry in part.elts]

    def visit_List(self, part: ast.List) -> Any:
        return [self.visit(entry) for entry in part.elts]

    def visit_Call(self, part: ast.Call) -> Any:
        function = FUNCTIONS[cast(ast.Name, part.func).id][0]
        return function(*map(self.visit, part.args))

    def visit_BoolOp(self, part: ast.BoolOp) -> Any:
        truths = (_truth(self.visit(value)) for value in part.values)
        return all(truths) if isinstance(part.op, ast.And) else any(truths)

    def visit_UnaryOp(self, part: ast.UnaryOp) -> Any:
        number = _number(self.visit(part.operand))
        if isinstance(part.op, ast.Not):
            return not number
        return None if number is None else -number

    def visit_BinOp(self, part: ast.BinOp) -> Any:
        numbers = _number(self.visit(part.left)), _number(self.visit(part.right))
        try:
            return None if None in numbers else _ARITHMETIC[type(part.op)](*numbers)
        except ArithmeticError:
            return None

    def visit_Compare(self, part: ast.Compare) -> Any:
        values = [self.visit(value) for value in (part.left, *part.comparators)]
        return all(map(_compared, part.ops, values, values[1:]))

    def visit_Subscript(self, part: ast.Subscript) -> Any:
        entries = _entries(self.visit(part.value))
        if not isinstance(part.slice, ast.Slice):
            return _pick(entries, _number(self.visit(part.slice)))
        stated = (part.slice.lower, part.slice.upper, part.slice.step)
        bounds: list[Any] = [_number(self.visit(bound)) if bound else None for bound in stated]
        is_known = all(isinstance(bound, int) for bound, text in zip(bounds, stated, strict=True) if text)
        return entries[slice(*bounds)] if entries is not None and is_known and bounds[2] != 0 else None

    def visit_GeneratorExp(self, part: ast.GeneratorExp) -> Any:
        loop = part.generators[0]
        entries = _entries(self.visit(loop.iter))
        if entries is None:
            return None
        walks = [_Interpreter(self._node, {cast(ast.Name, loop.target).id: entry}) for entry in entries]
        return [walk.visit(part.elt) for walk in walks if all(_truth(walk.visit(test)) for test in loop.ifs)]
