"""Repair random graphs for a target and run them in its runtime, to find the faults that take several nodes.

    fuzz.py openvino
    fuzz.py tensorrt:rtx --blocks
    fuzz.py opencv:4.8 --python /envs/opencv-4.8/bin/python --blocks quantized --first 5000 --count 200

Each graph that fails after its repair is shrunk, and printed as an example for a restriction. So is each that onnxfix
refuses although the runtime gets it right unchanged. It then exits with 1.
"""

from __future__ import annotations

import argparse
import collections
import functools
import sys
from collections.abc import Callable

import building_blocks
import refusals
from random_graphs import Step, example, steps_of
from run_examples import candidate_of, judge_for, judged_repair

from onnxfix._runtimes.judging import Judge

SECONDS = 20
RIGHT = "right"
REFUSED = "refused by onnxfix"


def fails_unchanged(judge: Judge, text: str) -> bool:
    candidate = candidate_of(judge, text)
    feed = candidate.examples[0].feed
    further = [dict(zip(feed, inputs, strict=True)) for inputs in refusals.further_inputs(list(feed.values()))]
    judgement = judge.try_model(candidate.model, [feed, *further])
    # A runtime that only builds shows nothing about its outputs.
    return not (judgement and judgement.has_run) or bool(judgement.symptom) or judgement.is_rounding


def outcome_of(judge: Judge, target: str, text: str) -> tuple[str, str]:
    """A few words for the count, and the runtime's own."""
    judgement = judged_repair(judge, target, text)
    if judgement is None:
        return REFUSED if fails_unchanged(judge, text) else "refused needlessly", ""
    return (f"failed ({judgement.symptom.value})", judgement.said) if judgement.symptom else (RIGHT, "")


def shrunk(steps: list[Step], outcome: Callable[[list[Step]], tuple[str, str]]) -> list[Step]:
    for index in reversed(range(len(steps))):
        fewer = steps[:index] + steps[index + 1 :]
        if fewer and outcome(fewer)[0] == outcome(steps)[0]:
            return shrunk(fewer, outcome)
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--python", help="the interpreter that has the runtime")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--steps", type=int, help="the length of a graph: 8, or 3 with --blocks")
    parser.add_argument("--blocks", nargs="?", const="", help="real models' blocks, or those with this in their names")
    arguments = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    with judge_for(arguments.target, arguments.python, SECONDS) as judge:
        judged = functools.cache(functools.partial(outcome_of, judge, arguments.target))
        for seed in range(arguments.first, arguments.first + arguments.count):
            if arguments.blocks is None:
                steps, dynamic = steps_of(seed, arguments.steps or 8), ()
            else:
                steps, dynamic = building_blocks.graph_of(seed, arguments.steps or 3, arguments.blocks)
            outcome, _ = judged(example(steps, dynamic))
            counts[outcome] += 1
            if outcome not in (RIGHT, REFUSED):
                text = example(shrunk(steps, lambda fewer, axes=dynamic: judged(example(fewer, axes))), dynamic)
                print(f"seed {seed}: {outcome} {judged(text)[1][-200:]}\n  {text}", flush=True)
    print(f"{arguments.target}: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}")
    return int(bool(counts.keys() - {RIGHT, REFUSED}))


if __name__ == "__main__":
    sys.exit(main())
