"""Names and finds the files of a server's prediction log, each of which holds one version's TFRecords."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from unflow.formats.files import list_folder

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
"""Where a SavedModel keeps a log of its own, for a server to replay."""
_MOST_NAME_CHARACTERS = 100
_NAME = re.compile(r"(.+)\.([^.]+)\.(-?\d+)\.(\d{8}T\d{6}Z-\d{6})-\d+\.tfrecord", re.DOTALL)


class LogFile(NamedTuple):
    """A file's path, and what its name says. `stem` is the last part of its log's prefix."""

    path: str
    stem: str
    model: str
    version: str
    time: str


def new_path(prefix: str, model: str, version: int) -> str:
    """PREFIX.MODEL.VERSION.TIME-PROCESS.tfrecord, which no other process would choose."""
    name = quote(model, safe="").replace(".", "%2E")[:_MOST_NAME_CHARACTERS]
    return f"{prefix}.{name}.{version}.{datetime.now(UTC):%Y%m%dT%H%M%SZ-%f}-{os.getpid()}.tfrecord"


def is_log_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def files_in(folder: str) -> list[LogFile]:
    """The log files in a folder, oldest first."""
    names = list_folder(Path(folder)) if os.path.isdir(folder or ".") else []
    parsed = filter(None, map(_NAME.fullmatch, names))
    files = [LogFile(os.path.join(folder, name.string), *name.groups()) for name in parsed]
    return sorted(files, key=lambda file: file.time)


def find(path: str) -> list[LogFile]:
    """The log files in a folder, or else those at a prefix, which may go on with `.MODEL` and `.VERSION`."""
    folder, start = os.path.split(f"{path}.")
    return files_in(path) or [file for file in files_in(folder) if Path(file.path).name.startswith(start)]
