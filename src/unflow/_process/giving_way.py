"""Lets a server's requests go before the threads that load, compile and check models.

The GIL has no priorities. A request needs it about ten times, and would wait a whole switch interval each
time for a thread that runs Python. So such a thread is traced. While it runs, the switch interval is tiny,
and at its first function call after a request has arrived it sleeps until no request is left. It is still
sure of a share of the time, so that a version loads on a server that is never idle.
"""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from time import monotonic

from unflow._process.gc_tuning import brief_gc

SWITCH_SECONDS = 0.001
_AT_ONCE = 1e-5
_TURN_SECONDS = 0.0005
"""How long such a thread sleeps at a time, and how long it runs when its share is due."""
_SHARE, _MOST_CREDIT_SECONDS = 0.25, 0.05
_LAST_STEPS_SECONDS = 0.0001
"""A reply is still being written for about this long after its request has ended."""

has_requests: Callable[[], bool] = bool
"""A server replaces this."""
_arrivals = 0
_is_alert = False


def note_arrival() -> None:
    """Say that a request, or a part of one, has come."""
    global _arrivals, _is_alert
    _arrivals += 1
    if _is_alert:  # The threads of requests must not take the GIL from one another so often.
        _is_alert = False
        sys.setswitchinterval(SWITCH_SECONDS)


@contextlib.contextmanager
def to_requests(*, unless_busy: bool = False) -> Iterator[None]:
    """Give way in this thread. Tracing halves its speed, so `unless_busy` ends that once its share is due.

    It does nothing in a process that has had no request, or in a thread that is traced already.
    """
    if not _arrivals or sys.gettrace():
        yield
        return
    with brief_gc():
        sys.settrace(_tracer(unless_busy))
        try:
            yield
        finally:
            sys.settrace(None)
            note_arrival()  # Any other thread that gives way shortens the interval again.


def _tracer(unless_busy: bool) -> Callable[..., None]:
    seen, resumed, turn_end, owed = -1, monotonic(), -math.inf, -_MOST_CREDIT_SECONDS

    def on_call(frame: object, event: str, argument: object) -> None:
        global _is_alert
        nonlocal seen, resumed, turn_end, owed
        if seen == _arrivals or (now := monotonic()) < turn_end:
            return
        owed = max(-_MOST_CREDIT_SECONDS, owed - (now - resumed) * (1 - _SHARE))
        while True:
            arrivals = _arrivals
            time.sleep(_TURN_SECONDS if has_requests() else _LAST_STEPS_SECONDS)
            resumed = monotonic()
            owed, now = min(owed + (resumed - now) * _SHARE, _TURN_SECONDS), resumed
            if arrivals == _arrivals and not has_requests():
                seen, _is_alert = arrivals, True
                sys.setswitchinterval(_AT_ONCE)
                return
            if owed > 0:
                turn_end = now + _TURN_SECONDS + owed
                if unless_busy:
                    sys.settrace(None)
                return

    return on_call
