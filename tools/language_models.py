"""Makers of full-size language and speech models. Each writes as the model's usual tool does, to the path it is given.

Optimum needs an older transformers than the others do, so OPTIMUM_CLI names its command in another environment.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = (
    "translate English to German: The engine was built on Monday, and gave wrong answers until Friday.",
    "summarize: A model that is right in float32 can overflow in float16.",
)


def published(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


@contextlib.contextmanager
def _checkpoint(repository: str, **settings: Any) -> Iterator[Path]:
    """A published checkpoint with other settings, such as fewer layers."""
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    with tempfile.TemporaryDirectory() as scratch:
        for file in source.iterdir():
            if file.name != "config.json":
                Path(scratch, file.name).symlink_to(file)
        config = json.loads((source / "config.json").read_text())
        Path(scratch, "config.json").write_text(json.dumps(config | settings))
        yield Path(scratch)


def _as_one_file(source: Path, path: Path) -> None:
    import onnx

    onnx.save(onnx.load(source), path)


def by_optimum(repository: str, flags: str, path: Path, file: str = "model.onnx", **settings: Any) -> None:
    with _checkpoint(repository, **settings) as checkpoint:
        command = [os.environ["OPTIMUM_CLI"], "export", "onnx", "--model", checkpoint, *flags.split()]
        subprocess.run([*command, checkpoint / "onnx-export"], check=True)
        _as_one_file(checkpoint / "onnx-export" / file, path)


def by_builder(precision: str, path: Path, **settings: Any) -> None:
    with _checkpoint(SMOLLM, **settings) as checkpoint:
        flags = ["-i", checkpoint, "-o", checkpoint / "built", "-c", checkpoint / "cache", "-p", precision, "-e", "cpu"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], check=True)
        _as_one_file(checkpoint / "built" / "model.onnx", path)


def optimized(source: Path, path: Path, in_float16: bool = False) -> None:
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(str(source), "bert", num_heads=12, hidden_size=384)
    if in_float16:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))


def in_four_bits(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def dynamically_quantized(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path)


def log_mel(path: Path) -> None:
    """Whisper's front end, on five seconds of sound."""
    import torch
    import transformers

    class FrontEnd(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("window", torch.hann_window(400))
            self.register_buffer("filters", torch.tensor(transformers.WhisperFeatureExtractor().mel_filters.T).float())

        def forward(self, audio: Any) -> Any:
            power = torch.stft(audio, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
            bels = (self.filters @ power).clamp(min=1e-10).log10()
            return (torch.maximum(bels, bels.max() - 8) + 4) / 4

    torch.onnx.export(FrontEnd().eval(), (torch.randn(1, 80000),), path, output_names=["features"], external_data=False)


def qwen3(path: Path) -> None:
    """A small decoder with a cache, whose dynamic sizes have the names that the exporter makes up."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 32000}
    config = transformers.Qwen3Config(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    caches = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.Qwen3ForCausalLM(config)

        def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> tuple[Any, ...]:
            cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            logits = self.model(input_ids, attention_mask, position_ids, past_key_values=cache).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    tokens, mask, positions = torch.ones(2, 3).long(), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1)
    free = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        Decoder().eval(),
        (tokens, mask, positions, [torch.randn(2, 2, 5, 64) for _ in caches]),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in caches)],
        output_names=["logits", *(f"present.{name}" for name in caches)],
        dynamic_shapes=(*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(caches)),
        opset_version=23,
        external_data=False,
    )


def t5_encoder(repository: str, path: Path) -> None:
    """Real sentences go in a .npz beside it."""
    import torch
    import transformers

    tokens = dict(transformers.AutoTokenizer.from_pretrained(repository)(SENTENCES, padding=True, return_tensors="pt"))
    np.savez(path.with_suffix(".npz"), **{name: tensor.numpy() for name, tensor in tokens.items()})
    torch.onnx.export(
        transformers.T5EncoderModel.from_pretrained(repository, attn_implementation="eager").eval(),
        (),
        path,
        kwargs=tokens,
        output_names=["hidden"],
        dynamic_shapes={name: {0: "batch", 1: "tokens"} for name in tokens},
        opset_version=18,
        external_data=False,
    )
