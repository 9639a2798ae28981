"""Starts one worker's process, and calls it."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from typing import Any

from unflow.serving.metrics import Snapshot
from unflow.serving.servable import Source
from unflow.serving.workers import rpc, sharing, worker

# Not `multiprocessing`: a fork is unsafe beside threads, and a spawn would import the user's main module.
_MAIN = f"import sys; from {worker.__name__} import main; main(*map(int, sys.argv[1:]))"
_HUNG_SECONDS = 60


class Member:
    """A worker process, as the supervisor sees it."""

    def __init__(
        self, options: worker.WorkerOptions, channel: socket.socket, workers_end: socket.socket
    ) -> None:
        self.remote = rpc.Remote(channel)
        self.loaded: set[Source] = set()
        self.counts: Snapshot = {}
        """Its metrics, as of a second ago at most: they outlive it."""
        self.collecting = threading.Lock()
        ready, signal_ready = os.pipe()
        arguments = [workers_end.fileno(), signal_ready]
        inherited = [each for each in (*arguments, options.http_descriptor) if each is not None]
        command = [sys.executable, "-P", "-c", _MAIN, *map(str, arguments)]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=inherited)
        workers_end.close()
        os.close(signal_ready)
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):
            self.child.stdin.write(pickle.dumps(options))
            self.child.stdin.flush()
        os.read(ready, 1)  # Returns when the worker closes its end, by being ready or by dying.
        os.close(ready)

    def tell(self, method: str, *arguments: Any) -> Any:
        """Call a quick method of the worker. One that does not answer is killed, and so replaced."""
        try:
            return self.remote.call(method, *arguments, patience=_HUNG_SECONDS)
        except rpc.Gone:
            self.child.kill()
            return None

    def load(self, source: Source, description: sharing.Description | None) -> None:
        """Have the worker load a version, or with a description link to the supervisor's."""
        try:
            self.remote.call(*(("link", source, description) if description else ("load", source)))
        except rpc.Gone:
            raise rpc.Gone("a worker ended while it was loading this version") from None
        self.loaded.add(source)

    def unload(self, source: Source) -> None:
        self.loaded.discard(source)
        with contextlib.suppress(rpc.Gone):
            self.remote.call("unload", source)
