"""Repair random graphs for a target and run them in its runtime, to find the faults that take several nodes.

    fuzz.py openvino
    fuzz.py opencv:4.8 --python /envs/opencv-4.8/bin/python --first 5000 --count 200

Each graph that fails after its repair is shrunk, and printed as an example for a restriction. It then exits with 1.
"""

from __future__ import annotations

import argparse
import collections
import functools
import sys
from collections.abc import Callable

from random_graphs import Step, example, steps_of
from run_examples import judge_for, judged_repair

from onnxfix._runtimes.judging import Judgement

SECONDS = 20


def shrunk(steps: list[Step], judged: Callable[[str], Judgement | None]) -> list[Step]:
    for index in reversed(range(len(steps))):
        fewer = steps[:index] + steps[index + 1 :]
        if fewer and (judgement := judged(example(fewer))) and judgement.symptom:
            return shrunk(fewer, judged)
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--python", help="the interpreter that has the runtime")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=8, help="the length of a graph")
    arguments = parser.parse_args()
    right = 0
    refused = 0
    failures: collections.Counter[str] = collections.Counter()
    with judge_for(arguments.target, arguments.python, SECONDS) as judge:
        judged = functools.cache(functools.partial(judged_repair, judge, arguments.target))
        for seed in range(arguments.first, arguments.first + arguments.count):
            steps = steps_of(seed, arguments.steps)
            judgement = judged(example(steps))
            if judgement is None:
                refused += 1
            elif judgement.symptom is None:
                right += 1
            else:
                failures[judgement.symptom.value] += 1
                text = example(shrunk(steps, judged))
                print(f"seed {seed}: {(judged(text) or judgement).said[-200:]}\n  {text}", flush=True)
    print(f"{arguments.target}: {right} right, {refused} refused by onnxfix, failed in the runtime: {dict(failures)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
