"""Sets up and ends a process of the server."""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import sys
from typing import NoReturn

from unflow._process import giving_way, memory, plugins
from unflow.serving import logs
from unflow.serving.settings import Settings

_M_ARENA_MAX = -8


def prepare(settings: Settings) -> None:
    """Tune this process for serving, set up its log, and import the plugins."""
    _share_one_heap()
    logs.configure()
    sys.setswitchinterval(giving_way.SWITCH_SECONDS)  # A request needs the GIL several times.
    gc.set_threshold(3000)  # By default, the objects of 40 open requests would set off a collection.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    memory.limit_memory()  # A size in a request must not get the process killed.
    plugins.load(settings.plugins)


def _share_one_heap() -> None:
    """Limit glibc to one arena. With one for each thread, each keeps the memory of its largest request."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def import_engine() -> None:
    """Import the compiler now, and keep its objects out of later garbage collections."""
    importlib.import_module("unflow.model")
    gc.freeze()


def leave(status: int) -> NoReturn:
    """Exit without waiting for a load or a run, whose native code may abort if Python winds down under it."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
