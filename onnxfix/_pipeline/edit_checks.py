"""Check an edited model against the one before the edit, in the way that the edit's relation calls for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check.checker import Checker
from onnxfix._evaluate.compare import verify
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import computed_types, has_plugins
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._evaluate.verdict import PASSED, UNCHECKED, Verdict, unchecked
from onnxfix._graph import dtypes
from onnxfix._graph.extract import front_of, with_outputs
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Model
from onnxfix._inputs.specification import InputSpec
from onnxfix._support.errors import InputError, VerificationError

Values = Mapping[str, Any]

WAYS_TO_CHECK = "Pass real inputs with --input-data FILE.npz, or skip the check with --no-verify."


def require_evidence(verdict: Verdict, subject: str, model: Model) -> None:
    """Only a plugin, which nothing here can run, may leave a change of this model unchecked."""
    if verdict.state is UNCHECKED and not has_plugins(model):
        raise VerificationError(f"{subject} cannot be checked: {verdict.reason}. {WAYS_TO_CHECK}")


@dataclass(frozen=True)
class Reference:
    """Tensors of a model, its inputs among them, for each of a few samples."""

    samples: Sequence[Values] = ()
    evaluator: str = ""
    # Why there are none, if there are none.
    obstacle: str = ""


def reference(model: Model, names: Sequence[str], given: InputSpec, seconds: float | None) -> Reference:
    wanted = list(dict.fromkeys(names))
    try:
        baseline = Checker(with_outputs(model, wanted), given, seconds).baseline
    except (InputError, VerificationError) as error:
        return Reference(obstacle=str(error).rstrip("."))
    if baseline.obstacle:
        return Reference(obstacle=baseline.obstacle)
    samples = [{**sample.feed, **dict(zip(wanted, sample.results, strict=True))} for sample in baseline.samples]
    return Reference(samples, baseline.evaluator)


def measure(model: Model, names: Sequence[str], given: InputSpec, seconds: float | None) -> dict[str, Fact]:
    """Types and ranks. A run cannot tell which sizes would be the same for other inputs."""
    found = {}
    for values in reference(front_of(model, names), names, given, seconds).samples[:1]:
        for name in names:
            if isinstance(value := values[name], np.ndarray):
                found[name] = Fact(dtypes.from_numpy(value.dtype), (None,) * value.ndim)
    return found


def check_against(model: Model, known: Reference, tolerance: Tolerance, seconds: float | None) -> Verdict:
    """Feed a model its inputs from the reference, which has the right outputs too."""
    if known.obstacle:
        return unchecked(known.obstacle)
    return guarded(lambda: _compare(model, known, tolerance, seconds), "an edit")


def _compare(model: Model, known: Reference, tolerance: Tolerance, seconds: float | None) -> Verdict:
    runs = [(values, values) for values in known.samples]
    verdict = verify(model, runs, tolerance.after(computed_types(model)), seconds, checks_declared_shapes=True)
    return replace(verdict, evaluators=verdict.evaluators | {known.evaluator}) if verdict.state is PASSED else verdict
