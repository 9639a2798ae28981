"""Starts the real command, and talks to it as any client does."""

import contextlib
import functools
import http.client
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
from google.protobuf import message_factory

from unflow import proto
from unflow.proto import open_inference
from unflow.proto import serving as pb

PATIENCE = 90
SERVICES = (pb.PredictionService, pb.ModelService, open_inference.GRPCInferenceService)
METHODS = {method.name: method for service in SERVICES for method in service.methods}


def command(*arguments):
    return [sys.executable, "-m", "unflow", *map(str, arguments)]


def environment(**changes):
    """A change to None takes a variable out."""
    own = ["UNFLOW_TOKEN", "UNFLOW_HOST", *(name for name in os.environ if name.startswith("OTEL_"))]
    env = os.environ | dict.fromkeys(own) | changes
    return {name: str(value) for name, value in env.items() if value is not None}


# Below the ports that the system gives out, and apart from those of pytest's other processes.
_ports = itertools.count(10_000 + os.getpid() % 97 * 200)


def free_port():
    """A port that nothing else will take before a server has started."""
    while True:
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port := next(_ports)))
            return port


def until(condition):
    limit = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < limit, "what the test waited for did not happen"
        time.sleep(0.02)
    return outcome


def serve(*arguments, **options):
    return Server("serve", "--http-port=0", "--grpc-port=0", *arguments, **options)


def tf_serving(*arguments, **options):
    return Server(
        "tf-serving", f"--port={free_port()}", f"--rest_api_port={free_port()}", *arguments, **options
    )


class Server(contextlib.AbstractContextManager):
    def __init__(self, *arguments, env=None, wait=True, program=None):
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name, "output")
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [program, *arguments] if program else command(*arguments),
                stdout=output,
                stderr=output,
                env=environment(**env or {}),
            )
        try:
            if wait:
                self.wait()
        except BaseException:
            self.__exit__()
            raise

    def wait(self):
        until(lambda: "  curl" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url, self.port = re.search(r"REST +(https?://\S+:(\d+))", self.log).groups()
        self.port = int(self.port)
        self.grpc_address = re.search(r"gRPC +(\S+)", self.log)[1]

    def __exit__(self, *_):
        if "channel" in self.__dict__:
            self.channel.close()
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            print(self.log)
            self._folder.cleanup()

    @property
    def log(self):
        return self._output.read_text()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def http(self, path, body=None, headers=None, method=None):
        """The response, with its body as `data`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            response = connection.getresponse()
            response.data = response.read()
            return response

    def rest(self, path, body=None, headers=None):
        """The status and the parsed reply."""
        text = body if body is None or isinstance(body, str | bytes) else json.dumps(body)
        response = self.http(f"/v1/models/{path}", text, headers)
        return response.status, json.loads(response.data)

    def offset(self, model):
        """Which `models.plus` answers, or else the status."""
        status, reply = self.rest(f"{model}:predict", {"instances": [0.0]})
        return reply["predictions"][0] if status == 200 else status

    def states(self, model):
        listed = self.rest(model)[1].get("model_version_status", [])
        return {int(each["version"]): each["state"] for each in listed}

    def eas(self, model, inputs, signature="", outputs=()):
        """The outputs, or else the status and the error."""
        response = self.http(f"/api/predict/{model}", eas_request(inputs, signature, outputs))
        if response.status != 200:
            return response.status, response.data.decode()
        return lists(proto.PredictResponse.FromString(response.data))

    @functools.cached_property
    def channel(self):
        return grpc.insecure_channel(self.grpc_address, [("grpc.enable_http_proxy", 0)])

    def grpc(self, method, request, timeout=PATIENCE, **options):
        """The response, or else the status's name and the error."""
        described = METHODS[method]
        call = self.channel.unary_unary(f"/{described.containing_service.full_name}/{method}")
        if isinstance(request, dict):
            request = message_factory.GetMessageClass(described.input_type)(**request)
        data = request if isinstance(request, bytes) else request.SerializeToString()
        try:
            reply = call(data, timeout=timeout, **options)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        return message_factory.GetMessageClass(described.output_type).FromString(reply)

    def reload(self, config, **options):
        request = {"config": proto.parse_text(config, pb.ModelServerConfig)}
        return self.grpc("HandleReloadConfigRequest", request, **options)

    def metric(self, series):
        text = self.http("/monitoring/prometheus/metrics").data.decode()
        found = re.search(rf"^:tensorflow:{re.escape(series)} (\d+)$", text, re.MULTILINE)
        return int(found[1]) if found else 0

    def workers(self):
        found = set()
        for thread in os.listdir(tasks := f"/proc/{self.process.pid}/task"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
                found.update(map(int, Path(tasks, thread, "children").read_text().split()))
        return found

    def replace_workers(self):
        """Kill them all, and wait until as many new ones serve.

        One that only exists may hold up the others.
        """
        dead = self.workers()
        for pid in dead:
            os.kill(pid, signal.SIGKILL)
        until(
            lambda: sum(f"worker {pid} is serving" in self.log for pid in self.workers() - dead) == len(dead)
        )


def on_each_worker(server, ask):
    """The others are stopped meanwhile, so that a new connection can reach only one."""
    answers, workers = [], server.workers()
    for chosen in workers:
        for pid in workers - {chosen}:
            os.kill(pid, signal.SIGSTOP)
        try:
            answers.append(ask())
        finally:
            for pid in workers:
                os.kill(pid, signal.SIGCONT)
    return answers


def _fill(request, inputs):
    for name, value in inputs.items():
        if isinstance(value, proto.ArrayProto | proto.TensorProto):
            request.inputs[name].CopyFrom(value)
        else:
            proto.from_array(value, request.inputs[name], typed_fields=True)
    return request


def eas_request(inputs, signature="", outputs=()):
    return _fill(
        proto.PredictRequest(signature_name=signature, output_filter=outputs), inputs
    ).SerializeToString()


def grpc_request(model, inputs, signature="", outputs=(), **spec):
    spec = {"name": model, "signature_name": signature, **spec}
    return _fill(pb.PredictRequest(model_spec=spec, output_filter=outputs), inputs)


def lists(response):
    return {name: proto.to_array(tensor).tolist() for name, tensor in response.outputs.items()}


def floats(*values):
    return np.float32(values)


def certificate(folder, name):
    """Self-signed, for 127.0.0.1. Returns its file and that of its key."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    arguments = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    arguments += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    arguments += ["-out", files[0], "-keyout", files[1]]
    subprocess.run(arguments, check=True, capture_output=True)
    return files
