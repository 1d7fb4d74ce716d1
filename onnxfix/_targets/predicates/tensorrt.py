"""Predicates that TensorRT's restrictions need, and that a `when` cannot state."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfix._graph import dtypes
from onnxfix._graph.edits import read_names
from onnxfix._graph.facts import shapes_clash
from onnxfix._graph.op_classes import RESHAPES, SHAPE_READERS
from onnxfix._graph.operands import Operands
from onnxfix._graph.shape_tensors import deciding_shapes, size_operands
from onnxfix._graph.symbolic import Dim
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject

# Exporters write at least this for a Loop without a trip count.
_ENDLESS = 2**31 - 1
# TensorRT works these out on the host, and so takes their inputs for sizes too.
_HOST_OPERATORS = """
Abs Add And Cast Ceil Clip Concat Div Equal Exp Expand Flatten Floor Gather Greater GreaterOrEqual Identity Less
LessOrEqual Log MatMul Max Min Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu
Reshape Round Sigmoid Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where"""
_TAKE_ALPHA = ("Affine", "Elu", "HardSigmoid", "LeakyRelu", "ScaledTanh", "ThresholdedRelu")
_TAKE_BETA = ("Affine", "HardSigmoid", "ScaledTanh")


@predicate()
def capital_labels(node: Operands) -> bool:
    """The equation of an Einsum has capital letters."""
    return any(label.isupper() for label in node.get("equation"))


@predicate()
def einsum_diagonal_or_broadcast(node: Operands) -> bool:
    """An Einsum repeats a label in one operand, or broadcasts one."""
    sizes: dict[str, set[Dim]] = {}
    for index, term in enumerate(node.get("equation").replace(" ", "").split("->")[0].split(",")):
        front, _, back = term.partition("...")
        if len(set(front + back)) < len(front + back):
            return True
        shape = node.input(index).shape or ()
        for label, size in (*zip(front, shape, strict=False), *zip(back[::-1], shape[::-1], strict=False)):
            sizes.setdefault(label, set()).add(size)
    return any(1 in found and len(found) > 1 for found in sizes.values())


@predicate()
def output_shape_without_even_pads(node: Operands) -> bool:
    """A ConvTranspose whose output_shape stands beside auto_pad, or does not mean equal pads at both ends."""
    wanted = node.get("output_shape")
    if not wanted:
        return False
    sizes = (node.input(0).shape or ())[2:]
    kernel = (node.input(1).shape or ())[2:]
    if node.get("auto_pad") != "NOTSET" or not sizes or len(sizes) != len(kernel):
        return True
    strides = node.get("strides") or [1] * len(sizes)
    dilations = node.get("dilations") or [1] * len(sizes)
    extra = node.get("output_padding") or [0] * len(sizes)
    for axis, (size, taps, length) in enumerate(zip(sizes, kernel, wanted[-len(sizes) :], strict=False)):
        if not isinstance(size, int) or not isinstance(taps, int):
            return True
        total = strides[axis] * (size - 1) + extra[axis] + (taps - 1) * dilations[axis] + 1 - length
        if total < 0 or total % 2:
            return True
    return False


@predicate()
def window_starts_in_padding(node: Operands) -> bool:
    """A pooling whose size, rounded up, would count a last window that begins past the input."""
    kernel = node.get("kernel_shape")
    strides = node.get("strides") or [1] * len(kernel)
    pads = node.get("pads") or [0] * 2 * len(kernel)
    sizes = (node.input(0).shape or ())[2:] or [None] * len(kernel)
    for size, taps, stride, before, after in zip(sizes, kernel, strides, pads, pads[len(kernel) :], strict=False):
        if isinstance(size, int):
            last_start = -((taps - size - before - after) // stride) * stride
            if last_start >= size + before:
                return True
        elif stride + after > taps:
            return True
    return False


@predicate()
def weights_not_dequantized(node: Subject) -> bool:
    """The second input comes from no DequantizeLinear, either directly or through changes of its shape."""
    source = node.index.producer(node.index.source(node.node.inputs[1], RESHAPES | {"Transpose"}))
    return source is None or source.op != "DequantizeLinear"


def _may_differ(first: Dim, second: Dim) -> bool:
    """A static size against one that an input of the model leaves open."""
    if isinstance(second, int):
        first, second = second, first
    if not isinstance(first, int) or isinstance(second, int):
        return False
    return first == 0 or isinstance(second, str)


@predicate()
def branches_may_differ_in_shape(node: Operands) -> bool:
    """As `branches-differ-in-shape`, or one has a static size where the other has that of an input."""
    then, otherwise = ([node.facts[name].shape for name in body.output_names] for body in node.node.bodies.values())
    pairs = zip(then, otherwise, strict=False)
    return any(shapes_clash(a, b) or any(map(_may_differ, a or (), b or ())) for a, b in pairs)


@predicate()
def loop_may_end_early(node: Operands) -> bool:
    """A Loop without a trip count, or with a condition that is not known to stay true."""
    if not node.given("M") or (not node.is_unknown("M") and _only(node.get("M")) >= _ENDLESS):
        return True
    if not node.given("cond"):
        return False
    body = node.node.attrs["body"]
    copied = {inner.result: inner.inputs[0] for inner in body.nodes if inner.kind in ("Cast", "Identity")}
    flag = body.output_names[0]
    while flag in copied:
        flag = copied[flag]
    known = node.facts[flag].tensor
    stays = flag == body.input_names[1] or (known is not None and known.array.all())
    return not stays or node.is_unknown("cond") or not _only(node.get("cond"))


def _only(value: int | tuple[int, ...]) -> int:
    return value[0] if isinstance(value, tuple) else value


@predicate()
def body_reads_scalar_counter(node: Operands) -> bool:
    """The body of a Loop reads its counter, which is a scalar."""
    body = node.node.attrs["body"]
    counter = body.input_names[0]
    return not node.facts[counter].rank and counter in read_names(body)


@predicate()
def sizes_from_loop_state(node: Operands) -> bool:
    """A size in the body of a Loop depends on the values that it carries."""
    body = node.node.attrs["body"]
    return not deciding_shapes(body, node.facts).isdisjoint(body.input_names)


@predicate()
def size_from_float_input(node: Subject) -> bool:
    """A size that comes from the values of a float input, by way of static tensors and host operators alone."""
    pending = [name for name in size_operands(node.node, node.facts) if name]
    seen = set(pending)
    has_float_input = False
    while pending:
        name = pending.pop()
        fact = node.facts[name]
        producer = node.index.producer(name)
        if fact.tensor or (producer and producer.kind in SHAPE_READERS):
            continue
        if fact.static_shape is None or (producer and producer.kind not in _HOST_OPERATORS.split()):
            return False
        if producer is None:
            has_float_input |= fact.dtype in dtypes.FLOATS
            continue
        sources = set(producer.reads) - seen
        seen |= sources
        pending += sources
    return has_float_input


def activations_by_direction(node: Operands) -> list[list[tuple[str, float | None, float | None]]]:
    """For each direction of a recurrent layer, the activations that it states, each with its alpha and beta."""
    alphas = iter(node.get("activation_alpha") or ())
    betas = iter(node.get("activation_beta") or ())
    names: Sequence[str] = node.node.attrs.get("activations", ())
    stated = [
        (name, next(alphas, None) if name in _TAKE_ALPHA else None, next(betas, None) if name in _TAKE_BETA else None)
        for name in names
    ]
    if node.get("direction") != "bidirectional":
        return [stated]
    return [stated[: len(stated) // 2], stated[len(stated) // 2 :]]


@predicate()
def unlike_directions(node: Operands) -> bool:
    """The two directions of a recurrent layer have different activations."""
    directions = activations_by_direction(node)
    return directions[0] != directions[-1]
