"""The files of the prediction log: private, whole after a failed write, and limited in size."""

import contextlib
import errno
import os
import stat
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from unflow.formats import prediction_logs

_FILES_IN_A_LIMIT = 8
_BLOCK_BYTES = 4096
# With O_NONBLOCK, a pipe that has taken the file's name cannot hold up the thread.
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK


class Stream(NamedTuple):
    """What one file holds the records of."""

    prefix: str
    model: str
    version: int


@dataclass
class _File:
    """A file that this process made, and its status after the last whole write."""

    path: str
    status: os.stat_result


class LogFiles:
    """The files in `folder` that share a limit: those whose prefix ends in `stem`, or all if that is None.

    Workers do not tell each other what they write. Each makes room for one portion of every worker,
    by deleting the oldest files, and then writes its own portion to new files.
    """

    def __init__(self, folder: str, stem: str | None, limit: int, workers: int) -> None:
        self._folder, self._stem, self._limit, self._workers = folder, stem, limit, workers
        self._portion = limit // (_FILES_IN_A_LIMIT * workers)
        self._room = 0
        self._files: dict[Stream, _File] = {}

    def append(self, stream: Stream, records: list[bytes]) -> None:
        """Write framed records, and take each out of the list once it is in a file."""
        while records:
            if len(records[0]) > self._room:
                self._start_portion(len(records[0]))
            count, size = 0, 0
            while count < len(records) and size + len(records[count]) <= self._room:
                count, size = count + 1, size + len(records[count])
            self._write(stream, b"".join(records[:count]))
            self._room -= size
            del records[:count]

    def _start_portion(self, least: int) -> None:
        room = max(self._portion, least)
        self._delete_down_to(self._limit - room * self._workers)
        self._room, self._files = room, {}

    def _delete_down_to(self, size: int) -> None:
        """Delete the oldest file of the largest log, so that a busy model does not push a quiet one out."""
        logs: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        for path, stem, *_ in prediction_logs.files_in(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another worker has deleted it.
                status = os.lstat(path)
                if self._stem in (None, stem) and _is_own_file(status):
                    logs[stem].append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
        sizes = {stem: sum(taken for _, taken, _ in files) for stem, files in logs.items()}
        for files in logs.values():
            files.sort(reverse=True)
        while sum(sizes.values()) > max(size, 0):
            largest = max(sizes, key=sizes.__getitem__)
            _, taken, path = logs[largest].pop()
            sizes[largest] -= taken
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _write(self, stream: Stream, data: bytes) -> None:
        descriptor = self._reopen(stream)
        if descriptor is None:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            path = prediction_logs.new_path(*stream)
            descriptor = os.open(path, _APPEND | os.O_CREAT | os.O_EXCL, 0o600)
            self._files[stream] = _File(path, os.fstat(descriptor))
        file = self._files[stream]
        try:
            if os.write(descriptor, data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            file.status = os.fstat(descriptor)
        except OSError:
            # Records after half of one could not be read.
            os.ftruncate(descriptor, file.status.st_size) if file.status.st_size else os.unlink(file.path)
            raise
        finally:
            os.close(descriptor)

    def _reopen(self, stream: Stream) -> int | None:
        """The stream's file, unless it has none, or that has been moved, deleted, replaced or changed."""
        if (file := self._files.get(stream)) is None:
            return None
        try:
            descriptor = os.open(file.path, _APPEND)
        except OSError:
            return None
        status = os.fstat(descriptor)
        if (
            _is_own_file(status)
            and os.path.samestat(status, file.status)
            and status.st_size == file.status.st_size
        ):
            return descriptor
        os.close(descriptor)
        return None


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
