"""Small models of onnxruntime's own operators in many forms, as text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

MS = "com.microsoft."
BYTES = "{3,250,128,77,190,16,99,201,54,143,238}"
SIGNED = "{3,-120,127,77,-90,16,99,-21,54,-43,38}"
SCALES = "{0.02,0.05,0.01,0.03,0.04}"
X = "float[n2,n3,8] x"


def form(op: str, inputs: str, arguments: str, weights: str = "", attributes: str = "", **outputs: str) -> str:
    """`outputs` are the names with their types, and an empty type leaves that output out."""
    outputs = outputs or {"y": inputs.partition(" ")[0]}
    declared = ", ".join(f"{kind} {name}" for name, kind in outputs.items() if kind)
    names = ", ".join(name if kind else '""' for name, kind in outputs.items())
    node = f"{'' if op.startswith('Simplified') else MS}{op}{f'<{attributes}>' if attributes else ''}({arguments})"
    return f"opset 13 ({inputs}) => ({declared}) {f'<{weights}> ' if weights else ''}{{ {names} = {node} }}"


def of_rank(rank: int, dtype: str = "float") -> str:
    return f"{dtype}[{','.join('?' * rank)}]"


def activations() -> Iterator[str]:
    for x in (X, "float[n3,8] x", "float[n2,4,n3,8] x"):
        yield from (form(op, x, "x") for op in ("Gelu", "FastGelu", "QuickGelu"))
        yield from (form(op, x, "x, b", "float[8] b") for op in ("BiasGelu", "FastGelu"))
    yield form("QuickGelu", X, "x", attributes="alpha = 1.0")
    yield form("BiasAdd", f"{X}, float[n2,n3,8] s", "x, b, s", "float[8] b")


def normalizations() -> Iterator[str]:
    like = of_rank(3)
    gains = "float[8] g, float[8] b, float[8] c"
    for attributes in ("", "axis = -1, epsilon = 0.1, stash_type = 1", "axis = 2"):
        yield form("SimplifiedLayerNormalization", X, "x, g", gains, attributes)
    yield form("SimplifiedLayerNormalization", X, "x, g", "float[3,8] g", "axis = 1")
    yield form("SimplifiedLayerNormalization", X, "x, g", gains, "", y=like, r=like)
    yield form("SimplifiedLayerNormalization", "float16[n2,n3,8] x", "x, g", gains, y=like)
    yield form("SimplifiedLayerNormalization", "float[n2,n3,2,8] x", "x, g", gains, "epsilon = 0.1")
    for op, lists in (
        ("SkipLayerNormalization", ("g", "g, b", "g, b, c", 'g, "", c')),
        ("SkipSimplifiedLayerNormalization", ("g", "g, c")),
    ):
        for rest, attributes in itertools.product(lists, ("", "epsilon = 0.1")):
            yield form(op, f"{X}, float[n2,n3,8] s", f"x, s, {rest}", gains, attributes)
        for rest in lists:
            both = f"{X}, float[n2,n3,8] s"
            yield form(op, both, f"x, s, {rest}", gains, "epsilon = 0.1", y=like, m="", v="", t=like)
        yield form(
            op, f"{X}, float[n2,n3,8] s", f"x, s, {lists[1]}", gains, "epsilon = 0.1", y=like, m=like, v=like, t=like
        )
        for skip in ("1,n3,8", "n3,8"):
            yield form(op, f"{X}, float[{skip}] s", f"x, s, {lists[-2]}", gains, "epsilon = 0.1")
        yield form(op, "float[n3,8] x, float[n3,8] s", f"x, s, {lists[-2]}", gains, "epsilon = 0.1")
    ids = "int32[n2,n3] i = {0,9,4,2,7}, int32[n2,n3] s = {0,1}, int32[n2,n3] m = {1,1,1,1,1,0}"
    tables = f"float[10,8] w, float[5,8] p, float[2,8] t, {gains}, int32[1,3] at = {{4,0,2}}"
    for arguments in (
        'i, "", w, p, "", g, b',
        "i, s, w, p, t, g, b",
        "i, s, w, p, t, g, b, m",
        "i, s, w, p, t, g, b, m, at",
    ):
        for more in ({}, {"e": like}):
            yield form("EmbedLayerNormalization", ids, arguments, tables, "epsilon = 0.1", y=like, n="int32[?]", **more)
    for layout, activation in itertools.product((0, 1), (0, 1)):
        attributes = f"groups = 2, activation = {activation}, channels_last = {layout}"
        yield form("GroupNorm", "float[n2,8,n3,8] x", "x, g, b", gains, attributes)


def products() -> Iterator[str]:
    for attributes in ("", "alpha = 0.5", "transA = 1", "transB = 1", "transBatchA = 1", "transBatchB = 1"):
        yield form("FusedMatMul", "float[n3,n3,n3] x, float[n3,n3,n3] z", "x, z", attributes=attributes)
    yield form("FusedMatMul", X, "x, w", "float[8,8] w", "alpha = 0.5, transB = 1")
    for name, numbers in (
        ("Relu", ()),
        ("LeakyRelu", (0.2,)),
        ("Tanh", ()),
        ("Sigmoid", ()),
        ("HardSigmoid", (0.3, 0.4)),
        ("Clip", (0.0, 2.0)),
    ):
        named = "".join(f", activation_{key} = {value}" for key, value in zip(("alpha", "beta"), numbers, strict=False))
        for rest in ("", ", b"):
            attributes = f'transB = 1, alpha = 0.5, activation = "{name}"{named}'
            yield form("FusedGemm", "float[n3,8] x", f"x, w{rest}", "float[8,8] w, float[8] b", attributes)
        listed = f", activation_params = {list(numbers)}" if numbers else ""
        for rest in ("", ", b", ", b, x"):
            attributes = f'pads = [1,1,1,1], activation = "{name}"{listed}'
            yield form("FusedConv", "float[n2,4,n5,6] x", f"x, w{rest}", "float[4,4,3,3] w, float[4] b", attributes)


def attentions() -> Iterator[str]:
    like, cache = of_rank(3), of_rank(4)
    masks = {
        "": "",
        "lengths": "int32[n2] m = {3,2}",
        "bounds": "int32[n4] m = {3,2,1,0}",
        "keys": "int32[n2,n3] m = {1,1,0,1,0,1}",
        "pairs": "int32[n2,n3,n3] m = {1,1,0,1,0,1,0,1,1}",
        "padded in front": "int32[n2,n3] m = {0,1,1,0,0,0}",
    }
    projection = "float[8,24] w, float[24] b"
    qkv = f"{X}, float[n2,n3,8] k, float[n2,n3,8] v"
    for mask, attributes in itertools.product(masks.values(), ("", ", unidirectional = 1")):
        more = (f", {mask}", ", m") if mask else ("", "")
        yield form("Attention", X + more[0], f"x, w, b{more[1]}", projection, f"num_heads = 2{attributes}")
        arguments = f'x, k, v, ""{more[1]}' if mask else "x, k, v"
        yield form("MultiHeadAttention", qkv + more[0], arguments, attributes=f"num_heads = 2{attributes}")
    for attributes in ("scale = 0.1", "mask_filter_value = -2.0"):
        keys = masks["keys"]
        yield form("Attention", f"{X}, {keys}", "x, w, b, m", projection, f"num_heads = 2, {attributes}")
        yield form("MultiHeadAttention", f"{qkv}, {keys}", 'x, k, v, "", m', "", f"num_heads = 2, {attributes}")
    yield form(
        "Attention", X, "x, w, b", "float[8,20] w, float[20] b", "num_heads = 2, qkv_hidden_sizes = [8,8,4]", y=like
    )
    for more in (
        ("", "", ""),
        ("", "", ", unidirectional = 1"),
        (f", {masks['keys']}", ", m", ""),
        ("", "", ", scale = 0.1"),
    ):
        attributes = f"num_heads = 2, qkv_hidden_sizes = [8,8,8]{more[2]}"
        yield form("Attention", X + more[0], f"x, w, b{more[1]}", projection, attributes)
    yield form("Attention", X, "x, w", projection, "num_heads = 2")
    yield form("Attention", f"{X}, int32[n2] m = {{3,0}}", "x, w, b, m", projection, "num_heads = 2")
    yield form("Attention", X, "x, w, b", "float[8,12] w, float[12] b", "num_heads = 2", y=like)
    for bias in ("n2,2,n3,n3", "1,1,n3,n3"):
        for mask, name in (("", '""'), (f", {masks['keys']}", "m")):
            yield form(
                "Attention", f"{X}, float[{bias}] s{mask}", f'x, w, b, {name}, "", s', projection, "num_heads = 2"
            )
            yield form(
                "MultiHeadAttention", f"{qkv}, float[{bias}] s{mask}", f'x, k, v, "", {name}, s', "", "num_heads = 2"
            )
    for new, causal in itertools.product(("n3", "n1"), (0, 1)):
        x, attributes = f"float[n2,{new},8] x", f"num_heads = 2, unidirectional = {causal}"
        past = f"{x}, float[2,n2,2,n5,4] p"
        yield form("Attention", past, 'x, w, b, "", p', projection, attributes, y=like, c=of_rank(5))
        past = f"{x}, float[n2,2,n5,4] p, float[n2,2,n5,4] q"
        yield form("MultiHeadAttention", past, 'x, x, x, "", "", "", p, q', "", attributes, y=like, c=cache, d=cache)
        yield form("MultiHeadAttention", f"{x}, float[n2,n5,8] k", "x, k, k", "", attributes)
    yield form("Attention", X, "x, w, b", projection, "num_heads = 2", y=like, c=of_rank(5))
    yield form("MultiHeadAttention", qkv, "x, k, v", "", "num_heads = 2", y=like, c=cache, d=cache)
    yield form("MultiHeadAttention", qkv, "x, k, v, b", projection, "num_heads = 2")
    yield form("MultiHeadAttention", f"{X}, float[n2,n5,8] k, float[n2,n5,4] v", "x, k, v", "", "num_heads = 2", y=like)
    for rest in ("", ", b"):
        yield form("MultiHeadAttention", f"{X}, float[n2,2,n5,4] k", f"x, k, k{rest}", projection, "num_heads = 2")
    yield form("MultiHeadAttention", "float[n2,n3,2,3,4] x", "x", "", "num_heads = 2", y=like)
    yield form("MultiHeadAttention", f"{X}, float[n2,n5,2,2,4] k", "x, k", "", "num_heads = 2")


def rotations() -> Iterator[str]:
    for x, at in itertools.product((X, "float[n2,2,n3,4] x"), ("int64[n2,n3] p = {4,0,7,2,9}", "int64[1] p = {3}")):
        for width, attributes in (
            (2, ""),
            (2, "interleaved = 0"),
            (2, "interleaved = 1"),
            (2, "interleaved = 0, num_heads = 0, rotary_embedding_dim = 0"),
            (2, "interleaved = 0, num_heads = 2, rotary_embedding_dim = 4"),
            (1, "interleaved = 0, num_heads = 2, rotary_embedding_dim = 2"),
            (1, "num_heads = 2, rotary_embedding_dim = 2, interleaved = 1"),
        ):
            yield form(
                "RotaryEmbedding", f"{x}, {at}", "x, p, c, s", f"float[10,{width}] c, float[10,{width}] s", attributes
            )


def grouped(lengths: list[int], new: int, past: int, rest: str = "", attributes: str = "", packed: bool = False) -> str:
    """A batch of one is static, since it is what many runtimes take."""
    batch = "1" if len(lengths) == 1 else f"n{len(lengths)}"
    widths = {"x": 128} if packed else {"x": 64, "k": 32, "v": 32}
    inputs = [f"float[{batch},n{new},{width}] {name}" for name, width in widths.items()]
    inputs += [f"float[{batch},2,n{past},16] {name}" for name in "pq"]
    inputs.append(f"int32[{batch}] l = {{{','.join(str(length - 1) for length in lengths)}}}")
    inputs.append(f"int32 t = {{{max(max(lengths), new)}}}")
    weights = "float[12,8] c, float[12,8] s, float[12,4] c4, float[12,4] s4, float[4] h"
    if "at" in rest:
        inputs.append(f"int64[{batch},n{new}] at = {{7,2,4}}")
    if "bias" in rest:
        inputs.append(f"float[{batch},4,n{new},n{max(lengths)}] bias")
    arguments = ('x, "", ""' if packed else "x, k, v") + f", p, q, l, t{rest}"
    outputs = {"y": of_rank(3), "pk": of_rank(4), "pv": of_rank(4)}
    heads = f"num_heads = 4, kv_num_heads = 2{attributes}"
    return form("GroupQueryAttention", ", ".join(inputs), arguments, weights, heads, **outputs)


def grouped_attentions() -> Iterator[str]:
    for step in (([5, 2], 5, 0), ([6], 1, 5)):
        yield grouped(*step)
        yield grouped(*step, ", c, s", ", do_rotary = 1", packed=True)
        yield grouped(*step, ", c, s", ", do_rotary = 1, rotary_interleaved = 1, scale = 0.3")
        yield grouped(*step, ", c, s, at", ", do_rotary = 1")
        yield grouped(*step, ', "", "", "", bias')
        yield grouped(*step, ', "", "", "", "", h')
        for attribute in ("softcap = 2.0", "local_window_size = 2", "smooth_softmax = 1", "causal = 0"):
            yield grouped(*step, attributes=f", {attribute}")
    # A padded prompt, a cache with room to spare, and batches.
    for step in (([3], 5, 0), ([4], 1, 9), ([5], 5, 9), ([6, 6], 1, 5), ([6, 3], 1, 5), ([7], 3, 4), ([5], 5, 0)):
        yield grouped(*step, ", c, s", ", do_rotary = 1")


def recurrences() -> Iterator[str]:
    like = of_rank(3)
    for new, rest, attributes in itertools.product(
        ("n5", "n1"),
        ("", ", b", ', "", p', ", b, p"),
        ("", 'activation = "none"', 'activation = "silu", ndim = 1, state_window = 0'),
    ):
        inputs = f"float[n2,4,{new}] x, float[n2,4,2] p"
        yield form(
            "CausalConvWithState", inputs, f"x, w{rest}", "float[4,1,3] w, float[4] b", attributes, y=like, s=like
        )
    yield form("CausalConvWithState", "float[n2,4,n5] x", "x, w", "float[4,1,3] w", "dilation = 2", y=like, s=like)
    small = "{0.3,-0.2,0.1,0.4,-0.5,0.25,0.05}"
    # The heads of the queries, the keys and the states, and the width of the decay.
    for (queries, keys, states, decay), new in itertools.product(
        ((2, 2, 2, 2), (4, 2, 2, 2), (2, 2, 4, 4), (2, 4, 4, 4), (2, 2, 2, 8)), ("n5", "n1")
    ):
        inputs = (
            f"float[n2,{new},{4 * queries}] x, float[n2,{new},{4 * keys}] k = {small}, float[n2,{new},{3 * states}] v, "
            f"float[n2,{states},4,3] p, float[n2,{new},{decay}] g = {{-0.3,-0.1,-0.9}}, "
            f"float[n2,{new},{states}] b = {{0.2,0.9,0.5}}"
        )
        for rest, attributes in (
            ("p, g, b", 'update_rule = "gated_delta", scale = 1.0, state_window = 0'),
            ('"", g, b', "chunk_size = 64"),
            ("p, g", 'update_rule = "gated"'),
            ('p, "", b', 'update_rule = "delta"'),
            ("p", 'update_rule = "linear"'),
        ):
            heads = f"q_num_heads = {queries}, kv_num_heads = {states}, {attributes}"
            yield form("LinearAttention", inputs, f"x, k, v, {rest}", "", heads, y=like, s=of_rank(4))


def blocked_weights() -> Iterator[str]:
    small = "K = 64, N = 6, bits = 4, block_size = 32"
    for bits, block, inner in ((4, 32, 64), (4, 16, 40), (4, 128, 128), (8, 32, 64), (2, 32, 128), (4, 32, 96)):
        count = -(-inner // block)
        attributes = f"K = {inner}, N = 6, bits = {bits}, block_size = {block}"
        for scales in (f"6,{count}", str(6 * count)):
            packed = -(-count * bits // 8)
            weights = (
                f"uint8[6,{count},{block * bits // 8}] w = {BYTES}, float[{scales}] s = {SCALES}, float[6] b, "
                f"uint8[{f'6,{packed}' if ',' in scales else 6 * packed}] z = {{3,250,128,77,190}}, "
                f"float[{scales}] f = {{1.5,2,0.25}}, int32[{inner}] g = {{{','.join(map(str, range(count)))}}}"
            )
            for rest in ("", ", z", ", f", ', "", g', ', z, "", b'):
                yield form(
                    "MatMulNBits", f"float[n2,n3,{inner}] x", f"x, w, s{rest}", weights, attributes, y=of_rank(3)
                )
    for bits, inner, rest in itertools.product((2, 4, 8), (256, 200), ("", ", z")):
        count = -(-inner // 32)
        weights = f"uint8[80,{count},{4 * bits}] w = {BYTES}, float[80,{count}] s = {SCALES}"
        weights += f", uint8[80,{-(-count * bits // 8)}] z = {BYTES}"
        attributes = f"K = {inner}, N = 80, bits = {bits}, block_size = 32"
        yield form("MatMulNBits", f"float[n2,n3,{inner}] x", f"x, w, s{rest}", weights, attributes, y=of_rank(3))
    yield form("MatMulNBits", "float[n3,64] x, float[12] s", "x, w, s", "uint8[6,2,16] w", small, y=of_rank(2))
    yield form("MatMulNBits", "float[n3,64] x, uint8[6,2,16] w", "x, w, s", "float[12] s", small, y=of_rank(2))
    weights = f"uint8[6,2,16] w = {BYTES}, float[12] s = {SCALES}"
    for rank, level in itertools.product((1, 2, 4), (0, 4)):
        attributes = f"{small}, accuracy_level = {level}"
        yield form("MatMulNBits", f"float[{'n2,' * (rank - 1)}64] x", "x, w, s", weights, attributes, y=of_rank(rank))
    for bits, ids in itertools.product((4, 8), ("int64[n2,n3] i = {0,5,2,3}", "int32[n3] i = {-1,2}")):
        weights = f"uint8[6,{8 * bits}] w = {BYTES}, float[6,2] s = {SCALES}, uint8[6,{bits // 4}] z = {{3,250,77}}"
        for rest in ("", ", z"):
            attributes = f"bits = {bits}, block_size = 32, gather_axis = 0, quantize_axis = 1"
            yield form(
                "GatherBlockQuantized", ids, f"w, i, s{rest}", weights, attributes, y=of_rank(3 if "n2" in ids else 2)
            )
    for dtype, rest, (table, blocks, attributes) in itertools.product(
        ("int4", "uint4"),
        ("", ", z"),
        (
            ("6,64", "6,2", "gather_axis = 0, quantize_axis = 1"),
            ("6,40", "6,2", "gather_axis = 0, quantize_axis = 1"),
            ("64,6", "2,6", "gather_axis = 0, quantize_axis = 0"),
            ("6,64", "6,2", "gather_axis = 1, quantize_axis = 1"),
        ),
    ):
        weights = f"{dtype}[{table}] w, float[{blocks}] s = {SCALES}, {dtype}[{blocks}] z"
        ids = "int64[n2,n3] i = {0,5,2,3}"
        yield form(
            "GatherBlockQuantized", ids, f"w, i, s{rest}", weights, f"block_size = 32, {attributes}", y=of_rank(3)
        )


def quantized() -> Iterator[str]:
    for dtype, values in (("uint8", BYTES), ("int8", SIGNED)):
        grids = f"float s = {{0.0213}}, {dtype} z = {{14}}, float t = {{0.0571}}, {dtype} u = {{67}}"
        x = f"{dtype}[n2,4,n5,6] x = {values}"
        for op in ("QLinearAdd", "QLinearMul"):
            for sizes in ("n2,4,n5,6", "n2,4,1,1", "6"):
                yield form(op, f"{x}, {dtype}[{sizes}] v = {{3,100,28,77}}", "x, s, z, v, t, u, t, u", grids)
            for arguments in ("x, s, z, v, t, u, t, u", "v, t, u, x, s, z, t, u", 'x, s, "", v, t, "", t'):
                yield form(op, x, arguments, f"{grids}, {dtype}[6] v = {{3,100,28,77}}")
        for op, attributes in (
            ("QLinearSigmoid", ""),
            ("QLinearLeakyRelu", "alpha = 0.1"),
            ("QLinearSoftmax", "axis = 1, opset = 13"),
            ("QLinearGlobalAveragePool", "channels_last = 0"),
            ("QLinearGlobalAveragePool", "channels_last = 1"),
            ("QLinearAveragePool", "kernel_shape = [3,3], pads = [1,1,1,1]"),
        ):
            yield form(op, x, "x, s, z, s, u", grids, attributes, y=of_rank(4, dtype))
        yield form("QLinearConcat", x, "t, u, x, s, z, x, t, u", grids, "axis = 1", y=of_rank(4, dtype))
        yield form("QLinearConcat", x, "t, u, x, s, z, x, s, u", grids, "axis = -1", y=of_rank(4, dtype))
        for op, source, result in (("Quantize", "float", dtype), ("Dequantize", dtype, "float")):
            by_channel = f"float[4] s = {{0.02,0.05}}, {dtype}[4] z = {{3,9}}"
            given = x if source == dtype else "float[n2,4,n5,6] x"
            yield form(f"{op}Linear", given, "x, s, z", by_channel, "axis = 1", y=of_rank(4, result))
        yield form("DequantizeLinear", x, "x, s, z", grids, y=of_rank(4))
        yield form("QuantizeLinear", "float[n2,4,n5,6] x", "x, s, z", grids, y=of_rank(4, dtype))
        for count in ("", "[6]"):
            weights = f"{dtype}[8,6] w = {values}, float{count} ws = {{0.02}}, {dtype}{count} wz = {{3}}, float[6] b"
            for rest in ("", ", wz", ", wz, b"):
                yield form("DynamicQuantizeMatMul", X, f"x, w, ws{rest}", weights, y=of_rank(3))
                more = f"{weights}, float s = {{0.0213}}, uint8 z = {{114}}"
                arguments = f"x, w, s, ws{rest and ', z'}{rest}"
                yield form("MatMulIntegerToFloat", f"uint8[n2,n3,8] x = {BYTES}", arguments, more, y=of_rank(3))


def defaults() -> Iterator[str]:
    """Each with as few attributes as onnxruntime takes."""
    like = of_rank(3)
    tables = "float[9,8] w, float[8] g"
    yield form("EmbedLayerNormalization", "int32[n2,n3] i", 'i, "", w, w, "", g, g', tables, y=like, n="int32[?]")
    yield form("GroupNorm", "float[n2,8,n3,8] x", "x, g, g", tables, "groups = 2, activation = 0")
    yield form("FusedGemm", "float[n3,8] x", "x, w", "float[8,8] w", 'activation = "Relu"')
    yield form("FusedConv", "float[n2,4,n5,6] x", "x, w", "float[4,4,1,1] w")
    weights = f"uint8[6,2,64] w = {BYTES}, float[6,2] s = {SCALES}, uint8[6,128] t = {BYTES}"
    yield form("MatMulNBits", "float[n2,n3,256] x", "x, w, s", weights, "K = 256, N = 6, block_size = 128", y=like)
    yield form("GatherBlockQuantized", "int64[n2,n3] i", "t, i, s", weights, "block_size = 128", y=like)


GROUPS = (
    *(activations, normalizations, products, attentions, rotations),
    *(grouped_attentions, recurrences, blocked_weights, quantized, defaults),
)


def variants(text: str) -> dict[str, str]:
    found = {"static": re.sub(r"\bn(\d+)\b", r"\1", text), "dynamic": text}
    # Behind a Reshape, a runtime may know less about the width than onnxfix does.
    inputs, arrow, rest = text.partition("=>")
    found["unknown width"] = re.sub(r",(\d+)\]", r",n\1]", inputs) + arrow + rest
    if not re.search("Linear|DynamicQuantize|Integer", text):
        found["float16"] = re.sub(r"\bfloat\[", "float16[", found["static"])
    return found
