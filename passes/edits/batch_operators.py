"""What each operator needs in order to take any number of samples. Most need nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import BROADCASTING, SIZED_BY_VALUES, Node, dtypes, symbolic

from .batch_site import Mixed, NodeContext

_TO_THE_END = np.iinfo(np.int64).max
_ALONG_THE_BATCH = "mixes the samples"
_CHANNELS_FIRST = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace"),
    *("GroupNormalization", "InstanceNormalization", "LRN", "LpPool", "MaxPool", "QLinearConv", "SpaceToDepth"),
)
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_FROM_AN_AXIS_ON = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_ALONG_AN_AXIS = ("CumSum", "CumProd", "GatherElements", "LpNormalization", "ScatterElements", "TopK")
# All their tensor operands have the same axes.
_ALIGNED = ("Concat", "GatherElements", "Scatter", "ScatterElements")


def require_apart(site: NodeContext) -> None:
    """Raise where shapes alone would not show that a node mixes the samples."""
    node = site.node
    if node.kind in SIZED_BY_VALUES:
        raise Mixed("gives a result whose size depends on the values of all samples")
    first = site.batch.placements.get(node.inputs[0]) if node.inputs else None
    if first and first.axis in _worked_axes(site):
        raise Mixed(_ALONG_THE_BATCH)
    if node.kind in (*BROADCASTING, *_ALIGNED, "MatMul"):
        runs = {site.batch.placements[name].run for name in site.batched}
        if len(runs - {None}) > 1:
            raise Mixed("mixes the values of different samples")


def _worked_axes(site: NodeContext) -> Iterable[int]:
    op = site.node.kind
    rank = site.rank(site.node.inputs[0])
    if op in _CHANNELS_FIRST:
        return range(1, rank)
    if op == "Trilu":
        return range(rank - 2, rank)
    if op not in (*_SOFTMAXES, *_FROM_AN_AXIS_ON, *_ALONG_AN_AXIS) or not rank:
        return ()
    axis = site.operands.get("axis", -1)
    if not isinstance(axis, int):
        return ()
    if op in _FROM_AN_AXIS_ON or (op in _SOFTMAXES and site.node.opset < 13):
        return range(axis % rank, rank)
    return (axis % rank,)


def mended(site: NodeContext) -> Node:
    mend = _MENDS.get(site.node.kind)
    return mend(site) if mend else site.node


def _aligned_from_the_end(site: NodeContext, index: int) -> int:
    return site.axis - site.rank(site.anchor) + site.rank(site.node.inputs[index])


def _broadcasting(site: NodeContext, indices: Iterable[int] | None = None) -> Node:
    node = site.node
    extent = site.batch.extent(site.anchor)
    for index in indices or range(len(node.inputs)):
        axis = _aligned_from_the_end(site, index)
        if extent == 1 or not site.has_old_batch(index, axis):
            continue
        repeat = site.first_sample if extent == site.batch.size else site.spread
        node = node.with_input(index, repeat(node.inputs[index], axis))
    return node


def _matmul(site: NodeContext) -> Node:
    is_stack_axis = site.axis < site.rank(site.anchor) - 2
    return _broadcasting(site) if is_stack_axis else site.node


def _gemm(site: NodeContext) -> Node:
    node = site.node
    if site.anchor != node.inputs[0] or len(node.inputs) < 3 or site.rank(node.inputs[2]) != 2:
        return node
    return node if site.batch.extent(site.anchor) == 1 else site.spread_inputs({2: 0})


def _aligned(site: NodeContext) -> Node:
    if site.operands.get("axis", 0) % (site.rank(site.anchor) or 1) == site.axis:
        if any(map(site.is_shared, site.node.inputs)):
            raise Mixed("adds other values along the batch")
        return site.node
    return site.spread_inputs(dict.fromkeys(range(len(site.node.inputs)), site.axis))


def _batch_first(*indices: int) -> Callable[[NodeContext], Node]:
    return lambda site: site.spread_inputs(dict.fromkeys(indices, 0))


def _recurrent(site: NodeContext) -> Node:
    axis = 0 if site.operands.get("layout") else 1
    if site.anchor == site.node.inputs[0] and site.axis != axis:
        raise Mixed("would take the samples for steps in time")
    sequence_lens, initial_h, initial_c = 4, 5, 6
    return site.spread_inputs({0: axis, sequence_lens: 0, initial_h: axis, initial_c: axis})


def _einsum(site: NodeContext) -> Node:
    terms = site.operands.get("equation").replace(" ", "").split("->")[0].split(",")
    if any("..." in term for term in terms):
        return site.node
    letter = terms[site.node.inputs.index(site.anchor)][site.axis]
    return site.spread_inputs({index: term.index(letter) for index, term in enumerate(terms) if letter in term})


def _expand(site: NodeContext) -> Node:
    data, shape = site.node.inputs
    length = site.batch.old[shape].static_shape
    if site.anchor != data or length is None or site.follows_batch(shape):
        return site.node
    index = site.axis - site.rank(data) + length[0]
    known = site.operands.get("shape")
    if index < 0 or (known and known[index] == 1):
        return site.node
    if known is None:
        return site.node.with_input(1, site.with_entry(shape, index, site.constant([1])))
    if known[index] != site.batch.extent(data):
        raise Mixed("repeats one sample along the batch")
    return site.node.with_input(1, site.constant([1 if at == index else size for at, size in enumerate(known)]))


def _resize(site: NodeContext) -> Node:
    node = site.node
    sizes = site.operands.tensor_name("sizes")
    rank = site.rank(site.anchor)
    axes = [axis % rank for axis in site.operands.get("axes") or range(rank)]
    if not sizes or site.axis not in axes or site.follows_batch(sizes):
        return node
    old = site.batch.old[site.anchor].static_shape
    new = site.batch.old[node.result].static_shape
    keeps_aspect = site.operands.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if old and new and all(old) and not keeps_aspect and not any(new[axis] % old[axis] for axis in axes):
        # Whole scales say the same, and stay constant.
        scales = site.constant([new[axis] // old[axis] for axis in axes], np.float32)
        return replace(node, inputs=(*node.inputs[:2], scales))
    per_sample = symbolic.quotient(site.batch.extent(site.anchor), site.batch.size)
    if not isinstance(per_sample, int):
        raise Mixed("has sizes that cannot be followed")
    return node.with_input(3, site.with_entry(sizes, axes.index(site.axis), site.batch_times([per_sample])))


def _in_batches(site: NodeContext, places: Iterable[int]) -> list[int]:
    """Places along the batch axis, each as a multiple of the batch size. All must lie between two whole batches."""
    run = site.batch.run(site.anchor)
    found = list(places)
    if not isinstance(run, int) or any(place % (run * site.batch.size) for place in found):
        raise Mixed("takes only some of the samples")
    return [place // site.batch.size for place in found]


def _slice(site: NodeContext) -> Node:
    node = site.node
    operands = site.operands
    bounds = [name for name in node.inputs[1:] if name]
    if site.anchor != node.inputs[0] or any(map(site.follows_batch, bounds)) or operands.get("ends") is None:
        return node
    ends = list(operands.get("ends"))
    axes = [axis % (site.rank(site.anchor) or 1) for axis in operands.get("axes") or range(len(ends))]
    extent = site.batch.extent(site.anchor)
    if site.axis not in axes or not isinstance(extent, int) or operands.get("starts") is None:
        return node
    index = axes.index(site.axis)
    steps = operands.get("steps") or [1] * len(ends)
    start, end, step = slice(operands.get("starts")[index], ends[index], steps[index]).indices(extent)
    if step != 1:
        raise Mixed(_ALONG_THE_BATCH)
    if (start, end) == (0, extent):
        starts = [0 if at == index else value for at, value in enumerate(operands.get("starts"))]
        ends[index] = _TO_THE_END
        if "ends" in node.attrs:
            return node.with_attrs(starts=tuple(starts), ends=tuple(ends))
        return replace(node, inputs=(site.anchor, *map(site.constant, (starts, ends, axes, steps))))
    factors = _in_batches(site, (start, end))
    if "ends" in node.attrs:
        raise Mixed("has fixed bounds along the batch before opset 10")
    for position, factor in enumerate(factors, start=1):
        node = node.with_input(position, site.with_entry(node.inputs[position], index, site.batch_times([factor])))
    return node


def _split(site: NodeContext) -> Node:
    node = site.node
    if site.operands.get("axis", 0) % (site.rank(site.anchor) or 1) != site.axis:
        return node
    sizes = site.operands.get("split")
    if sizes is None or any(map(site.follows_batch, node.inputs[1:])):
        return node
    factors = _in_batches(site, sizes)
    if len(set(factors)) == 1:
        count = len(factors) if node.opset >= 18 else None
        return replace(node, inputs=node.inputs[:1]).with_attrs(split=None, num_outputs=count)
    if "split" in node.attrs:
        raise Mixed("has fixed sizes along the batch before opset 13")
    return node.with_input(1, site.batch_times(factors))


def _numbered_indices(site: NodeContext) -> str:
    """Indices whose first coordinate counts the old samples, made to count the new ones."""
    indices = site.node.inputs[1]
    shape = site.batch.old[indices].static_shape
    if site.axis != 0 or site.batch.extent(site.anchor) != site.batch.size:
        raise Mixed("indexes along an axis that the batch shares with another size")
    if shape is None or len(shape) < 2 or shape[0] != site.batch.size:
        raise Mixed("picks samples by their number")
    column = site.sample_numbers(len(shape), 0)
    offsets = site.emit("Mul", column, site.constant([1] + [0] * (shape[-1] - 1)))
    return site.emit("Add", site.first_sample(indices, 0), offsets)


def _indexes_the_batch(site: NodeContext) -> bool:
    """Whether the indices of ScatterND or GatherND are shared, and reach the axis that holds the samples."""
    data, indices = site.node.inputs[:2]
    depth = (site.batch.old[indices].shape or (None,))[-1]
    if not site.is_shared(indices) or not isinstance(depth, int):
        return False
    return site.axis < depth if site.anchor == data else site.axis < site.rank(indices) - 1


def _scatter_nd(site: NodeContext) -> Node:
    if not _indexes_the_batch(site):
        return site.node
    return site.spread_inputs({0: 0, 2: 0}).with_input(1, _numbered_indices(site))


def _gather_nd(site: NodeContext) -> Node:
    if site.axis < site.operands.get("batch_dims", 0):
        return site.spread_inputs({0: site.axis, 1: site.axis})
    if site.operands.get("batch_dims") or not _indexes_the_batch(site):
        return site.node
    return site.node.with_input(1, _numbered_indices(site))


def _gather(site: NodeContext) -> Node:
    """Indices into a flattened tensor, as PyTorch writes for as_strided, must count within each sample."""
    node = site.node
    batch = site.batch
    data, indices = node.inputs
    if site.anchor != data or site.operands.get("axis", 0) % (site.rank(data) or 1) != site.axis:
        return node
    if not site.is_shared(indices):
        return _gather_within_samples(site)
    old = batch.old[data].static_shape
    new = batch.old[node.result].static_shape
    picks = batch.old[indices].tensor
    run = batch.run(data)
    if not old or not new or not picks or not picks.shape or picks.shape[0] % batch.size:
        raise Mixed(_ALONG_THE_BATCH)
    if run == 1 or batch.repeats(data) != 1:
        raise Mixed("picks samples by their number")
    site.result_run = picks.shape[0] // batch.size
    before = old[: site.axis]
    apart = site.emit("Reshape", data, site.constant([*before, -1, run, *old[site.axis + 1 :]]))
    first = site.constant(picks.array[: site.result_run] % old[site.axis])
    picked = site.emit("Gather", apart, first, axis=site.axis + 1)
    return replace(node, op="Reshape", inputs=(picked, site.constant([*before, -1, *new[site.axis + 1 :]])), attrs={})


def _gather_within_samples(site: NodeContext) -> Node:
    """PyTorch writes x[arange(batch), picks] as indices into the flattened x, each with its sample's offset."""
    batch = site.batch
    data, indices = site.node.inputs
    run = batch.run(data)
    is_plain = batch.repeats(data) == 1 and batch.extent(indices) == batch.size
    if not isinstance(run, int) or run == 1 or not is_plain or batch.old[indices].dtype != dtypes.INT64:
        raise Mixed(_ALONG_THE_BATCH)
    site.result_run = 1
    numbers = site.sample_numbers(site.rank(indices), batch.placements[indices].axis)
    within = site.emit("Mod", indices, site.constant(run))
    return site.node.with_input(1, site.emit("Add", within, site.emit("Mul", numbers, site.constant(run))))


def with_shared_operands(site: NodeContext) -> Node:
    """For a node that reads no samples: a constant with a copy for each old sample, expanded to the batch's size."""
    node = site.node
    if node.kind != "Expand":
        return node
    data, shape = node.inputs
    old = site.batch.old[shape].tensor
    new = site.batch.new[shape].tensor
    own = site.batch.old[data].shape
    if old and new and own:
        for axis in range(-min(len(own), old.size), 0):
            if old.array[axis] != new.array[axis] and own[axis] == site.batch.size:
                return node.with_input(0, site.first_sample(data, len(own) + axis))
    return node


def _attention(site: NodeContext) -> Node:
    query, key, value, mask, past_key, past_value, lengths = range(7)
    node = site.spread_inputs(dict.fromkeys((query, key, value, past_key, past_value, lengths), 0))
    if site.batch.size > 1 and site.has_old_batch(mask, 0) and site.rank(node.inputs[mask]) == 4:
        return node.with_input(mask, site.first_sample(node.inputs[mask], 0))
    return node


_MENDS: dict[str, Callable[[NodeContext], Node]] = {
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys(_ALIGNED, _aligned),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "Attention": _attention,
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": _batch_first(0, 1),
    "MatMul": _matmul,
    "Resize": _resize,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
}
