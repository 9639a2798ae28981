"""A short, seeded run of each target in fuzz/. It needs no atheris."""

import importlib
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
TARGETS = sorted(path.stem for path in (ROOT / "fuzz/targets").glob("[a-z]*.py"))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("target", TARGETS)
def test_mutated_input_gets_an_answer_or_an_error(target, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    outcome = importlib.import_module("fuzz.campaign").fuzz(target, tmp_path, runs=200)
    assert (outcome.executions, outcome.finding) == (200, None), (
        f"{outcome}\nThe input is {tmp_path}/last-input"
    )
