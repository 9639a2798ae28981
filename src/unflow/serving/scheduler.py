"""Runs a model's work on threads, so that the event loop is always free to answer.

Handing a job to a thread and back costs more than a small model's whole run. So one thread takes all
the quick jobs that are waiting and hands their results back together, and more threads join only when
jobs are slow or stuck. A thread that finds several requests waiting tries to run them as one call.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import numpy as np

from unflow import deadlines
from unflow.errors import DeadlineError, Error
from unflow.serving import joining
from unflow.serving.joining import Inference, Joiner
from unflow.serving.logs import as_error

T = TypeVar("T")
_Item: TypeAlias = tuple[asyncio.Future[Any], Any, float]
"""A job, after its future and before its expiry."""

_SLOW_JOB = 0.0005
_TICK, _LONE_TICK = 0.005, 0.05
_STUCK = 0.1
# By default 64 requests may wait, and more while all of them would be done in a moment.
_QUEUE, _LONG_QUEUE, _MOMENT = 64, 1024, 0.25

_idle_threads: list[SimpleQueue[Callable[[], None]]] = []


def _on_a_thread(work: Callable[[], None]) -> None:
    """Run work on an idle or a new thread. It costs a tenth of an executor's `submit`."""
    if _idle_threads:
        inbox = _idle_threads.pop()
    else:
        inbox = SimpleQueue()
        threading.Thread(target=_work_through, args=(inbox,), name="unflow-request", daemon=True).start()
    inbox.put(work)


def _work_through(inbox: SimpleQueue[Callable[[], None]]) -> None:
    np.seterr(all="ignore")  # A number that is too large for its dtype becomes infinite.
    while True:
        inbox.get()()
        _idle_threads.append(inbox)


def too_late() -> DeadlineError:
    return DeadlineError("the request ran past its deadline")


class Lane:
    """One model's queue and threads. Each model has its own, so a slow one does not hold up the others.

    Everything but `_drain` and `_join` runs on the event loop.
    """

    def __init__(self, cores: int, max_threads: int, max_queue: int | None) -> None:
        self.requests = 0
        """The number of requests that have been admitted and not yet answered."""
        self._cores, self._max_threads, self._max_queue = min(cores, max_threads), max_threads, max_queue
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Item] = deque()
        self._gathered: dict[int, tuple[float, list[_Item]]] = {}
        """By thread: the requests that it has taken from the queue to join them, and since when."""
        self._finished: deque[tuple[asyncio.Future[Any], Any]] = deque()
        self._expiries: dict[asyncio.Future[Any], float] = {}
        self._threads = 0
        self._ticker: asyncio.TimerHandle | None = None
        self._pause = _LONE_TICK
        """The seconds between ticks. Each tick slows a running job, so they are rare while one runs alone."""
        self._last_start = 0.0
        self._job_seconds = _SLOW_JOB

    @property
    def is_quick(self) -> bool:
        return self._job_seconds < _SLOW_JOB

    def check_room(self, batched: int = 0) -> None:
        """Refuse a request if the queue is full. Batches may hold `batched` requests beside it."""
        waiting = max(self.requests - batched, len(self._queue)) - self._max_threads
        if self._max_queue is not None:
            if waiting < self._max_queue:
                return
        elif waiting < _QUEUE or (waiting < _LONG_QUEUE and waiting * self._pace() < _MOMENT):
            return
        raise Error("the model's queue is full; try again later", code="RESOURCE_EXHAUSTED")

    def _pace(self) -> float:
        """An estimate of the seconds that each waiting job will take."""
        stalled = monotonic() - self._last_start
        return stalled if self._threads and stalled > _STUCK else self._job_seconds

    def run(self, job: Callable[[], T], expiry: float) -> asyncio.Future[T]:
        """Queue a job. At `expiry` its future gets a DeadlineError, and the model's loops stop."""
        future = self._loop.create_future()
        self._expiries[future] = expiry
        self._queue.append((future, job, expiry))
        if self._ticker is None or (self._threads and self._pause != _TICK):
            self._tick_after(_TICK if self._threads else _LONE_TICK)
        if not self._threads or (self._threads < self._cores and self._job_seconds > _SLOW_JOB):
            self._add_thread()
        return future

    def _add_thread(self) -> None:
        self._last_start = monotonic()
        _on_a_thread(self._drain)
        self._threads += 1

    def _drain(self) -> None:
        """Run jobs until the queue is empty. This is what a thread does."""
        queue, finished = self._queue, self._finished
        while True:
            try:
                future, job, expiry = item = queue.popleft()
            except IndexError:
                break
            if future.done():  # It expired, or its client left.
                continue
            self._last_start = started = monotonic()
            if (
                queue
                and type(job) is Inference
                and job.joiner
                and self._job_seconds < joining.MOST_SECONDS / 2
            ):
                count = self._join(item, job.joiner, started)
            else:
                count = 1
                deadlines.expiry.set(expiry)
                try:
                    finished.append((future, job() if started < expiry else too_late()))
                except BaseException as exception:
                    finished.append((future, as_error(exception)))
            seconds = monotonic() - started
            if count:
                self._job_seconds += (seconds / count - self._job_seconds) / 8
            if seconds > _SLOW_JOB and queue:
                self._loop.call_soon_threadsafe(self._deliver)
        self._loop.call_soon_threadsafe(self._thread_ended)

    def _join(self, item: _Item, joiner: Joiner, started: float) -> int:
        """Run a request together with those that wait behind it. Returns how many have been answered.

        The others go back to the front of the queue, and will run alone. That includes all the requests of a
        call that fails, so that only a bad one gets an error.
        """
        queue, finished, thread = self._queue, self._finished, threading.get_ident()
        taken: list[_Item] = []
        self._gathered[thread] = started, taken
        kinds: dict[Hashable, list[_Item]] = {}
        alone: list[_Item] = []
        rows = count = 0
        while True:
            future, job, expiry = item
            job.joiner = None
            deadlines.expiry.set(expiry)
            try:
                kind = joiner.kind(job) if started < expiry and not future.done() else None
            except BaseException as exception:
                finished.append((future, as_error(exception)))
            else:
                (alone if kind is None else kinds.setdefault(kind, [])).append(item)
                taken.append(item)
                rows += job.rows
            is_full = rows >= joining.MOST_ROWS or len(taken) >= joiner.most_requests
            if is_full or not kinds or monotonic() - started > joining.MOST_SECONDS / 2:
                break
            try:
                item = queue.popleft()
            except IndexError:
                break
            if getattr(item[1], "joiner", None) is not joiner:
                queue.appendleft(item)
                break
        for members in kinds.values():
            deadlines.expiry.set(started + _STUCK)
            parts = joiner.run([job for _, job, _ in members]) if len(members) > 1 else None
            if parts is None:
                alone += members
                continue
            count += len(members)
            for (future, job, expiry), outputs in zip(members, parts):
                deadlines.expiry.set(expiry)
                try:
                    finished.append((future, job.call.reply(outputs)))
                except BaseException as exception:
                    finished.append((future, as_error(exception)))
        if self._gathered.pop(thread, None) is None:  # A tick has put back those that it saw.
            alone = [each for each in alone if each in taken]
        queue.extendleft(reversed(alone))
        return count

    def _thread_ended(self) -> None:
        self._threads -= 1
        self._deliver()
        if self._queue and not self._threads:
            self._add_thread()

    def _deliver(self) -> None:
        """Pass finished jobs' results to their futures."""
        finished = self._finished
        while finished:
            future, outcome = finished.popleft()
            self._expiries.pop(future, None)
            if future.done():
                continue
            if isinstance(outcome, Error):
                # Its traceback would keep the request's data until the next garbage collection.
                outcome.__context__ = outcome.__cause__ = None
                future.set_exception(outcome.with_traceback(None))
            else:
                future.set_result(outcome)

    def _tick_after(self, pause: float) -> None:
        if self._ticker:
            self._ticker.cancel()
        self._pause, self._ticker = pause, self._loop.call_later(pause, self._tick)

    def _tick(self) -> None:
        """Fail the jobs that have expired, and add a thread if the queue is not moving."""
        self._deliver()
        now = monotonic()
        for future in [each for each, expiry in self._expiries.items() if expiry < now or each.done()]:
            del self._expiries[future]
            if not future.done():
                future.set_exception(too_late())
        for thread, (since, taken) in list(self._gathered.items()):
            # One slow request must not keep the others. They have no effects, so they may run twice.
            if now - since > _STUCK and self._gathered.pop(thread, None) is not None:
                while taken:
                    self._queue.appendleft(taken.pop())
        self._ticker = None
        if self._expiries:
            self._tick_after(_TICK if self._queue or len(self._expiries) > 1 else _LONE_TICK)
        patience = _TICK if self._threads < self._cores else _STUCK
        if self._queue and self._threads < self._max_threads and now - self._last_start > patience:
            self._add_thread()
