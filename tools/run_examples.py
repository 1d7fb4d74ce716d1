"""Run the examples of a family's restrictions in the real runtime, and compare what happens with what they state.

    run_examples.py tvm                                          the installed release
    run_examples.py onnxruntime 1.1=/envs/ort-1.1/bin/python ...  releases, each in its interpreter
    run_examples.py onnxruntime --spans 1.0=... 1.32=...          in which releases each example fails

It exits with 1 if the runtime gets an example right that its restriction says it does not.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import judge as independent
import onnx

from onnxfix import UnsupportedError, apply_passes
from onnxfix._diagnosis.measure.probe_models import stamped
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph.reading import read_model
from onnxfix._pipeline.options import Options
from onnxfix._runtimes.candidate import Candidate, Expectation
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.runtime import connect
from onnxfix._targets import catalogue, examples, families

Row = Mapping[str, Any]
SECONDS = 120
_CANDIDATES: dict[str, Candidate] = {}


def candidate_of(judge: Judge, text: str) -> Candidate:
    """An example that the reference cannot run can still be refused."""
    if text not in _CANDIDATES:
        example = examples.build(text)
        model = read_model(example.model)
        unchecked = Candidate(model, [Expectation(example.inputs, None)], Tolerance())
        _CANDIDATES[text] = judge.with_right_outputs(model, [example.inputs]) or unchecked
    return _CANDIDATES[text]


@contextlib.contextmanager
def judge_for(name: str, python: str | None = None, seconds: int = SECONDS) -> Iterator[Judge]:
    options = Options.parse({"runtime_python": python, "time_limit": seconds})
    with connect(catalogue.resolve(name), options) as runtime:
        yield Judge(runtime, options)


def judged(name: str, texts: list[str], python: str | None = None) -> Iterator[tuple[str, Judgement]]:
    """What the target's runtime does with each example whose opset it takes."""
    target = catalogue.resolve(name)
    with judge_for(name, python) as judge:
        for text in dict.fromkeys(texts):
            candidate = candidate_of(judge, text)
            if candidate.model.opset <= target.max_opset:
                yield text, judge.judge(replace(candidate, model=stamped(candidate.model, target)))


def contradictions(name: str, python: str | None = None, only: str = "") -> Iterator[str]:
    """The restrictions whose example the runtime gets right.

    A runtime that only builds cannot show wrong results, and this machine need not have the processor of a fault.
    Random numbers have no right value to compare with.
    """
    restrictions = [
        each for each in catalogue.resolve(name).restrictions if each.example and re.search(only, each.example)
    ]
    restrictions = [each for each in restrictions if "on processors" not in each.why and "= Random" not in each.example]
    results = dict(judged(name, [each.example for each in restrictions], python))
    for restriction in restrictions:
        result = results.get(restriction.example)
        if result and not (result.symptom or result.is_rounding) and (result.has_run or not restriction.miscomputes):
            yield f"{name} gets this right, though it {restriction.why}: {restriction.example}"


def repair_of(name: str, text: str, is_checked: bool = False) -> onnx.ModelProto | None:
    """None if onnxfix refuses the example, or removes an output. A target that needs static sizes gets the sample's."""
    example = examples.build(text)
    shapes = {port: value.shape for port, value in example.inputs.items() if catalogue.resolve(name).static_sizes}
    try:
        result = apply_passes(example.model, name, fix_shape=shapes or None, no_verify=not is_checked, no_confirm=True)
    except UnsupportedError:
        return None
    return None if result.report["removed_outputs"] else result.model


def judged_repair(judge: Judge, name: str, text: str) -> Judgement | None:
    """What the runtime does with the repaired example, by onnxfix's own comparison, which excuses tipped ties."""
    repaired = repair_of(name, text)
    return None if repaired is None else judge.judge(replace(candidate_of(judge, text), model=read_model(repaired)))


def failed_repairs(name: str, python: str | None = None) -> Iterator[str]:
    """The examples that onnxfix repairs, and that the runtime then still gets wrong, by the independent judge."""
    target = catalogue.resolve(name)
    with judge_for(name, python) as judge:
        for text in (each.example for each in target.restrictions if not each.warns):
            if (repaired := repair_of(name, text)) is None:
                continue
            example = examples.build(text)
            inputs = list(example.inputs.values())
            answer = judge.runtime.run(read_model(repaired), [independent.feed_for(repaired, inputs)])
            failure = answer.said if answer.symptom else None
            if answer.results and (want := independent.isolated(functools.partial(_outputs, example.model, inputs))):
                failure = independent.difference(answer.results[0], want, 100 if target.computes_in else 1)
            # The check is slow, so it is asked only whether it would have let a failure through.
            if failure is not None and repair_of(name, text, is_checked=True):
                yield f"{name} fails on the repair of {text}: {failure}"


def _outputs(model: onnx.ModelProto, inputs: list[Any]) -> list[Any] | None:
    try:
        return independent.run(model, inputs)
    except Exception:
        return None  # Only the runtime's acceptance can be tested then.


def print_spans(family: families.Family, interpreters: Mapping[str, str], only: str) -> None:
    rows = [row for row in family.restrictions if re.search(only, row["example"])]
    marks = collections.defaultdict(dict)
    words = collections.defaultdict(str)
    releases = [release for release in family.releases if release in interpreters] or [""]
    for release in releases:
        texts = [row["example"] for row in rows]
        for text, result in judged(family.target_name(release), texts, interpreters.get(release)):
            marks[text][release] = result.symptom.value if result.symptom else "right"
            words[text] = result.said or words[text]
    for row in rows:
        found = functools.reduce(_with_release, marks[row["example"]].items(), [])
        spans = ", ".join(f"{outcome} {first}-{last}" for outcome, first, last in found)
        print(f"{row['ops'][:30]} {row['why']} [{row.get('releases', 'all')}]: {spans}. {words[row['example']][-150:]}")


def _with_release(spans: list[tuple[str, str, str]], mark: tuple[str, str]) -> list[tuple[str, str, str]]:
    release, outcome = mark
    if spans and spans[-1][0] == outcome:
        return [*spans[:-1], (outcome, spans[-1][1], release)]
    return [*spans, (outcome, release, release)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family")
    parser.add_argument("interpreters", nargs="*", metavar="RELEASE=PYTHON")
    parser.add_argument("--spans", action="store_true")
    parser.add_argument("--only", default="", help="only the examples that match this regular expression")
    arguments = parser.parse_intermixed_args()
    found = families.find(arguments.family)
    if not found:
        parser.error(f"there is no family {arguments.family}")
    family, release = found
    interpreters = dict(argument.split("=", 1) for argument in arguments.interpreters)
    if arguments.spans:
        print_spans(family, interpreters, arguments.only)
        return 0
    lines = []
    for each, python in (interpreters or {release: None}).items():
        lines += contradictions(family.target_name(each), python, arguments.only)
    print(*lines, f"{len(lines)} contradicted", sep="\n")
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(main())
