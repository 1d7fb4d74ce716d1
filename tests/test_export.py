"""onnxfix.export. These need torch, so `make test-torch` runs them, not `make test`."""

import collections

import pytest
import torch
from helpers import assert_close, dims, names, ops, run

import onnxfix


class Stereo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.ReflectionPad2d(1), torch.nn.Conv2d(3, 2, 3), torch.nn.Dropout())

    def forward(self, left, right, gain=2.0):
        a, b = self.features(left), self.features(right)
        return {"tile_size": 4, "disparity": (a - b).abs() * gain, "stages": [a, (b, None)]}


PAIR = torch.randn(2, 3, 8, 10), torch.randn(2, 3, 8, 10)


def test_dicts_nested_tuples_and_literals(tmp_path):
    module = Stereo()
    result = onnxfix.export(module, PAIR, tmp_path / "m.onnx", target="tensorrt")
    assert module.training
    assert names(result.model.graph.input) == ["left", "right"]
    assert names(result.model.graph.output) == ["disparity", "stages_0", "stages_1_0"]
    assert result.report["left_out"] == {"tile_size": 4, "stages_1_1": None}
    assert result.report["expected"]["verdict"] == "passed"
    assert "tile_size = 4" in str(result) and "Pad" not in ops(result.model)
    other = torch.randn(2, 3, 8, 10), torch.randn(2, 3, 8, 10)
    assert_close(run(tmp_path / "m.onnx", *other)[:1], [module.eval()(*other)["disparity"].detach().numpy()])


def test_keywords_dynamic_axes_and_one_tensor_passed_twice(tmp_path):
    axes = {side: {0: "batch"} for side in ("left", "right")}
    module = Stereo().eval()
    result = onnxfix.export(
        module, PAIR[:1], tmp_path / "m.onnx", kwargs={"right": PAIR[0], "gain": 3.0}, dynamic_axes=axes
    )
    assert dims(result.model.graph.input[1]) == ["batch", 3, 8, 10]
    other = torch.randn(5, 3, 8, 10), torch.randn(5, 3, 8, 10)
    assert_close(run(result.model, *other)[:1], [module(*other, 3.0)["disparity"].detach().numpy()])


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(9, 4)

    def forward(self, batch):
        y = self.embedding(batch["ids"]).tanh()
        return collections.namedtuple("Out", "embedding again ids")(y, y, batch["ids"])


def test_structured_inputs_and_repeated_outputs(tmp_path):
    model = onnxfix.export(Lookup(), {"ids": torch.tensor([[1, 8]])}, tmp_path / "m.onnx").model
    assert (names(model.graph.input), names(model.graph.output)) == (["batch_ids"], ["embedding", "again", "ids"])


@pytest.mark.parametrize(("wrong", "words"), [({"a": 1}, "got a dict"), (torch.zeros(1), "got a tensor")])
def test_something_that_is_no_module(wrong, words, tmp_path):
    with pytest.raises(onnxfix.InputError, match=words):
        onnxfix.export(wrong, PAIR, tmp_path / "m.onnx")


def test_a_branch_on_the_data_is_not_frozen_silently(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(onnxfix.InputError, match="cannot export"):
        onnxfix.export(Branching(), torch.ones(3), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_an_export_that_differs_from_pytorch_fails(tmp_path):
    class Drifting(torch.nn.Module):
        def forward(self, x):
            return x * (2 if torch.onnx.is_in_onnx_export() else 3)

    with pytest.raises(onnxfix.VerificationError):
        onnxfix.export(Drifting(), torch.ones(3), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
