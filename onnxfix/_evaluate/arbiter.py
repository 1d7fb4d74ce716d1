"""Where two models differ a little, a run in float64 tells which of them is only rounding."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.evaluator import REFERENCE, CannotRun, Evaluator, Feed, RunFailed, has_float64_kernel
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.edits import Namer, prune
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node

NEAR_FLOAT64 = "as near to a run in float64 as the original is"
# Past this error, two results differ in what they compute, whichever of them is right.
_LARGEST_ROUNDING = 0.05
# Two ways to round one function, such as a recurrence, are seldom further apart in error than this factor.
_MARGIN = 10
# The reference evaluator has every operator in float64, and is slow.
_REFERENCE_ELEMENTS = 1 << 20
_MOST_WEIGHT_BYTES = 1 << 30


class Arbiter:
    """Judges between an original and its rewrite by their results in float64. Loads nothing until it is asked."""

    def __init__(self, old: Model, new: Model, seconds: float | None) -> None:
        self._old = _InFloat64(old, seconds)
        self._new = _InFloat64(new, seconds)

    def excused(self, old_feed: Feed, new_feed: Feed, comparison: Comparison, is_extreme: bool = False) -> set[int]:
        """The positions of the wrong outputs that are as near to the exact ones as the original's are.

        On extreme inputs, rounding can take all of the original's digits.
        """
        limit = sys.float_info.max if is_extreme else _LARGEST_ROUNDING
        doubtful = {i for i in comparison.wrong if comparison.differences[i].error <= limit}
        found: set[int] = set()
        for in_reference in self._ways(old_feed):
            if found == doubtful:
                break
            with contextlib.suppress(CannotRun, RunFailed):
                exact = self._old.run(old_feed, in_reference)
                rewritten = functools.cache(functools.partial(self._new.run, new_feed, in_reference))
                old, new = (replace(comparison, want=exact, got=got) for got in (comparison.want, comparison.got))
                for i in doubtful - found:
                    own = old.differences[i].error
                    error = new.differences[i].error
                    # A rewrite that is a little further off must be the same function in float64.
                    is_as_near = error <= _MARGIN * own and i not in replace(old, got=rewritten()).wrong
                    is_nearer = i not in new.wrong or error <= min(own, _LARGEST_ROUNDING)
                    if own <= limit and (is_nearer or is_as_near):
                        found.add(i)
        return found

    def agree(self, feed: Feed, comparison: Comparison) -> bool:
        """Whether the two differ only a little, and in float64 not at all."""
        if comparison.largest.error > _LARGEST_ROUNDING:
            return False
        for in_reference in self._ways(feed):
            with contextlib.suppress(CannotRun, RunFailed):
                want, got = (side.run(feed, in_reference) for side in (self._old, self._new))
                if not replace(comparison, want=want, got=got).wrong:
                    return True
        return False

    def _ways(self, feed: Feed) -> Iterator[bool]:
        """First in onnxruntime, where a node without such a kernel stays float32, and then in the reference."""
        weights = self._old.model.graph.weight_bytes
        if weights > _MOST_WEIGHT_BYTES:
            return
        yield False
        inputs = sum(math.prod(getattr(value, "shape", ())) for value in feed.values())
        if inputs + weights // 4 <= _REFERENCE_ELEMENTS:
            yield True


class _InFloat64:
    def __init__(self, model: Model, seconds: float | None) -> None:
        self.model = model
        self._seconds = seconds
        self._loaded: dict[bool, Evaluator] = {}

    def run(self, feed: Feed, in_reference: bool) -> Sequence[Any]:
        if in_reference not in self._loaded:
            model = _widened(self.model, in_reference)
            self._loaded[in_reference] = Evaluator(model, self._seconds, in_reference=in_reference)
        if (self._loaded[in_reference].name == REFERENCE) != in_reference:
            raise CannotRun("onnxruntime cannot load it")
        return self._loaded[in_reference].run(feed)


def _widened(model: Model, every_node: bool) -> Model:
    """The model with its float32 nodes in float64. Each tensor keeps its name and type, and gets a wide twin."""
    facts = facts_of(model)
    names = Namer.for_tensors(model.graph)
    nodes: list[Node] = []
    twins: dict[str, str] = {}

    def cast(source: str, result: str, to: int) -> str:
        nodes.append(Node("Cast", (source,), (result,), {"to": to}, model.opset))
        return result

    for node in model.graph.nodes:
        narrow = [name for name in dict.fromkeys(node.inputs) if name and facts[name].dtype == dtypes.FLOAT]
        has_container = any(facts[name].container for name in (*node.inputs, *node.outputs))
        is_bound = node.bodies or has_container or schemas.is_random(node) or node.op == "BitCast"
        if is_bound or not narrow or not (every_node or _takes_float64(node, narrow)):
            nodes.append(node)
            continue
        for name in narrow:
            twins[name] = twins.get(name) or cast(name, names.fresh("wide"), dtypes.DOUBLE)
        # Inference knows no types behind a custom operator, whose results are taken for floats.
        floats = [name for name in node.outputs if name and facts[name].dtype in (0, dtypes.FLOAT)]
        raw = {name: names.fresh("raw") for name in floats}
        inputs = tuple(twins.get(name, name) for name in node.inputs)
        nodes.append(replace(node, inputs=inputs, outputs=tuple(raw.get(name, name) for name in node.outputs)))
        for name in floats:
            twins[name] = cast(raw[name], names.fresh("wide"), dtypes.DOUBLE)
            cast(raw[name], name, dtypes.FLOAT)
    return model.with_graph(prune(model.graph.with_nodes(nodes)))


def _takes_float64(node: Node, narrow: Sequence[str]) -> bool:
    schema = schemas.of(node)
    if schema is None or not has_float64_kernel(node.op, schema.version):
        return False
    return all(dtypes.DOUBLE in formal.dtypes for formal, name in schema.typed_operands(node) if name in narrow)
