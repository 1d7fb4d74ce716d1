"""Small changes to a rule's source: a constant, a comparison, an operator, an operand or an axis."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import textwrap
import types
from collections.abc import Iterator
from dataclasses import dataclass

from onnxfix._rewrite.value import Value

_OTHER_ARITHMETIC = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
}
_OTHER_COMPARISON = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.LtE: ast.Lt, ast.GtE: ast.Gt, ast.In: ast.NotIn}
_OTHER_OPERATOR = {
    "Ceil": "Floor",
    "Equal": "LessOrEqual",
    "Floor": "Round",
    "Greater": "GreaterOrEqual",
    "GreaterOrEqual": "Greater",
    "Less": "LessOrEqual",
    "LessOrEqual": "Less",
    "Max": "Min",
    "Min": "Max",
    "ReduceMax": "ReduceMin",
    "ReduceMean": "ReduceSum",
    "ReduceSum": "ReduceMean",
    "Round": "Floor",
    "Abs": "Identity",
    "Relu": "Abs",
}


@dataclass(frozen=True, eq=False)
class Mutant:
    function: types.FunctionType
    kind: str
    line: int
    # The expression as it is, and as the mutant has it.
    before: str
    after: str
    # Where the expression comes in a walk of the function's tree.
    position: int
    replacement: ast.expr

    def __str__(self) -> str:
        module = self.function.__module__.removeprefix("onnxfix.").replace(".", "/")
        return f"{module}.py:{self.line} {self.function.__name__}, {self.kind}: {self.before}  ->  {self.after}"

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        tree = _tree(self.function)
        target = _expressions(tree)[self.position]

        class Replace(ast.NodeTransformer):
            def visit(transformer, node: ast.AST) -> ast.AST:
                return copy.deepcopy(self.replacement) if node is target else transformer.generic_visit(node)

        module = ast.fix_missing_locations(ast.Module([Replace().visit(tree)], []))
        compiled = compile(module, "<mutant>", "exec")
        real = self.function.__code__
        self.function.__globals__["at_most"] = at_most
        self.function.__code__ = next(c for c in compiled.co_consts if getattr(c, "co_name", "") == real.co_name)
        try:
            yield
        finally:
            self.function.__code__ = real


def at_most(low: object, high: object) -> object:
    """`low <= high`, which a rule's tensors have no operator for."""
    tensor = next((side for side in (low, high) if isinstance(side, Value)), None)
    return low <= high if tensor is None else tensor._g.LessOrEqual(low, high)


def with_helpers(function: types.FunctionType) -> list[types.FunctionType]:
    """The function, and those of its module that it calls. A closure's code cannot be swapped, so it is left out."""
    found = [function]
    for caller in found:
        for node in ast.walk(_tree(caller)):
            callee = caller.__globals__.get(node.id) if isinstance(node, ast.Name) else None
            is_helper = isinstance(callee, types.FunctionType) and callee.__module__ == function.__module__
            if is_helper and callee not in found and callee.__code__.co_filename == function.__code__.co_filename:
                found.append(callee)
    return [each for each in found if not each.__code__.co_freevars]


def mutants_of(function: types.FunctionType) -> Iterator[Mutant]:
    tree = _tree(function)
    tensors = [arg.arg for arg in tree.args.args if arg.annotation and ast.unparse(arg.annotation) == "Value"]
    for position, node in enumerate(_expressions(tree)):
        line = function.__code__.co_firstlineno + node.lineno - 1
        for kind, replacement in _edits(node, tensors):
            before = ast.unparse(node)
            after = ast.unparse(replacement)
            if before != after:
                yield Mutant(function, kind, line, before, after, position, replacement)


def _tree(function: types.FunctionType) -> ast.FunctionDef:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    tree.decorator_list = []
    return tree


def _expressions(tree: ast.FunctionDef) -> list[ast.expr]:
    return [node for statement in tree.body for node in ast.walk(statement) if isinstance(node, ast.expr)]


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _edits(node: ast.expr, tensors: list[str]) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield "constant", ast.Constant(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield "constant", ast.Constant(node.value + 1)
        yield "constant", ast.Constant(node.value - 1)
    elif isinstance(node, ast.Constant) and isinstance(node.value, float):
        yield "constant", ast.Constant(node.value * 1.02 or 0.01)
    elif isinstance(node, ast.Compare) and len(node.ops) == 1:
        yield from _comparisons(node)
    elif isinstance(node, ast.BinOp) and type(node.op) in _OTHER_ARITHMETIC:
        yield "operator", ast.BinOp(node.left, _OTHER_ARITHMETIC[type(node.op)](), node.right)
        yield "operand", node.left
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        yield "operator", node.operand
    elif isinstance(node, ast.Call):
        yield from _calls(node)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id == "axis":
        yield "axis", ast.BinOp(node, ast.Sub(), ast.Constant(1))
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in tensors:
        yield "operand", ast.Name(tensors[tensors.index(node.id) - 1], ast.Load())


def _comparisons(node: ast.Compare) -> Iterator[tuple[str, ast.expr]]:
    operator = type(node.ops[0])
    if operator is ast.Lt:
        yield "comparison", _call("at_most", node.left, node.comparators[0])
    elif operator is ast.Gt:
        yield "comparison", _call("at_most", node.comparators[0], node.left)
    elif operator in _OTHER_COMPARISON:
        yield "comparison", ast.Compare(node.left, [_OTHER_COMPARISON[operator]()], node.comparators)


def _calls(node: ast.Call) -> Iterator[tuple[str, ast.expr]]:
    """Of the calls that emit a node: a neighbouring operator, or the last two operands swapped."""
    if not isinstance(node.func, ast.Attribute) or not node.func.attr[0].isupper():
        return
    if other := _OTHER_OPERATOR.get(node.func.attr):
        kind = "comparison" if "Equal" in other + node.func.attr else "operator"
        yield kind, ast.Call(ast.Attribute(node.func.value, other, ast.Load()), node.args, node.keywords)
    if len(node.args) > 1:
        yield "operand", ast.Call(node.func, [*node.args[:-2], node.args[-1], node.args[-2]], node.keywords)
