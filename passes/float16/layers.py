"""A flag pins only the layer that bears a node's name, so each node that stays float32 must be one layer."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection
from dataclasses import replace

from onnxfix._toolkit.graph import Model, Namer, Node, dtypes, facts_of, map_nodes, operators
from onnxfix._toolkit.passes import Context, Goal, Outcome, legalize

# TensorRT's parser makes several layers of each, or one without a name. The names of the others depend on the release
# and on all the nodes before. Each comes with the rule that takes it apart.
_COMPOUNDS = {
    **dict.fromkeys(operators("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"), "reduce-by-sum"),
    "Celu": "celu",
    "Clip": "clip-to-min-max",
    "CumSum": "running-total",
    "Gemm": "gemm-to-matmul",
    "GlobalLpPool": "global-pool",
    "HardSwish": "hard-swish",
    "LayerNormalization": "layer-norm",
    "LogSoftmax": "softmax",
    "LpNormalization": "lp-norm",
    "Mean": "sum-to-add",
    "MeanVarianceNormalization": "mean-variance-norm",
    "Mish": "mish",
    "Shrink": "shrink",
    "Sum": "sum-to-add",
    **dict.fromkeys(operators("GRU LSTM LpPool Max Min Mod RNN"), ""),
}
# trtexec splits a list of layers at commas and colons, and takes * for a wildcard.
_UNSAFE_IN_FLAGS = r"[^\w./~-]"


def with_layer_names(model: Model, results: Collection[str]) -> tuple[Model, dict[str, str]]:
    """Give these nodes names that a flag can hold and that no other node has. Returns the names, by first output."""
    uses = collections.Counter(node.name for node in model.graph.all_nodes())
    namer = Namer(uses)
    layers = {}

    def named(node: Node) -> Node:
        if node.result not in results:
            return node
        if not node.name or uses[node.name] > 1 or re.search(_UNSAFE_IN_FLAGS, node.name, re.ASCII):
            stem = re.sub(_UNSAFE_IN_FLAGS, "_", node.name or f"{node.op}_{node.result}", flags=re.ASCII)
            node = replace(node, name=namer.fresh(stem))
        layers[node.result] = node.name
        return node

    return model.with_graph(map_nodes(model.graph, named)), layers


def with_float32_pinned(converted: Outcome, context: Context) -> Outcome:
    """A runtime that needs a flag to take float16 at all may then use it for the file's float32 nodes too."""
    usage = context.target.usage
    if usage.if_typed or not usage.if_kept_in_float32:
        return converted
    facts = facts_of(converted.model)
    nodes = [node for node in converted.model.graph.all_nodes() if node.op not in ("Cast", "Constant")]
    if not any(facts[node.result].dtype == dtypes.FLOAT16 for node in nodes):
        return converted
    results = [node.result for node in nodes if facts[node.result].dtype == dtypes.FLOAT]
    model, layers = with_layer_names(*as_single_layers(converted.model, results, context))
    evidence = replace(converted.evidence, kept_in_float32=tuple(layers.values()))
    warnings = (*converted.warnings, *partly_pinned(model, layers))
    return replace(converted, model=model, evidence=evidence, warnings=warnings)


def as_single_layers(model: Model, results: Collection[str], context: Context) -> tuple[Model, set[str]]:
    """Take apart the compound nodes among those with these first outputs. Also gives the first outputs of the parts."""
    kept = set(results)
    if not context.target.usage.if_kept_in_float32:
        return model, kept
    inexact: set[str] = set()
    while True:
        chosen = {node.result: _COMPOUNDS[node.kind] for node in _compounds(model, kept - inexact)}
        if not (rules := set(chosen.values()) - {""}):
            return model, kept
        spared = dict.fromkeys(_results(model) - chosen.keys(), dict.fromkeys(rules, "it is not kept in float32"))
        options = context.options
        goal = Goal(model.opset, context.target, options.allow_op, rules, undone=spared, bounds=context.bounds(model))
        split = legalize(model, goal)
        if split.blockers or not split.uniform or not split.rewrites:
            return model, kept
        if found := {node.result for node, patch in split.rewrites if patch.conditions} - inexact:
            inexact |= found
        else:
            kept |= _results(split.model) - _results(model)
            model = split.model


def partly_pinned(model: Model, results: Collection[str]) -> list[str]:
    """A warning for each node that could not be taken apart."""
    return [
        f"No flag can keep all of {node.op} {node.label!r} in float32, since TensorRT makes unnamed layers of it. "
        "For TensorRT 10 or later, --to-fp16 writes the types into the file."
        for node in _compounds(model, results)
    ]


def _compounds(model: Model, results: Collection[str]) -> list[Node]:
    facts = facts_of(model)

    def is_compound(node: Node) -> bool:
        if node.kind == "Clip":
            return any(facts[name].tensor is None for name in node.inputs[1:] if name)
        return len(node.inputs) > 2 if node.kind in ("Max", "Min") else node.kind in _COMPOUNDS

    return [node for node in model.graph.all_nodes() if node.result in results and is_compound(node)]


def _results(model: Model) -> set[str]:
    return {node.result for node in model.graph.all_nodes()}
