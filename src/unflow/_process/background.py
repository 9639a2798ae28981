"""Compiles off the calling threads, one job at a time. The thread exists only while there is work."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import threading
from collections.abc import Callable

from unflow._process import gate, giving_way

_lock = threading.Lock()
_jobs: collections.deque[Callable[[], None]] = collections.deque()
_thread: threading.Thread | None = None


class Job:
    """Work that is done once. A forked child, which has lost the thread, does it again when asked to."""

    def __init__(self) -> None:
        self._started_in = 0

    @property
    def is_started(self) -> bool:
        return self._started_in == os.getpid()

    def start(self, work: Callable[[], None]) -> None:
        global _thread
        with _lock, contextlib.suppress(RuntimeError):  # The process is ending, or can have no more threads.
            if self.is_started:
                return
            self._started_in = os.getpid()
            if _thread is None:
                thread = threading.Thread(target=_work, name="unflow compiler", daemon=True)
                thread.start()
                _thread = thread
            _jobs.append(work)


def wait() -> None:
    """Wait until all the jobs that have been started are done."""
    while thread := _thread:
        thread.join()


def _work() -> None:
    global _thread
    while True:
        with _lock:
            if not _jobs:
                _thread = None
                return
            work = _jobs.popleft()
        try:
            with gate.entered(), giving_way.to_requests(unless_busy=True):
                work()
        except BaseException:  # The jobs after it must still be done.
            logging.getLogger("unflow").warning("compiling in the background failed", exc_info=True)


def _after_fork_in_child() -> None:
    global _lock, _thread
    _lock, _thread = threading.Lock(), None
    _jobs.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
