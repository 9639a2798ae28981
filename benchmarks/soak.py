"""Soak `unflow serve` with good and bad requests while its versions change: python benchmarks/soak.py

Every good answer is checked against the versions that could have given it, and every bad request must get
its own error. The exit status is 1 if a request is lost or wrongly answered, the server faults, or its
memory grows. This needs Linux, and TensorFlow to export a model.
"""

import argparse
import collections
import contextlib
import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import serving_models as models
import soak_requests
from serving_requests import Caller, Request

OFFSETS = (100, 200, 300)
CLIENTS = 4
MOST_GROWTH = 0.05
LIMITS = ("--max-request-mb=8", "--client-timeout=2")


class Versions:
    """Installs one after another. Every fourth is damaged, and must never answer."""

    def __init__(self, exported, base):
        self._exported, self.base = exported, base
        self.serving = self.newest = 1
        self.swaps = 0
        self._install(1)

    def _install(self, version):
        copy = shutil.copytree(self._exported / str(OFFSETS[version % len(OFFSETS)]), self.base / "new")
        if version % 4 == 0:
            weights = next(copy.glob("variables/*.data-*"))
            weights.write_bytes(weights.read_bytes()[:-1000])
        self.newest = version
        copy.rename(self.base / str(version))

    def offsets_since(self, serving):
        return {OFFSETS[version % len(OFFSETS)] for version in range(serving, self.newest + 1) if version % 4}

    def swap(self, caller):
        self._install(version := self.newest + 1)
        ending = self.serving if version % 4 else version
        status = Request(f"/v1/models/m/versions/{ending}", None)
        while not re.search(rb'"state": "END"', caller.send(status)[1]):
            if caller.send(Request("/healthz", None))[0] != 200:
                return
            time.sleep(0.1)
        shutil.rmtree(self.base / str(ending))
        if version % 4:
            self.serving, self.swaps = version, self.swaps + 1


@contextlib.contextmanager
def serve(base, log, flags):
    """The process, and its ports."""
    command = [sys.executable, "-m", "unflow", "serve", base, "--name=m", "--http-port=0", "--grpc-port=0"]
    with subprocess.Popen(
        [*command, *LIMITS, *flags], stdout=subprocess.PIPE, stderr=log, text=True
    ) as server:
        try:
            banner = "".join(itertools.takewhile(lambda line: "REST" not in line, server.stdout))
            if "EAS" not in banner:
                sys.exit(Path(log.name).read_text())
            yield server, [int(re.search(rf"{word} .*:(\d+)", banner)[1]) for word in ("EAS", "gRPC")]
        finally:
            server.terminate()


def usage(pid):
    """Megabytes, threads and open files, with those of its workers."""
    process = Path(f"/proc/{pid}")
    memory = int(re.search(r"Pss_Anon:\s+(\d+)", (process / "smaps_rollup").read_text())[1]) / 1024
    own = np.array([memory, *(len(list((process / name).iterdir())) for name in ("task", "fd"))])
    children = [child for file in process.glob("task/*/children") for child in file.read_text().split()]
    return own + sum(map(usage, children))


def keep_calling(seed, ports, versions, rate, stop, counts):
    rng, due = np.random.default_rng(seed), time.monotonic()
    with Caller(*ports) as caller:
        while not stop.wait(max(0, due - time.monotonic())):
            due = max(due + rng.exponential(1 / rate), time.monotonic() - 1)
            if rng.random() < 0.25:
                kind, fault = "bad", soak_requests.bad(rng, caller, ports[0])
                outcome = "mishandled"
            else:
                kind, serving = "good", versions.serving
                request, is_right = soak_requests.good(rng)
                status, reply = caller.send(request)
                right = status == 200 and any(is_right(reply, x) for x in versions.offsets_since(serving))
                fault = None if right else f"{request.path} gave {status}: {reply[:200]!r}"
                outcome = "wrong" if status == 200 else "lost"
            counts[kind] += 1
            if fault:
                counts[outcome] += 1
                print(f"{outcome}: {fault}", flush=True)


def keep_swapping(ports, versions, seconds, stop):
    with Caller(*ports) as caller:
        while not stop.wait(seconds):
            versions.swap(caller)


def watch(server, versions, minutes, counts):
    """Print ten lines, and return the median memory of each."""
    print("seconds     good      bad     lost    swaps       MB  threads    files")
    started, memory = time.monotonic(), []
    for line in range(1, 11):
        samples = []
        while (elapsed := time.monotonic() - started) < 6 * minutes * line and server.poll() is None:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has just ended.
                samples.append(usage(server.pid))
            time.sleep(0.5)
        if server.poll() is not None:
            break
        medians, total = np.median(samples, axis=0), counts()
        figures = (elapsed, total["good"], total["bad"], total["lost"], versions.swaps, *medians)
        print(*(f"{figure:8,.0f}" for figure in figures), flush=True)
        memory.append(medians[0])
    return memory


def soak(arguments, exported, scratch):
    versions, stop = Versions(exported, scratch / "m"), threading.Event()
    tallies = [collections.Counter(good=0, bad=0, lost=0, wrong=0, mishandled=0) for _ in range(CLIENTS)]

    def counts():
        return {key: sum(tally[key] for tally in tallies) for key in tallies[0]}

    with (scratch / "log").open("w") as log, serve(versions.base, log, arguments.flags) as (server, ports):
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            jobs = [pool.submit(keep_swapping, ports, versions, arguments.swap_seconds, stop)]
            jobs += [
                pool.submit(keep_calling, seed, ports, versions, arguments.rate / CLIENTS, stop, tally)
                for seed, tally in enumerate(tallies)
            ]
            try:
                memory = watch(server, versions, arguments.minutes, counts)
            finally:
                stop.set()
        for job in jobs:
            job.result()
        survived = server.poll() is None
    # It may only log the damaged versions, and TensorFlow's variables in the environment.
    faults = re.findall(
        r"^.* (?:ERROR|WARNING) (?!.*(?:did not load|ignoring TF_)).*|^Traceback",
        (scratch / "log").read_text(),
        re.M,
    )
    # The first lines are left out: Numba starts, and some 20,000 requests fill the bounded caches.
    growth = statistics.median(memory[-3:]) / statistics.median(memory[2:5]) - 1 if survived else 0
    ended_well = survived and server.returncode == 0
    summary = counts() | {"faults logged": len(faults), "crashed": not ended_well, "growth": f"{growth:.1%}"}
    print(*faults[:10], json.dumps(summary), sep="\n")
    failures = sum(summary[key] for key in ("lost", "wrong", "mishandled", "faults logged", "crashed"))
    return failures == 0 and growth <= MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="(10)")
    parser.add_argument(
        "--rate", type=float, default=400, help="requests a second, a quarter of them bad (400)"
    )
    parser.add_argument("--swap-seconds", type=float, default=10, help="the pause between versions (10)")
    parser.add_argument("--folder", type=Path, help="keep the exported models here")
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="for the server, such as --workers=2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        exported = arguments.folder or Path(scratch, "exported")
        if not exported.exists():
            models.export(exported, *OFFSETS)
        sys.exit(0 if soak(arguments, exported, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
