"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from unflow.errors import FileError
from unflow.formats.files import os_error


def check_free(path: Path, overwrite: bool) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"{path} is not a regular file", code="ALREADY_EXISTS")
    if not overwrite and os.path.lexists(path):
        raise FileError(
            f"{path} exists. Pass --overwrite, or overwrite=True, to replace it", code="ALREADY_EXISTS"
        )


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """An unused name beside `path`. Whatever still has that name at the end is removed."""
    draft = path.with_name(f".unflow-{os.urandom(6).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise os_error(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def durably(draft: Path, like: Path) -> Iterator[IO[bytes]]:
    """A new file that is on the disk at the end, and as private as `like`, if that exists."""
    with open(draft, "xb") as stream:
        if like.exists():
            shutil.copymode(like, draft)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextlib.contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    check_free(path, overwrite)
    with draft_of(path) as draft:
        with durably(draft, path) as stream:
            yield stream
        check_free(path, overwrite)
        draft.replace(path)
