"""Keeps several workers alive, each with the same versions loaded."""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from unflow import deadlines
from unflow.errors import Error
from unflow.serving import ignored, metrics
from unflow.serving.logs import log
from unflow.serving.metrics import Snapshot
from unflow.serving.ports import Ports
from unflow.serving.servable import Source
from unflow.serving.settings import ModelConfig, Settings
from unflow.serving.versions.catalog import Catalog, Routes, Statuses
from unflow.serving.versions.copies import Scratch
from unflow.serving.workers import rpc, sharing, worker

# Not `multiprocessing`: a fork is unsafe beside threads, and a spawn would import the user's main module.
_MAIN = f"import sys; from {worker.__name__} import main; main(*map(int, sys.argv[1:]))"
_HUNG_SECONDS = 60
_MAX_RESTART_PAUSE = 10


class _Process:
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

    def load(self, source: Source, description: sharing.Description | None) -> bool:
        """Have the worker load a version. Returns False if it is one that the supervisor must run."""
        try:
            done = self.remote.call(*(("link", source, description) if description else ("load", source)))
        except rpc.Gone:
            raise rpc.Gone("a worker ended while it was loading this version") from None
        if done:
            self.loaded.add(source)
        return done

    def unload(self, source: Source) -> None:
        self.loaded.discard(source)
        with contextlib.suppress(rpc.Gone):
            self.remote.call("unload", source)


class Supervisor:
    """The `Host` of a server with workers. It runs the versions that they do not each load."""

    def __init__(self, settings: Settings, scratch: Scratch, ports: Ports) -> None:
        self._settings, self._scratch, self._folder, self._ports = settings, scratch, scratch.folder(), ports
        self.reload: Callable[[tuple[ModelConfig, ...]], None]
        self._own = Catalog(settings)
        self._lock = threading.Condition()
        self._members: list[_Process] = []
        self._started: list[_Process] = []
        self._sources: set[Source] = set()
        self._switched_off: dict[Source, list[str]] = {}
        self._routes: Routes = {}
        self._announcement: tuple[Statuses, bool] = ({}, False)
        self._past_counts: Snapshot = {}
        self._open = self._stopping = False
        self._failure: Error | None = None

    def start(self) -> None:
        for place in range(self._settings.workers):
            threading.Thread(target=self._keep_alive, args=(place,), daemon=True).start()
        with self._lock:
            self._lock.wait_for(lambda: self._failure or len(self._members) == self._settings.workers)
        if self._failure:
            raise self._failure

    def open_ports(self) -> None:
        with self._lock:
            self._open = True
            for member in self._members:
                member.tell("open_ports")

    def stop(self) -> None:
        self._stopping = True
        if self._ports.http:
            self._ports.http.close()
        children = [each.child for each in self._started]
        for child in children:
            child.terminate()
        limit = time.monotonic() + self._settings.drain_timeout + 3
        for child in children:
            try:
                child.wait(max(0, limit - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()

    def _keep_alive(self, place: int) -> None:
        """Keep one worker running, and pause for longer each time that it fails to start."""
        pause, ports = 0.0, self._ports
        while not self._stopping:
            descriptor = ports.http.fileno() if ports.http else None
            grpc_socket = None if place else ports.grpc_socket  # Only one process can listen on it.
            options = worker.WorkerOptions(self._settings, self._folder, descriptor, ports.grpc, grpc_socket)
            try:
                channel, workers_end = socket.socketpair()
                with channel, workers_end:
                    rpc.expose(self, channel)
                    self._live(_Process(options, channel, workers_end))
                pause = 0.0
            except (Error, OSError) as error:
                if self._stopping:
                    return
                with self._lock:
                    self._failure = Error(f"a worker did not start: {error}", code="UNAVAILABLE")
                    self._lock.notify_all()
                log.error("%s", self._failure)
                pause = min(2 * pause + 0.5, _MAX_RESTART_PAUSE)
            time.sleep(pause)

    def _live(self, process: _Process) -> None:
        """Bring a worker into service, and collect its metrics until it ends."""
        self._started.append(process)
        try:
            self._join(process)
            if self._open:
                log.info("worker %d is serving", process.child.pid)
            while not self._stopping:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.child.wait(1)
                    if not self._stopping:
                        log.error(
                            "worker %d ended with status %d; starting another", process.child.pid, status
                        )
                    return
                self._collect(process)
            process.child.wait()
        finally:
            process.child.kill()
            process.child.communicate()
            self._started.remove(process)
            with self._lock:
                if process in self._members:
                    self._members.remove(process)
                    self._past_counts = metrics.merge([self._past_counts, process.counts])

    def _join(self, process: _Process) -> None:
        """Bring a new worker up to date, while versions may come and go."""
        while True:
            with self._lock:
                missing, stale = self._sources - process.loaded, process.loaded - self._sources
                if not missing and not stale:
                    process.remote.call("route", self._routes)
                    process.remote.call("announce", *self._announcement)
                    if self._open:
                        process.remote.call("open_ports")
                    self._members.append(process)
                    self._lock.notify_all()
                    return
            for source in stale:
                process.unload(source)
            for source in missing:
                try:
                    self._scratch.restore()
                    process.load(source, self._describe(source))
                except Error:
                    if source in self._sources:
                        raise

    def load(self, source: Source) -> None:
        """Load a version in one worker at a time, so that the others serve at full speed meanwhile."""
        try:
            while True:
                with self._lock:
                    self._lock.wait_for(lambda: self._members)
                    behind = next((each for each in self._members if source not in each.loaded), None)
                    if behind is None:
                        self._sources.add(source)
                        return
                if not behind.load(source, self._describe(source)):
                    shutil.rmtree(sharing.weights_folder(self._folder, source), ignore_errors=True)
                    self._own.load(source)
        except Exception:
            self.unload(source)
            raise

    def _describe(self, source: Source) -> sharing.Description | None:
        if servable := self._own.servables.get(source):
            model = servable.model
            return sharing.Description(
                model.signatures, model.signature_defs, servable.batching, servable.guessed_signature
            )
        return None

    def unload(self, source: Source) -> None:
        with self._lock:
            self._sources.discard(source)
            self._switched_off.pop(source, None)
            members = [member for member in self._members if source in member.loaded]
        for member in members:
            member.unload(source)
        if source in self._own.servables:
            self._own.unload(source)
        shutil.rmtree(sharing.weights_folder(self._folder, source), ignore_errors=True)

    def route(self, routes: Routes) -> None:
        with self._lock:
            self._routes = routes
            for member in self._members:
                member.tell("route", routes)

    def announce(self, statuses: Statuses, ready: bool) -> None:
        with self._lock:
            self._announcement = statuses, ready
            for member in self._members:
                member.tell("announce", statuses, ready)

    def sample(self, name: str) -> dict[str, Any] | None:
        versions = self._routes[name].versions
        if servable := self._own.servables.get(versions[max(versions)]):
            return servable.sample_request()
        return next((member.tell("sample", name) for member in self._members), None)

    def _collect(self, process: _Process) -> None:
        with process.collecting:  # An older count must not replace a newer one.
            if not self._stopping:
                process.counts = process.tell("snapshot") or process.counts

    # Workers call these methods, and `reload`.

    def metrics(self) -> Snapshot:
        for member in list(self._members):
            self._collect(member)
        with self._lock:
            counts = [member.counts for member in self._members]
            return metrics.merge([metrics.snapshot(), self._past_counts, *counts])

    def warn_once(self, text: str) -> None:
        ignored.warn_once(text)

    def switch_off(self, source: Source, names: Sequence[str]) -> None:
        """Pass on what one worker's self-check has found. A worker that loads the version later asks."""
        self._switched_off.setdefault(source, []).extend(names)
        for process in list(self._started):
            with contextlib.suppress(rpc.Gone):
                process.remote.call("switch_off", source, names)

    def switched_off(self, source: Source) -> list[str]:
        return self._switched_off.get(source, [])

    def call_model(self, source: Source, expiry: float | None, method: str, arguments: Sequence[Any]) -> Any:
        servable = self._own.servables.get(source)
        if servable is None:
            raise Error(f"{source} has been unloaded", code="UNAVAILABLE")
        deadlines.expiry.set(expiry)
        return getattr(servable.model, method)(*arguments)
