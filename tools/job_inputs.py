"""Inputs for the real jobs, as their users would give them: padded batches, and a prefill and then a step."""

from __future__ import annotations

import judge
import numpy as np
import onnx

Feed = dict[str, np.ndarray]
_PROMPT = 7
_PADDING = 3
_ENCODER_FRAMES = 1500


def outputs_of(model: onnx.ModelProto, feed: Feed) -> Feed:
    results = judge.run(model, [feed[info.name] for info in judge.real_inputs(model)])
    return dict(zip((info.name for info in model.graph.output), results, strict=True))


def _shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """A dynamic size is 0."""
    return {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in judge.real_inputs(model)}


def _taken_by(model: onnx.ModelProto, feed: Feed) -> Feed:
    return {name: feed[name] for name in _shapes(model)}


def _tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 20000, (batch, length))


def noise(model: onnx.ModelProto) -> list[Feed]:
    rng = np.random.default_rng(7)
    return [{name: rng.standard_normal(shape, np.float32) for name, shape in _shapes(model).items()}]


def pixels(model: onnx.ModelProto) -> list[Feed]:
    rng = np.random.default_rng(7)
    return [{name: rng.random(shape, np.float32) for name, shape in _shapes(model).items()}]


def spectrogram(model: onnx.ModelProto) -> list[Feed]:
    return [{"input_features": np.random.default_rng(7).uniform(-1, 1, (1, 80, 2 * _ENCODER_FRAMES)).astype("f")}]


def sentences(model: onnx.ModelProto) -> list[Feed]:
    """A batch of three, of different lengths."""
    mask = (np.arange(24) < np.array([[24], [17], [5]])).astype(np.int64)
    feed = {"input_ids": _tokens(3, 24) * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return [_taken_by(model, feed)]


def phonemes(model: onnx.ModelProto) -> list[Feed]:
    """With both scales of the noise at 0, the voice is the same in every runtime."""
    ids = np.random.default_rng(7).integers(1, 100, (1, 30))
    return [{"input": ids, "input_lengths": np.array([30]), "scales": np.array([0, 1, 0], np.float32)}]


def empty_cache(model: onnx.ModelProto, batch: int, head_size: int = 64) -> Feed:
    """`head_size` is for a file that leaves it dynamic."""
    caches = {name: shape for name, shape in _shapes(model).items() if name.startswith("past_key_values")}
    return {name: np.zeros((batch, shape[1], 0, shape[3] or head_size), np.float32) for name, shape in caches.items()}


def next_cache(outputs: Feed) -> Feed:
    return {name.replace("present", "past_key_values"): array for name, array in outputs.items() if "present" in name}


def decoder_feed(model: onnx.ModelProto, tokens: np.ndarray, mask: np.ndarray, cache: Feed) -> Feed:
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
    return _taken_by(model, {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, **cache})


def decoding(model: onnx.ModelProto) -> list[Feed]:
    """A prefill of two prompts, of which one is padded, and a step on its cache."""
    mask = np.ones((2, _PROMPT), np.int64)
    # GroupQueryAttention takes its padding at the end, and transformers at the start.
    is_grouped = any(node.op_type == "GroupQueryAttention" for node in model.graph.node)
    mask[1, slice(-_PADDING, None) if is_grouped else slice(_PADDING)] = 0
    prefill = decoder_feed(model, _tokens(2, _PROMPT), mask, empty_cache(model, 2))
    longer = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return [prefill, decoder_feed(model, _tokens(2, 1), longer, next_cache(outputs_of(model, prefill)))]


def merged_decoding(model: onnx.ModelProto) -> list[Feed]:
    """Whisper's first call and a later one, which take the two branches."""
    hidden = np.random.default_rng(7).standard_normal((2, _ENCODER_FRAMES, 384), np.float32)

    def feed(start: int, length: int, cache: Feed) -> Feed:
        call = {"use_cache_branch": np.array([start > 0]), "cache_position": np.arange(start, start + length)}
        return _taken_by(model, {"input_ids": _tokens(2, length), "encoder_hidden_states": hidden, **call, **cache})

    first = feed(0, 4, empty_cache(model, 2))
    return [first, feed(4, 1, next_cache(outputs_of(model, first)))]
