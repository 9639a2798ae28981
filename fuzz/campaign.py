"""Writes a target's seeds, runs its worker, and reads the outcome."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from fuzz import targets

TARGETS = [module.name for module in pkgutil.iter_modules(targets.__path__)]
_ROOT = Path(__file__).parent.parent
_SHOWN_LINES = 40
_GRACE_SECONDS = 300
_IN_MEMORY = "/dev/shm" if os.path.isdir("/dev/shm") else None


class Outcome(NamedTuple):
    target: str
    executions: int
    peak_megabytes: int
    finding: str | None
    """The end of the worker's log, if it failed."""

    def __str__(self) -> str:
        figures = f"{self.target}: {self.executions:,} executions, peak {self.peak_megabytes:,} MB"
        return f"{figures}, {'no finding' if self.finding is None else 'a finding:'}{self.finding or ''}"


def fuzz(target: str, folder: Path, seconds: int = 600, runs: int | None = None) -> Outcome:
    """With `runs`, the mutations are seeded and blind. Otherwise atheris guides them for `seconds`."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    folder = folder.absolute()
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as scratch:
        for number, seed in enumerate(importlib.import_module(f"fuzz.seeds.{target}").make(Path(scratch))):
            (corpus / f"seed-{number:03}").write_bytes(seed)
        budget = ["--seconds", str(seconds)] if runs is None else ["--runs", str(runs)]
        worker = [sys.executable, "-m", "fuzz.worker", target, str(corpus), *budget]
        with (folder / "log").open("wb") as stream:
            status = subprocess.call(
                # With a process between, the worker's peak memory does not start at this one's.
                ["timeout", str(seconds + _GRACE_SECONDS), *worker],
                cwd=_ROOT,
                env=os.environ | {"TMPDIR": scratch},
                stdout=stream,
                stderr=stream,
            )
    log = (folder / "log").read_text(errors="replace")
    executions, peak = (
        int(found[1]) if (found := re.search(rf"stat::{name}: *(\d+)", log)) else 0
        for name in ("number_of_executed_units", "peak_rss_mb")
    )
    lines = [line for line in log.splitlines() if not line.startswith(("#", "INFO:", "stat::"))]
    ending = "".join(f"\n    {line[:300]}" for line in lines[-_SHOWN_LINES:])
    return Outcome(target, executions, peak, ending if status else None)
