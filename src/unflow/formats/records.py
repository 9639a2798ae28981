"""Reads and writes TFRecord files. A record is its length and its data, each followed by a checksum."""

import contextlib
import itertools
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

from unflow.errors import FileError
from unflow.formats.checksums import crc32c, mask
from unflow.formats.files import StrPath, os_error, recognise
from unflow.formats.replacing import replacing

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_MAX_READ = 64 << 20


class CutShort(FileError):
    """A file ends in the middle of a record."""


def read_records(source: StrPath | IO[bytes]) -> Iterator[bytes]:
    """The records of a path or an open binary file, one at a time, with their checksums verified."""
    with _opened(source, "rb") as (stream, name), _reading(name):
        for number in itertools.count(1):
            header = _read(stream, _HEADER.size)
            if not header:
                return
            if len(header) < _HEADER.size:
                raise CutShort(f"{name} is cut short in record {number}")
            size, checksum = _HEADER.unpack(header)
            if mask(crc32c(header[:8])) != checksum:
                if number == 1:
                    what = recognise(header + stream.read(512)) or "not an uncompressed TFRecord file"
                    raise FileError(f"{name} is {what}")
                raise FileError(f"{name} is damaged: the length of record {number} fails its checksum")
            record, footer = _read(stream, size), _read(stream, _FOOTER.size)
            if len(footer) < _FOOTER.size:
                raise CutShort(f"{name} is cut short in record {number}")
            if _FOOTER.pack(mask(crc32c(record))) != footer:
                raise FileError(f"{name} is damaged: record {number} fails its checksum")
            yield record


def is_header(head: bytes) -> bool:
    """Whether a file that starts with these bytes is an uncompressed TFRecord file."""
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == mask(crc32c(head[:8]))


def write_records(destination: StrPath | IO[bytes], records: Iterable[bytes]) -> None:
    """Write records to an open binary file, which stays open, or to a path.

    A file that exists is replaced only at the end, so the records may be read from it.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(destination, str | os.PathLike) and os.path.isfile(destination):
            destination = stack.enter_context(replacing(Path(destination).resolve(), overwrite=True))
        stream, _ = stack.enter_context(_opened(destination, "wb"))
        for record in records:
            header = _HEADER.pack(len(record), mask(crc32c(len(record).to_bytes(8, "little"))))
            stream.write(b"".join((header, record, _FOOTER.pack(mask(crc32c(record))))))


@contextlib.contextmanager
def _opened(file: StrPath | IO[bytes], mode: Literal["rb", "wb"]) -> Iterator[tuple[IO[bytes], str]]:
    if not isinstance(file, str | os.PathLike):
        yield file, str(getattr(file, "name", "") or "the stream")
        return
    try:
        stream = open(file, mode)  # noqa: SIM115
    except OSError as error:
        raise os_error(file, error) from None
    with stream:
        yield stream, os.fspath(file)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:  # The stream may be gzip's.
        raise FileError(f"{name} is damaged or cut short: {error}") from None


def _read(stream: IO[bytes], size: int) -> bytes:
    """`size` bytes, or all that are left. Memory follows what arrives, not what a header claims."""
    first = stream.read(size if size < _MAX_READ else _MAX_READ)
    if len(first) == size or not first:
        return first
    pieces, size = [first], size - len(first)
    while size and (piece := stream.read(min(size, _MAX_READ))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
