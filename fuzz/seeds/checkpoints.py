from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from fuzz.packing import pack

_MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)
_GROUPS = [
    [("a", "", _MATRIX), ("a/b", "", np.int64(7)), ("flags", "", np.array([True, False]))],
    [("words", "", np.array([[b"", b"a\0"], [b"x" * 130, b"word"]], object)), ("none", "", _MATRIX[:0])],
    [("rows", "4 3 0,1:-", _MATRIX[:1]), ("rows", "4 3 1,3:-", _MATRIX[1:])],
    [("columns", "4 3 -:0,2", _MATRIX[:, :2]), ("columns", "4 3 -:2,1", _MATRIX[:, 2:])],
    [("half", "", np.float16([1, 2])), ("complex", "", np.complex64([1j])), ("bytes", "", np.uint8([1, 2]))],
]


def make(folder: Path) -> Iterator[bytes]:
    for number, group in enumerate(_GROUPS):
        names, specs, values = map(list, zip(*group))
        v1, v2, merged = (str(folder / f"{kind}-{number}") for kind in ("v1", "v2", "merged"))
        tf.raw_ops.SaveSlices(filename=v1, tensor_names=names, shapes_and_slices=specs, data=values)
        yield pack(Path(v1).read_bytes(), b"")
        tf.raw_ops.SaveV2(prefix=v2, tensor_names=names, shape_and_slices=specs, tensors=values)
        yield _bundle(v2)
        # Merging compresses the index with Snappy.
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[v2], destination_prefix=merged, delete_old_dirs=False
        )
        yield _bundle(merged)
    items = tf.raw_ops.TensorListFromTensor(tensor=_MATRIX, element_shape=[3])
    tf.raw_ops.SaveV2(
        prefix=str(folder / "list"), tensor_names=["list"], shape_and_slices=[""], tensors=[items]
    )
    yield _bundle(str(folder / "list"))


def _bundle(prefix: str) -> bytes:
    return pack(Path(f"{prefix}.index").read_bytes(), Path(f"{prefix}.data-00000-of-00001").read_bytes())
