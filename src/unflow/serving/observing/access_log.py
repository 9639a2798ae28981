"""The access log, which has a line of JSON for each request and none of its data."""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

import orjson

from unflow.formats.replacing import blaming
from unflow.serving.observing.exchanges import Exchange
from unflow.serving.observing.spool import Spool

STANDARD_OUTPUT = "-"
_MOST_WAITING = 20_000


class AccessLog:
    """Appends lines to a file that all workers share, and opens it again when it has been rotated."""

    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        with blaming(path):
            self._descriptor = sys.stdout.fileno() if path == STANDARD_OUTPUT else self._open()
        self._in_mid_line = False
        self.spool = Spool("access", self._write, _MOST_WAITING)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _follow_rotation(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._descriptor)):
                return
        old, self._descriptor = self._descriptor, self._open()
        os.close(old)

    def _write(self, exchanges: Iterator[Exchange]) -> None:
        lines = [self._line(exchange) for exchange in exchanges]
        text, done = b"".join(lines), 0
        try:
            if self._path != STANDARD_OUTPUT:
                self._follow_rotation()
            if self._in_mid_line:  # The disk was full.
                os.write(self._descriptor, b"\n")
            # A pipe keeps only short writes apart from those of other workers.
            most = len(text) if stat.S_ISREG(os.fstat(self._descriptor).st_mode) else select.PIPE_BUF
            while done < len(text):
                end = text.rfind(b"\n", done, done + most) + 1 or text.index(b"\n", done) + 1
                done += os.write(self._descriptor, text[done:end])
                self._in_mid_line = not text.endswith(b"\n", 0, done)
        except OSError as error:
            self.spool.lose("failed", text.count(b"\n", done), f"cannot write {self._path}: {error.strerror}")
        self.spool.count("written", text.count(b"\n", 0, done))

    def _line(self, exchange: Exchange) -> bytes:
        fields = {
            "time": datetime.fromtimestamp(exchange.arrival, UTC),
            "request_id": exchange.request_id,
            "trace_id": exchange.trace_id,
            "client": exchange.client,
            "worker": self._pid,
            "method": exchange.method,
            "path": exchange.path,
            "entrypoint": exchange.entrypoint,
            "api": exchange.api,
            "model": exchange.model,
            "version": exchange.version,
            "status": exchange.code,
            "http_status": exchange.http_status,
            "request_bytes": exchange.request_bytes,
            "response_bytes": exchange.response_bytes,
        }
        known = {name: value for name, value in fields.items() if value or value == 0}
        seconds = {"duration": exchange.ended - exchange.started}
        for name, start, end in exchange.stages():
            seconds[name] = seconds.get(name, 0) + end - start
        for name, spent in seconds.items():
            known[f"{name}_us"] = int(spent * 1e6)
        return orjson.dumps(known, option=orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE)
