"""A bounded queue whose items a background thread writes, so that no request waits for a disk."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from unflow.serving import metrics
from unflow.serving.logs import as_error, log

T = TypeVar("T")

_GATHER_SECONDS = 0.1
_TURN_SECONDS = 0.0005
_WARNING_PAUSE = 60


class Spool(Generic[T]):
    """Passes items to `write` on a thread of its own, and refuses those for which it has no room.

    `write` gets an iterator, which ends after a short turn. The thread needs the GIL, as requests do, so it
    rests after each turn, and is busy for no more than `share` of the time.
    """

    def __init__(self, name: str, write: Callable[[Iterator[T]], None], room: int, share: float = 1) -> None:
        self._name, self._write, self._rest = name, write, 1 / share - 1
        self._items: deque[tuple[T, int]] = deque()
        self._room, self._lock = room, threading.Lock()
        self._filled, self._closing = threading.Event(), threading.Event()
        self._reasons: dict[str, str] = {}
        self._warned_at: dict[str, float] = {}
        self._thread = threading.Thread(target=self._work, name=f"unflow-{name}", daemon=True)
        self._thread.start()

    def put(self, item: T, size: int = 1) -> bool:
        """Queue an item that takes `size` of the room. Returns False if it was dropped."""
        with self._lock:
            if fits := size <= self._room:
                self._room -= size
                self._items.append((item, size))
        if not fits:
            self.lose("queue_full", 1, "they come faster than they can be written")
        elif not self._filled.is_set():
            self._filled.set()
        return fits

    def count(self, outcome: str, records: int = 1) -> None:
        metrics.log_records.add((self._name, outcome), records)

    def lose(self, outcome: str, records: int, reason: str) -> None:
        """Count lost records, and say why once a minute. The thread says it, since a log may block."""
        self.count(outcome, records)
        if (now := time.monotonic()) > self._warned_at.get(outcome, -math.inf) + _WARNING_PAUSE:
            self._warned_at[outcome] = now
            self._reasons[outcome] = reason
            self._filled.set()

    def close(self, deadline: float) -> None:
        """Write what is waiting, until `time.monotonic()` reaches the deadline."""
        self._closing.set()
        self._filled.set()
        self._thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while self._items or self._reasons or not self._closing.is_set():
            self._filled.wait()
            self._closing.wait(_GATHER_SECONDS)
            self._filled.clear()
            while self._items:
                started = time.thread_time()
                try:
                    self._write(self._take(started + _TURN_SECONDS))
                except Exception as exception:
                    self.lose("failed", 1, as_error(exception).code)
                self._warn()
                self._closing.wait((time.thread_time() - started) * self._rest)
            self._warn()
            if self._closing.is_set():
                self._filled.set()

    def _warn(self) -> None:
        while self._reasons:
            log.warning("records of the %s log are being dropped: %s", self._name, self._reasons.popitem()[1])

    def _take(self, until: float) -> Iterator[T]:
        while self._items:
            item, size = self._items.popleft()
            with self._lock:
                self._room += size
            yield item
            if time.thread_time() > until:
                return
