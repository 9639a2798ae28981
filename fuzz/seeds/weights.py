import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from fuzz.packing import pack
from unflow import write_checkpoint


def make(folder: Path) -> Iterator[bytes]:
    ours: dict[str, Any] = {
        "flags": np.array([True, False]),
        "narrow": np.ones((2, 2), ml_dtypes.bfloat16),
        "words": np.array([b"a\0", b"word"], object),
    }
    for name in ("ours.safetensors", "ours.npz"):
        write_checkpoint(folder / name, ours)
    by_columns = np.arange(6, dtype=">i4").reshape(2, 3).T
    np.savez_compressed(folder / "numpy.npz", by_columns=by_columns, text=np.array(["a", "é"]), one=1.5)
    for path in sorted(folder.iterdir()):
        yield path.read_bytes()
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                yield from (pack(archive.read(member), member.comment) for member in archive.infolist())
