"""The segments of a JPEG file, read as leniently as libjpeg reads them."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from unflow.errors import Error

_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd7\xff]")
"""Not a stuffed or a fill byte, nor a marker that stands alone within coded data."""
_SCAN, _JFIF, _ADOBE, END_OF_IMAGE = b"\xff\xda", b"\xff\xe0", b"\xff\xee", b"\xff\xd9"
_SEQUENTIAL, _PROGRESSIVE = b"\xc0\xc1\xc9", b"\xc2\xca"
_TABLES = b"\xc4\xcc\xdb\xdd"
_SKIPPED = bytes([0xDC, *range(0xE0, 0xF0), 0xFE])
_OPENING = b"\xff\xd8\xff\xee\0\x0eAdobe\0\x64\0\0\0\0"
"""Up to the byte that names the colour transform."""
HEIGHT_OFFSET = len(_OPENING) + 6
MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_MOST_SCANS = 500
"""Encoders write about ten. Each can be a dozen bytes, and cost a pass over the whole picture."""


class File(NamedTuple):
    data: bytes
    """With a plain header: libjpeg passes over stray bytes and odd metadata, but its wrappers do not."""
    height: int
    width: int
    sampling: list[tuple[int, int]]
    """The factors across and down, for each component."""
    luma_and_chroma: bool
    inverted: bool
    """Adobe stores CMYK as light, and not as ink."""
    single_scan: bool


def _segments(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Each segment up to the end of the image, with its marker and length, and the offset after it."""
    end = 2
    while found := _MARKER.search(data, end):
        start, end = found.span()
        if found[0] == END_OF_IMAGE:
            yield END_OF_IMAGE, end
            return
        if found[0][1] >= 0xC0:  # A lower one is damage, which libjpeg may pass over, and has no length.
            end += max(int.from_bytes(data[end : end + 2]), 2)
        if end <= len(data):
            yield data[start:end], end


def opened(data: bytes) -> File:
    frames, tables, jfif, transform = [], [], False, None
    for segment, end in _segments(data):
        if segment[:2] == _SCAN:
            scans = memoryview(data)[end - len(segment) :]
            break
        if segment[1] in _TABLES:
            tables.append(segment)
        elif segment[1] in _SEQUENTIAL + _PROGRESSIVE:
            frames.append(segment)
        elif segment[1] not in _SKIPPED:
            raise Error(f"the JPEG has the marker {segment[:2].hex()}, of a kind that is not decoded")
        elif segment[:2] == _JFIF and segment[4:9] == b"JFIF\0" and len(segment) >= 18:
            jfif = True
        elif segment[:2] == _ADOBE and segment[4:9] == b"Adobe" and len(segment) >= 16:
            transform = segment[15]
    else:
        raise Error("the JPEG data ends early")
    if len(frames) != 1:
        raise Error(f"the JPEG has {len(frames)} frame headers, not one")
    [frame] = frames
    bits, height, width, count = struct.unpack_from(">4xBHHB", frame)
    if bits != 8 or count not in MODES or len(frame) != 10 + 3 * count or not (height and width):
        raise Error(f"a JPEG of {height} x {width} with {count} components of {bits} bits is not decoded")
    if count == 3:
        mixed = jfif or (frame[10::3] != b"RGB" if transform is None else transform != 0)
    else:
        mixed = count == 4 and bool(transform)
    data = b"".join([_OPENING, bytes([mixed * (count - 2)]), frame, *tables, scans])
    sampling = [divmod(factors, 16) for factors in frame[11::3]]
    single_scan = frame[1] in _SEQUENTIAL and scans[4] == count
    return File(data, height, width, sampling, mixed, transform is not None, single_scan)


def shape(data: bytes) -> tuple[int, int, int]:
    file = opened(data)
    return file.height, file.width, len(file.sampling)


def is_whole(file: File) -> bool:
    if file.single_scan and file.data.endswith(END_OF_IMAGE):
        return True
    markers = [segment[:2] for segment, _ in _segments(file.data)]
    if (scans := markers.count(_SCAN)) > _MOST_SCANS:
        raise Error(f"a JPEG of {scans} scans is over the limit of {_MOST_SCANS}", code="RESOURCE_EXHAUSTED")
    return markers[-1] == END_OF_IMAGE
