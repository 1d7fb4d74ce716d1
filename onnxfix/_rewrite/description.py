"""What the listing says of a rule besides its docstring: when it fires, what it costs, and whether it is exact.

All of it is derived from the rule's declarations, its cases and the targets' data, so that none of it can go stale.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxfix._graph import schemas
from onnxfix._graph.caveats import Burden, Condition
from onnxfix._graph.edits import without_trailing
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.tensor import Tensor
from onnxfix._rewrite.cases import Case, Fed
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import Label, Rule, Stage
from onnxfix._support.wording import counted
from onnxfix._targets import catalogue
from onnxfix._targets.target import Target

_OCCASIONS = {
    Stage.SPELLING: "First, if the target refuses a node and takes it written this way.",
    Stage.BARRIER: "If the target fuses a node wrongly with those before it.",
    Stage.WIDENING: "If the opset or the target refuses a node's element type.",
    Stage.NARROWING: "Last, if the target refuses a node's element type and takes no wider one.",
    Stage.FUSION: "If the target names a runtime that takes the fused operator at the file's opset.",
}


def occasion(variants: Sequence[Rule], targets: Sequence[Target]) -> str:
    """The rules that share a name count as one."""
    if variants[0].stage in _OCCASIONS:
        return _OCCASIONS[variants[0].stage]
    kinds = {kind for rule in variants for kind in rule.subjects}
    preferring = _families(target for target in targets if variants[0].name in target.prefer)
    objecting = _families(target for target in targets if any(_objects_to(target, kind) for kind in kinds))
    newest = max((history[0].version for kind in kinds if (history := schemas.history(kind))), default=0)
    text = "If the opset or the target refuses the node"
    examples = []
    if newest > schemas.OLDEST_OPSET:
        examples.append(f"below opset {newest}")
    if objecting:
        examples.append(f"for {objecting}")
    if examples:
        text += f", as can happen {' and '.join(examples)}"
    return f"{text}. By default for {preferring}." if preferring else f"{text}."


def _objects_to(target: Target, kind: str) -> bool:
    is_absent = target.operators is not None and kind not in target.operators
    return is_absent or any(kind in restriction.ops for restriction in target.restrictions_for(kind))


def _families(targets: Iterator[Target]) -> str:
    return ", ".join(dict.fromkeys(target.family for target in targets))


def cost(variants: Sequence[Rule]) -> str:
    """The nodes that the rule's cases become, with static sizes, and any burden that it can state."""
    cases = [(rule, case) for rule in variants for case in rule.cases if isinstance(case, Case) and not case.declines]
    counts = [count for rule, case in cases if (count := _node_count(rule, case)) is not None]
    if not counts:
        text = "Depends on the node"
    elif min(counts) == max(counts):
        text = counted(counts[0], "node")
    else:
        text = f"{min(counts):,} to {max(counts):,} nodes"
    burdens = [burden.value for burden in Burden if any(burden in rule.burdens for rule in variants)]
    return f"{text}; can make a model much {' and '.join(burdens)}." if burdens else f"{text}."


def _node_count(rule: Rule, case: Case) -> int | None:
    result = legalize(_model_of(rule, case), Goal(schemas.RULE_OPSET, catalogue.resolve("generic"), forced=rule))
    return None if result.blockers else len(result.model.graph.nodes)


def _model_of(rule: Rule, case: Case) -> Model:
    domain, _, op = (case.op or rule.subjects[0]).rpartition(".")
    names = ["" if spec is None else f"in{index}" for index, spec in enumerate(case.inputs)]
    inputs = []
    constants = {}
    for name, spec in zip(names, case.inputs, strict=True):
        if isinstance(spec, Fed):
            inputs.append(Port(name, Fact(spec.dtype, spec.shape)))
        elif spec is not None:
            constants[name] = Tensor(np.asarray(spec))
    attrs = {
        name: Tensor(value) if isinstance(value, np.ndarray) else schemas.plain(value)
        for name, value in case.attrs.items()
    }
    outputs = tuple(f"out{index}" for index in range(case.outputs))
    opset = (case.opset or 1) if domain else schemas.RULE_OPSET
    node = Node(op, without_trailing(names), outputs, attrs, opset, domain=domain)
    graph = Graph((node,), tuple(inputs), tuple(Port(name, UNKNOWN) for name in outputs), constants)
    return Model(graph, schemas.RULE_OPSET, schemas.ir_version_for(schemas.RULE_OPSET))


def exactness(variants: Sequence[Rule]) -> str:
    limits = [f"only for {each.value}" for each in Condition if any(each in rule.conditions for rule in variants)]
    if any(Label.FEWER_DIGITS in rule.labels for rule in variants):
        limits.append("with fewer digits")
    return f"In some forms {', or '.join(limits)}." if limits else "Yes."
