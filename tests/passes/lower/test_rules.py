"""Every case of every rule, with fixed and with symbolic sizes, judged by onnxruntime."""

import onnx
import pytest
from helpers import assert_close, parse, run
from rule_cases import build, declare_outputs, in_rule_opset, lowering_opset, operator_of

import onnxfix
from onnxfix._files.load import load
from onnxfix._graph import schemas
from onnxfix._graph.writing import write_model
from onnxfix._rewrite import description
from onnxfix._rewrite.cases import Case, GraphCase
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import rules
from onnxfix._rewrite.rewriter import Rewriter
from onnxfix._support.listing import import_all
from onnxfix._targets import examples
from onnxfix._targets.catalogue import resolve

import_all("onnxfix.passes")  # Some passes import their rewrites only on demand.
GENERIC = resolve("generic")
# Every other rule's result must convert down to opset 9.
OLDEST_OPSET = {"unique-of-a-vector": 11, "unsigned-operands": 10, "raise-overlap-threshold": 10, "positive-scores": 10}


def runs(table, kind=Case):
    cases = [
        (rule, *numbered) for rule in {r.function: r for r in table}.values() for numbered in enumerate(rule.cases)
    ]
    return [
        pytest.param(rule, case, id=f"{rule.function.__name__}-{n}")
        for rule, n, case in cases
        if isinstance(case, kind)
    ]


def prepared(op, case, opset, symbolic):
    model, feeds = build(op, case, opset, symbolic)
    wanted = [run(model, *feed) for feed in feeds]
    declare_outputs(model, wanted[0])
    return load(model), list(zip(feeds, wanted, strict=True))


def assert_right(result, expectations):
    assert not result.blockers
    proto = write_model(result.model)
    onnx.checker.check_model(proto, full_check=True)
    for feed, want in expectations:
        assert_close(run(proto, *feed), want)


SIZES = pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])


@SIZES
@pytest.mark.parametrize(("rule", "case"), runs(rules().lowerings))
def test_lowering(rule, case, symbolic):
    model, expectations = prepared(operator_of(rule, case), case, lowering_opset(rule, case), symbolic)
    model = in_rule_opset(model)
    lowered = legalize(model, Goal(schemas.RULE_OPSET, GENERIC, forced=rule))
    if case.declines:
        assert case.declines in lowered.blockers[0].why
        return
    assert not lowered.blockers
    assert [patch.rule for _, patch in lowered.rewrites] == [rule.name]
    assert_right(legalize(lowered.model, Goal(21, GENERIC)), expectations)
    for opset in (13, 11, 9):
        if opset >= OLDEST_OPSET.get(rule.name, 9):
            assert_right(legalize(lowered.model, Goal(opset, GENERIC)), expectations)


def boundary_of(rule, case):
    op = operator_of(rule, case)
    return op, next(int(name.split("-")[1]) for name in rule.subjects if name.split("-")[0] == op)


@SIZES
@pytest.mark.parametrize(("rule", "case"), runs(rules().downgrades.values()))
def test_downgrade(rule, case, symbolic):
    op, version = boundary_of(rule, case)
    model, expectations = prepared(op, case, case.opset or version, symbolic)
    if case.declines:
        without_lowerings = Goal(version - 1, GENERIC, skipped=rules().names)
        assert case.declines in legalize(model, without_lowerings).blockers[0].why
        return
    result = legalize(model, Goal(version - 1, GENERIC))
    assert {patch.rule for _, patch in result.rewrites} <= {"opset", "cast-around"}
    assert_right(result, expectations)


@SIZES
@pytest.mark.parametrize(("rule", "case"), runs(rules().upgrades.values()))
def test_upgrade(rule, case, symbolic):
    op, version = boundary_of(rule, case)
    model, expectations = prepared(op, case, case.opset or version - 1, symbolic)
    for opset in (version, 21):
        assert_right(legalize(model, Goal(opset, GENERIC)), expectations)


def graph_case(case):
    example = examples.build(case.text)
    inputs = list(example.inputs.values())
    want = None if case.declines else run(examples.build(case.means or case.text).model, *inputs)
    return load(example.model), [(inputs, want)]


@pytest.mark.parametrize(("rule", "case"), runs(rules().lowerings, GraphCase))
def test_lowering_in_a_graph(rule, case):
    model, expectations = graph_case(case)
    lowered = legalize(model, Goal(model.opset, GENERIC, forced=rule))
    assert rule.name in [patch.rule for _, patch in lowered.rewrites]
    assert_right(legalize(lowered.model, Goal(model.opset, GENERIC)), expectations)


@pytest.mark.parametrize(("rule", "case"), runs(rules().rewrites, GraphCase))
def test_a_rewrite_that_a_pass_applies(rule, case):
    model, expectations = graph_case(case)
    rewriter = Rewriter(model)
    rewriter.apply(rule)
    rewritten = rewriter.finish()
    assert [node.result for node in rewritten.replaced] == ["y"]
    assert_right(legalize(rewritten.model, Goal(model.opset, GENERIC)), expectations)


@pytest.mark.parametrize(("rule", "case"), runs([*rules().downgrades.values(), *rules().upgrades.values()], GraphCase))
def test_a_step_with_subgraphs(rule, case):
    model, expectations = graph_case(case)
    opset = model.opset + 1 if rule in rules().upgrades.values() else model.opset - 1
    result = legalize(model, Goal(opset, GENERIC, skipped=rules().names))
    if case.declines:
        assert case.declines in result.blockers[0].why
    else:
        assert_right(result, expectations)


def test_every_rule_carries_a_case():
    """The variants of a lowering that share a function's name differ only in a constant."""
    registry = rules()
    every = [*registry.lowerings, *registry.rewrites, *registry.downgrades.values(), *registry.upgrades.values()]
    with_cases = {(rule.name, rule.function.__name__) for rule in every if rule.cases}
    assert {(rule.name, rule.function.__name__) for rule in every} - with_cases == set()


def test_the_listing_says_when_a_rule_fires_what_it_costs_and_whether_it_is_exact():
    def variants(name):
        return [rule for rule in rules().lowerings if rule.name == name]

    targets = [resolve("tensorrt:7.0"), resolve("onnxruntime")]
    assert "below opset 14 and for tensorrt." in description.occasion(variants("hard-swish"), targets)
    assert description.cost(variants("hard-swish")) == "2 nodes."
    assert description.cost(variants("running-total")).endswith("much slower.")
    assert description.exactness(variants("hard-swish")) == "Yes."
    assert description.exactness(variants("dft")) == "In some forms only for finite inputs."
    assert "only for inputs that are not empty" in description.exactness(variants("scatter-nd-to-elements"))


def test_no_two_rules_for_an_operator_have_the_same_place():
    for kind in {kind for rule in rules().lowerings for kind in rule.subjects}:
        places = [(rule.stage, rule.priority) for rule in rules().lowerings_for(kind)]
        assert len(set(places)) == len(places), kind


def test_every_boundary_is_accounted_for():
    """A new onnx release fails here until someone has read what it changed."""
    registry, missing = rules(), []
    for op in sorted(schemas.operators()):
        first, *later = schemas.history(op) or [None]
        missing += [str(schema) for schema in later if not registry.accounts_for(str(schema))]
        has_rule = any(op in rule.subjects for rule in registry.lowerings) or str(first) in registry.downgrades
        if first and first.version > schemas.OLDEST_OPSET and not has_rule and op not in registry.refusals:
            missing.append(str(first))
    assert missing == []
    assert schemas.RULE_OPSET == schemas.NEWEST_OPSET


def test_no_entry_names_a_boundary_that_does_not_exist_or_has_two():
    registry = rules()
    existing = {str(schema) for op in schemas.operators() for schema in schemas.history(op)}
    assert (registry.unchanged | registry.downgrades.keys()) - existing == set()
    assert registry.unchanged & (registry.downgrades.keys() | registry.upgrades.keys()) == set()


def test_an_unknown_boundary_is_refused(monkeypatch):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=14)
    monkeypatch.setattr(rules(), "unchanged", rules().unchanged - {"Relu-14"})
    with pytest.raises(onnxfix.UnsupportedError, match="does not know what changed in Relu-14"):
        onnxfix.apply_passes(model, opset=13, skip="relu")


def test_a_rule_declines_an_operand_that_it_does_not_read():
    model = parse(
        "g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu<beta = 2.0>(x) }", domains=', "com.microsoft": 1'
    )
    with pytest.raises(onnxfix.UnsupportedError, match="does not handle beta"):
        onnxfix.apply_passes(model, "tensorrt", no_verify=True)
