"""Keeps Python's garbage collector from walking a compiler's objects again and again."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

_RARELY = 50_000
"""The new objects between two collections. At Python's own rate, they take a quarter of a compilation."""
_OFTEN, _NEVER = 500, 2**30
_changing = threading.Lock()


@contextlib.contextmanager
def infrequent_gc() -> Iterator[None]:
    """Collect garbage rarely."""
    with _thresholds(lambda young, *older: (max(young, _RARELY), *older)):
        yield


@contextlib.contextmanager
def brief_gc() -> Iterator[None]:
    """Collect only a few young objects at a time, since a collection stops all threads."""
    with _thresholds(lambda young, middle, old: (min(young, _OFTEN), _NEVER, old)):
        yield


@contextlib.contextmanager
def _thresholds(change: Callable[..., tuple[int, ...]]) -> Iterator[None]:
    """The setting is the whole process's, so only the first thread changes it."""
    if not _changing.acquire(blocking=False):
        yield
        return
    before = gc.get_threshold()
    try:
        gc.set_threshold(*change(*before) if before[0] else before)
        yield
    finally:
        gc.set_threshold(*before)
        _changing.release()


@contextlib.contextmanager
def making_no_garbage() -> Iterator[None]:
    """For imports, whose objects live for good. They join the oldest generation without being walked."""
    with infrequent_gc():
        yield
        if not gc.get_freeze_count():  # What a program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()
