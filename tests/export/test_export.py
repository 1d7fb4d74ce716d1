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
            return x * (2 if torch.onnx.is_in_onnx_export() or torch.compiler.is_compiling() else 3)

    with pytest.raises(onnxfix.VerificationError):
        onnxfix.export(Drifting(), torch.ones(3), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def steps(x):
    state = x[:, 0]
    for step in range(1, x.shape[1]):
        state = torch.tanh(state + x[:, step])
    return state


def pad_if_needed(x):
    missing = -x.shape[1] % 4
    return (torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x).cumsum(1)


BAKED = {
    "a loop over the size": steps,
    "a branch on the size": lambda x: x * 2 if x.shape[1] > 8 else x + 1,
    "a branch far from the example": lambda x: x * 2 if x.shape[1] > 1000 else x + 1,
    "a branch for size 1": lambda x: x * 2 if x.shape[1] == 1 else x + 1,
    "padding only if needed": pad_if_needed,
    "int() of the size": lambda x: x / int(x.shape[1]) ** 0.5,
}


@pytest.mark.parametrize("function", BAKED.values(), ids=BAKED)
def test_a_size_that_was_baked_in_is_an_error_that_names_it(function, tmp_path):
    with pytest.raises(onnxfix.VerificationError, match=r"the size 't' \(axis 1 of 'x'\)"):
        onnxfix.export(Function(function), torch.randn(1, 4, 3), tmp_path / "m.onnx", dynamic_axes={"x": {1: "t"}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sizes", [{"shape_range": {"x": ((1, 2, 3), (1, 8, 3))}}, {"test_shape": {"x": (1, 7, 3)}}])
def test_a_branch_outside_the_sizes_that_occur_does_no_harm(sizes, tmp_path):
    module = Function(BAKED["a branch on the size"])
    onnxfix.export(module, torch.randn(1, 4, 3), tmp_path / "m.onnx", dynamic_axes={"x": {1: "t"}}, **sizes)
    x = torch.randn(1, 6, 3)
    assert_close(run(tmp_path / "m.onnx", x), [(x + 1).numpy()])


def test_a_torchscript_module(tmp_path):
    module = torch.jit.script(torch.nn.Linear(3, 2))
    onnxfix.export(module, torch.randn(1, 3), tmp_path / "m.onnx", dynamic_axes={"input": [0]})
    x = torch.randn(5, 3)
    assert_close(run(tmp_path / "m.onnx", x), [module(x).detach().numpy()])


def test_a_size_that_the_module_itself_fixes(tmp_path):
    with pytest.raises(onnxfix.VerificationError, match="'features'"):
        onnxfix.export(
            torch.nn.Linear(3, 2), torch.randn(2, 3), tmp_path / "m.onnx", dynamic_axes={"input": {1: "features"}}
        )


def test_the_arguments_of_torch_onnx_export_with_an_example_of_one_row(tmp_path):
    module = torch.nn.Linear(3, 2)
    axes = {"image": [0], "logits": {0: "batch"}}
    names_given = {"input_names": ["image"], "output_names": ["logits"]}
    graph = onnxfix.export(module, torch.randn(1, 3), tmp_path / "m.onnx", dynamic_axes=axes, **names_given).model.graph
    assert (names(graph.input), names(graph.output)) == (["image"], ["logits"])
    assert dims(graph.input[0]) == ["image_axis_0", 3]
    x = torch.randn(5, 3)
    assert_close(run(tmp_path / "m.onnx", x), [module(x).detach().numpy()])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input_names": ["a", "b", "c"]}, "3 names, but the input tensors are: left, right"),
        ({"input_names": ["a"], "output_names": ["a"]}, "'a' twice"),
        ({"output_names": [1]}, "list of names"),
        ({"dynamic_axes": {"lefty": [0]}}, "Did you mean 'left'"),
        ({"dynamic_axes": {"left": [4]}}, "has 4 axes"),
        ({"dynamic_axes": {"left": "batch"}}, "takes axes"),
        ({"dynamic_axes": [0]}, "takes a dict"),
        ({"dynamic_axes": {"left": {2: "side", 3: "side"}}}, "different names"),
    ],
)
def test_bad_names_and_axes(options, words, tmp_path):
    with pytest.raises(onnxfix.InputError, match=words):
        onnxfix.export(Stereo(), PAIR, tmp_path / "m.onnx", **options)


def test_the_callers_objects_are_left_unchanged(tmp_path):
    class Memory:
        def __init__(self):
            self.frames = [torch.ones(3)]

    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.calls = 0

        def forward(self, x, memory):
            self.calls += 1
            self.total += 1
            memory.frames.append(x.mul_(2))
            return sum(memory.frames) * self.calls

    module, x, memory = Stateful(), torch.ones(3), Memory()
    random_state = torch.get_rng_state()
    model = onnxfix.export(module, (x, memory), tmp_path / "m.onnx").model
    assert (module.calls, module.total.tolist(), x.tolist(), len(memory.frames)) == (0, [0, 0, 0], [1, 1, 1], 1)
    assert torch.equal(random_state, torch.get_rng_state())
    assert names(model.graph.input) == ["x", "memory_frames_0"]
    assert run(model, [1, 2, 3], [10, 10, 10])[0].tolist() == [12, 14, 16]


def test_a_key_value_cache_goes_in_and_out(tmp_path):
    import transformers

    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50)).eval()
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8, 9]])
    with torch.no_grad():
        past = module(tokens[:, :4]).past_key_values
        want = module(tokens).logits.numpy()
    kwargs = {"past_key_values": past, "attention_mask": torch.ones(1, 5, dtype=torch.int64), "use_cache": True}
    axes = {"input_ids": {1: "new"}, "past_key_values": {2: "past"}, "attention_mask": {1: "total"}}
    model = onnxfix.export(module, tokens[:, 4:5], tmp_path / "m.onnx", kwargs=kwargs, dynamic_axes=axes).model
    assert past.get_seq_length() == 4
    assert names(model.graph.input) == [
        "input_ids",
        "attention_mask",
        "past_key_values_0_keys",
        "past_key_values_0_values",
    ]
    assert names(model.graph.output) == ["logits", "present_0_keys", "present_0_values"]
    cache = [torch.zeros(1, 2, 0, 8)] * 2
    for start, end in ((0, 6), (6, 7), (7, 9)):
        logits, *cache = run(model, tokens[:, start:end], torch.ones(1, end), *cache)
        assert_close([logits], [want[:, start:end]])
