"""Ask the runtime about many probes in few runs, and keep its answers so that a run that is cut short can go on."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from onnxfix._diagnosis.measure.probe_models import ProbeModel, side_by_side
from onnxfix._evaluate.evaluator import computed_types
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph.ir import Model
from onnxfix._runtimes.candidate import Candidate, Expectation
from onnxfix._runtimes.judging import Judge
from onnxfix._runtimes.runtime import Symptom
from onnxfix._support.errors import InputError

_LARGEST_GROUP = 48
# Trying in groups costs least where a group holds about this many failures.
_FAILURES_IN_A_GROUP = 0.7


@dataclass(frozen=True)
class ProbeResult:
    """What the runtime did with one probe."""

    # None where the runtime got it right.
    symptom: Symptom | None = None
    said: str = ""
    has_run: bool = False


class NotWorking(InputError):
    """The runtime fails on anything, so its answers say nothing about the probes."""


class Journal:
    """A line of JSON for each answer, under one that names the runtime."""

    def __init__(self, file: TextIO | None = None, results: dict[str, ProbeResult] | None = None) -> None:
        self._file = file
        self._results = results or {}
        self.resumed = len(self._results)

    def get(self, text: str) -> ProbeResult | None:
        return self._results.get(_key(text))

    def add(self, text: str, result: ProbeResult) -> None:
        self._results[_key(text)] = result
        if self._file:
            line = [_key(text), result.symptom and result.symptom.value, result.said, result.has_run]
            print(json.dumps(line), file=self._file, flush=True)


def _key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@contextlib.contextmanager
def journal_at(path: Path, runtime: str) -> Iterator[Journal]:
    """The file stays only if the block is cut short. Answers of another runtime are not taken over."""
    heading = json.dumps({"onnxfix measure": runtime})
    try:
        lines = path.read_text(encoding="ascii", errors="replace").splitlines() if path.exists() else []
        if lines and not lines[0].startswith('{"onnxfix measure"'):
            raise InputError(f"{path} is in the way: measure keeps its progress there. Move it.")
        results = dict(_entries(lines[1:])) if lines[:1] == [heading] else {}
        file = path.open("a" if results else "w", encoding="ascii")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    with file:
        print("" if results else heading, file=file, flush=True)
        try:
            yield Journal(file, results)
        except NotWorking:
            path.unlink(missing_ok=True)
            raise
    path.unlink(missing_ok=True)


def _entries(lines: list[str]) -> Iterator[tuple[str, ProbeResult]]:
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):  # A line that was cut short.
            key, symptom, said, has_run = json.loads(line)
            yield key, ProbeResult(symptom and Symptom(symptom), said, has_run)


class ProbeRunner:
    """Asks a runtime about many probes in few runs."""

    def __init__(self, judge: Judge, journal: Journal, tolerance: Tolerance) -> None:
        self.judge = judge
        self.results: dict[ProbeModel, ProbeResult] = {}
        self._journal = journal
        self._tolerance = tolerance

    def ask(self, label: str, model: Model, feed: dict[str, Any], afresh: bool = False) -> ProbeResult:
        """The answer for a model that is no probe. The label tells it from all others."""
        if (result := self._journal.get(label)) is None or afresh:
            judgement = self.judge.try_model(model, [feed])
            assert judgement, f"the reference refuses {label}"
            result = ProbeResult(judgement.symptom, judgement.said, judgement.has_run)
            self._journal.add(label, result)
        return result

    def settle(self, trials: Sequence[ProbeModel], activity: str) -> None:
        """Find the result of each trial. Those that are alike are tried side by side, in one model."""
        alike: dict[Any, list[ProbeModel]] = {}
        for trial in trials:
            if known := self._journal.get(trial.probe.text):
                self.results[trial] = known
            elif trial not in self.results:
                is_apart = trial.probe.stated or trial.want is None
                kind = trial if is_apart else (trial.probe.opset, self._tolerance_for(trial.model))
                alike.setdefault(kind, []).append(trial)
        left = sum(map(len, alike.values()))
        for pending in alike.values():
            while pending:
                size = self._group_size()
                self.judge.activity = f"{activity}, {left} left ({pending[0].probe.op})"
                self._settle_group(pending[:size], must_fail=False)
                left -= len(pending[:size])
                del pending[:size]

    def _tolerance_for(self, model: Model) -> Tolerance:
        return self._tolerance.after(computed_types(model))

    def _group_size(self) -> int:
        recent = list(self.results.values())[-4 * _LARGEST_GROUP :]
        failure_rate = (sum(1 for result in recent if result.symptom) + 1) / (len(recent) + 12)
        return max(1, min(_LARGEST_GROUP, int(_FAILURES_IN_A_GROUP / failure_rate)))

    def _settle_group(self, group: Sequence[ProbeModel], must_fail: bool) -> bool:
        """Whether all pass. A probe counts as failing only when it has failed by itself."""
        if len(group) == 1 or not must_fail:
            model, feed, want = side_by_side(group)
            judgement = self.judge.judge(Candidate(model, [Expectation(feed, want)], self._tolerance_for(model)))
            # Rounding that one probe needs excused could hide another's fault.
            if len(group) == 1 or not (judgement.symptom or judgement.is_rounding):
                result = ProbeResult(judgement.symptom, judgement.said, judgement.has_run)
                for trial in group:
                    self.results[trial] = result
                    self._journal.add(trial.probe.text, result)
                return judgement.symptom is None
        half = len(group) // 2
        first_passes = self._settle_group(group[:half], must_fail=False)
        return self._settle_group(group[half:], must_fail=first_passes) and first_passes
