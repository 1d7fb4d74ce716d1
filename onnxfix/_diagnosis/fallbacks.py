"""From the nodes that a runtime left to the CPU to restrictions that say so."""

from __future__ import annotations

import collections

from onnxfix._diagnosis.generalizing import describe
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.quoting import quotable
from onnxfix._diagnosis.trait import Row, conditions_of, phrase
from onnxfix._graph import schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model
from onnxfix._graph.shape_tensors import reads_data
from onnxfix._runtimes.placed import Placed
from onnxfix._support.errors import brief
from onnxfix._targets.placement import fallbacks
from onnxfix._targets.target import Target


def unexpected_fallbacks(target: Target, model: Model, placed: Placed, runtime_title: str) -> list[Row]:
    """Rows for the nodes on the CPU that the target did not expect there. They spare the nodes that are not."""
    expected = {problem.tensor for problem in fallbacks(target, model)}
    by_kind = collections.defaultdict(list)
    for node in placed.on_cpu:
        if node.result not in expected:
            by_kind[node.kind].append(ObservedNode(model, node))
    index = model.graph.index
    rows = []
    for kind, on_cpu in by_kind.items():
        others = (node for node in index.nodes if node.kind == kind and node not in placed.on_cpu)
        accelerated = [ObservedNode(model, node) for node in others if reads_data(node, facts_of(model), index)]
        # One model says little about other forms, so a row keeps what is unusual about its nodes.
        unusual = [trait for trait in on_cpu[0].traits if trait.is_striking]
        node = on_cpu[0].node
        if any(schemas.find(node.op, opset) not in (None, schemas.of(node)) for opset in target.other_opsets):
            unusual.append(on_cpu[0].version)  # So that those get a try.
        for description in describe(on_cpu, accelerated, unusual):
            said = brief(quotable(placed.on_cpu[description.members[0].node]), 200)
            remarks = {
                "falls_back": True,
                "why": f"leaves this operator{phrase(description.traits)} to the CPU (a learned restriction)",
                "evidence": f"measured in {runtime_title}" + (f", which said: {said}" if said else ""),
            }
            rows.append({"ops": kind, **conditions_of(description.traits), **remarks})
    return rows
