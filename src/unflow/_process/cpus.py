"""How many cores this process may use, and how its threads share them."""

import contextlib
import os
import sys
from collections.abc import Iterator

from unflow._process import cgroups


def available_cpus() -> int:
    """The number of cores that the process may run on, or its control groups' CPU limit if that is lower."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(count, cgroups.cpu_limit())))


@contextlib.contextmanager
def starting_patient_threads() -> Iterator[None]:
    """On Linux, threads that start within do not preempt the thread that wakes them.

    One that needs the GIL next would only go back to sleep, which costs two context switches each time.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with contextlib.suppress(OSError):  # Some sandboxes refuse.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
