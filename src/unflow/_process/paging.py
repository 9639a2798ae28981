"""Moves weights that are rarely read from memory to a temporary file, without changing their address.

A weight exists as it was read, folded, and packed for a kernel. Calls read only the last form, but a
fallback, a further compilation, a gradient or a pickle needs the earlier ones. So their pages are replaced by
a map of a nameless file with the same bytes. Every view of such an array stays valid, and the system reads it
back on demand. The file ends with the array or the process. Without such a file, the array stays as it is.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from unflow._process import gate

SMALLEST_BYTES = 128 << 10
_SPARED_DISK_BYTES = 1 << 30
_MAP_FIXED = 0x10
_READ_WRITE = 3

_lock = gate.Lock()
_mapped: dict[int, list[tuple[int, int]]] = {}
"""The ranges of addresses that are maps of files, by the identity of the array that owns the memory."""


def page_out(array: np.ndarray[Any, Any]) -> None:
    """Free the memory of an array that never changes. If it has been read back, free that again."""
    if array.nbytes < SMALLEST_BYTES or array.dtype.hasobject or not _is_enabled():
        return
    owner = _owner(array)
    first, last = byte_bounds(array)
    # Other memory is the caller's, or a map already. Between the elements of a slice lie others' elements.
    if not owner.flags.owndata or last - first != array.nbytes:
        return
    start, stop = first + -first % mmap.PAGESIZE, last - last % mmap.PAGESIZE
    with _lock, contextlib.suppress(OSError):
        if any(low <= start and stop <= high for low, high in _ranges_of(owner)):
            _libc().madvise(start, stop - start, mmap.MADV_DONTNEED)
        elif _map_file(start, stop - start, [(ctypes.c_char * (stop - start)).from_address(start)]):
            _ranges_of(owner).append((start, stop))


def drop_pages(array: np.ndarray[Any, Any]) -> None:
    """Free what has been read back of an array that is paged out, or of a part of one."""
    first, last = byte_bounds(array)
    for low, high in tuple(_mapped.get(id(_owner(array)), ())):
        if (start := max(low, first - first % mmap.PAGESIZE)) < (stop := min(high, last)):
            _libc().madvise(start, stop - start, mmap.MADV_DONTNEED)


def drop_code(library: bytes) -> None:
    """Unmap the code of the shared library with this file name. Its pages come back as they run."""
    if _is_enabled():
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            for bounds, permissions, *_, path in map(bytes.split, maps):
                if permissions == b"r-xp" and os.path.basename(path) == library:
                    start, stop = (int(each, 16) for each in bounds.split(b"-"))
                    _libc().madvise(start, stop - start, mmap.MADV_DONTNEED)


def is_paged_out(array: np.ndarray[Any, Any]) -> bool:
    first, last = byte_bounds(array)
    return any(low < last and first < high for low, high in tuple(_mapped.get(id(_owner(array)), ())))


def paged_out(
    shape: tuple[int, ...], dtype: np.dtype[Any], pieces: Iterable[np.ndarray[Any, Any]]
) -> np.ndarray[Any, Any] | None:
    """An array of the values in `pieces` that is never in memory as a whole, or None if there is no room."""
    if not _is_enabled():
        return None
    size = math.prod(shape) * dtype.itemsize
    size += -size % mmap.PAGESIZE
    owner = np.empty(size + mmap.PAGESIZE, np.uint8)  # It takes no memory until it is written.
    array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, owner, -owner.ctypes.data % mmap.PAGESIZE)
    with contextlib.suppress(OSError):
        if _map_file(array.ctypes.data, size, pieces):
            with _lock:
                _ranges_of(owner).append((array.ctypes.data, array.ctypes.data + size))
            return array
    return None


def _owner(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.base if type(array.base) is np.ndarray else array


def _ranges_of(owner: np.ndarray[Any, Any]) -> list[tuple[int, int]]:
    if id(owner) not in _mapped:
        ranges = _mapped[id(owner)] = []
        weakref.finalize(owner, _restore, id(owner), ranges).atexit = False
    return _mapped[id(owner)]


def _is_enabled() -> bool:
    return sys.platform == "linux" and os.environ.get("UNFLOW_PAGE_OUT") != "0"


def _map_file(address: int, size: int, contents: Iterable[Any]) -> bool:
    folder = os.environ.get("TMPDIR") or "/var/tmp"  # On many systems, /tmp is itself in memory.
    disk = os.statvfs(folder)
    if disk.f_bavail * disk.f_frsize < size + _SPARED_DISK_BYTES:
        return False
    with open(os.open(folder, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600), "wb") as file:
        file.writelines(contents)
        file.flush()
        return _map(address, size, mmap.MAP_PRIVATE, file.fileno())


def _restore(identity: int, ranges: list[tuple[int, int]]) -> None:
    """Give the allocator ordinary memory back. NumPy calls this just before it frees the array."""
    del _mapped[identity]
    for start, stop in ranges:
        _map(start, stop - start, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def _map(address: int, size: int, flags: int, descriptor: int) -> bool:
    """Replace pages in one step, so that another thread may read them meanwhile."""
    return _libc().mmap(address, size, _READ_WRITE, flags | _MAP_FIXED, descriptor, 0) == address


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, (pointer, size, number) = ctypes.CDLL(None), (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    libc.mmap.argtypes, libc.mmap.restype = (pointer, size, number, number, number, ctypes.c_long), pointer
    libc.madvise.argtypes = pointer, size, number
    return libc
