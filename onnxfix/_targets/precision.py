"""The nodes whose values outgrow what a target holds: integers past its limit, and float64 that needs its digits."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.input_uses import Reliance, reliance_on
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.value_ranges import Declared, Interval, ValueRanges
from onnxfix._support.wording import first_few
from onnxfix._targets import conditions
from onnxfix._targets.objections import Problem
from onnxfix._targets.subject import Subject
from onnxfix._targets.target import Restriction, Target

# The mark on the nodes of a rewrite that is exact although the target computes some of them in floats.
CORRECTED = "corrected"
_INT32_LIMIT = 1 << 31
_WIDE_INTEGERS = frozenset({dtypes.INT32, dtypes.INT64, dtypes.UINT32, dtypes.UINT64})
# An input without a range is taken to leave this factor of room below a limit.
_HEADROOM = 1 << 9
# Where its last digits decide, it is taken for an id or a time, of this magnitude.
_LARGE = 1 << 28
# From here on float32 has steps of 1/8, and a difference of two such numbers is mostly rounding.
_COARSE = 1 << 20
# From here on float32 takes neighbouring whole numbers for equal.
_WHOLE_NUMBERS_END = 1 << 24
# Larger constants are masks, whose digits do not matter.
_MASKS_FROM = 2.0**64
_BY_LAST_DIGITS = op_classes.operators("BitShift BitwiseAnd BitwiseOr BitwiseXor Mod")
_PERIODIC = op_classes.operators("Cos Sin Tan") | op_classes.ROUNDING


class PrecisionSurvey:
    """What a target's limits on integers and on float64 mean for one model."""

    def __init__(self, target: Target, model: Model, declared: Declared) -> None:
        self._target = target
        self._model = model
        self._declared = declared
        self._facts = facts_of(model)
        self._ranges = functools.cache(functools.partial(ValueRanges, model, declared))
        self._limits = [each for each in target.restrictions if each.exact_below]
        self._narrows_int64 = dtypes.INT64 in target.narrowed_types | target.absent_types

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        """Those that the target will compute."""
        graph = self._model.graph
        live = graph.index.upstream(graph.index.outputs)
        return [node for node in live if not self._facts[node.result].tensor and CORRECTED not in node.marks]

    def integer_problems(self) -> Iterator[Problem]:
        """The first node of each chain whose integers the target gets wrong, where no rewrite helps."""
        target = self._target
        if self._narrows_int64:
            why = f"{target.narrowed_by or target.title} computes int64 with 32 bits"
            for port in self._model.graph.inputs:
                low, high = self._declared.values.get(port.name, (0, 0))
                if port.fact.dtype == dtypes.INT64 and (low < -_INT32_LIMIT or high >= _INT32_LIMIT):
                    advice = "Bring its values below 2^31 before they enter the model."
                    yield Problem(f"input {port.name}", "", f"{why}, and its --value-range needs more", advice)
            later = " If your release is a later one, name it in --target." if target.narrowed_by else ""
            for problem in self.beyond(self._nodes, _INT32_LIMIT, why, _WIDE_INTEGERS - {dtypes.INT32}):
                yield replace(problem, advice=problem.advice + later)
        for limit in self._limits:
            nodes = [node for node in self._under(limit) if not _is_correctable(node, limit)]
            yield from self.beyond(nodes, limit.exact_below, f"{target.title} {limit.why}")

    def large_tables(self) -> Iterator[Problem]:
        """The lookups whose computed indices the target cannot hold, such as those into a flattened image."""
        for limit in self._limits:
            for node in self._under(limit):
                if node.kind in ("Gather", "GatherElements") and not self._facts[node.inputs[1]].tensor:
                    sizes = self._facts[node.inputs[0]].static_shape
                    if sizes and (rows := sizes[node.attrs.get("axis", 0)]) > limit.exact_below:
                        why = f"{self._target.title} {limit.why}, and this picks among {rows:,} rows"
                        yield Problem.at(node, why, "Use smaller sizes, or a smaller batch.")

    def beyond(
        self, nodes: Iterable[Node], limit: int, why: str, types: frozenset[int] = _WIDE_INTEGERS
    ) -> Iterator[Problem]:
        """A problem for the first node of each chain, among these, whose integers outgrow the limit."""
        spoiled: set[str] = set()
        for node in nodes:
            if not spoiled.isdisjoint(node.inputs):
                spoiled.update(filter(None, node.outputs))
            elif reached := self._outgrowing(node, limit, types):
                spoiled.update(filter(None, node.outputs))
                extent = "can be larger" if reached.is_assumed else f"reach {reached.magnitude:.2g}"
                yield Problem.at(node, f"{why}, and the values here {extent}", _advice(reached))

    def correctable(self) -> list[tuple[Node, Restriction]]:
        """A correction refuses nothing, so here an input without a range may be as large as int32."""
        return [
            (node, limit)
            for limit in self._limits
            for node in self._under(limit)
            if _is_correctable(node, limit)
            and any(self._ranges(_INT32_LIMIT).operand(node, x).magnitude >= limit.exact_below for x in node.inputs)
        ]

    def repairable_problems(self) -> Iterator[Problem]:
        for node, limit in self.correctable():
            yield Problem.at(node, f"{self._target.title} {limit.why}")
        for name, dtype in self.narrowed_inputs().items():
            yield Problem(f"input {name}", "", f"{self._target.title} holds it as {dtypes.name(dtype)}")

    def narrowed_inputs(self) -> dict[str, int]:
        """The inputs that may hold more than the target does, each with the type that says so."""
        types = {port.name: self._held_as(port.name) for port in self._model.graph.inputs}
        return {name: dtype for name, dtype in types.items() if dtype}

    def _held_as(self, name: str) -> int:
        dtype = self._facts[name].dtype
        if 0 in (self._facts[name].shape or ()):
            return 0
        if dtype in _WIDE_INTEGERS and any("*" in each.ops for each in self._limits):
            return dtypes.FLOAT if self._may_be_large(name, Reliance.EXACT) else 0
        if dtype not in self._target.narrowed_types:
            return 0
        if dtype == dtypes.INT64:
            return dtypes.INT32 if self._may_be_large(name, Reliance.EXACT | Reliance.MAGNITUDE) else 0
        return dtypes.FLOAT if dtype == dtypes.DOUBLE else 0

    def _may_be_large(self, name: str, harmful: Reliance) -> bool:
        ranges = self._ranges(_LARGE)
        return bool(ranges[name].inputs and reliance_on(name, self._model, ranges) & harmful)

    def float64_problems(self, anyway: str) -> Iterator[Problem]:
        """The nodes that need the digits which float32 drops, such as a difference of two times.

        `anyway` tells the user how to narrow them all the same.
        """
        target = self._target
        if dtypes.DOUBLE not in target.absent_types | target.narrowed_types:
            return
        for node in self._nodes:
            is_double = bool(node.inputs) and self._facts[node.inputs[0]].dtype == dtypes.DOUBLE
            if is_double and (reached := self._losing_digits(node)):
                why = f"{target.title} computes float64 with 32 bits, and large values would lose their digits here"
                yield Problem.at(node, why, f"{_advice(reached)} {anyway}")

    def _losing_digits(self, node: Node) -> Interval | None:
        is_to_integers = node.kind == "Cast" and node.attrs["to"] in dtypes.INTEGERS
        if node.kind in _PERIODIC or is_to_integers:
            x = self._ranges(_COARSE // _HEADROOM)[node.inputs[0]]
            return x if x.magnitude >= _COARSE and (x.inputs or not x.is_assumed) else None
        if node.kind not in op_classes.ORDERINGS | {"Add", "Mod", "Sub"}:
            return None
        a, b = (self._ranges(_LARGE)[name] for name in node.inputs)
        if node.kind == "Mod":
            return a if a.magnitude >= _COARSE and not b.inputs else None
        readers = self._model.graph.index.readers(node.result)
        is_softmax = a.inputs and a.inputs == b.inputs and any(reader.kind == "Exp" for reader in readers)
        if is_softmax or (node.kind == "Add" and a.inputs and b.inputs):
            return None
        low, high = (-b.high, -b.low) if node.kind == "Add" else (b.low, b.high)
        cancelled = max(min(a.high, high), min(-a.low, -low))
        least = _WHOLE_NUMBERS_END if node.kind in op_classes.ORDERINGS else _COARSE
        if cancelled < least or max(a.magnitude, b.magnitude) >= _MASKS_FROM:
            return None
        return Interval(-cancelled, cancelled, inputs=a.inputs | b.inputs)

    def _under(self, limit: Restriction) -> list[Node]:
        index = self._model.graph.index
        nodes = (node for node in self._nodes if limit.is_on(node.kind))
        return [node for node in nodes if conditions.hold(Subject(node, self._facts, index), limit)]

    def _outgrowing(self, node: Node, limit: int, types: frozenset[int]) -> Interval | None:
        results = [name for name in node.outputs if self._facts[name].dtype in types]
        operands = [name for name in node.inputs if self._facts[name].dtype in types]
        if not (results or operands) or node.kind in op_classes.SHAPE_READERS:
            return None
        usual = self._ranges(limit // _HEADROOM)
        reached = [usual[name] for name in results]
        if node.kind not in op_classes.SELECT and node.kind in op_classes.BROADCASTING | op_classes.RANKING:
            read = [usual.operand(node, name) for name in operands]
            # A size is below a huge constant in either type.
            if node.kind not in op_classes.ORDERINGS or all(each.inputs or not each.is_assumed for each in read):
                reached += read
        if operands and node.kind in _BY_LAST_DIGITS | {"Equal", "Sub"}:
            reached += self._as_ids(node, operands)
        return next((each for each in reached if each.high >= limit + _slack(limit) or each.low < -limit), None)

    def _as_ids(self, node: Node, operands: list[str]) -> list[Interval]:
        """The operands at the magnitude of ids, where the node shows that they may be such."""
        read = [self._ranges(_LARGE)[name] for name in operands]
        free = [each for each in read if each.inputs]
        if node.kind in _BY_LAST_DIGITS:
            is_hashed = len(free) < len(read) or any(each.magnitude > _LARGE for each in free)
            return free if is_hashed else []
        are_two_ids = len(free) == len(set(operands)) == 2 and self._facts[operands[0]].dtype == dtypes.INT64
        return free if are_two_ids else []


def _slack(limit: int) -> int:
    """A float holds its limit itself, and int32 does not."""
    return int(limit != _INT32_LIMIT)


def _is_correctable(node: Node, limit: Restriction) -> bool:
    return limit.rewrite and node.kind in ("Div", "Mod", "Where")


def _advice(reached: Interval) -> str:
    if not reached.inputs:
        return "Do this arithmetic outside the model, with --start-at or --cut-at."
    flags = first_few([f"--value-range {shlex.quote(f'{name}:LOW,HIGH')}" for name in sorted(reached.inputs)])
    return f"If the values stay small, say so with {flags}. Otherwise do this arithmetic outside the model."
