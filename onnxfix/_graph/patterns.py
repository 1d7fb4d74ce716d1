"""Patterns of several nodes, and their matcher. Rewrites and targets' restrictions both use it.

A pattern is written in Python's syntax, from the last node back: `Div(e := Exp(x), ReduceSum(e, ...))`.
docs/target-files.md describes the syntax. It is only parsed, and never run.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfix._graph import schemas
from onnxfix._graph.dtypes import Array
from onnxfix._graph.edits import without_trailing
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import COMMUTATIVE
from onnxfix._graph.operands import Operands
from onnxfix._support.errors import InputError, brief

_LONGEST = 2000
_ANY = "_"


@dataclass(frozen=True)
class Match:
    """Where a pattern fits."""

    # In the order of the pattern's text, so the last node of the graph comes first.
    nodes: tuple[Node, ...] = ()
    # By variable. One that only another alternative has is missing.
    tensors: Mapping[str, str] = field(default_factory=dict)

    def node(self, variable: str) -> Node:
        """The node that a variable was set to with `:=`."""
        return next(node for node in self.nodes if self.tensors[variable] in node.outputs)


@dataclass(frozen=True)
class _Operator:
    """The result of a node. No kinds stand for any, and an input of None for any number of inputs."""

    kinds: tuple[str, ...]
    inputs: tuple[_Term | None, ...]
    attributes: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class _Variable:
    name: str
    term: _Term | None = None


@dataclass(frozen=True)
class _Constant:
    """A tensor whose value is known. With a number, it has that one element."""

    number: float | None = None


@dataclass(frozen=True)
class _Either:
    terms: tuple[_Term, ...]


_Term = _Operator | _Variable | _Constant | _Either


@dataclass(frozen=True)
class Pattern:
    """Some connected nodes to look for."""

    _root: _Term

    @staticmethod
    def parse(text: str) -> Pattern:
        try:
            if len(text) > _LONGEST:
                raise ValueError(f"it is longer than {_LONGEST} characters")
            root = _term(ast.parse(f"({' '.join(text.split())})", mode="eval").body)
            _last_operators(root)
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            why = getattr(error, "msg", error)
            raise InputError(f"The pattern {brief(text, 120)!r} cannot be read: {why}.") from None
        return Pattern(root)

    @staticmethod
    def fed_by(kinds: Sequence[str]) -> Pattern:
        """Any node, one of whose inputs comes from the first of these operators, and so on back. "*" is any."""
        inputs: tuple[_Term | None, ...] = (None,)
        for kind in reversed(kinds):
            inputs = (None, _Operator(() if kind == "*" else (kind,), inputs), None)
        return Pattern(_Operator((), inputs))

    @property
    def subjects(self) -> list[str]:
        """The operators that its last node can have; "*" for any."""
        return list(dict.fromkeys(kind for last in _last_operators(self._root) for kind in last.kinds or "*"))

    @property
    def kinds(self) -> list[str]:
        """All the operators that it names."""
        return [kind for term in _within(self._root) if isinstance(term, _Operator) for kind in term.kinds]

    @property
    def variables(self) -> set[str]:
        return {term.name for term in _within(self._root) if isinstance(term, _Variable)} - {_ANY}

    def may_fit(self, kinds: Set[str]) -> bool:
        """False if it cannot fit anywhere among nodes of these operators. That is quicker to ask than each node."""
        return _may_fit(self._root, kinds)

    def matches(self, node: Node, facts: Mapping[str, Fact], producer: Callable[[str], Node | None]) -> Iterator[Match]:
        """Each way in which the pattern fits with this as its last node."""
        matcher = _Matcher(facts, lambda name: node if name == node.result else producer(name))
        return matcher.tensor(self._root, node.result, Match())


@dataclass(frozen=True)
class _Matcher:
    """Each method extends a partial match in every way that it can."""

    facts: Mapping[str, Fact]
    producer: Callable[[str], Node | None]

    def tensor(self, term: _Term, name: str, so_far: Match) -> Iterator[Match]:
        match term:
            case _Either(terms):
                for each in terms:
                    yield from self.tensor(each, name, so_far)
            case _Variable(variable, inner) if variable == _ANY or (
                name and so_far.tensors.get(variable, name) == name
            ):
                bound = so_far if variable == _ANY else Match(so_far.nodes, {**so_far.tensors, variable: name})
                yield from self.tensor(inner, name, bound) if inner else [bound]
            case _Constant(number) if tensor := self.facts.get(name, UNKNOWN).tensor:
                if number is None or (tensor.size == 1 and _is_number(tensor.array, number)):
                    yield so_far
            case _Operator() if node := self.producer(name):
                yield from self._node(term, node, so_far)

    def _node(self, term: _Operator, node: Node, so_far: Match) -> Iterator[Match]:
        if term.kinds and node.kind not in term.kinds:
            return
        if any(Operands(node, self.facts).get(name) != value for name, value in term.attributes):
            return
        inputs = without_trailing(node.inputs)
        so_far = Match((*so_far.nodes, node), so_far.tensors)
        yield from self._inputs(term.inputs, inputs, so_far)
        if node.kind in COMMUTATIVE and len(set(inputs)) == len(inputs) == 2 and None not in term.inputs[:1]:
            yield from self._inputs(term.inputs, inputs[::-1], so_far)

    def _inputs(self, terms: Sequence[_Term | None], names: Sequence[str], so_far: Match) -> Iterator[Match]:
        if not terms or list(terms) == [None]:
            if terms or not names:
                yield so_far
        elif terms[0] is None:
            for skipped in range(len(names) + 1):
                yield from self._inputs(terms[1:], names[skipped:], so_far)
        elif names:
            for extended in self.tensor(terms[0], names[0], so_far):
                yield from self._inputs(terms[1:], names[1:], extended)


def _is_number(array: Array, number: float) -> bool:
    """As the array's own type rounds it."""
    return bool(array.item() == (np.array(number, array.dtype).item() if array.dtype.kind == "f" else number))


def _term(part: ast.expr) -> _Term:
    match part:
        case ast.Name(id=name):
            return _Variable(name)
        case ast.NamedExpr(target=ast.Name(id=name), value=value):
            return _Variable(name, _term(value))
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return _Either((_term(left), _term(right)))
        case ast.Call(func=ast.Name(id="constant"), args=[ast.Name(id=name)], keywords=[]):
            return _Variable(name, _Constant())
        case ast.Call(func=function, args=arguments, keywords=keywords):
            inputs = tuple(None if ast.unparse(each) == "..." else _term(each) for each in arguments)
            attributes = tuple((each.arg or "", schemas.plain(ast.literal_eval(each.value))) for each in keywords)
            kinds = tuple(kind.strip() for kind in ast.unparse(function).split("|") if kind != _ANY)
            return _Operator(kinds, inputs, attributes)
        case ast.Constant(value=int() | float()) | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return _Constant(ast.literal_eval(part))
    raise ValueError(f"{ast.unparse(part)} is no operator, variable or number")


def _last_operators(term: _Term | None) -> list[_Operator]:
    match term:
        case _Operator():
            return [term]
        case _Variable(_, inner):
            return _last_operators(inner)
        case _Either(terms):
            return [last for each in terms for last in _last_operators(each)]
    raise ValueError("it must begin with an operator")


def _may_fit(term: _Term | None, present: Set[str]) -> bool:
    match term:
        case _Operator(kinds, inputs):
            return not (kinds and present.isdisjoint(kinds)) and all(_may_fit(each, present) for each in inputs)
        case _Variable(_, inner):
            return _may_fit(inner, present)
        case _Either(terms):
            return any(_may_fit(each, present) for each in terms)
    return True


def _within(term: _Term | None) -> Iterator[_Term]:
    match term:
        case _Operator(inputs=parts) | _Either(terms=parts):
            for part in parts:
                yield from _within(part)
        case _Variable(_, inner):
            yield from _within(inner)
    if term:
        yield term
