"""Change each rule in small ways, and count how many of the changes that matter the product's check rejects.

    python tools/mutants.py [RULE ...] [--sample N] [--seed N] [--jobs N]

A mutant is tried on its rule's cases in a random order, with fixed and with symbolic sizes. On the first case for which
the oracle finds a wrong result, the product's check gets one try. Results are kept in a file, so an interrupted run
goes on where it stopped. Exits 1 if the check rejects less than 98%.
"""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import hashlib
import inspect
import json
import multiprocessing
import multiprocessing.connection
import random
import resource
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mutants_edits import Mutant, mutants_of, with_helpers
from mutants_oracle import Oracle
from rule_trials import Example, Rewritten, all_rules, examples_of, is_named

from onnxfix._evaluate.verdict import State
from onnxfix._graph.writing import write_model
from onnxfix._support.errors import VerificationError

ROOT = Path(__file__).parent.parent
NEEDED_SHARE = 0.98
# A mutant may loop for ever, or ask for all the memory.
_REWRITE_SECONDS = 3
_ADDRESS_SPACE = 4 << 30


class Fate(enum.StrEnum):
    NO_MODEL = "decline or raise wherever they differ"
    SAME_MODEL = "write the same model for every case"
    SAME_BEHAVIOUR = "write another model that the oracle finds right"
    REJECTED = "change behaviour, and the check rejects them"
    SURVIVED = "change behaviour, and the check lets them through"


@dataclass(eq=False)
class Subject:
    """An example, with what its rule makes of it as it stands."""

    example: Example

    @functools.cached_property
    def unmutated(self) -> Rewritten | None:
        return self.example.rewritten()

    @functools.cached_property
    def written(self) -> bytes:
        return write_model(self.unmutated.model).SerializeToString()

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.example.proto, write_model(self.unmutated.model), self.example.case)

    @functools.cached_property
    def is_fair(self) -> bool:
        """If the check rejected the rule as it stands, rejecting a mutant would show nothing."""
        return self.example.verdict(self.unmutated).state is not State.FAILED


def _out_of_time(*_: object) -> None:
    raise TimeoutError


def _rewritten_by(mutant: Mutant, subject: Subject) -> tuple[Rewritten, bytes] | None:
    signal.signal(signal.SIGVTALRM, _out_of_time)
    signal.setitimer(signal.ITIMER_VIRTUAL, _REWRITE_SECONDS)
    try:
        with mutant.applied(), warnings.catch_warnings(action="ignore"):
            rewritten = subject.example.rewritten()
        return rewritten and (rewritten, write_model(rewritten.model).SerializeToString())
    except Exception:  # The product reports this as a bug, and writes no file.
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def fate_of(mutant: Mutant, subjects: Sequence[Subject]) -> tuple[Fate, str]:
    fates = {Fate.SAME_MODEL}
    for subject in random.Random(f"{mutant.position} {mutant.after}").sample(subjects, len(subjects)):
        if subject.unmutated is None:
            continue
        made = _rewritten_by(mutant, subject)
        if made is None:
            fates.add(Fate.NO_MODEL)
            continue
        rewritten, written = made
        if written == subject.written:
            continue
        witness = subject.oracle.witness(write_model(rewritten.model), rewritten.conditions)
        if witness is None or not subject.is_fair:
            fates.add(Fate.SAME_BEHAVIOUR)
            continue
        try:
            is_rejected = subject.example.verdict(rewritten).state is State.FAILED
        except VerificationError:
            is_rejected = True
        return Fate.REJECTED if is_rejected else Fate.SURVIVED, f"{subject.example}: {witness}"
    return next(fate for fate in (Fate.SAME_BEHAVIOUR, Fate.NO_MODEL, Fate.SAME_MODEL) if fate in fates), ""


@functools.cache
def _fingerprint(*paths: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _key(mutant: Mutant) -> str:
    """A stored result holds until the rule's file, the check or these tools change."""
    judges = sorted([*(ROOT / "onnxfix" / "_check").glob("*.py"), *(ROOT / "tools").glob("mutants*.py")])
    sources = _fingerprint(*judges)[:12] + _fingerprint(Path(inspect.getfile(mutant.function)))[:12]
    return f"{sources} {mutant.function.__name__} {mutant.position} {mutant.after}"


class Campaign:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._store: Path = arguments.store
        self._subjects = collections.defaultdict(list)
        for rule in all_rules():
            if is_named(rule, arguments.rules):
                subjects = [Subject(example) for example in examples_of(rule)]
                for function in with_helpers(rule.function):
                    self._subjects[function] += subjects
        self.every = [mutant for function in self._subjects for mutant in mutants_of(function)]
        count = min(arguments.sample or len(self.every), len(self.every))
        drawn = set(random.Random(arguments.seed).sample(self.every, count))
        self.chosen = [mutant for mutant in self.every if mutant in drawn]

    def stored(self) -> dict[str, tuple[Fate, str]]:
        lines = self._store.read_text().splitlines() if self._store.exists() else []
        return {key: (Fate[fate], note) for key, fate, note in map(json.loads, lines)}

    def run(self, jobs: int) -> None:
        """Each module has a process of its own, which prepares its cases once and takes their memory with it."""
        self._store.parent.mkdir(parents=True, exist_ok=True)
        stored = self.stored()
        by_module = collections.defaultdict(list)
        for mutant in self.chosen:
            if _key(mutant) not in stored:
                by_module[mutant.function.__module__].append(mutant)
        running = []
        for module, mutants in by_module.items():
            if len(running) >= jobs:
                multiprocessing.connection.wait([process.sentinel for process in running])
                running = [process for process in running if process.is_alive()]
            print(f"{module}: {len(mutants)} mutants", file=sys.stderr, flush=True)
            running.append(multiprocessing.get_context("fork").Process(target=self._work, args=(mutants,)))
            running[-1].start()
        for process in running:
            process.join()

    def _work(self, mutants: Sequence[Mutant]) -> None:
        resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
        for mutant in mutants:
            fate, note = fate_of(mutant, self._subjects[mutant.function])
            with self._store.open("a") as store:
                store.write(json.dumps([_key(mutant), fate.name, note]) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rules", nargs="*", help="the names of rules, or of their functions or modules; by default all")
    parser.add_argument("--sample", type=int, help="try only so many mutants, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="for --sample")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--store", type=Path, default=ROOT / ".cache" / "mutants.jsonl", help="where results are kept")
    arguments = parser.parse_args()
    campaign = Campaign(arguments)
    if not campaign.chosen:
        parser.error("no rule with a case has that name")
    campaign.run(arguments.jobs)
    stored = campaign.stored()
    results = {mutant: stored[_key(mutant)] for mutant in campaign.chosen if _key(mutant) in stored}
    for mutant, (fate, note) in results.items():
        if fate is Fate.SURVIVED:
            print(f"survived: {mutant}\n    {note}")
    counts = collections.Counter(fate for fate, _ in results.values())
    print(f"Tried {len(results)} of {len(campaign.every)} mutants:")
    for fate in Fate:
        print(f"{counts[fate]:6} {fate}")
    changed = counts[Fate.REJECTED] + counts[Fate.SURVIVED]
    share = counts[Fate.REJECTED] / changed if changed else 0
    print(f"The check rejects {counts[Fate.REJECTED]} of {changed} ({share:.1%}).")
    if unfinished := len(campaign.chosen) - len(results):
        print(f"{unfinished} mutants have no result, since their process ended early.")
    return int(share < NEEDED_SHARE or unfinished > 0)


if __name__ == "__main__":
    sys.exit(main())
