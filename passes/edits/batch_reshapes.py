"""Where the samples go in a node that changes only the shape."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._toolkit.graph import Node, symbolic

from .batch_site import BatchPlace, Mixed, NodeContext

RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def placements_after_reshape(site: NodeContext) -> list[BatchPlace]:
    """The axes of the result that could hold the samples, the likeliest first.

    With a batch of 1 there may be several: [197, 1, 768] becomes [197 * batch, 768] as well as [197, batch * 768].
    """
    batch = site.batch
    old = batch.old[site.anchor].shape or ()
    new = batch.old[site.node.result].shape or ()
    earlier = symbolic.product((*old[: site.axis], batch.repeats(site.anchor)))
    found = []
    for axis, size in enumerate(new):
        repeats = symbolic.quotient(earlier, symbolic.product(new[:axis]))
        run = symbolic.quotient(size, symbolic.product((repeats, batch.size)))
        if run is not None:
            found.append((BatchPlace(axis, run), repeats))
    written = site.operands.get("shape") or ()

    def unlikeliness(candidate: tuple[BatchPlace, object]) -> tuple[bool, ...]:
        axis = candidate[0].axis
        is_shared_axis = new[axis] != batch.size
        is_fixed = axis >= len(written) or written[axis] != -1
        return is_shared_axis, is_fixed and is_shared_axis, axis == len(new) - 1, candidate[1] != 1

    return [placement for placement, _ in sorted(found, key=unlikeliness)]


def reshaped(site: NodeContext, axis: int) -> Node:
    """A Reshape to the node's old result, with the samples on this axis."""
    batch = site.batch
    node = site.node
    shape = batch.old[node.result].shape or ()
    others = [size for at, size in enumerate(shape) if at != axis]
    if all(isinstance(size, int) and size > 0 for size in others):
        sizes = site.constant([-1 if at == axis else size for at, size in enumerate(shape)])
        return replace(node, op="Reshape", inputs=(site.anchor, sizes), attrs={})
    per_sample = symbolic.quotient(shape[axis], batch.size)
    if node.op != "Reshape" or not isinstance(per_sample, int):
        raise Mixed("merges the batch with a size that is not known")
    return node.with_input(1, site.with_entry(node.inputs[1], axis, site.batch_times([per_sample])))
