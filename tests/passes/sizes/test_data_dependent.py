"""NonZero, Compress and NonMaxSuppression, in models whose results have fixed sizes."""

import judge
import numpy as np
import pytest
import tensorrt_rtx  # noqa: F401 (imported once, before the forks)
from helpers import assert_same, entry, normal, ops, parse

from onnxfix import UnsupportedError, apply_passes

TARGET = "tensorrt:8.2"
SELECTIONS = {"NonZero", "Compress", "NonMaxSuppression"}
END = 2**63 - 1


def test_a_length_that_is_counted_from_the_mask():
    model = parse(
        """g (float[n,3] x) => (float[n,3] y) {
            mask = Less(x, zero)
            found = NonZero(mask)
            places = Transpose(found)
            flat = Reshape(mask, all)
            ones = Cast<to = 7>(flat)
            count = ReduceSum(ones)
            new = Expand(seven, count)
            y = ScatterND<reduction = "add">(x, places, new)
        }""",
        zero=0.0,
        seven=7.0,
        all=[-1],
    )
    result = apply_passes(model, TARGET).model
    assert "ScatterND" not in ops(result)
    assert_same(model, result, normal(4, 3))


def test_rows_that_are_not_selected_do_no_harm():
    """They would divide by zero, and read past the end of the table."""
    model = parse(
        """g (int64[6] x) => (float y) {
            mask = Greater(x, zero)
            chosen = Compress(x, mask)
            index = Div(three, chosen)
            values = Gather(table, index)
            y = ReduceSum<keepdims = 0>(values)
        }""",
        zero=0,
        three=3,
        table=[1.0, 2.0, 4.0, 8.0],
    )
    assert_same(model, apply_passes(model, "tensorrt:rtx", no_verify=True).model, np.array([0, 1, -1, 3, 0, 9]))


def test_a_masked_update_in_a_loop():
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            y = Loop(twice, , x) <body = b (int64 i, bool go, float[2,3] old) => (bool on, float[2,3] new) {
                on = Identity(go)
                mask = Less(old, half)
                found = NonZero(mask)
                places = Transpose(found)
                picked = GatherND(old, places)
                raised = Add(picked, half)
                new = ScatterND(old, places, raised)
            }>
        }""",
        twice=2,
        half=0.5,
    )
    result = apply_passes(model, TARGET).model
    assert "NonZero" not in ops(result)
    assert_same(model, result, normal(2, 3))


@pytest.mark.parametrize(
    "use",
    [
        "y = Neg(chosen)",
        "n = Shape(chosen) wide = Tile(x, n) y = ReduceSum(wide)",
        "other = Compress(x, negative) both = Add(chosen, other) y = ReduceSum(both)",
    ],
    ids=["output", "size", "unequal"],
)
def test_a_size_that_really_depends_on_the_data_is_refused(use):
    model = parse(
        f"""g (float[6] x) => (float[?] y) {{
            positive = Greater(x, zero)
            negative = Less(x, zero)
            chosen = Compress(x, positive)
            {use}
        }}""",
        zero=0.0,
    )
    with pytest.raises(UnsupportedError, match="NonZero"):
        apply_passes(model, TARGET, no_verify=True)


def detections(batch, classes, count, seed):
    """Boxes that overlap, some flipped and one empty, and scores with ties."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 4, (batch, count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(-1, 5, (batch, count, 2))], 2)
    boxes[:, 0, 2:] = boxes[:, 0, :2]
    return boxes, rng.integers(0, 8, (batch, classes, count)) / 8


def suppressing(shapes, call, ending, **constants):
    text = f"g ({shapes}) => (int64[?,3] y) {{ chosen = NonMaxSuppression{call} {ending} }}"
    return parse(text, opset=13, iou=[0.3], floor=[0.3], zero=[0], **constants)


PADDED = "n = Shape(chosen) rows = Gather(n, zero) lack = Sub(total, rows) pads = Concat<axis = 0>(zero, zero, lack, zero) y = Pad(chosen, pads)"
JOINED = "long = Concat<axis = 0>(chosen, filler) y = Slice(long, zero, total, zero)"


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("shapes", "ending"),
    [("float[2,9,4] b, float[2,3,9] s", PADDED), ("float[n,m,4] b, float[n,3,m] s", JOINED)],
    ids=["padded", "dynamic"],
)
def test_suppression_for_several_images_and_classes(shapes, ending, centred):
    call = f"<center_point_box = {centred}>(b, s, most, iou, floor)"
    model = suppressing(shapes, call, ending, most=[3], total=[18], filler=np.full((18, 3), -1))
    result = apply_passes(model, "tensorrt:rtx")
    assert entry(result, "fixed-sizes")["check"]["verdict"] == "passed"
    for seed in range(5):
        assert_same(model, result.model, *detections(2, 3, 9, seed))
    boxes, scores = detections(2, 3, 9, 0)
    assert_same(model, result.model, boxes, scores * 0)


def test_an_unbounded_suppression_takes_only_the_steps_that_are_read():
    shapes = "float[1,900,4] b, float[1,1,900] s"
    model = suppressing(shapes, "(b, s, most, iou)", JOINED, most=[END], total=[4], filler=np.full((4, 3), -1))
    result = apply_passes(model, "tensorrt:rtx")
    assert ops(result.model).count("ArgMax") == 4
    assert any("4 steps" in warning for warning in result.report["warnings"])
    sample = detections(1, 1, 900, 0)
    assert_same(model, result.model, *sample)
    assert judge.isolated(lambda: judge.rtx_refusal(result.model, sample) or "built") == "built"


def test_a_suppression_is_not_cut_short_where_all_of_it_is_read():
    ending = f"{JOINED.replace('y =', 'first =')} sums = ReduceSum(chosen, zero) y = Add(first, sums)"
    shapes = "float[1,9,4] b, float[1,1,9] s"
    model = suppressing(shapes, "(b, s, most, iou)", ending, most=[END], total=[2], filler=np.full((2, 3), -1))
    assert_same(model, apply_passes(model, "tensorrt:rtx").model, *detections(1, 1, 9, 0))


def test_suppression_among_boxes_that_were_filtered_and_sorted_afterwards():
    model = parse(
        """g (float[9,4] b, float[9] s) => (float[3,4] y) {
            mask = Greater(s, floor)
            boxes = Compress<axis = 0>(b, mask)
            scores = Compress(s, mask)
            batch = Unsqueeze(boxes, zero)
            classes = Unsqueeze(scores, front)
            chosen = NonMaxSuppression(batch, classes, three, iou)
            numbers = Gather<axis = 1>(chosen, two)
            kept = Gather(boxes, numbers)
            lefts = Gather<axis = 1>(kept, two)
            count = Shape(lefts)
            sorted, order = TopK(lefts, count)
            ordered = Gather(kept, order)
            lack = Sub(three, count)
            sizes = Concat<axis = 0>(lack, four)
            filler = ConstantOfShape(sizes)
            y = Concat<axis = 0>(ordered, filler)
        }""",
        opset=13,
        floor=0.4,
        iou=[0.2],
        zero=[0],
        front=[0, 1],
        two=2,
        three=[3],
        four=[4],
    )
    result = apply_passes(model, "tensorrt:rtx").model
    for seed in range(5):
        boxes, scores = detections(1, 1, 9, seed)
        assert_same(model, result, boxes[0], scores[0, 0] - seed / 10)
