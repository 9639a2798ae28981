"""From the paths, folders and globs that a user names to the parts of a job."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unflow.errors import FileError
from unflow.formats.files import os_error

STDIN = "-"
MEDIA_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".wav")
_CLUTTER = ("thumbs.db", "desktop.ini")
_MEDIA_PER_PART = 1024
_ROWS_PER_PART = 250_000


class Part(NamedTuple):
    """What is scored as a whole: a file, some of its row groups, or some images or sounds."""

    names: tuple[str, ...]
    paths: tuple[str, ...]
    """The same, made absolute."""
    size: int
    row_groups: range | None = None
    is_media: bool = False

    @property
    def is_stream(self) -> bool:
        return self.names[0] == STDIN or not os.path.isfile(self.paths[0])


def expand(inputs: Sequence[str]) -> list[str]:
    """The files in the order given; those of a folder or glob by name, with numbers by value."""
    files: dict[str, str] = {}
    for given in inputs:
        if re.match(r"\w\w+://", given):
            raise FileError(f"{given} is a URL. Copy it, mount it, or pipe it to standard input")
        found = [given if given == STDIN or os.path.lexists(given) else os.path.expanduser(given)]
        if given != STDIN and not os.path.lexists(found[0]) and re.search(r"[*?[]", given):
            matches = glob.glob(found[0], recursive=True)
            named = os.path.basename(given).startswith(("_", "."))
            found = [path for path in matches if named or not _is_clutter(os.path.basename(path))]
            if "**" in given:  # It has matched what the folders hold too.
                found = [path for path in found if not os.path.isdir(path)]
        names = [name for path in sorted(found, key=_natural) for name in _walk(path, ())]
        if not names:
            raise FileError(f"there are no files in {given}", code="NOT_FOUND")
        for name in names:
            key = name if name == STDIN else os.path.abspath(name)
            if key in files:
                raise FileError(f"{name} is named twice, so its rows would be scored twice")
            files[key] = name
    return list(files.values())


def _natural(name: str) -> tuple[list[object], str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))], name


def _is_clutter(name: str) -> bool:
    """Hidden files, Spark's and Hadoop's markers, and what desktops leave."""
    is_marker = name.startswith("_") and not os.path.splitext(name)[1]
    return name.startswith((".", "~$", "__MACOSX")) or is_marker or name.lower() in _CLUTTER


def _walk(path: str, above: tuple[str, ...]) -> Iterator[str]:
    if path == STDIN or not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:
        for name in sorted(os.listdir(path), key=_natural):
            if not _is_clutter(name):
                yield from _walk(os.path.join(path, name), (*above, real))


def _size(name: str) -> int:
    try:
        return 0 if name == STDIN else os.stat(name).st_size
    except OSError as error:
        raise os_error(name, error) from None


def split(files: Sequence[str], input_format: str | None) -> list[Part]:
    media = [name for name in files if input_format == "files" or (not input_format and _is_media(name))]
    if media and len(media) < len(files):
        other = next(name for name in files if not _is_media(name))
        raise FileError(
            f"{media[0]} is an image or a sound and {other} is not. Choose with a glob, like '*.jpg'"
        )
    parts = []
    for start in range(0, len(media), _MEDIA_PER_PART):
        names = tuple(media[start : start + _MEDIA_PER_PART])
        parts.append(Part(names, tuple(map(os.path.abspath, names)), sum(map(_size, names)), is_media=True))
    for name in [] if media else files:
        whole = Part((name,), (os.path.abspath(name),), _size(name))
        parts += _by_row_groups(whole) if input_format in (None, "parquet") else [whole]
    return parts


def _is_media(name: str) -> bool:
    return name.lower().endswith(MEDIA_SUFFIXES)


def _by_row_groups(whole: Part) -> list[Part]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if whole.is_stream:
        return [whole]
    try:
        with open(whole.paths[0], "rb") as file:
            metadata = pq.read_metadata(file)
    except (pa.ArrowException, OSError):  # Its reader will say what it is, or what is wrong.
        return [whole]
    starts, rows = [0], 0
    for group in range(metadata.num_row_groups - 1):
        rows += metadata.row_group(group).num_rows
        if rows >= _ROWS_PER_PART:
            starts, rows = [*starts, group + 1], 0
    bounds = itertools.pairwise([*starts, metadata.num_row_groups])
    return [whole._replace(size=whole.size // len(starts), row_groups=range(*pair)) for pair in bounds]
