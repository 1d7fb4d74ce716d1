"""What rewrites cost: the time of each part in onnxruntime, on one thread, before and after its repair.

    python tools/rewrite_costs.py [WORD...]

Words select parts by name. The exit code is 1 if a part takes longer than it is allowed to.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

ROUNDS = 40
RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Part:
    name: str
    target: str
    # The most that the repaired part may take, as a multiple of the original's time.
    allowed: float
    graph: str
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    opset: int = 20

    def model(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {self.opset}]> part {self.graph}')
        for name, shape in self.weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(noise(shape), name))
        return onnx.shape_inference.infer_shapes(model)


PARTS = (
    Part(
        "GridSample, 32x128x128",
        "jetpack:4.6",
        3,
        "(float[1,32,128,128] x, float[1,128,128,2] grid) => (y) { y = GridSample(x, grid) }",
    ),
    Part(
        "GridSample of RT-DETR, 8 maps of 32x16x16, 1,200 points",
        "jetpack:4.6",
        3,
        "(float[8,32,16,16] x, float[8,300,4,2] grid) => (y) { y = GridSample(x, grid) }",
    ),
    Part(
        "GridSample of RT-DETR, 8 maps of 32x80x80, 1,200 points",
        "jetpack:4.6",
        3,
        "(float[8,32,80,80] x, float[8,300,4,2] grid) => (y) { y = GridSample(x, grid) }",
    ),
    Part(
        "GridSample of an image, 3x256x256",
        "jetpack:4.6",
        3,
        "(float[1,3,256,256] x, float[1,256,256,2] grid) => (y) { y = GridSample(x, grid) }",
    ),
    Part(
        "DeformConv, 32x48x48",
        "jetpack:5.1",
        3,
        """(float[1,32,48,48] x, float[1,18,48,48] offset, float[1,9,48,48] mask) => (y) {
            y = DeformConv<pads = [1,1,1,1]>(x, w, offset, b, mask) }""",
        {"w": (32, 32, 3, 3), "b": (32,)},
    ),
    Part(
        "LayerNormalization and Gelu, 197x768",
        "jetpack:4.6",
        1.2,
        "(float[1,197,768] x) => (y) { n = LayerNormalization(x, w, b)  y = Gelu(n) }",
        {"w": (768,), "b": (768,)},
    ),
    Part(
        "Gelu with Tanh and a bias, 197x768",
        "jetpack:4.6",
        1.2,
        '(float[1,197,768] x) => (y) { g = Gelu<approximate = "tanh">(x)  y = Add(g, b) }',
        {"b": (768,)},
    ),
    Part(
        "Reflect Pad and Conv, 64x96x96",
        "tensorrt",
        1.2,
        """(float[1,64,96,96] x) => (y) <int64[8] pads = {0,0,1,1,0,0,1,1}> {
            p = Pad<mode = "reflect">(x, pads)  y = Conv(p, w) }""",
        {"w": (64, 64, 3, 3)},
    ),
    Part(
        "MatMul and bias, 4x1024x64",
        "opencv:4.6",
        1.2,
        "(float[4,1024,64] x) => (y) { p = MatMul(x, w)  y = Add(p, b) }",
        {"w": (64, 256), "b": (256,)},
    ),
)


def noise(shape: tuple[int, ...]) -> np.ndarray:
    """With this spread, a twentieth of a grid's coordinates lie outside the image."""
    return RNG.normal(0, 0.5, shape).astype(np.float32)


def least_seconds(paths: list[Path]) -> list[float]:
    """CPU time, with onnxruntime's default optimizations. The models take turns, so noise meets both alike."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in paths]
    feed = {port.name: noise(port.shape) for port in sessions[0].get_inputs()}

    def seconds(session: onnxruntime.InferenceSession) -> float:
        start = time.process_time()
        session.run(None, feed)
        return time.process_time() - start

    return np.min([[seconds(session) for session in sessions] for _ in range(ROUNDS)], axis=0).tolist()


def measured(part: Part, folder: Path) -> bool:
    """Prints the part's row. False if the part is too slow."""
    paths = [folder / "in.onnx", folder / "out.onnx"]
    onnx.save(part.model(), paths[0])
    command = [sys.executable, "-m", "onnxfix", *paths, "--target", part.target, "--no-confirm", "--no-config"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    nodes = " to ".join(str(len(onnx.load(path).graph.node)) for path in paths)
    sizes = " to ".join(f"{path.stat().st_size / 1e3:.1f}" for path in paths)
    before, after = least_seconds(paths)
    times = f"{1e3 * before:.2f} to {1e3 * after:.2f} | {after / before:.2f} | {part.allowed:g}"
    print(f"| {part.name} | `{part.target}` | {nodes} | {sizes} | {times} |", flush=True)
    return after <= part.allowed * before


def main(words: list[str]) -> int:
    print("| Part | Target | Nodes | kB | ms | Ratio | Allowed |\n|---|---|---|---|---|---|---|")
    chosen = [part for part in PARTS if not words or any(word.lower() in part.name.lower() for word in words)]
    with tempfile.TemporaryDirectory() as folder:
        in_time = [measured(part, Path(folder)) for part in chosen]
    return 0 if all(in_time) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
