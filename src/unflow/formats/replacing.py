"""Writes a file so that it appears whole or not at all, and names that file if the writing fails."""

import contextlib
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from unflow.errors import FileError
from unflow.formats.files import StrPath, os_error


def check_free(path: Path, overwrite: bool) -> None:
    """Raise a FileError unless the path is unused, or is a regular file that may be overwritten."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"{path} is not a regular file", code="ALREADY_EXISTS")
    if not overwrite and os.path.lexists(path):
        raise FileError(
            f"{path} exists. Pass --overwrite, or overwrite=True, to replace it", code="ALREADY_EXISTS"
        )


@contextlib.contextmanager
def blaming(destination: StrPath) -> Iterator[None]:
    """Report what the system refuses as a failure to write this destination.

    Keep the body to calls that touch only that destination, or it is blamed for another file's fault.
    """
    try:
        yield
    except BrokenPipeError:  # The reader has seen enough, which is no fault of the destination.
        raise
    except OSError as error:
        code = os_error(destination, error).code
        raise FileError(f"cannot write {destination}: {error.strerror or error}", code=code) from None


class _Draft(io.FileIO):
    """A new file whose errors name its destination, whoever is writing to it."""

    def __init__(self, draft: Path, destination: Path) -> None:
        super().__init__(draft, "xb")
        self._destination = destination

    def write(self, data: Any) -> int:
        with blaming(self._destination):
            return super().write(data)


@contextlib.contextmanager
def draft_of(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """An unused name beside `path`, or in `folder`. Whatever still has that name at the end is removed."""
    draft = (folder or path.parent) / f".unflow-{os.urandom(6).hex()}.partial"
    with blaming(path):
        draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
    except OSError as error:
        if error.filename != str(draft):  # It is about some other file, such as the one that is being read.
            raise
        with blaming(path):
            raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def durably(draft: Path, like: Path) -> Iterator[IO[bytes]]:
    """A new file that is on the disk at the end, and as private as `like`, if that exists."""
    with blaming(like):
        file = _Draft(draft, like)
    with io.BufferedWriter(file) as stream:
        if like.exists():
            shutil.copymode(like, draft)
        yield stream
        with blaming(like):
            stream.flush()
            os.fsync(stream.fileno())


@contextlib.contextmanager
def replacing(path: Path, overwrite: bool, draft_folder: Path | None = None) -> Iterator[IO[bytes]]:
    """A stream whose bytes take the place of `path` once all are written."""
    check_free(path, overwrite)
    with draft_of(path, draft_folder) as draft:
        with durably(draft, path) as stream:
            yield stream
        check_free(path, overwrite)
        draft.replace(path)
