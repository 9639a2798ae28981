"""Measure what logs and traces cost the server: python benchmarks/observing.py FOLDER

FOLDER holds the models that workloads.py exported. This needs Linux, two cores, wrk and the extra `otel`.
The CPU time of a request is taken under full load, and includes the threads that write. The latencies are
those of one client that sends each request when it has the last one's answer.
"""

import argparse
import contextlib
import http.server
import os
import re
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


def cpu_time(server, load):
    started = server.cpu_seconds()
    outcome = load.finish(load.start(SECONDS, CONNECTIONS))
    return (server.cpu_seconds() - started) / outcome.answered


def latencies(server, request):
    times, end = [], time.perf_counter() + SECONDS
    with requests.Caller(server.port, server.grpc_port) as caller:
        while (started := time.perf_counter()) < end:
            caller.answer(request)
            times.append(time.perf_counter() - started)
    return times


def share_written(server):
    counts = dict(re.findall(r'unflow_log_records_total\{.*outcome="(\w+)"\} (\d+)', server.metrics()))
    return f"{int(counts['written']) / sum(map(int, counts.values())):.0%}" if counts else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {tools.CLIENT_CORE})
    model = arguments.folder.resolve() / "deepfm"
    inputs = read_calls(model)[arguments.batch][0]
    print(f"{'microseconds':22}{'CPU time':>10}{'median':>10}{'p99':>10}{'written':>10}")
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
                # The first rounds are for the self-check and for the plan of joined calls.
                times = [latencies(server, request) for _ in range(ROUNDS)][-1]
                cpu = statistics.median([cpu_time(server, load) for _ in range(1 + ROUNDS)][1:])
                figures = cpu, statistics.median(times), statistics.quantiles(times, n=100)[-1]
                cells = "".join(f"{each * 1e6:10,.0f}" for each in figures)
                print(f"{name:22}{cells}{share_written(server):>10}", flush=True)
        collector.shutdown()


if __name__ == "__main__":
    main()
