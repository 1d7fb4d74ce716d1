"""A checked repair beside other tools' runs: median wall time, peak memory, and the latency of the result."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from measuring import CACHE, Run, hardware, measure, print_head, print_row, program

RUNS = 3
UNCHECKED = ("onnxslim", "polygraphy")


def commands(source: Path, out: Path) -> dict[str, list[object]]:
    # onnxsim refuses to check a model with dynamic sizes unless it is given some.
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    sizes = ["--test-input-shape", *(f"{name}:2,7" for name in inputs)] if "MiniLM" in str(source) else []
    return {
        "onnxfix": [program("onnxfix"), source, out, "--target", "tensorrt", "--no-confirm"],
        "onnxsim": [program("onnxsim"), source, out, 1, *sizes],
        "onnxslim": [program("onnxslim"), source, out],
        "polygraphy": [program("polygraphy"), "surgeon", "sanitize", source, "--fold-constants", "-o", out],
    }


def medians(source: Path, folder: Path) -> dict[str, tuple[float, float]]:
    """The tools take turns, so that a slow spell of the machine hits them all. The first round only warms up."""
    runs: dict[str, list[Run]] = {}
    for _ in range(RUNS + 1):
        for tool in commands(source, folder):
            (out := folder / f"{tool}.onnx").unlink(missing_ok=True)
            runs.setdefault(tool, []).append(run := measure(commands(source, out)[tool]))
            if run.code:
                raise SystemExit(f"{tool} failed on {source}:\n{run.said[-2000:]}")
    return {
        tool: (statistics.median(run.seconds for run in done[1:]), statistics.median(run.peak_mb for run in done[1:]))
        for tool, done in runs.items()
    }


def latencies(*paths: Path) -> list[float]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    seconds: list[list[float]] = [[] for _ in sessions]
    for _ in range(40):
        for session, times in zip(sessions, seconds, strict=True):
            feed = {
                port.name: np.ones((1, 128), np.int64) if "int64" in port.type else np.ones(port.shape, np.float32)
                for port in session.get_inputs()
            }
            start = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in seconds]


def main() -> None:
    models = {name: CACHE / f"{name}.onnx" for name in ("resnet50", "vit_b_16")}
    models["all-MiniLM-L6-v2"] = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(tempfile.mkdtemp(dir=scratch)) for name in models}
        print_head(
            "Model (seconds, peak MB)", "onnxfix, checked", "onnxsim, checked", *(f"{t}, no check" for t in UNCHECKED)
        )
        ratios = {}
        for name, source in models.items():
            found = medians(source, folders[name])
            print_row(
                f"{name}, {source.stat().st_size / 1e6:.0f} MB", *(f"{s:.2f}, {mb:.0f}" for s, mb in found.values())
            )
            (ours, memory), fastest = found["onnxfix"], min(found[tool][0] for tool in UNCHECKED)
            ratios[name] = ours / found["onnxsim"][0], ours / fastest, memory / found["onnxsim"][1]
        ratios["Geometric mean"] = tuple(map(statistics.geometric_mean, zip(*ratios.values(), strict=True)))
        print_head("Ratio", "Time to onnxsim's", "Time to the fastest unchecked tool's", "Memory to onnxsim's")
        for name, row in ratios.items():
            print_row(name, *(f"{ratio:.2f}" for ratio in row))
        print_head("Latency in onnxruntime", "Before, ms", "After, ms", "Ratio")
        for name, source in models.items():
            before, after = latencies(source, folders[name] / "onnxfix.onnx")
            print_row(name, f"{before:.1f}", f"{after:.1f}", f"{after / before:.2f}")


if __name__ == "__main__":
    main()
