"""Keeps compiled programs on disk, since XLA takes seconds for each.

An entry is code that will run. So it is read only from a folder and a file that nobody else can write.
It holds no weights. JAX's own cache is a global setting, which belongs to the caller.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
import uuid
from collections.abc import Iterator

MOST_BYTES = 2 << 30
"""Beyond this, the entries that were used least recently are removed."""
_SUFFIX = ".xla"
_DIGEST_BYTES = 32


def read(key: str) -> bytes | None:
    """An entry, unless it is absent, damaged or open to others."""
    with contextlib.suppress(OSError), _opened() as folder:
        descriptor = os.open(key + _SUFFIX, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with open(descriptor, "rb") as file:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and _is_private(status):
                digest, content = file.read(_DIGEST_BYTES), file.read()
                with contextlib.suppress(OSError):  # The folder may be read-only, as in a container's image.
                    os.utime(descriptor)
                return content if digest == _digest(key, content) else None
    return None


def write(key: str, content: bytes) -> None:
    """Add an entry, whole or not at all. A disk that is full or read-only costs only time."""
    with contextlib.suppress(OSError), _opened() as folder:
        draft = f"{uuid.uuid4().hex}{_SUFFIX}"
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600, dir_fd=folder)) as file:
            file.write(_digest(key, content) + content)
        os.replace(draft, key + _SUFFIX, src_dir_fd=folder, dst_dir_fd=folder)
        with os.scandir(folder) as listed:
            entries = [(each.stat(), each.name) for each in listed if each.name.endswith(_SUFFIX)]
        total = 0
        for status, name in sorted(entries, key=lambda each: -each[0].st_mtime_ns):
            if (total := total + status.st_size) > MOST_BYTES:
                os.unlink(name, dir_fd=folder)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    """The folder's descriptor. Going by that, nobody can swap the folder after it has been checked."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "unflow", "xla")
    path = os.environ.get("UNFLOW_XLA_CACHE") or usual
    if path == "0" or os.name != "posix":
        raise FileNotFoundError
    os.makedirs(path, 0o700, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(folder)):
            _warn_once(path)
            raise PermissionError
        yield folder
    finally:
        os.close(folder)


@functools.cache
def _warn_once(path: str) -> None:
    logging.getLogger("unflow").warning(
        "compiled programs are not cached in %r: others can write there", path
    )
