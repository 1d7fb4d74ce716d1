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
from onnxfix._rewrite.driver import Goal, legalize
from onnxfix._rewrite.registry import rules
from onnxfix._targets.catalogue import resolve

GENERIC = resolve("generic")
# A case cannot describe subgraphs, sequences, several nodes, or a form with only dynamic sizes. Other files test these.
TESTED_APART = {
    "loop-without-omitted-inputs",
    "state-channels",
    "if-with-known-condition",
    "unroll-loop",
    "unroll-scan",
    "sequence-to-tensors",
    "reshape-without-allowzero",
    "label-encoder",
    "tree-ensemble",
    "retired-fill",
    "tensorflow-leftover",
    "unfuse",
    "unfuse-by-maximum",
    "unfuse-by-product",
    "loop-with-own-counter",
    "scan-axes-from-front",
    "scan-with-state",
    "resize-by-phases",
    "product-in-floats",
    "refine-quotient",
}
# Steps of operators with subgraphs. test_control_flow.py has these.
STEPS_TESTED_APART = {"If-11", "Loop-11", "Scan-9", "Scan-11"}
# Every other rule's result must convert down to opset 9.
OLDEST_OPSET = {"unsigned-operands": 10, "raise-overlap-threshold": 10}


def runs(table):
    found = [
        (rule, case, index) for rule in {r.function: r for r in table}.values() for index, case in enumerate(rule.cases)
    ]
    return [pytest.param(rule, case, id=f"{rule.function.__name__}-{index}") for rule, case, index in found]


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


def test_every_lowering_carries_a_case():
    with_cases = {rule.name for rule in rules().lowerings if rule.cases}
    assert set(rules().names) - with_cases == TESTED_APART


def test_every_step_between_opsets_carries_a_case():
    steps = [*rules().downgrades.items(), *rules().upgrades.items()]
    assert {boundary for boundary, rule in steps if not rule.cases} == STEPS_TESTED_APART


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
