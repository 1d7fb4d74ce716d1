"""Ask the runtime about many probes in few runs, and keep its answers so that a run that is cut short can go on."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from onnxfix._diagnosis.measure.probe_models import ProbeModel, shares, side_by_side
from onnxfix._evaluate.evaluator import computed_types
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph.ir import Model, Node
from onnxfix._runtimes.candidate import Candidate, Expectation
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.placed import Placed
from onnxfix._runtimes.runtime import Answer, Symptom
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
    # Whether it left the probe's node to the CPU. None where it does not tell.
    falls_back: bool | None = None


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
            line = [_key(text), result.symptom and result.symptom.value, result.said, result.has_run, result.falls_back]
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
            key, symptom, *others = json.loads(line)
            yield key, ProbeResult(symptom and Symptom(symptom), *others)


class ProbeRunner:
    """Asks a runtime about many probes in few runs."""

    def __init__(self, judge: Judge, journal: Journal, tolerance: Tolerance, only_builds: bool = False) -> None:
        self.judge = judge
        self._only_builds = only_builds
        self.results: dict[ProbeModel, ProbeResult] = {}
        self._journal = journal
        self._tolerance = tolerance

    def ask(self, label: str, model: Model, feed: dict[str, Any], afresh: bool = False) -> ProbeResult:
        """The answer for a model that is no probe. The label tells it from all others."""
        if (result := self._journal.get(label)) is None or afresh:
            candidate = self.judge.with_right_outputs(model, [feed])
            assert candidate, f"the reference refuses {label}"
            answer = self._run(model, feed)
            result = _result(self.judge.weigh(candidate, answer), answer.placement, model.graph.nodes)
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

    def _run(self, model: Model, feed: dict[str, Any]) -> Answer:
        return self.judge.run(model, [] if self._only_builds else [feed])

    def _group_size(self) -> int:
        """Wrong outputs name their probe, so only the other failures make a large group costly."""
        recent = list(self.results.values())[-4 * _LARGEST_GROUP :]
        failures = sum(1 for result in recent if result.symptom not in (None, Symptom.WRONG))
        return max(1, min(_LARGEST_GROUP, int(_FAILURES_IN_A_GROUP * (len(recent) + 12) / (failures + 1))))

    def _settle_group(self, group: Sequence[ProbeModel], must_fail: bool) -> bool:
        """Whether the group needed no splitting. A probe counts as failing only when it has failed by itself."""
        if len(group) == 1 or not must_fail:
            model, feed = side_by_side(group)
            answer = self._run(model, feed)
            # A node of the runtime's own making could come from any probe.
            is_clear = not answer.symptom and not (answer.placement and answer.placement.unmatched)
            if len(group) == 1 or is_clear:
                for trial, nodes, share in shares(group, model, answer):
                    self._settle_one(trial, nodes, share, is_alone=len(group) == 1)
                return is_clear
        half = len(group) // 2
        first_passes = self._settle_group(group[:half], must_fail=False)
        return self._settle_group(group[half:], must_fail=first_passes) and first_passes

    def _settle_one(self, trial: ProbeModel, nodes: Sequence[Node], answer: Answer, is_alone: bool) -> None:
        candidate = Candidate(trial.model, [Expectation(trial.feed, trial.want)], self._tolerance_for(trial.model))
        judgement = self.judge.weigh(candidate, answer)
        if judgement.symptom and not is_alone:
            self._settle_group([trial], must_fail=False)
            return
        self.results[trial] = _result(judgement, answer.placement, nodes)
        self._journal.add(trial.probe.text, self.results[trial])


def _result(judgement: Judgement, placed: Placed | None, nodes: Sequence[Node]) -> ProbeResult:
    """`nodes` are those whose place is asked about."""
    if judgement.symptom or not placed:
        return ProbeResult(judgement.symptom, judgement.said, judgement.has_run)
    return ProbeResult(None, "", judgement.has_run, bool(placed.unmatched or placed.on_cpu.keys() & nodes))
