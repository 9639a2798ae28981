"""Reads the messages of gRPC calls, and lets calls that have arrived together reach a model together.

HTTP's requests come from one poll of all sockets. gRPC hands over one call at a time, however many it holds,
so a quick model would run each alone and they would never be joined.
"""

import asyncio
from time import monotonic
from typing import Any

import grpc

from unflow.errors import DeadlineError, InputError

_TURNS = 4
"""If gRPC holds a further call, its handler starts within so many turns of the event loop."""
_READ_SECONDS = 0.001
"""A message that takes longer to read had not arrived, and is not waited for."""
_MOST_SECONDS = 0.005
_LOOKS_APART = 8
"""After a call that was alone, only one in so many looks for others."""


class Arrivals:
    """The calls of one method that are being read. A message may take `seconds` to come."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._loop = seconds, asyncio.get_running_loop()
        self._since: dict[Any, float] = {}
        """By task, the oldest first. One timer ends the late ones: a timer for each would cost a tenth."""
        self._is_timed = False
        self._group: list[asyncio.Future[None]] = []
        self._group_started = 0.0
        self._next_look: asyncio.Handle | None = None
        self._skips = 0

    async def receive(self, context: Any, started: float) -> bytes:
        task: Any = asyncio.current_task(self._loop)
        self._since[task] = started
        if not self._is_timed:
            self._end_late_ones()
        try:
            data = await context.read()
        except asyncio.CancelledError:
            if task in self._since or task.uncancel():
                raise
            raise DeadlineError("the request's message did not arrive in time") from None
        finally:
            self._since.pop(task, None)
            if self._group:
                self._look_soon(_TURNS)
        if data is grpc.aio.EOF:
            raise InputError("the call ended without a whole message")
        return data

    def _end_late_ones(self) -> None:
        self._is_timed = False
        for task, since in list(self._since.items()):
            if (left := since + self._seconds - monotonic()) > 0:
                self._is_timed = True
                self._loop.call_later(left, self._end_late_ones)
                return
            del self._since[task]
            task.cancel()

    def backlog(self) -> asyncio.Future[None] | None:
        """A future that is done once the calls that gRPC holds have been read, or None to go on at once."""
        if self._skips:
            self._skips -= 1
            return None
        if not self._group:
            self._group_started = monotonic()
            self._look_soon(_TURNS)
        self._group.append(future := self._loop.create_future())
        return future

    def _look_soon(self, turns: int) -> None:
        if self._next_look:
            self._next_look.cancel()
        self._next_look = self._loop.call_soon(self._look, turns)

    def _look(self, turns: int) -> None:
        now = monotonic()
        if now - self._group_started < _MOST_SECONDS:
            if self._since and now - next(reversed(self._since.values())) < _READ_SECONDS:
                self._next_look = self._loop.call_later(_READ_SECONDS, self._look, 0)
                return
            if turns:
                self._next_look = self._loop.call_soon(self._look, turns - 1)
                return
        group, self._group, self._next_look = self._group, [], None
        self._skips = _LOOKS_APART - 1 if len(group) == 1 else 0
        for future in group:
            if not future.done():
                future.set_result(None)
