"""What a command leaves undone, so that it starts quickly."""

import re
import subprocess
import sys

import pytest
from helpers import EXPORTS

from onnxfix._explain.knowledge import known_errors
from onnxfix._explain.log import Log
from onnxfix._explain.patterns import may_match

LISTING = "import sys; from onnxfix._cli.main import main; main(sys.argv[1:]); print(*sys.modules)"


def imported_by(*words):
    done = subprocess.run([sys.executable, "-c", LISTING, *words], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_a_plain_repair_imports_only_what_it_uses(tmp_path):
    imported = imported_by(EXPORTS / "unit_opset9.onnx", tmp_path / "out.onnx", "--target", "tensorrt")
    assert (tmp_path / "out.onnx").exists() and "onnxruntime" in imported
    unused = {
        "onnx.reference",
        "onnx_graphsurgeon",
        "onnxsim",
        "tomlkit",
        "onnxfix._runtimes.runtime",
        "onnxfix._evaluate.float16.lockstep",
        "onnxfix.passes.sizes.data_dependent.flow",
    }
    assert not unused & imported


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("missing word|other words", "Other words"),
        ("(missing (inner|words) here)? rest", " rest"),
        ("colou?red inputs?", "colored input"),
        ("words{0,2} tails*", "word tail"),
        (r"\bword\swith \x1bcode", "word with \x1bcode"),
        (r"[abcd(]word\) [^]|]tail", "(word) -tail"),
        (r"(?P<name>\w+) fails(?! never)", "it fails"),
        ("error+rest", "errorrrrest"),
    ],
)
def test_a_pattern_that_matches_is_never_passed_over(pattern, text):
    assert re.search(pattern, text, re.IGNORECASE)
    assert may_match(pattern, Log(text))


def test_most_patterns_need_no_compiling():
    log = Log("Network must have at least one output")
    patterns = [pattern for error in known_errors() for pattern in error.match]
    assert 0 < sum(may_match(pattern, log) for pattern in patterns) < len(patterns) / 10
