"""Sizes that follow from others: in made-up inputs, --fix-size and --size-range."""

import numpy as np
import pytest
from helpers import assert_close, dims, normal, parse, run

from onnxfix import InputError, apply_passes


def masked(width="total"):
    model = parse("""g (float[batch, new] x, float[batch, past] cache, float[batch, total] mask) => (float[batch, n] y) {
        both = Concat <axis = 1> (cache, x)
        y = Mul (both, mask) }""")
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = width
    return model


def grouped_attention():
    return parse(
        """g (float[batch, new, 64] qkv, float[batch, 1, past, 16] keys, float[batch, 1, past, 16] values,
              int64[batch, total] mask) => (float[batch, new, 32] y, float[batch, 1, total, 16] new_keys) {
        count = ReduceSum <keepdims = 0> (mask, one)
        last = Sub (count, one)
        lengths = Cast <to = 6> (last)
        shape = Shape (mask)
        width = Gather (shape, axis)
        longest = Cast <to = 6> (width)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (
            qkv, "", "", keys, values, lengths, longest, cos, sin) }""",
        21,
        10,
        ', "com.microsoft": 1',
        one=[1],
        axis=1,
        cos=np.cos(normal(64, 8)),
        sin=np.sin(normal(64, 8)),
    )


@pytest.mark.parametrize("width", ["past + new", "total"])
def test_a_sum_is_fixed_with_its_terms(width):
    result = apply_passes(masked(width), fix_size={"batch": 1, "new": 1, "past": 15}).model
    assert [dims(port) for port in (*result.graph.input, *result.graph.output)] == [[1, 1], [1, 15], [1, 16], [1, 16]]


def test_a_size_of_one_does_not_fix_what_it_broadcasts_against():
    source = parse("g (float[n] a, float[m] b) => (float[k] y) { y = Add (a, b) }")
    assert dims(apply_passes(source, fix_size={"n": 1}).model.graph.input[1]) == ["m"]


@pytest.mark.parametrize("width", ["past + new", "total"])
@pytest.mark.parametrize(
    "ranges",
    [{"size_range": ["batch=1:2", "new=1:64", "past=0:256"]}, {"shape_range": ["x:1,1:2,64", "cache:1,0:2,256"]}],
)
def test_the_profile_has_the_range_of_a_sum(width, ranges):
    usage = str(apply_passes(masked(width), target="tensorrt", **ranges).report["usage"])
    assert "--minShapes=x:1x1,cache:1x0,mask:1x1 " in usage
    assert "--maxShapes=x:2x64,cache:2x256,mask:2x320" in usage


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        (["bach=1:2"], "batch"),
        (["batch=2:1"], "smallest size first"),
        (["batch=2"], "as in batch=1:8"),
        (["batch=1:2", "new=1:4"], "Add --size-range past=MIN:MAX"),
    ],
)
def test_a_wrong_range_is_a_clear_error(ranges, message):
    with pytest.raises(InputError, match=message):
        apply_passes(masked(), size_range=ranges)


def test_inputs_are_made_up_for_a_cache_whose_sizes_all_have_their_own_names():
    chain = "".join(f"h{i + 1} = Sin (h{i}) " for i in range(50))  # Too many nodes to guess sizes for.
    source = parse(
        f"""g (float[s0, 2, s1, 8] q, bool[s2, s3] mask, float[s0, 2, s4, 8] keys, float[s0, 2, s5, 8] values)
            => (float[s0, 2, s1, 8] h50) {{
        k = Concat <axis = 2> (keys, q)
        v = Concat <axis = 2> (values, q)
        row = Unsqueeze (mask, axes)
        rows = Shape <start = 2, end = 3> (q)
        shape = Concat <axis = 0> (rows, one)
        square = Expand (row, shape)
        h0 = Attention (q, k, v, square)
        {chain} }}""",
        23,
        10,
        axes=[1, 2],
        one=[1],
    )
    shapes = apply_passes(source, opset=17).report["checked_shapes"][0]
    assert shapes["keys"] == shapes["values"]
    assert shapes["mask"][1] == shapes["keys"][2] + shapes["q"][2]


@pytest.mark.parametrize(("new", "past", "lengths"), [(5, 0, [5, 2]), (1, 6, [7, 3]), (3, 4, [7]), (1, 9, [4, 6])])
def test_grouped_attention_takes_prompts_steps_and_caches_with_room(new, past, lengths):
    source = grouped_attention()
    result = apply_passes(source, target="tensorrt:8.5").model
    cache = normal(len(lengths), 1, past, 16, seed=1)
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    feed = (normal(len(lengths), new, 64), cache, -cache, mask)
    assert_close(run(result, *feed), run(source, *feed))


def test_three_names_make_grouped_attention_static():
    sizes = {"batch": 1, "new": 1, "past": 15}
    result = apply_passes(grouped_attention(), target="rknn", fix_size=sizes).model
    assert dims(result.graph.input[3]) == [1, 16]
    assert [dims(port) for port in result.graph.output] == [[1, 1, 32], [1, 1, 16, 16]]
