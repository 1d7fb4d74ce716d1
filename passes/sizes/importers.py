"""Restate the arithmetic on dynamic sizes so that an importer such as TVM's can work it out."""

from __future__ import annotations

import functools
import operator

import numpy as np

from onnxfix._toolkit.graph import Model, dtypes
from onnxfix._toolkit.passes import Context, Editor, Outcome, Rewriter, counted, richer_opsets
from onnxfix._toolkit.rules import Builder, Outputs, Value
from onnxfix._toolkit.targets import import_faults, is_raw_source, needed_at_import


def restate_sizes(model: Model, context: Context) -> Outcome | None:
    """For TVM, which must know each size as it imports: compute sizes only with operators that its importer folds."""
    target = context.target
    if not target.folds_at_import or not any(import_faults(target, model)):
        return None
    needed = needed_at_import(model)
    uncast = {name for node in model.graph.all_nodes() if node.op != "Cast" for name in node.inputs}
    uncast.update(name for graph in model.graph.graphs() for name in graph.output_names)

    def restate(g: Editor) -> Outputs | None:
        if is_raw_source(g.node, g.facts) and g.node.result in uncast:
            return [g.Cast(g.again(g.node, g.inputs)[0], to=dtypes.INT64)]
        result = _foldable_form(g) if g.node.result in needed else None
        return [result] if result and g.nodes else None

    rewriter = Rewriter(model)
    rewriter.rewrite_each(restate)
    if not (rewritten := rewriter.finish(sorted({model.opset, *richer_opsets(model, target)}))):
        return None
    restated = counted(len(rewritten.replaced), "node")
    return Outcome(rewritten.model, f"restated {restated} for an import with shape_dict, as in the call below")


def _foldable_form(g: Builder) -> Value | None:
    node = g.operands
    op = g.node.kind
    x = g.inputs[0] if g.inputs else None
    shape = x.fact.static_shape if x else None
    if x is None or shape is None:
        return None
    if op in ("Floor", "Ceil"):
        cut = x.cast(dtypes.INT64).cast(x.dtype)
        return cut - (cut > x).cast(x.dtype) if op == "Floor" else cut + (cut < x).cast(x.dtype)
    if op == "Slice" and not any(map(node.is_unknown, ("starts", "ends", "axes", "steps"))):
        starts = node.get("starts")
        bounds = zip(starts, node.get("ends"), node.get("steps") or [1] * len(starts), strict=True)
        for axis, (start, end, step) in zip(node.get("axes") or range(len(starts)), bounds, strict=True):
            x = g.Gather(
                x, np.arange(shape[axis])[max(start, -shape[axis]) : end : step].copy(), axis=axis % len(shape)
            )
        return x
    if op == "ReduceProd" and len(shape) == 1 and shape[0] and not node.get("noop_with_empty_axes"):
        factors = [g.Gather(x, [index] if node.get("keepdims") else index, axis=0) for index in range(shape[0])]
        product: Value = functools.reduce(operator.mul, factors)
        return product
    return None
