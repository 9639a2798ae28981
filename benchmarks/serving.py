"""Measure the server against its targets: python benchmarks/serving.py FOLDER [PART...]

FOLDER holds the models that workloads.py exported. This needs Linux, two cores, TensorFlow (the
baseline), uvicorn (another), wrk, and for gRPC h2load (Debian's nghttp2-client), since wrk does not speak
HTTP/2. The server runs on one core and everything else on another, except in `cores` and `loading`. The
latter exports a further model to FOLDER.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np
import serving_requests as requests
import serving_tools as tools
from serving_tools import Load, Server

import unflow

SECONDS, ROUNDS = 1, 3
missed = []


def report(what, figure, relation, target, detail=""):
    met = figure >= target if relation == ">=" else figure <= target
    missed.extend([] if met else [what])
    print(
        f"{what:58}{figure:8.3g}  {relation} {target:<5g} {'met   ' if met else 'MISSED'}  {detail}",
        flush=True,
    )


def read_calls(folder):
    """By batch size: a call's inputs, and TensorFlow's outputs as they were recorded."""
    found = {}
    for case in cases.read(folder / "cases.jsonl.xz"):
        call = case["calls"][0]
        inputs = {name: cases.decode(tensor) for name, tensor in call["inputs"].items()}
        found[int(case["name"].partition("/")[2])] = inputs, call["outputs"]
    return found


def check(server, name, protocol, inputs, expected):
    outputs = unflow.Client(server.client_url(name, protocol)).predict(inputs)
    for key, tensor in expected.items():
        if differs := cases.difference(outputs[key], tensor, 1e-3, 2e-4):
            sys.exit(f"{name} by {protocol}, {key}: {differs}")


def compare(first, second):
    """The median of each. They take turns, so that both meet the same machine."""
    rounds = [(first(), second()) for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds)]


def deepfm(folder, scratch):
    calls = read_calls(folder / "deepfm")
    baselines = [tools.InProcess("tensorflow", folder / "deepfm", TF_ENABLE_ONEDNN_OPTS=on) for on in "01"]
    with Server(deepfm=folder / "deepfm") as server:
        for protocol, batch, target in [("EAS", 1, 7), ("EAS", 256, 3.5), ("gRPC", 1, 3), ("REST", 1, 1.5)]:
            check(server, "deepfm", protocol, *calls[batch])
            load = Load(server, "deepfm", protocol, calls[batch][0], scratch)
            load.warm_up(32)
            ours, theirs = compare(
                lambda load=load: load.rate(SECONDS, 32),
                lambda batch=batch: max(1 / baseline.seconds(batch) for baseline in baselines),
            )
            detail = f"{ours:,.0f} and {theirs:,.0f} a second"
            report(
                f"deepfm/{batch} by {protocol}: times TensorFlow's rate", ours / theirs, ">=", target, detail
            )
    for baseline in baselines:
        baseline.close()


def half_plus_two(_, scratch):
    model, inputs = scratch / "half_plus_two", {"x": np.float32([[1]])}
    subprocess.run([sys.executable, tools.__file__, "export", model / "1"], check=True, capture_output=True)
    with Server(half_plus_two=model) as server, tools.EmptyServer() as empty:
        for protocol in ("EAS", "REST"):
            check(server, "half_plus_two", protocol, inputs, {"y": cases.encode(np.float32([[2.5]]))})
            loads = [Load(each, "half_plus_two", protocol, inputs, scratch) for each in (server, empty)]
            loads[0].warm_up(64)
            ours, theirs = compare(*(lambda load=load: load.rate(SECONDS, 64) for load in loads))
            detail = f"{ours:,.0f} and {theirs:,.0f} a second"
            report(
                f"half_plus_two by {protocol}: share of an empty handler's rate",
                ours / theirs,
                ">=",
                0.5,
                detail,
            )


def cores(folder, scratch):
    """The load generator has no core of its own here, so it sends few and large requests."""
    inputs, rates = read_calls(folder / "deepfm")[256][0], []
    os.sched_setaffinity(0, tools.BOTH_CORES)
    for given in (tools.BOTH_CORES[:1], tools.BOTH_CORES):
        with Server(cores=given, deepfm=folder / "deepfm") as server:
            (load := Load(server, "deepfm", "REST", inputs, scratch)).warm_up(16)
            rates.append(load.rate(2, 16))
    os.sched_setaffinity(0, [tools.CLIENT_CORE])
    detail = f"{rates[1]:,.0f} and {rates[0]:,.0f} a second"
    report("deepfm/256 by REST: two cores, times the rate of one", rates[1] / rates[0], ">=", 1.6, detail)


def mobilenet(folder, scratch):
    inputs, expected = read_calls(folder / "mobilenet_v2")[1]
    baseline = tools.InProcess("unflow", folder / "mobilenet_v2")
    with Server(mobilenet=folder / "mobilenet_v2") as server:
        for protocol, target in [("EAS", 1.25), ("gRPC", 1.25), ("REST", 2)]:
            check(server, "mobilenet", protocol, inputs, expected)
            load = Load(server, "mobilenet", protocol, inputs, scratch)
            load.warm_up(1)
            ours, theirs = compare(lambda load=load: 1 / load.rate(SECONDS, 1), lambda: baseline.seconds(1))
            detail = f"{ours * 1e3:.1f} and {theirs * 1e3:.1f} ms"
            report(
                f"mobilenet_v2 by {protocol}: times its in-process time", ours / theirs, "<=", target, detail
            )
    baseline.close()


def install(model, base, version):
    shutil.copytree(model / "1", base / "new").rename(base / str(version))


def swaps(folder, scratch):
    model, base = folder / "text_classifier", scratch / "swapped"
    inputs, expected = read_calls(model)[1]
    install(model, base, 1)
    with Server(swapped=base) as server:
        load = Load(server, "swapped", "EAS", inputs, scratch)
        load.rate(1, 8)
        before, running = server.megabytes(), load.start(600, 8)
        for version in range(2, 22):
            install(model, base, version)
            server.wait_for_state("swapped", version - 1, "END")
            shutil.rmtree(base / str(version - 1))
        after, outcome = server.megabytes(), load.finish(running, interrupt=True)
        report("20 version swaps: requests lost", outcome.failed, "<=", 0, f"of {outcome.answered:,}")
        report(
            "20 version swaps: growth of memory, %",
            100 * (after / before - 1),
            "<=",
            20,
            f"from {before:.0f} MB",
        )

        client = unflow.Client(server.client_url("swapped", "EAS"))
        first, changed = client.predict(inputs), 0
        for damage in (_overwrite, shutil.rmtree):
            damage(base / "21")
            time.sleep(1.5)
            check(server, "swapped", "EAS", inputs, expected)
            changed += any(
                not np.array_equal(array, first[key]) for key, array in client.predict(inputs).items()
            )
        report("files overwritten, then deleted: answers changed", changed, "<=", 0)


def _overwrite(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("r+b") as stream:
            stream.write(b"\xff" * file.stat().st_size)


def loading(folder, scratch):
    """One model serves a steady client, while another's versions of 206 MiB replace each other."""
    large, base = folder / "deepfm_206_mib", scratch / "large"
    if not large.exists():
        command = [sys.executable, tools.__file__, "export_large", large / "1"]
        subprocess.run(command, check=True, capture_output=True)
    install(large, base, version := 1)
    os.sched_setaffinity(0, tools.BOTH_CORES)
    calls = read_calls(folder / "deepfm")
    with Server(cores=tools.BOTH_CORES, steady=folder / "deepfm", large=base) as server:
        for batch in (1, 256):
            request = requests.predict("steady", "EAS", calls[batch][0])
            Load(server, "steady", "EAS", calls[batch][0], scratch).warm_up(4)
            version += 1
            shutil.copytree(large / "1", base / "new")
            with requests.Caller(server.port, server.grpc_port) as caller:
                _waits(caller, request, _after(1))
                usual = _waits(caller, request, _after(3))
                (base / "new").rename(base / str(version))
                started, ended = time.perf_counter(), b'"state": "END"'
                old = requests.Request(f"/v1/models/large/versions/{version - 1}", None)
                meanwhile = _waits(caller, request, lambda: ended in caller.answer(old))  # noqa: B023
            shutil.rmtree(base / str(version - 1))
            before, during = (np.percentile(each, 99) for each in (usual, meanwhile))
            detail = (
                f"{before:.2f} to {during:.2f} ms;"
                f" median {np.median(usual):.2f} to {np.median(meanwhile):.2f};"
                f" longest {max(meanwhile):.0f}; the swap took {time.perf_counter() - started:.1f} s"
            )
            report(
                f"swap of 206 MiB: rise of deepfm/{batch}'s p99, %",
                100 * (during / before - 1),
                "<=",
                50,
                detail,
            )
    os.sched_setaffinity(0, [tools.CLIENT_CORE])


def _after(seconds):
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


def _waits(caller, request, is_over):
    """The milliseconds that each request takes, with two between them."""
    waits = []
    while len(waits) % 50 or not is_over():
        time.sleep(0.002)
        started = time.perf_counter()
        caller.answer(request)
        waits.append(1e3 * (time.perf_counter() - started))
    return waits


def overload(folder, scratch):
    inputs = read_calls(folder / "lstm")[32][0]
    with Server(lstm=folder / "lstm") as server:
        load = Load(server, "lstm", "EAS", inputs, scratch)
        load.warm_up(4)
        capacity, usual = load.rate(2, 4), 1 / load.rate(1, 1)
        # Each connection sends once a second, so the rate that is offered does not follow the server's.
        connections, memory = round(15 * capacity), []
        running = load.start(10, connections, pause_ms=1000)
        while running.poll() is None:
            time.sleep(0.02)
            memory.append(server.megabytes())
        outcome = load.finish(running)
        ended, client = time.perf_counter(), unflow.Client(server.client_url("lstm", "EAS"))
        while True:
            started = time.perf_counter()
            client.predict(inputs)
            if time.perf_counter() - started < 2 * usual:
                break
        served = outcome.answered - outcome.refused
        detail = f"{outcome.refused:,} got 429, {served:,} were served, of {capacity:.0f} a second"
        report(
            "overload: times its capacity that was offered",
            outcome.answered / 10 / capacity,
            ">=",
            10,
            detail,
        )
        report("overload: requests that got neither 200 nor 429", outcome.failed - outcome.refused, "<=", 0)
        half = len(memory) // 2
        growth = 100 * (max(memory[half:]) / max(memory[:half]) - 1)
        report(
            "overload: growth of memory in its second half, %", growth, "<=", 5, f"at {max(memory):.0f} MB"
        )
        report("overload: seconds until answers are quick again", started - ended, "<=", 0.5)


PARTS = {part.__name__: part for part in (deepfm, cores, half_plus_two, mobilenet, swaps, loading, overload)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    if missing := [tool for tool in ("wrk", "h2load") if not shutil.which(tool)]:
        sys.exit(f"install {' and '.join(missing)} first")
    if unknown := set(arguments.parts) - PARTS.keys():
        sys.exit(f"no such part: {', '.join(unknown)}")
    os.sched_setaffinity(0, [tools.CLIENT_CORE])
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or PARTS:
            PARTS[name](arguments.folder.resolve(), Path(scratch))
    print(f"{len(missed)} missed" if missed else "all met")


if __name__ == "__main__":
    main()
