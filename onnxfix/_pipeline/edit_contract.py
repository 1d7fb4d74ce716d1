"""The contract between the engine and an edit: a change that the user asks for, such as a cut.

An edit says how a sample of its result relates to the model before it, and the engine checks it accordingly. What
comes out of the last edit is the original that the passes are checked against.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Model
from onnxfix._pipeline.options import Options
from onnxfix._support.errors import UnsupportedError
from onnxfix._targets.objections import Problem


@dataclass(frozen=True)
class Narrower:
    """The relation of an edit that keeps the nodes, and takes fewer inputs."""


@dataclass(frozen=True)
class Specialized:
    """The relation of an edit that computes what the model before did with these values for some inputs."""

    values: Mapping[str, Array]


@dataclass(frozen=True)
class Excerpt:
    """The relation of an edit whose inputs and outputs are tensors of the model before."""

    # If it was asked for: from the excerpt's inputs and outputs to the outputs of the model before.
    rest: Model | None = None


@dataclass(frozen=True)
class BatchAxis:
    """Where the samples lie in a tensor: one after another along the axis, and all of them `repeats` times."""

    axis: int
    repeats: int = 1
    # True for an output that had no such axis before.
    is_added: bool = False


@dataclass(frozen=True)
class Batched:
    """The relation of an edit that takes any number of samples, where the model before took `size`."""

    size: int
    # The inputs and outputs that hold samples. The others are shared by all.
    axes: Mapping[str, BatchAxis]
    # The results of the main graph's nodes that hold samples, in their order.
    inner: Mapping[str, BatchAxis] = field(default_factory=dict)


@dataclass(frozen=True)
class Edited:
    """What an edit did."""

    model: Model
    summary: str
    relation: Narrower | Specialized | Excerpt | Batched
    warnings: tuple[str, ...] = ()
    # Inputs and outputs that the user asked for by name.
    pinned: frozenset[str] = frozenset()


class EditBlocked(UnsupportedError):
    """A node stands in the way of an edit, so a cut before it may help."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(f"{problem.operator} {problem.place!r}: {problem.why}.")
        self.problem = problem


@dataclass(frozen=True)
class EditContext:
    """What an edit may know besides its model."""

    options: Options
    # Runs a model to find the type and rank of these tensors. Leaves out those that it cannot compute.
    measure: Callable[[Model, Sequence[str]], Mapping[str, Fact]]


@dataclass(frozen=True)
class Edit:
    """A change that the user asks for, such as a cut or a fixed size."""

    name: str
    # Returns None if the options do not ask for it.
    run: Callable[[Model, EditContext], Edited | None]
    # Whether, if it cannot be made, it is tried once more after the other edits.
    may_wait: bool = False
