"""TensorRT's plugins for non-maximum suppression, judged by onnxruntime's NonMaxSuppression."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, entry, normal, ops, parse, run

from onnxfix import apply_passes

ROWS = 5
EFFICIENT = (
    'EfficientNMS_TRT<score_threshold = 0.75, iou_threshold = 0.25, max_output_boxes = 5, plugin_version = "1", %s>'
)
BATCHED = (
    "BatchedNMSDynamic_TRT<scoreThreshold = 0.75, iouThreshold = 0.25, topK = 99, keepTopK = 5, clipBoxes = 0, %s>"
)


def detector(call, boxes="[n,12,4]", scores="[n,12,3]", classes="int32"):
    results = f"int32[?,1] count, float[?,5,4] corners, float[?,5] best, {classes}[?,5] labels"
    body = f"s = HardSwish(x)  count, corners, best, labels = {call}(b, s)"
    return parse(f"g (float{boxes} b, float{scores} x) => ({results}) {{ {body} }}", 14, domains=', "TRT": 1')


def expected(corners, x, background=-1, no_class=0):
    scores = x * np.clip(x / 6 + 0.5, 0, 1)
    text = "g (float[1,?,4] b, float[1,?,?] s) => (int64[?,3] y) { y = NonMaxSuppression(b, s, k, overlap, least) }"
    standard = parse(text, k=[ROWS], overlap=[0.25], least=[0.75])
    counts, boxes, best = (
        np.zeros((len(x), 1), np.int32),
        np.zeros((len(x), ROWS, 4), "f"),
        np.zeros((len(x), ROWS), "f"),
    )
    labels = np.full((len(x), ROWS), no_class, "f" if no_class else np.int32)
    for image, table in enumerate(scores):
        (kept,) = run(standard, corners[image][None], table.T[None])
        rows = sorted((-table[box, label], label, box) for _, label, box in kept if label != background)[:ROWS]
        counts[image] = len(rows)
        for row, (score, label, box) in enumerate(rows):
            boxes[image, row], best[image, row], labels[image, row] = corners[image, box], -score, label
    return [counts, boxes, best, labels]


def sample(count=12):
    """The second image has few detections, and the third none."""
    return normal(3, count, 4), normal(3, count, 3, seed=1) + np.float32([1, -0.5, -9])[:, None, None]


@pytest.mark.parametrize(("target", "domain"), [("tensorrt", "TRT."), ("tensorrt:8.2", "")])
def test_a_release_that_ships_the_plugin_keeps_it_and_the_rest_is_checked(target, domain):
    result = apply_passes(detector(domain + EFFICIENT % "box_coding = 0"), target)
    assert "EfficientNMS_TRT" in ops(result.model)
    assert result.report["check"]["verdict"] == "passed"


def test_centred_boxes_with_a_background_class(cli, tmp_path):
    onnx.save(detector("TRT." + EFFICIENT % "box_coding = [1], background_class = 1"), tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--target", "tensorrt:rtx")
    assert (code, "reference for EfficientNMS_TRT" in " ".join(said.split())) == (0, True), said
    boxes, x = sample()
    corners = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    assert_close(run(tmp_path / "out.onnx", boxes, x), expected(corners, x, background=1))


def test_more_scores_than_the_plugin_looks_at():
    result = apply_passes(detector(EFFICIENT % "box_coding = 0", "[3,1500,4]", "[3,1500,3]"), "onnxruntime")
    assert entry(result, "efficient-nms")["check"]["verdict"] == "passed"
    assert_close(run(result.model, *sample(1500)), expected(*sample(1500)))


def test_a_plugin_that_tensorrt_11_dropped():
    model = detector(BATCHED % "backgroundLabelId = -1", "[n,12,1,4]", classes="float")
    boxes, x = sample()
    assert_close(run(apply_passes(model, "tensorrt").model, boxes[:, :, None], x), expected(boxes, x, no_class=-1))
