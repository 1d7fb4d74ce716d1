"""Which of several legal rules the driver takes, and what it reuses from one node to the next."""

from dataclasses import replace

import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix._files.load import load
from onnxfix._graph.caveats import Condition
from onnxfix._graph.writing import write_model
from onnxfix._rewrite import search
from onnxfix._rewrite.builder import Builder
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import lower, rules
from onnxfix._rewrite.value import Value
from onnxfix._targets.catalogue import resolve
from onnxfix._targets.objections import Objection

GENERIC = resolve("generic")


@pytest.fixture(autouse=True)
def without_abs(monkeypatch):
    """No rules, and a target that has no Abs and takes no Neg behind a Sin."""

    def objections(target, node, facts, index):
        producer = index.producer(node.inputs[0])
        is_refused = node.op == "Abs" or (node.op == "Neg" and producer and producer.op == "Sin")
        return [Objection(f"no such {node.op}")] if is_refused else []

    monkeypatch.setattr(rules(), "lowerings", [])
    monkeypatch.setattr(rules(), "_by_kind", {})
    monkeypatch.setattr(search, "node_objections", objections)


def legalized(body="y = Abs(x)", size=500, target=GENERIC):
    model = parse(f"g (float[{size},{size}] x) => (float[{size},{size}] y) {{ {body} }}", opset=21)
    result = legalize(load(model), Goal(21, target))
    written = write_model(result.model)
    assert_same(model, written, normal(size, size))
    return written, [patch.rule for _, patch in result.rewrites]


def add_a_slow_rule():
    @lower("Abs", priority=1)
    def slow(g: Builder, x: Value) -> Value:
        return g.Where(x < 0, -x, g.Where(x > 0, x, x * 0))


def add_a_quick_rule():
    @lower("Abs")
    def quick(g: Builder, x: Value) -> Value:
        return g.Max(x, -x)


@pytest.mark.parametrize(("size", "rule"), [(500, "quick"), (5, "slow")])
def test_a_later_rule_wins_where_it_saves_enough_to_notice(size, rule):
    add_a_slow_rule()
    add_a_quick_rule()
    assert legalized(size=size)[1] == [rule]


def test_a_constant_in_the_file_counts():
    @lower("Abs", priority=1)
    def large(g: Builder, x: Value) -> Value:
        return g.Max(x, g.const(normal(500, 500) * 0) - x)

    add_a_quick_rule()
    assert legalized()[0].ByteSize() < 1000


def test_neither_exactness_nor_the_range_of_float16_is_given_up():
    add_a_slow_rule()

    @lower("Abs", conditions=[Condition.NO_NAN])
    def inexact(g: Builder, x: Value) -> Value:
        g.exact_for(Condition.NO_NAN)
        return g.Max(x, -x)

    @lower("Abs", priority=-1)
    def overflowing(g: Builder, x: Value) -> Value:
        return g.Sqrt(g.Pow(x, 2.0))

    assert legalized()[1] == ["slow"]


def test_a_target_can_avoid_a_rule():
    add_a_slow_rule()
    add_a_quick_rule()
    assert legalized(target=replace(GENERIC, avoid=("quick",)))[1] == ["slow"]


def test_a_patch_is_reused_only_where_the_target_takes_it():
    calls = []

    @lower("Abs", priority=1)
    def by_negating(g: Builder, x: Value) -> Value:
        calls.append(x.name)
        return g.Max(x, -x)

    @lower("Abs")
    def by_subtracting(g: Builder, x: Value) -> Value:
        return g.Max(x, 0 - x)

    written, chosen = legalized("a = Abs(x)  c = Cos(a)  b = Abs(c)  s = Sin(b)  y = Abs(s)", size=5)
    assert chosen == ["by-negating", "by-negating", "by-subtracting"]
    assert ops(written).count("Neg") == 2
    assert calls == ["x", "s"]


def test_a_patch_that_depends_on_the_neighbours_is_not_reused():
    @lower("Abs")
    def knowing(g: Builder, x: Value) -> Value:
        return x if g.producer(x).node.op == "Exp" else g.Max(x, -x)

    written, _ = legalized("e = Exp(x)  a = Abs(e)  c = Cos(a)  y = Abs(c)", size=5)
    assert ops(written) == ["Exp", "Identity", "Cos", "Neg", "Max"]
