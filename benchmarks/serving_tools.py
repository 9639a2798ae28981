"""The processes that serving.py measures with: servers, load generators and in-process baselines."""

import contextlib
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import serving_requests as requests

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SERVER_CORE, CLIENT_CORE = BOTH_CORES = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _on_server_core(*command, cores=(SERVER_CORE,), **options):
    return subprocess.Popen(
        ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, command)], **options
    )


def _free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return trial.getsockname()[1]


class _Listening:
    def _wait(self, log):
        while True:
            with socket.socket() as trial:
                if trial.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            if self.process.poll() is not None:
                log.seek(0)
                sys.exit(log.read())
            time.sleep(0.05)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()


class Server(_Listening):
    """With default settings, but for the flags. It has one core, unless told otherwise."""

    def __init__(self, *flags, cores=(SERVER_CORE,), more_config="", **models):
        self.port, self.grpc_port = _free_port(), _free_port()
        entries = [
            f'config {{ name: "{name}" base_path: "{path}" {more_config} }}' for name, path in models.items()
        ]
        with tempfile.NamedTemporaryFile("w") as config, tempfile.TemporaryFile("w+") as log:
            print("model_config_list {", *entries, "}", file=config, flush=True)
            flags = [
                *flags,
                f"--model_config_file={config.name}",
                f"--port={self.grpc_port}",
                f"--rest_api_port={self.port}",
            ]
            self.process = _on_server_core(
                "-m", "unflow", "tf-serving", *flags, cores=cores, stdout=log, stderr=log
            )
            self._wait(log)

    def client_url(self, name, protocol):
        if protocol == "gRPC":
            return f"grpc://127.0.0.1:{self.grpc_port}/{name}"
        return f"http://127.0.0.1:{self.port}/{'api/predict' if protocol == 'EAS' else 'v1/models'}/{name}"

    def wait_for_state(self, name, version, state):
        while True:
            models = json.load(_OPENER.open(f"http://127.0.0.1:{self.port}/v1/models"))["models"]
            listed = next(model["model_version_status"] for model in models if model["name"] == name)
            if any((each["version"], each["state"]) == (str(version), state) for each in listed):
                return
            if errors := [each["status"] for each in listed if each["status"]["error_message"]]:
                sys.exit(f"{name}: {errors}")
            time.sleep(0.05)

    def metrics(self):
        return _OPENER.open(f"http://127.0.0.1:{self.port}/metrics").read().decode()

    def cpu_seconds(self):
        pids = [self.process.pid]
        for file in Path(f"/proc/{self.process.pid}").glob("task/*/children"):
            with contextlib.suppress(OSError):  # The thread has ended.
                pids += map(int, file.read_text().split())
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # As clock_getcpuclockid does on Linux.

    def wait_until_idle(self):
        """Returns whether it had work to finish."""
        first = before = self.cpu_seconds()
        time.sleep(0.3)
        while (now := self.cpu_seconds()) - before > 0.02:
            before = now
            time.sleep(0.3)
        return before > first

    def megabytes(self):
        return (
            int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024
        )


class EmptyServer(_Listening):
    def __init__(self):
        self.port = _free_port()
        with tempfile.TemporaryFile("w+") as log:
            self.process = _on_server_core(__file__, "empty", self.port, stderr=log)
            self._wait(log)


class Outcome(NamedTuple):
    answered: int
    failed: int
    refused: int
    seconds: float


_WRK_SCRIPT = """
wrk.method, wrk.body = "POST", io.open(os.getenv("BODY"), "rb"):read("*a")
local pause = tonumber(os.getenv("PAUSE_MS"))
if pause > 0 then
  refused = 0
  function delay() return math.random(0, 2 * pause) end
  function response(status) if status == 429 then refused = refused + 1 end end
end
function setup(thread) only = thread end
function done(summary)
  local e = summary.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  print("outcome", summary.requests, failed, only:get("refused") or 0, summary.duration / 1e6)
end
"""


class Load:
    """One request, sent again and again."""

    def __init__(self, server, name, protocol, inputs, scratch):
        self._server = server
        self._grpc, self._body, self._script = protocol == "gRPC", scratch / "body", scratch / "wrk.lua"
        self._script.write_text(_WRK_SCRIPT)
        path, body, _ = requests.predict(name, protocol, inputs)
        self._body.write_bytes(b"\0" + len(body).to_bytes(4, "big") + body if self._grpc else body)
        self._url = f"http://127.0.0.1:{server.grpc_port if self._grpc else server.port}{path}"

    def start(self, seconds, connections, pause_ms=0):
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=60", "-s", self._script]
        if self._grpc:
            command = ["h2load", "-c1", f"-m{connections}", f"-D{seconds}", "-d", self._body]
            command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        env = os.environ | {"BODY": str(self._body), "PAUSE_MS": str(pause_ms)}
        return subprocess.Popen([*command, self._url], stdout=subprocess.PIPE, text=True, env=env)

    def finish(self, running, interrupt=False):
        if interrupt:
            running.send_signal(signal.SIGINT)
        text = running.communicate()[0]
        if not self._grpc:
            *counts, seconds = re.search(r"^outcome(.*)", text, re.MULTILINE)[1].split()
            return Outcome(*map(int, counts), float(seconds))
        answered, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", text).groups())
        rate, data = (
            re.search(r"finished in .*?, ([\d.]+) req/s", text)[1],
            re.search(r"\((\d+)\) data", text)[1],
        )
        # To h2load a gRPC error is a success, but it has no message, which would take 5 bytes and more.
        return Outcome(answered, failed + (int(data) < 20 * answered), 0, answered / float(rate))

    def warm_up(self, connections):
        """Send until that no longer makes the server compile or check anything."""
        for _ in range(3):
            self.rate(1, connections)
            if not self._server.wait_until_idle():
                return

    def rate(self, seconds, connections):
        outcome = self.finish(self.start(seconds, connections))
        if outcome.failed:
            sys.exit(f"requests to {self._url} failed")
        time.sleep(0.1)  # The server finishes what was on its way.
        return outcome.answered / outcome.seconds


class InProcess:
    """An engine on the server's core, called with arrays: no network and no parsing."""

    def __init__(self, engine, folder, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = _on_server_core(__file__, engine, folder, text=True, env=os.environ | env, **pipes)
        self._process.stdout.readline()

    def seconds(self, batch):
        print(batch, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


def _open_tensorflow(path):
    """A Session's callable, which is how TensorFlow Serving runs a model."""
    import tensorflow.compat.v1 as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    session = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
    names = list(signature.inputs)
    feeds, fetches = (
        [signature.inputs[name].name for name in names],
        [o.name for o in signature.outputs.values()],
    )
    run = session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))
    return lambda inputs, keep=session: run(*[inputs[name] for name in names])


def _time_calls(engine, folder):
    from serving import read_calls

    import unflow

    if engine == "tensorflow":
        predict = _open_tensorflow(folder / "1")
    else:
        (model := unflow.load(folder / "1")).compile()
        predict = model.predict
    calls = read_calls(folder)
    for inputs, _ in calls.values():
        predict(inputs)
    print("ready", flush=True)
    for line in sys.stdin:
        times, end = [], time.perf_counter() + 0.3
        while (started := time.perf_counter()) < end:
            predict(calls[int(line)][0])
            times.append(time.perf_counter() - started)
        print(statistics.mean(times), flush=True)


def _export_half_plus_two(path):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, 1])
        y = tf.Variable(0.5) * x + tf.Variable(2.0)
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, path, {"x": x}, {"y": y})


def _serve_nothing(port):
    """Uvicorn at its quickest, with a handler that takes the body and answers two bytes."""
    import uvicorn

    async def application(scope, receive, send):
        await receive()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"{}"})

    quiet = {"access_log": False, "proxy_headers": False, "server_header": False, "log_level": "error"}
    uvicorn.run(application, port=port, loop="uvloop", http="httptools", ws="none", lifespan="off", **quiet)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", path]:
            _export_half_plus_two(path)
        case ["export_large", path]:
            import workloads

            workloads.WORKLOADS["deepfm"][0](path, buckets=121_000)
        case ["empty", port]:
            _serve_nothing(int(port))
        case [engine, folder]:
            _time_calls(engine, Path(folder))
