from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from fuzz.targets.records import FROM_FILE, GZIP, REPAIR


def make(folder: Path) -> Iterator[bytes]:
    for flags in (0, REPAIR, REPAIR | FROM_FILE, GZIP):
        with tf.io.TFRecordWriter(str(folder / "records"), "GZIP" if flags & GZIP else "") as writer:
            for record in (b"first", b"", b"x" * 300):
                writer.write(record)
        yield bytes([flags]) + (folder / "records").read_bytes()
