"""A private temporary folder, for downloads and for what workers share."""

import shutil
import tempfile
import threading

from unflow.errors import FileError


class Scratch:
    """Made on first use: one worker with local models needs no writable disk."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._lock = threading.Lock()

    def folder(self) -> str:
        with self._lock:
            if self._folder is None:
                try:
                    self._folder = tempfile.mkdtemp(prefix="unflow-")
                except OSError as error:
                    raise FileError(f"set TMPDIR to a writable folder: {error}", code="UNKNOWN") from None
            return self._folder

    def remove(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
