"""Failures that are no fault of the model: those of the runtime's surroundings, and those that come and go."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from onnxfix._runtimes.runtime import Symptom
from onnxfix._support.errors import InputError

if TYPE_CHECKING:
    from onnxfix._runtimes.judging import Judgement

# How systems and drivers word a full disk, a busy device and a lost connection.
_OF_THE_SURROUNDINGS = re.compile(
    r"no space left on device|not enough space on the disk|disk (quota exceeded|is full)|file too large|SIGXFSZ"
    r"|(device|resource|gpu|npu)(\(s\)|s)? (is |are |is/are )?busy|too many open files"
    r"|cuda[\w (:]{0,30}out.of.memory|cudaErrorMemoryAllocation"
    r"|connection (refused|reset|timed out|closed by)|no route to host|network is unreachable",
    re.IGNORECASE,
)
# In a runtime that is not the same from run to run, a model is right only after this many right runs in a row.
STEADY_RUNS = 8


class Inconclusive(InputError):
    """The runtime fails for a reason other than the model."""

    def __init__(self, runtime: str, how: str, said: str) -> None:
        super().__init__(
            f"Nothing can be confirmed, since {runtime} {how}: {said.rstrip('.')}. That says nothing about the model. "
            "No model was written; try again."
        )


class Unsteady(Exception):
    """The runtime has got one model both right and wrong."""

    def __init__(self, failure: Judgement) -> None:
        self.failure = failure


def is_of_the_surroundings(said: str) -> bool:
    return _OF_THE_SURROUNDINGS.search(said) is not None


def settled(runtime: str, judge_once: Callable[[], Judgement]) -> Judgement:
    """The judgement of several runs. A crash or wrong numbers may come and go with the model, but a refusal may not."""
    failures: list[Judgement] = []
    right_runs = 0
    while right_runs < STEADY_RUNS:
        judgement = judge_once()
        if judgement.symptom:
            failures.append(judgement)
        else:
            right_runs += 1
        is_refused = any(each.symptom is Symptom.REFUSED for each in failures)
        if is_refused and right_runs:
            break
        if len(failures) == (3 if is_refused else 2):
            return judgement
    if failures:
        raise Inconclusive(runtime, "fails now and then on a model that it otherwise gets right", failures[0].said)
    return judgement
