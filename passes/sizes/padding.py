"""A model in onnxruntime's packing mode gets its padding back, so that no size depends on the data."""

from __future__ import annotations

from onnxfix._toolkit.graph import BROADCASTING, UNARY, Model, Node, facts_of
from onnxfix._toolkit.passes import Context, Editor, Outcome, Rewriter, counted
from onnxfix._toolkit.rules import Outputs, Value, applies

from ..idioms import dims, reshape
from ..lower.contrib.fused import MS, given_inputs
from ..lower.contrib.packed import ATTENTIONS, attended, projections, token_places

NAME = "keep-padding"
_START = f"{MS}RemovePadding"
_END = f"{MS}RestorePadding"
_BY_ELEMENT = UNARY | BROADCASTING | {"Identity"} | {f"{MS}{op}" for op in ("Gelu", "QuickGelu")}
_SKIP_NORMS = {f"{MS}SkipLayerNormalization", f"{MS}SkipSimplifiedLayerNormalization"}
_WITH_WEIGHTS = {"MatMul", *(f"{MS}{op}" for op in ("BiasGelu", "FastGelu", "GemmFastGelu", "MatMulNBits"))}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}


def keep_padding(model: Model, context: Context) -> Outcome | None:
    """Between RemovePadding and RestorePadding, compute the padding too, and hide it from attention with a mask."""
    objects = context.objector(model)
    starts = [node for node in model.graph.all_nodes() if node.kind == _START and objects(node)]
    regions = [_region(start, model) for start in starts if not context.is_undone(NAME, start.result)]
    if not any(regions):
        return None
    rewriter = Rewriter(model, context.bounds(model))
    for g in rewriter.editors():
        g.walk(_Padder(g, {node for region in regions for node in region}).rewrite)
    edited = rewriter.finish([model.opset, 17])
    if edited is None:
        return None
    summary = f"{counted(sum(map(len, regions)), 'node')} now compute the padding too, as a batch of full sequences"
    return Outcome(edited.model, summary, caveats=edited.caveats)


def _region(start: Node, model: Model) -> set[Node]:
    """The nodes from there to where the padding is restored. None, unless each of them treats every row by itself."""
    index = model.graph.index
    rows = {start.result}
    region = {start}
    for node in index.nodes:
        if rows.isdisjoint(node.reads):
            continue
        if node.kind in (_END, *ATTENTIONS):
            fits = start.outputs[1] in node.inputs
        else:
            fits = _treats_each_row(node, rows, model)
        if not fits:
            return set()
        region.add(node)
        if node.kind != _END:
            rows.update(filter(None, node.outputs))
    readers = {reader for name in start.outputs[1:] if name for reader in index.readers(name)}
    is_shown = any(map(index.is_output, (*rows, *start.outputs)))
    return region if readers <= region and not is_shown else set()


def _treats_each_row(node: Node, rows: set[str], model: Model) -> bool:
    others = [facts_of(model)[name] for name in node.inputs if name and name not in rows]
    if node.kind in _WITH_WEIGHTS:
        is_plain = node.op != "MatMul" or all(fact.rank == 2 for fact in others)
        return is_plain and rows.isdisjoint(node.inputs[1:])
    is_last_axis = node.kind in _NORMS and node.attrs.get("axis", -1) in (-1, 1)
    return (is_last_axis or node.kind in _BY_ELEMENT | _SKIP_NORMS) and all(fact.rank in (0, 1) for fact in others)


class _Padder:
    """Writes the nodes of the regions again, on a row for each place of the batch. The old ones are then unused."""

    def __init__(self, g: Editor, nodes: set[Node]) -> None:
        self._g = g
        self._nodes = nodes
        self._is_whole = True
        self._rows: dict[str, Value] = {}
        # By the name of the offsets: which places hold a token.
        self._tokens: dict[str, Value] = {}

    def rewrite(self) -> Outputs | None:
        g, node = self._g, self._g.node
        applies(node in self._nodes and self._is_whole)
        self._is_whole = False  # Until this node is written. If it declines, the old nodes must all stay.
        results = self._written(g, node)
        self._is_whole = True
        return results

    def _written(self, g: Editor, node: Node) -> Outputs | None:
        inputs = [value and self._rows.get(value.name, value) for value in g.inputs]
        if node.kind == _START:
            x, lengths = given_inputs(inputs, 2)
            batch, time, width = dims(g, x)
            self._tokens[node.outputs[1]] = token_places(g, lengths, time)
            self._rows[node.result] = reshape(g, x, batch * time, width)
            return None
        if node.kind == _END:
            rows, offsets = given_inputs(inputs, 2)
            is_token = self._tokens[offsets.name]
            return [g.Where(g.Unsqueeze(is_token, [2]), reshape(g, rows, *dims(g, is_token), *dims(g, rows)[1:]), 0)]
        if node.kind in ATTENTIONS:
            parts, offsets, _, score_bias = projections(g, inputs)
            results = [attended(g, parts, self._tokens[offsets.name], score_bias)]
        else:
            results = g.again(node, inputs)
        self._rows.update(zip(node.outputs, results, strict=False))
        return None
