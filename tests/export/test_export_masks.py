"""What PyTorch writes for boolean masks, repaired for a target without NonZero. `make test-torch` runs this."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_same, normal, ops

from onnxfix import apply_passes

TARGET = "tensorrt:8.2"
SELECTIONS = {"NonZero", "Compress", "NonMaxSuppression"}


def update_elements(x):
    x[x < 0] = x[x < 0] + 4
    return x


def update_rows(x):
    chosen = x[..., 0] > 0
    x[chosen] = torch.softmax(x[chosen] @ torch.ones(4, 4).triu(), -1)
    return x


def update_by_numbers(x):
    numbers = (x[:, 0, 0] > 0).nonzero().squeeze(1)
    x[numbers] = torch.log(x[numbers].abs())
    return x


def update_columns(x):
    chosen = x[0, :, 0] > 0
    x[:, chosen] = -x[:, chosen]
    return x


def update_by_tuple(x):
    places = torch.where(x > 0.5)
    x[places] = x[places] * 3
    return x


def scatter_in_order(x):
    return x.masked_scatter(x > 0, x * 10)


def statistics(x):
    return x[x > 0].mean(), x[x > 0].sum(), (x[x > 0] + 1).prod()


def first_five(x):
    chosen = torch.masked_select(x, x > 0)
    return torch.cat([chosen, torch.zeros(5)])[:5], x.sum() + chosen.numel()


AS_WHERE = (update_elements, update_rows, update_by_numbers, scatter_in_order)


def exported(function, dynamic):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x.clone())

    file = io.BytesIO()
    axes = {"x": {0: "n"}} if dynamic else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.from_numpy(normal(5, 3, 4)),)
        torch.onnx.export(Module(), example, file, dynamo=False, opset_version=13, input_names=["x"], dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("function", [*AS_WHERE, update_columns, update_by_tuple, statistics, first_five])
def test_what_pytorch_writes_for_masks(function, dynamic):
    model = exported(function, dynamic)
    assert "NonZero" in ops(model)
    result = apply_passes(model, TARGET, no_verify=dynamic).model
    assert not SELECTIONS & set(ops(result))
    assert function not in AS_WHERE or "ScatterND" not in ops(result)
    x = normal(7 if dynamic else 5, 3, 4, seed=1)
    for sample in (x, np.abs(x) + 1, -np.abs(x) - 1):
        assert_same(model, result, sample)
