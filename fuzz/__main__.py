"""Fuzz unflow's parsers, one after the other, each in a process with a cap on memory and time."""

import argparse
import sys
from pathlib import Path

from fuzz.campaign import TARGETS, fuzz


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--runs", type=int, help="make this many seeded mutations, without atheris")
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for the corpus and the findings")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}")
    findings = 0
    for target in options.targets or TARGETS:
        outcome = fuzz(target, options.folder / target, options.seconds, options.runs)
        print(outcome, flush=True)
        findings += outcome.finding is not None
    return 1 if findings else 0


sys.exit(main())
