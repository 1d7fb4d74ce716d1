"""Run many forms of onnxruntime's own operators in a real runtime, and compare that with what its target states.

    contrib_forms.py openvino
    contrib_forms.py opencv:4.14 --python /envs/opencv-4.14/bin/python --only QLinear --all

Each form is tried with static and dynamic sizes, with an unknown width, and in float16. It prints the failures that
the target does not object to, and then exits with 1; with --all, every outcome.
"""

from __future__ import annotations

import argparse
import re
import sys
from dataclasses import replace

from contrib_models import GROUPS, variants
from run_examples import candidate_of, judge_for

from onnxfix._diagnosis.measure.probe_models import stamped
from onnxfix._targets import catalogue
from onnxfix._targets.objections import problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--python", help="the interpreter that has the runtime")
    parser.add_argument("--only", default="", help="only the forms that match this regular expression")
    parser.add_argument("--all", action="store_true", help="also the forms that the target objects to")
    arguments = parser.parse_args()
    target = catalogue.resolve(arguments.target)
    counts = dict.fromkeys(("kept and right", "objected to and wrong", "objected to and right", "kept and wrong"), 0)
    with judge_for(arguments.target, arguments.python) as judge:
        for text in (text for group in GROUPS for text in group() if re.search(arguments.only, text)):
            outcomes = []
            for name, variant in variants(text).items():
                candidate = candidate_of(judge, variant)
                model = stamped(candidate.model, target)
                is_kept = not any(problems(target, model))
                if candidate.examples[0].want is None or not (is_kept or arguments.all):
                    continue
                result = judge.judge(replace(candidate, model=model))
                outcome = f"{'kept' if is_kept else 'objected to'} and {'wrong' if result.symptom else 'right'}"
                counts[outcome] += 1
                if arguments.all or result.symptom:
                    outcomes.append(f"    {name}: {outcome} {' '.join(result.said.split())[-200:]}")
            if outcomes:
                print(text, *outcomes, sep="\n", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 1 if counts["kept and wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
