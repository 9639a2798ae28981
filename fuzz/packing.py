"""Several files or values as one input, and a folder to write them to."""

import tempfile
from pathlib import Path

_SEPARATOR = b"\n--8<--\n"
_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)


def pack(*parts: bytes) -> bytes:
    return _SEPARATOR.join(parts)


def unpack(data: bytes, count: int) -> list[bytes]:
    return (data.split(_SEPARATOR, count - 1) + [b""] * count)[:count]
