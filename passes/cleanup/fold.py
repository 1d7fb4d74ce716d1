"""Constant folding."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from onnxfix._toolkit.graph import (
    Fact,
    Facts,
    Graph,
    Model,
    Node,
    Port,
    Tensor,
    dtypes,
    facts_of,
    map_graphs,
    prune_orphans,
    schemas,
)
from onnxfix._toolkit.numbers import Crashed
from onnxfix._toolkit.passes import FOLDED_GROWTH_BYTES, SINGLE_FILE_BYTES, Context, Outcome, brief, counted
from onnxfix._toolkit.targets import QUANTIZERS, node_objections

from .broadcasts import leave_broadcasts_to_runtime
from .no_ops import remove_identities
from .simplify import run_onnxsim

_NEWEST_ONNXSIM_OPSET = 26
# How many times larger a weight may get by folding: from int8 to float32.
_WIDEST_CAST = 4
_SIZE_DEPENDS_ON_VALUES = ("NonZero", "Compress", "Unique")


def fold_constants(model: Model, context: Context) -> Outcome | None:
    """Replace whatever is the same for every input by a constant, and an If whose condition is known by its branch.

    Random operators and quantization pairs stay. Weights are folded only where the target needs a constant, or
    objects to the node that reads them.
    """
    return _fold(model, context, spared=())


def fold_after_lowering(model: Model, context: Context) -> Outcome | None:
    """Fold the constants, and remove the Identity nodes, that lowering left behind.

    A large new constant that only repeats a smaller one is stored small, where the target can broadcast it.
    """
    if model.graph is context.original.graph:
        return None
    outcome = Outcome(model)
    if "fold" not in context.skipped:
        outcome = outcome.then(_fold(model, context, spared=model.graph.output_names))
    if "identity" not in context.skipped:
        outcome = outcome.then(remove_identities(outcome.model, context))
    outcome = outcome.then(leave_broadcasts_to_runtime(outcome.model, context))
    return outcome if outcome.summary else None


def _fold(model: Model, context: Context, spared: Collection[str]) -> Outcome | None:
    def may_fold(node: Node) -> bool:
        # A node at which any rewrite failed its check is better left as it is.
        return not any(output in spared or output in context.undone for output in node.outputs)

    start = model
    warnings = []
    values: Mapping[str, Tensor] = {}
    while True:
        model = model.with_graph(prune_orphans(_substituted(model, values, may_fold), model.graph))
        nodes = _constant_nodes(model, context, may_fold)
        try:
            values = _evaluated(model, nodes) if nodes else {}
        except Crashed as crash:
            warnings.append(f"Some constants were not folded, as onnxsim {brief(crash)}.")
            break
        if not values:
            break
    if model is start:
        return Outcome(model, warnings=tuple(warnings)) if warnings else None
    removed = {node.result for node in start.graph.all_nodes()} - {node.result for node in model.graph.all_nodes()}
    return Outcome(model, f"folded {counted(len(removed), 'node')}", tuple(warnings))


def with_known_values(model: Model) -> Model:
    """With what inference knows as constants, and each If whose condition it knows as the branch taken."""
    while (graph := prune_orphans(_substituted(model, {}, lambda node: True), model.graph)) is not model.graph:
        model = model.with_graph(graph)
    return model


def _substituted(model: Model, values: Mapping[str, Tensor], may_fold: Callable[[Node], bool]) -> Graph:
    """Inference has already worked out the arithmetic on shapes, so most models need nothing more than this."""
    facts = facts_of(model)

    def substitute(graph: Graph) -> Graph:
        nodes: list[Node] = []
        constants: dict[str, Tensor] = {}
        outputs = set(graph.output_names)
        for node in graph.nodes:
            # Some targets take a constant as an output only behind an Identity.
            shields = node.kind == "Identity" and node.result in outputs and facts[node.inputs[0]].stored
            if shields or not may_fold(node):
                nodes.append(node)
            elif branch := _taken_branch(node, facts):
                nodes += branch.nodes
                for result, output in zip(branch.output_names, node.outputs, strict=True):
                    if output:
                        nodes.append(Node("Identity", (result,), (output,), {}, node.opset))
                constants.update(branch.constants)
            elif known := _known_results(node, values, facts):
                constants.update(known)
            else:
                nodes.append(node)
        return graph.with_nodes(nodes, constants)

    return map_graphs(model.graph, substitute)


def _taken_branch(node: Node, facts: Facts) -> Graph | None:
    condition = facts[node.inputs[0]].tensor if node.kind == "If" else None
    if condition is None or condition.size != 1:
        return None
    return node.bodies["then_branch" if condition.array.item() else "else_branch"]


def _known_results(node: Node, values: Mapping[str, Tensor], facts: Facts) -> dict[str, Tensor]:
    """All of them, or none."""
    known = {}
    for name in filter(None, node.outputs):
        tensor = values.get(name) or facts[name].tensor
        if tensor is None:
            return {}
        known[name] = tensor
    return known


def _nbytes(node: Node, fact: Fact) -> float:
    if fact.static_shape is None or not fact.dtype:
        return 0 if node.op in _SIZE_DEPENDS_ON_VALUES else math.inf
    return math.prod(fact.static_shape) * dtypes.bits(fact.dtype) // 8


def _constant_nodes(model: Model, context: Context, may_fold: Callable[[Node], bool]) -> list[Node]:
    """The nodes to hand to onnxsim, each after those that it reads."""
    candidates, sizes = _reading_only_constants(model, may_fold)
    heavy = _heavy(candidates, model, sizes)
    left = heavy - _worth_their_weight([node for node in candidates if node in heavy], model, context, sizes)
    unfolded: set[str] = set()
    chosen = []
    for node in candidates:
        if node in left or not unfolded.isdisjoint(node.inputs):
            unfolded.update(node.outputs)
        else:
            chosen.append(node)
    return chosen


def _reading_only_constants(model: Model, may_fold: Callable[[Node], bool]) -> tuple[list[Node], dict[str, float]]:
    """The nodes that could be folded, and the size in bytes of every constant, their results included."""
    facts = facts_of(model)
    outputs = {name for graph in model.graph.graphs() for name in graph.output_names}
    sizes: dict[str, float] = {name: tensor.nbytes for name, tensor in model.graph.all_constants().items()}
    found = []
    for node in model.graph.all_nodes():
        inputs = [name for name in node.inputs if name]
        if not inputs or not all(name in sizes for name in inputs) or not _is_foldable(node) or not may_fold(node):
            continue
        size = sum(_nbytes(node, facts[name]) for name in node.outputs if name)
        if size < SINGLE_FILE_BYTES and not (node.op == "Identity" and node.result in outputs):
            sizes.update(dict.fromkeys(node.outputs, size))
            found.append(node)
    return found, sizes


def _heavy(candidates: list[Node], model: Model, sizes: Mapping[str, float]) -> set[Node]:
    """Those that make a large tensor, or follow from one or from a weight. Folding them costs time and memory."""
    large = {name for name, tensor in model.graph.all_constants().items() if tensor.is_weight}
    heavy = set()
    for node in candidates:
        if sizes[node.result] > FOLDED_GROWTH_BYTES or not large.isdisjoint(node.inputs):
            large.update(node.outputs)
            heavy.add(node)
    return heavy


def _worth_their_weight(heavy: list[Node], model: Model, context: Context, sizes: Mapping[str, float]) -> set[Node]:
    """Those that the target objects to, or that lead to a small output or a needed constant, without inflating."""
    if not heavy:
        return set()
    wanted = _demanded(model, context)
    wanted.update(name for name in model.graph.output_names if sizes.get(name, math.inf) <= FOLDED_GROWTH_BYTES)
    objects = context.objector(model)
    worth = set()
    for node in reversed(heavy):
        input_bytes = sum(sizes[name] for name in node.inputs if name)
        inflates = sizes[node.result] > _WIDEST_CAST * input_bytes + FOLDED_GROWTH_BYTES
        spares_a_rewrite = sizes[node.result] <= input_bytes + FOLDED_GROWTH_BYTES and objects(node)
        if spares_a_rewrite or (not inflates and not wanted.isdisjoint(node.outputs)):
            wanted.update(node.inputs)
            worth.add(node)
    return worth


def _is_foldable(node: Node) -> bool:
    schema = schemas.of(node)
    if node.domain or schema is None or schema.version > _NEWEST_ONNXSIM_OPSET:
        return False
    return not (node.bodies or node.op in QUANTIZERS or schemas.is_random(node))


def _demanded(model: Model, context: Context) -> set[str]:
    facts = facts_of(model)
    nodes = model.graph.all_nodes()
    objections = (each for node in nodes for each in node_objections(context.target, node, facts, model.graph.index))
    return {name for objection in objections for name in objection.constants}


def _evaluated(model: Model, nodes: list[Node]) -> dict[str, Tensor]:
    """onnxsim sees only these nodes, so it can neither touch the rest of the model nor need its weights."""
    facts = facts_of(model)
    inside = set(nodes)
    constants = model.graph.all_constants()
    read = {name for node in model.graph.all_nodes() if node not in inside for name in node.inputs}
    read.update(name for graph in model.graph.graphs() for name in graph.output_names)
    wanted = [name for node in nodes if not read.isdisjoint(node.outputs) for name in node.outputs if name]
    if not wanted:
        return {}
    used = {name: constants[name] for node in nodes for name in node.inputs if name in constants}
    ports = tuple(Port(name, facts[name].declaration()) for name in wanted)
    opset = min(model.opset, _NEWEST_ONNXSIM_OPSET)
    part = Model(Graph(tuple(nodes), (), ports, used), opset, max(4, schemas.ir_version_for(opset)))
    folded = facts_of(run_onnxsim(part, perform_optimization=False))
    values = {name: tensor for name in wanted if (tensor := folded[name].tensor)}
    whole = (node for node in nodes if all(name in values for name in node.outputs if name))
    return {name: values[name] for node in whole for name in node.outputs if name}
