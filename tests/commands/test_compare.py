"""The figures of `onnxfix compare`, against the same figures computed here."""

import json

import numpy as np
import onnx
import pytest
from helpers import normal, parse, run
from onnxruntime import quantization

from onnxfix._commands.similarity import Similarity, cosine

IMAGES = normal(40, 16)


def classifier(second=None):
    text = "g (float[1,16] x) => (float[1,5] y) { a = MatMul(x, u)  h = Relu(a)  b = MatMul(h, v)  y = MatMul(b, w) }"
    return parse(text, u=normal(16, 32, seed=1), v=normal(32, 8, seed=2) if second is None else second, w=normal(8, 5))


def compared(cli, a, b, *flags):
    onnx.save(a, "a.onnx")
    onnx.save(b, "b.onnx")
    return json.loads(cli("compare", "a.onnx", "b.onnx", "--json", *flags)[1])


def test_the_figures_over_many_samples_of_a_model_with_a_fixed_batch(cli):
    a, b = classifier(), classifier(normal(32, 8, seed=2) + normal(32, 8, seed=9) / 2)
    np.save("images.npy", IMAGES)
    report = compared(cli, a, b, "--input-data", "images.npy")
    ours, theirs = (np.concatenate([run(model, image[None])[0] for image in IMAGES]) for model in (a, b))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    agreement = (ours.argmax(1) == theirs.argmax(1)).mean()
    (row,) = report["outputs"]
    assert 0 < agreement < 1
    assert (report["samples"], row["top1"], row["top1_count"]) == (40, agreement, 40)
    assert (row["cosine"], row["largest_difference"]) == pytest.approx((cosines.min(), abs(ours - theirs).max()), 1e-4)
    assert report["first_divergence"]["tensor"] == "b"
    code, said = cli("compare", "a.onnx", "b.onnx", "--input-data", "images.npy")
    assert (code, f"{100 * agreement:.1f}% of 40" in said, "below 0.99 at 'b'" in said) == (1, True, True)


def test_an_overflow_in_float16_is_told_from_rounding(cli):
    body = "r = Tanh(h)  big = Mul(r, k)  square = Mul(big, big)  t = Sqrt(square)  y = Cast<to=1>(t)"
    a, b = (
        parse(f"g (float[4,64] x) => (float[4,64] y) {{ h = Cast<to={to}>(x)  {body} }}", k=dtype(400))
        for to, dtype in ((1, np.float32), (10, np.float16))
    )
    report = compared(cli, a, b)
    assert (report["first_difference"]["tensor"], report["first_divergence"]["tensor"]) == ("h", "square")
    assert report["outputs"][0]["cosine"] == 0


def test_a_float16_model_is_judged_over_the_whole_output(cli):
    def at(to, weights):
        return parse(
            f"g (float[4,64] x) => (float[4,9] y) {{ h = Cast<to={to}>(x) p = MatMul(h, w) y = Cast<to=1>(p) }}",
            w=weights,
        )

    weights = normal(64, 9)
    assert compared(cli, at(1, weights), at(10, np.float16(weights)))["same"]
    assert not compared(cli, at(1, weights), at(10, np.float16(weights * 1.04)))["same"]


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_a_quantized_model_diverges_only_where_it_was_damaged(form, cli):
    class Images(quantization.CalibrationDataReader):
        feeds = iter({"x": image[None]} for image in IMAGES)

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(classifier(), "float.onnx")
    quantization.quantize_static("float.onnx", "int8.onnx", Images(), form, reduce_range=True)
    np.save("images.npy", IMAGES)
    quantized = onnx.load("int8.onnx")
    report = compared(cli, classifier(), quantized, "--input-data", "images.npy")
    assert report["first_divergence"] is None and 0.99 < report["outputs"][0]["cosine"] < 1
    weights = next(tensor for tensor in quantized.graph.initializer if tensor.name == "v_quantized")
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights)[::-1].copy(), weights.name))
    assert compared(cli, classifier(), quantized, "--input-data", "images.npy")["first_divergence"]["tensor"] == "b"


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [
        ([0, 0], [0, 0], 1),
        ([0, 0], [0, 1], 0),
        ([1e200, 0], [-1e200, 0], -1),
        ([1, 0, -3e38], [0, 1, -65504], 0),
        ([3, 4, np.nan, np.inf], [4, 3, np.nan, np.inf], 0.96),
        ([3, 4], [3, np.inf], 0),
    ],
)
def test_cosine_at_the_edges(a, b, want):
    assert cosine(np.array(a, float), np.array(b, float)) == pytest.approx(want)


def test_top_1_of_labels_and_of_maps():
    labels, maps = Similarity(), Similarity()
    labels.add(np.array([1, 2, 3, 4]), np.array([1, 2, 3, 0]))
    scores = normal(1, 2, 2, 5)
    swapped = scores.copy()
    swapped[0, :, 0, 0] = scores[0, ::-1, 0, 0]
    maps.add(scores, swapped)
    assert (labels.to_dict()["top1"], labels.to_dict()["cosine"]) == (0.75, None)
    assert (maps.to_dict()["top1"], maps.to_dict()["top1_count"]) == (0.9, 10)
