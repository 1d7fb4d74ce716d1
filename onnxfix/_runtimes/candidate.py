"""A model for a runtime to try, with the answers that it should give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph.ir import Model


@dataclass(frozen=True)
class Expectation:
    """The inputs of one run, and the outputs that it should give."""

    # By the model's own names, in its own types.
    feed: Mapping[str, Any]
    # In the order of the model's outputs; None where the right outputs are not known.
    want: Sequence[Any] | None


@dataclass(frozen=True)
class Candidate:
    """A model for a runtime to try, with the answers that it should give."""

    model: Model
    examples: Sequence[Expectation]
    tolerance: Tolerance
