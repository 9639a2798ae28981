"""TFRecord files. The first byte says whether their checksums are repaired, and how they are opened."""

import gzip
import io

from fuzz.packing import SCRATCH
from unflow import Error
from unflow.formats import read_records, write_records
from unflow.formats.checksums import crc32c, mask

REPAIR, FROM_FILE, GZIP = 1, 2, 4


def run(data: bytes) -> None:
    flags, content = sum(data[:1]), data[1:]
    if flags & GZIP:
        list(read_records(gzip.GzipFile(fileobj=io.BytesIO(content))))  # type: ignore[arg-type]
        return
    if flags & REPAIR:
        content = _repaired(content)
    if flags & FROM_FILE:
        (SCRATCH / "records").write_bytes(content)
    written = io.BytesIO()
    try:
        write_records(
            written, read_records(SCRATCH / "records" if flags & FROM_FILE else io.BytesIO(content))
        )
    except Error:
        assert content.startswith(written.getvalue()) and content != written.getvalue()
        raise
    assert written.getvalue() == content


def _repaired(content: bytes) -> bytes:
    mended, at = bytearray(content), 0

    def mend(start: int, end: int) -> None:
        if end + 4 <= len(content):
            mended[end : end + 4] = mask(crc32c(content[start:end])).to_bytes(4, "little")

    while at < len(content):
        end = at + 12 + int.from_bytes(content[at : at + 8], "little")
        mend(at, at + 8)
        mend(at + 12, end)
        at = end + 4
    return bytes(mended)
