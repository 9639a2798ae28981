"""Makes an allocation that could never be filled fail, where Linux would grant it and later kill the process.

Linux grants any allocation that fits the machine, whatever the container's limit. With
`vm.overcommit_memory=1`, which Kubernetes sets, it grants even a terabyte. A limit on the process's data
segment is the one guard that NumPy, ONNX Runtime and every other library pass through.
"""

import contextlib
import functools
import os
import re
import sys
import threading
import time
from pathlib import Path

from unflow._process import cgroups

# Libraries reserve stacks and buffers for each of the machine's cores, and hardly touch them.
_RESERVE_FOR_A_CORE = 128 << 20
_REFRESH_SECONDS = 1


@functools.cache
def limit_memory() -> None:
    """Make a call that needs far more memory than this process can get raise `unflow.Error`.

    The limit holds for the whole process, and only on Linux. unflow's commands set it by themselves.
    """
    if sys.platform != "linux":
        return
    import resource

    inherited, hard = resource.getrlimit(resource.RLIMIT_DATA)
    # A limit that the user has set stays. The variable tells a child process which one that was.
    ceiling = int(os.environ.setdefault("UNFLOW_INHERITED_DATA_LIMIT", str(inherited)))

    def refresh() -> None:
        # What is reserved and untouched grows with each thread, and costs nothing.
        status = _sizes(cgroups.PROC / "self/status")
        limit = total_memory() + status["VmData"] - status["RssAnon"]
        limit += _RESERVE_FOR_A_CORE * (os.cpu_count() or 1)
        limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))

    def keep_fresh() -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            with contextlib.suppress(OSError, ValueError, MemoryError):
                refresh()

    with contextlib.suppress(OSError, KeyError, ValueError):  # Some sandboxes have no such figures.
        refresh()
        threading.Thread(target=keep_fresh, name="memory limit", daemon=True).start()


def total_memory() -> int:
    """On Linux, the bytes of memory and swap that the machine has and the process's control groups allow."""
    machine = _sizes(cgroups.PROC / "meminfo")
    return cgroups.memory_limit(machine["MemTotal"], machine["SwapTotal"])


def used_memory() -> int:
    """On Linux, the bytes of this process that are in memory and belong to no file."""
    return _sizes(cgroups.PROC / "self/status").get("RssAnon", 0)


def is_in_memory(folder: str) -> bool:
    """On Linux, whether a folder's files take memory in place of disk space."""
    device = os.stat(folder).st_dev
    mount = rb"^\d+ \d+ %d:%d .* - (tmpfs|ramfs) " % (os.major(device), os.minor(device))
    return bool(re.search(mount, (cgroups.PROC / "self/mountinfo").read_bytes(), re.MULTILINE))


def _sizes(path: Path) -> dict[str, int]:
    found = re.findall(rb"(\w+):\s*(\d+) kB", path.read_bytes())
    return {name.decode(): int(size) << 10 for name, size in found}
