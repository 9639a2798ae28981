"""The references that `verify` compares unflow with: TensorFlow in another process, a service, or a log."""

import contextlib
import os
import pickle
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unflow import dtypes
from unflow._process.terminal import shown
from unflow.dtypes import Array
from unflow.errors import Error, InputError, UnsupportedError
from unflow.formats import ModelFiles
from unflow.graph.nodes import Graph, parse_port
from unflow.model.functions.catalog import FunctionSignature
from unflow.model.requests.reading import Request
from unflow.model.weight_sources import WeightSources
from unflow.tools import tensorflow_worker
from unflow.tools.requests import Call

Answer = tuple[dict[str, Array], float | None]
"""The outputs by name, and the seconds that they took."""
_LONGEST_QUOTE = 1000
_LOG_TAIL_BYTES = 4096
_UNKNOWN_OP = r"Op type not registered '([^']+)'|No op named (\S+) in defined operations"


class Refusal(Error):
    """The reference failed on a request."""


class Reference:
    """A source of expected answers to requests."""

    name: str
    notes: Sequence[str] = ()
    """What the report should say of it."""

    def answer(self, request: Request, call: Call) -> Answer:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Log(Reference):
    """The responses that a prediction log recorded beside its requests."""

    name = "the logged responses"

    def answer(self, request: Request, call: Call) -> Answer:
        if request.response is None:
            raise InputError(
                "a request in the log has no response. To use only its requests, give it as the input"
            )
        if call.signature.name:
            return request.response, None
        return {str(parse_port(name)): array for name, array in request.response.items()}, None


class Service(Reference):
    """A model that TensorFlow Serving or PAI-EAS is serving."""

    def __init__(self, url: str, token: str | None, ca_file: str | None) -> None:
        from unflow.client import Client

        self.name, self._client = url, Client(url, token, ca_file=ca_file)

    def answer(self, request: Request, call: Call) -> Answer:
        signature = call.signature
        if any(spec.components for spec in (*signature.inputs.values(), *signature.outputs.values())):
            raise UnsupportedError("a service cannot be sent sparse or ragged values, or return them")
        inputs, name = dict(zip(signature.inputs, call.values)), signature.name or None
        self._client.signature(name)
        started = time.perf_counter()
        try:
            outputs = self._client.predict(inputs, name, list(signature.outputs))
        except InputError as error:
            raise Refusal(str(error)) from None
        return outputs, time.perf_counter() - started

    def close(self) -> None:
        self._client.close()


class TensorFlow(Reference):
    """TensorFlow in a subprocess of the user's interpreter, which runs `tensorflow_worker`."""

    def __init__(self, python: str, threads: int, by_loader: bool = False) -> None:
        """With `by_loader`, it is called by the names of a signature, and not by those of tensors."""
        self._python, self._threads, self._by_loader = python, threads, by_loader
        self._folder = tempfile.TemporaryDirectory(prefix="unflow-")
        self._log = Path(self._folder.name, "log")
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [_interpreter(os.path.expanduser(python)), os.path.realpath(tensorflow_worker.__file__)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        except OSError as error:
            self._folder.cleanup()
            raise Error(
                f"cannot start the interpreter {python!r}: {error.strerror}", code="NOT_FOUND"
            ) from None

    def ask(self, command: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((command, arguments), self._process.stdin, tensorflow_worker.PROTOCOL)
            self._process.stdin.flush()
            failure, reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            tail = (
                self._log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip().rpartition("\n")[2]
            )
            message = f"{self._python} did not run TensorFlow: {shown(tail) or 'it stopped without a word'}"
            raise Error(message, code="UNAVAILABLE") from None
        if failure and (unknown := re.search(_UNKNOWN_OP, reply)):
            # This is no refusal of one request: TensorFlow could answer none of them.
            raise Error(
                f"TensorFlow does not have the op {shown(unknown[1] or unknown[2])}. Name the module or "
                "shared library that registers it, as in --op-library tensorflow_text.",
                code="NOT_FOUND",
            )
        if failure:
            raise Refusal(f"{failure}: {shown(' '.join(reply.split())[:_LONGEST_QUOTE])}")
        return reply

    def load_op_library(self, name: str) -> None:
        """Register more ops in TensorFlow, from a Python module, a Python file or a shared library."""
        try:
            self.ask("load_op_library", os.path.expanduser(name))
        except Refusal as error:
            raise Error(f"{self._python} cannot load the op library {name!r}: {error}") from None

    def open(self, files: ModelFiles, graph: bytes = b"") -> None:
        self.name = f"TensorFlow {self.ask('version')}"
        path = files.folder
        if files.kind != "saved_model":
            path = Path(self._folder.name, "model.meta")
            path.write_bytes(files.meta_graph.SerializeToString())
        prefix = "" if files.checkpoint is None else str(files.checkpoint.prefix)
        tags = list(files.meta_graph.meta_info_def.tags)
        initialisers = WeightSources(files, Graph(files.meta_graph.graph_def.node)).initialisers
        self._has_objects = files.meta_graph.HasField("object_graph_def")
        try:
            self.ask("open", files.kind, str(path), prefix, tags, self._threads, graph, initialisers)
        except Refusal as error:
            raise Error(f"{self.name} cannot load {files.path}: {error}") from None

    def run(self, feeds: Mapping[str, Array], fetches: Sequence[str]) -> tuple[list[Array], float]:
        results, seconds = self.ask("run", {name: encode(x) for name, x in feeds.items()}, list(fetches))
        return [decode(*result) for result in results], seconds

    def answer(self, request: Request, call: Call) -> Answer:
        if isinstance(call.signature, FunctionSignature):
            return self._call_function(call.signature, call)
        if not self._by_loader:
            try:
                arrays, seconds = self.run(call.feeds, list(call.fetches.values()))
                return dict(zip(call.fetches, arrays)), seconds
            except Refusal as error:
                if not (self._has_objects and "Could not find variable" in str(error)):
                    raise
                self._by_loader = True
        inputs = dict(zip(call.signature.inputs, map(encode, call.values)))
        results, seconds = self.ask("call", call.signature.name, inputs, list(call.fetches))
        return {name: decode(*result) for name, result in zip(call.fetches, results)}, seconds

    def _call_function(self, signature: FunctionSignature, call: Call) -> Answer:
        """The placeholders and results of a saved function are numbered in the order of its tensors."""
        inputs = {int(feed.port.node.rpartition("_")[2]): x for feed, x in zip(call.entry.feeds, call.values)}
        given = [encode(inputs[at]) for at in sorted(inputs)]
        results, seconds = self.ask("call_function", signature.path, signature.trace - 1, given)
        positions = {name: parse_port(tensor).position for name, tensor in call.fetches.items()}
        return {name: decode(*results[at]) for name, at in positions.items()}, seconds

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass
        self._folder.cleanup()


def _interpreter(path: str) -> str:
    """The Python executable that a path names, which may be a virtual environment's folder."""
    folders = os.pathsep.join(os.path.join(path, name) for name in ("bin", "Scripts"))
    return (os.path.isdir(path) and shutil.which("python", path=folders)) or path


def encode(array: Array) -> tuple[int, tuple[int, ...], Any]:
    return (
        dtypes.to_datatype(array.dtype),
        array.shape,
        array.ravel().tolist() if array.dtype.hasobject else array.tobytes(),
    )


def decode(datatype: int, shape: tuple[int, ...], data: Any) -> Array:
    dtype = dtypes.from_datatype(datatype)
    return (np.array(data, object) if dtype.hasobject else np.frombuffer(data, dtype)).reshape(shape)
