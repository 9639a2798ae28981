"""Measure what logs and traces cost the server: python benchmarks/observing.py FOLDER

FOLDER holds the models that workloads.py exported. This needs Linux, two cores, wrk and the extra `otel`.
A request is sent alone, when the last has been answered, and then on many connections at once. Its CPU time
includes that of the threads that write.
"""

import argparse
import contextlib
import http.server
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import serving_requests as requests
import serving_tools as tools
from serving import read_calls

SECONDS, ROUNDS, CONNECTIONS = 1, 3, 32


class Collector(http.server.BaseHTTPRequestHandler):
    """Takes spans and drops them."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def setups(scratch, collector_port):
    """A name, the flags, the rest of the model's config, and the variables."""

    def sampled(rate):
        collector = f'log_collector_config {{ filename_prefix: "{scratch}/{rate}" }}'
        return f"logging_config {{ {collector} sampling_config {{ sampling_rate: {rate} }} }}"

    traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector_port}", "no_proxy": "*"}
    some = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
    yield "nothing", [], "", {}
    yield "access log", [f"--access-log={scratch}/access"], "", {}
    yield "prediction log, 1%", [], sampled(0.01), {}
    yield "prediction log, all", [], sampled(1), {}
    yield "traces, 1%", [], "", traced | some
    yield "traces, all", [], "", traced


def alone(server, request):
    """A request's CPU time, and the median and the 99th percentile of its latency."""
    times, cpu, end = [], server.cpu_seconds(), time.perf_counter() + SECONDS
    with requests.Caller(server.port, server.grpc_port) as caller:
        while (started := time.perf_counter()) < end:
            caller.answer(request)
            times.append(time.perf_counter() - started)
    percentiles = statistics.quantiles(times, n=100)
    return (server.cpu_seconds() - cpu) / len(times), percentiles[49], percentiles[98]


def under_load(server, load):
    """A request's CPU time, once the plan for joined requests has been compiled."""
    while "input_batch_size" not in server.metrics():
        load.rate(SECONDS, CONNECTIONS)
    started = server.cpu_seconds()
    answered = load.finish(load.start(ROUNDS * SECONDS, CONNECTIONS)).answered
    return (server.cpu_seconds() - started) / answered


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {tools.CLIENT_CORE})
    model = arguments.folder.resolve() / "deepfm"
    inputs = read_calls(model)[arguments.batch][0]
    print(f"{'microseconds':22}", *(f"{each:>12}" for each in ("CPU alone", "median", "p99", "CPU loaded")))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (monitoring := scratch / "monitoring").write_text("prometheus_config { enable: true }")
        collector = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector))
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        for name, flags, config, variables in setups(scratch, collector.server_port):
            with (
                mock.patch.dict(os.environ, variables),
                tools.Server(
                    "--workers=1",
                    f"--monitoring_config_file={monitoring}",
                    *flags,
                    more_config=config,
                    deepfm=model,
                ) as server,
            ):
                load = tools.Load(server, "deepfm", "EAS", inputs, scratch)
                request = requests.predict("deepfm", "EAS", inputs)
                rounds = [alone(server, request) for _ in range(2 + ROUNDS)][2:]  # After the self-check.
                figures = *map(statistics.median, zip(*rounds)), under_load(server, load)
                print(f"{name:22}", *(f"{each * 1e6:12,.0f}" for each in figures), flush=True)
        collector.shutdown()


if __name__ == "__main__":
    main()
