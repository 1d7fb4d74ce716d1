"""The driver: its trace, its answer to a faulty rule, the stages, and what it shows of a node's surroundings."""

import logging

import pytest
from helpers import parse

import onnxfix
from onnxfix._files.load import load
from onnxfix._graph import dtypes
from onnxfix._graph.caveats import Burden, Condition
from onnxfix._rewrite import search
from onnxfix._rewrite.builder import Builder
from onnxfix._rewrite.declining import require
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import Label, Stage, downgrade, lower, rules
from onnxfix._rewrite.value import Value
from onnxfix._support.bugs import InternalError
from onnxfix._targets.catalogue import resolve
from onnxfix._targets.objections import Objection

HARD_SWISH = "g (float[2] x) => (float[2] y) { [act] y = HardSwish(x) }"


@pytest.fixture
def registry(monkeypatch):
    """The registry without its lowerings, for a test to fill."""
    monkeypatch.setattr(rules(), "lowerings", [])
    monkeypatch.setattr(rules(), "_by_kind", {})
    return rules()


def legalized(text, objects, monkeypatch):
    """For a target that objects wherever `objects(node, around)` holds."""

    def objections(target, node, facts, index):
        return [Objection(f"no such {node.op}", of_form=True)] if objects(node, index) else []

    monkeypatch.setattr(search, "node_objections", objections)
    return legalize(load(parse(text, opset=29)), Goal(29, resolve("generic")))


def is_hard_swish(node, index):
    return node.op == "HardSwish"


def test_the_trace_tells_each_try_and_why_it_declined(caplog):
    text = "g (float[3,4] x, float[4] b) => (float[3,4] y) { [rest] y = Mod<fmod=1>(x, b) }"
    with caplog.at_level(logging.DEBUG, "onnxfix"):
        legalize(load(parse(text)), Goal(9, resolve("generic")))
    lines = [record.getMessage().strip() for record in caplog.records]
    assert "Mod-13 'rest': opset 9 has no Mod" in lines
    silent = "integer-mod declined: it does not apply, by `applies(x.dtype in dtypes.INTEGERS)` in integer_mod"
    assert lines.index(silent) < lines.index("float-mod succeeded")


@pytest.mark.parametrize("mistake", [lambda x: x.rnak, lambda x: x.shape[7], lambda x: 1 // 0, lambda x: None])
def test_an_exception_in_a_rule_is_a_bug_even_if_the_next_rule_works(registry, mistake):
    @lower("HardSwish")
    def faulty(g: Builder, x: Value) -> Value:
        return mistake(x)

    @lower("HardSwish")
    def sound(g: Builder, x: Value) -> Value:
        return x * g.HardSigmoid(x, alpha=1 / 6)

    with pytest.raises(InternalError, match=r"the rule faulty failed on HardSwish 'act'.*--skip faulty") as caught:
        onnxfix.apply_passes(parse(HARD_SWISH), opset=13)
    assert not isinstance(caught.value, onnxfix.OnnxFixError)
    assert caught.value.__cause__ is not None
    assert onnxfix.apply_passes(parse(HARD_SWISH), opset=13, skip="faulty", no_verify=True).model


def test_a_rule_that_trips_over_an_invalid_node_blames_the_model():
    model = parse('g (float[2,3] x) => (float[2,3] y) { [h] y = Einsum<equation="ij,jk">(x) }', opset=29)
    with pytest.raises(onnxfix.InputError, match="Einsum 'h' is invalid"):
        legalize(load(model), Goal(29, resolve("generic"), preferred=["einsum"]))


def test_signatures_are_validated_when_rules_register(registry):
    def misspelt(g: Builder, x: Value, alfa: float): ...
    def unannotated(g: Builder, x: Value, alpha): ...
    def unfillable(g: Builder, x: Value, alpha: dict): ...
    def without_builder(x: Value): ...
    def plain(g: Builder, x: Value): ...

    for function in (misspelt, unannotated, unfillable, without_builder):
        with pytest.raises(TypeError, match=function.__name__):
            lower("Elu")(function)
    with pytest.raises(TypeError, match="alfa"):
        lower("Elu", ignores=["alfa"])(plain)
    with pytest.raises(TypeError, match="alfa"):
        downgrade("Elu-22")(misspelt)
    assert not registry.lowerings


def test_annotations_that_are_types_work_like_those_that_are_text(registry, monkeypatch):
    @lower("Sub")
    def by_adding(g: Builder, x: Value, b: Value | None) -> Value:
        return x + -b

    text = "g (float[2] x, float[2] z) => (float[2] y) { y = Sub(x, z) }"
    result = legalized(text, lambda node, index: node.op == "Sub", monkeypatch)
    assert [node.op for node in result.model.graph.nodes] == ["Neg", "Add"]


def test_spellings_go_first_and_decline_in_silence(registry, monkeypatch):
    tried = []

    @lower("HardSwish")
    def ordinary(g: Builder) -> Value:
        tried.append("ordinary")
        require(False, "the ordinary reason")

    @lower("*", ignores="*", stage=Stage.SPELLING)
    def spelling(g: Builder) -> Value:
        tried.append("spelling")
        require(False, "a spelling's reason")

    @lower("*", ignores="*", stage=Stage.BARRIER)
    def barrier(g: Builder) -> Value:
        pytest.fail("the objection is not to a fusion")

    (blocker,) = legalized(HARD_SWISH, is_hard_swish, monkeypatch).blockers
    assert tried == ["spelling", "ordinary"]
    assert blocker.why == "no such HardSwish; the ordinary reason"


def test_a_patch_has_the_caveats_of_inner_rules_and_none_of_failed_tries(registry, monkeypatch):
    @lower("HardSwish", priority=1, conditions=[Condition.NOT_EMPTY])
    def fails(g: Builder, x: Value) -> Value:
        g.exact_for(Condition.NOT_EMPTY)
        return g.Mish(x)

    @lower("HardSwish", burdens=[Burden.SLOWER])
    def outer(g: Builder, x: Value) -> Value:
        g.makes(Burden.SLOWER, "It is slow.")
        return g.Elu(x)

    @lower("Elu", conditions=[Condition.FINITE], labels=[Label.FEWER_DIGITS])
    def inner(g: Builder, x: Value) -> Value:
        g.exact_for(Condition.FINITE)
        g.narrows_to(dtypes.FLOAT16)
        return g.Relu(x)

    ((_, patch),) = legalized(HARD_SWISH, lambda node, index: node.op != "Relu", monkeypatch).rewrites
    assert (patch.rule, patch.conditions, patch.narrowed_to) == ("outer", {Condition.FINITE}, {dtypes.FLOAT16})
    assert [cost.why for cost in patch.costs] == ["It is slow."]


@pytest.mark.parametrize(
    "state",
    [lambda g: g.exact_for(Condition.FINITE), lambda g: g.makes(Burden.LARGER, "Large."), lambda g: g.narrows_to(10)],
)
def test_a_caveat_that_is_not_declared_is_a_bug(state, registry, monkeypatch):
    @lower("HardSwish", conditions=[Condition.NO_NAN], burdens=[Burden.SLOWER])
    def careless(g: Builder, x: Value) -> Value:
        state(g)
        return g.Relu(x)

    with pytest.raises(InternalError, match="its decorator does not declare"):
        legalized(HARD_SWISH, is_hard_swish, monkeypatch)


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_the_higher_priority_wins_whatever_is_registered_first(order, registry, monkeypatch):
    for priority in order:

        @lower("HardSwish", name=f"rule-{priority}", priority=priority)
        def either(g: Builder, x: Value) -> Value:
            return g.Relu(x)

    ((_, patch),) = legalized(HARD_SWISH, is_hard_swish, monkeypatch).rewrites
    assert patch.rule == "rule-2"


def test_producers_follow_the_rewrites_and_forget_failed_tries(registry, monkeypatch):
    @lower("HardSwish")
    def fails(g: Builder, x: Value) -> Value:
        return g.Mish(g.Sin(x))

    @lower("HardSwish")
    def works(g: Builder, x: Value) -> Value:
        return g.Abs(g.Elu(x))

    @lower("Elu")
    def inner(g: Builder, x: Value) -> Value:
        return g.Relu(x)

    chains = {}

    def objects(node, index):
        chain = chains[node.op] = []
        name = node.inputs[0]
        while producer := index.producer(name):
            chain.append(producer.op)
            name = producer.inputs[0]
        return node.op in ("HardSwish", "Mish", "Elu")

    legalized("g (float[2] x) => (float[2] y) { a = Neg(x) b = HardSwish(a) y = Exp(b) }", objects, monkeypatch)
    assert chains["Mish"] == ["Sin", "Neg"]
    assert chains["Abs"] == ["Relu", "Neg"]
    assert chains["Exp"] == ["Abs", "Relu", "Neg"]


def test_an_output_that_nothing_reads_cannot_block_a_rewrite(registry, monkeypatch):
    @lower("Split", ignores="*")
    def halves(g: Builder, x: Value) -> list[Value]:
        first = g.Slice(x, [0], [1])
        return [first, g.Mish(first)]

    text = "g (float[2] x) => (float[1] y) { y, unread = Split<num_outputs=2>(x) }"
    result = legalized(text, lambda node, index: node.op != "Slice", monkeypatch)
    assert not result.blockers
    assert [(node.op, node.outputs) for node in result.model.graph.nodes] == [("Slice", ("y",))]


def test_a_search_without_an_answer_ends_soon(registry, monkeypatch):
    tries = []
    for number in range(12):

        @lower("HardSwish", name=f"again-{number}")
        def again(g: Builder, x: Value) -> Value:
            tries.append(x)
            return g.HardSwish(x)

    assert legalized(HARD_SWISH, is_hard_swish, monkeypatch).blockers
    assert 12 < len(tries) < 5000  # Without a budget, there are 12! orders to try.
