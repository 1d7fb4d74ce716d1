import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A runtime that is at hand is asked only in the tests that remove this, or pass --confirm.
os.environ["ONNXFIX_NO_CONFIRM"] = "1"

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder. Gives the exit code and everything printed."""
    from onnxfix._cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        return code, printed.out + printed.err

    return run
