"""The report's `cost`: the size, the nodes, the multiply-adds and the time of the model, before and after."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxfix._check.checker import Checker
from onnxfix._evaluate.verdict import Verdict
from onnxfix._graph.ir import Model
from onnxfix._graph.work import Meter
from onnxfix._graph.writing import write_skeleton
from onnxfix._pipeline.interface import SampleMap

_Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Stored:
    """A model, and the size of the files that it was loaded from, if there are any."""

    model: Model
    file_bytes: int = 0

    @staticmethod
    def loaded(model: Model, path: Path | str | None, saved_from: Model | None = None) -> Stored:
        """`saved_from` is the same model before it was saved, whose shapes have been inferred already."""
        return Stored(saved_from or model, sum(map(os.path.getsize, (path, *model.data_files))) if path else 0)

    @property
    def bytes(self) -> int:
        if self.file_bytes:
            return self.file_bytes
        skeleton, weights = write_skeleton(self.model)
        return skeleton.ByteSize() + sum(tensor.nbytes for tensor in weights.values())


def describe_cost(
    before: Stored, after: Stored, names: SampleMap, checker: Checker | None, whole: Verdict
) -> dict[str, Any]:
    """At the sizes of the check's largest sample. `whole` is that check's verdict, which has the result's times."""
    shapes: _Shapes = {}
    seconds: Sequence[float | None] = (None, None)
    if checker and (samples := checker.baseline.samples):
        arrays = [{k: v for k, v in sample.feed.items() if isinstance(v, np.ndarray)} for sample in samples]
        largest = int(np.argmax([sum(array.size for array in feed.values()) for feed in arrays]))
        shapes = {name: array.shape for name, array in arrays[largest].items()}
        if checker.baseline.seconds and whole.seconds:
            seconds = (checker.baseline.seconds[largest], whole.seconds[largest])
    renamed = {names.name(name): list(shape) for name, shape in shapes.items()}
    return {
        "before": _figures(before, shapes, seconds[0]),
        "after": _figures(after, renamed, seconds[1]),
        "shapes": renamed,
    }


def _figures(stored: Stored, shapes: _Shapes, seconds: float | None) -> dict[str, Any]:
    graph = stored.model.graph
    return {
        "bytes": stored.bytes,
        "nodes": sum(1 for _ in graph.all_nodes()),
        "multiply_adds": Meter.at(stored.model, shapes).multiply_adds(graph.nodes),
        "seconds": seconds and round(seconds, 6),
    }
