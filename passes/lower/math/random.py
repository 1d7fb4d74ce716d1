"""Random numbers."""

from __future__ import annotations

import zlib

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.rules import Builder, Outputs, Stage, applies, lower

# Few enough for a float32, which the attribute is.
_SEEDS = 1 << 20


@lower(
    "RandomNormal RandomNormalLike",
    Case(F32(2, 3), mean=2.0, scale=1e-9, op="RandomNormalLike"),
    stage=Stage.SPELLING,
    ignores="*",
    priority=95,
)
def seeded_draws(g: Builder, seed: float | None) -> Outputs:
    """Give the node a seed of its own."""
    applies(not seed)
    g.warn(f"{g.node.op} got a seed: it draws other numbers at each run, and the same ones again after each loading.")
    return g.kept(seed=float(1 + zlib.crc32(g.node.result.encode()) % _SEEDS))
