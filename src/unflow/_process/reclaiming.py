"""Gives memory back to the system soon after the calls that needed it have stopped coming.

ONNX Runtime's arena and the C library's heap keep what is freed, which spares steady traffic its page faults.
So they are emptied only once no call of about the size of the largest has ended for a few seconds. A thread
waits for that, and exists only meanwhile.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from unflow._process import gate

NOTABLE_BYTES = 4 << 20
NOTABLE_SECONDS = 0.01
"""A call is noted if it is expected to need that much memory. One that took this long may have, too."""
_SIMILAR = 4
"""A call keeps the memory of the largest in use if it needs at least one part in this many."""
_WAIT_SECONDS = 3
_WORTH_UNPINNING = 32 << 20
_SMALL_SHARE = 16
_SMALLEST_BLOCK, _LARGEST_BLOCK = 8 << 20, 31 << 20
"""glibc learns from blocks of up to 32 MiB."""

releasers: list[Callable[[], object]] = []
"""Each empties a pool of memory, such as ONNX Runtime's arena."""
pinning_bytes = 0
"""A result that is smaller than this must be copied. It could keep a far larger block of an arena alive."""

_lock = threading.Lock()
_largest = _freed_block = 0
_due: float | None = None


def keep_freed_memory(footprint: int) -> None:
    """Stop glibc from shrinking its heap after each call of so many bytes, and growing it again in the next.

    Once it has freed a mapped block, it keeps twice that size (mallopt(3)), unless the user has set a limit.
    """
    global _freed_block
    if (size := _LARGEST_BLOCK if footprint >= NOTABLE_BYTES else _SMALLEST_BLOCK) > _freed_block:
        np.empty(_freed_block := size, np.uint8)


def expect(footprint: int) -> None:
    """Note that a call is starting which is expected to need so many bytes."""
    global pinning_bytes
    if footprint >= _WORTH_UNPINNING:
        pinning_bytes = max(pinning_bytes, footprint // _SMALL_SHARE)


def note(footprint: int) -> None:
    """Note that a call has ended which was expected to need so many bytes."""
    global _largest, _due
    with _lock:
        expect(footprint)
        if footprint * _SIMILAR < _largest:
            return
        if _due is None:
            try:
                threading.Thread(target=_release_when_due, name="unflow memory", daemon=True).start()
            except RuntimeError:  # The process is exiting, or can have no more threads.
                return
        _largest, _due = max(_largest, footprint), time.monotonic() + _WAIT_SECONDS


def release() -> None:
    """Give back now all the memory that is free."""
    for each in releasers:
        each()
    with contextlib.suppress(AttributeError, TypeError):  # Only glibc has it, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)


def _release_when_due() -> None:
    global _largest, _due, pinning_bytes
    while True:
        with _lock:
            if (left := (_due or 0) - time.monotonic()) <= 0:
                _largest, _due, pinning_bytes = 0, None, 0
                break
        time.sleep(left)
    with gate.entered():
        release()


def _after_fork_in_child() -> None:
    global _lock, _largest, _due, pinning_bytes
    _lock, _largest, _due, pinning_bytes = threading.Lock(), 0, None, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
