"""The journal is a hidden folder beside the output, which keeps the scores of each finished part.

A part's file is named for all that its scores depend on, so one that exists is never out of date.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from unflow.batch.inputs import Part
from unflow.batch.readers.rows import Problem
from unflow.batch.scoring import Scored
from unflow.batch.settings import Settings
from unflow.errors import FileError
from unflow.formats import prediction_logs
from unflow.formats.checkpoint_files import BUNDLE_SUFFIX, STATE_FILE
from unflow.formats.replacing import replacing

_DONE = ".done"


def _stamps(paths: Iterable[str | Path]) -> list[object]:
    stamps: list[object] = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps


def model_files(model: Path) -> list[Path]:
    """The files of a SavedModel's folder, or a graph's file and the checkpoints beside it."""
    if not model.is_dir():
        is_weights = re.compile(rf"{BUNDLE_SUFFIX}|^{STATE_FILE}$").search
        return sorted(path for path in model.parent.iterdir() if path == model or is_weights(path.name))
    return sorted([*model.glob("saved_model.*"), *model.glob("variables/*"), *model.glob("assets/**/*")])


def _calibration_files(settings: Settings) -> list[str]:
    path = settings.calibration
    return [path, *(file.path for file in prediction_logs.find(path))] if path else []


class Journal:
    """The folder of one job's finished parts, from which a later run resumes."""

    def __init__(self, folder: Path, settings: Settings, model: Path, *, is_shared: bool) -> None:
        """Create the folder. It is private unless `is_shared`, when a cluster's users must write to it."""
        self.folder = folder
        files = _stamps([*model_files(model), *settings.plugins, *_calibration_files(settings)])
        # One meta graph may serve several checkpoints, among which the name that was given chooses.
        settings = dataclasses.replace(settings, model="" if model.is_dir() else Path(settings.model).name)
        self._job = (importlib.metadata.version("unflow"), settings, files)
        try:
            folder.mkdir(0o777 if is_shared else 0o700, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot write in {folder.parent}: {error.strerror}") from None

    def place_of(self, part: Part) -> Path:
        content = uuid.uuid4() if part.is_stream else _stamps(part.paths)
        return self.folder / (hashlib.sha256(ascii((self._job, part, content)).encode()).hexdigest() + _DONE)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def save(place: Path, blocks: Iterable[Scored]) -> None:
    """Save a part's scores, whole or not at all. Each block is an Arrow stream, as their types may differ."""
    with replacing(place, overwrite=True) as stream:
        for scored in blocks:
            table = pa.table({}) if scored.table is None else scored.table
            table = table.replace_schema_metadata({"notes": json.dumps([scored.problems, scored.skipped])})
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table)


def restore(place: Path) -> Iterator[Scored]:
    """Read back the blocks that `save` wrote."""
    with pa.OSFile(os.fsencode(place)) as stream:
        while stream.tell() < stream.size():
            table = pa.ipc.open_stream(stream).read_all()
            problems, skipped = json.loads(table.schema.metadata[b"notes"])
            table = table.replace_schema_metadata(None) if table.num_columns else None
            yield Scored(table, [Problem(*each) for each in problems], skipped)
