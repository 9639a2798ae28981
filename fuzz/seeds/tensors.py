from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from unflow import proto

_TYPES = "bool uint8 int16 int32 int64 uint32 uint64 float16 bfloat16 float32 float64 complex64"


def make(folder: Path) -> Iterator[bytes]:
    numbers = [np.arange(6).reshape(2, 3).astype(tf.as_dtype(name).as_numpy_dtype) for name in _TYPES.split()]
    for array in [*numbers, np.arange(70), np.array([[b"", b"word"]], object)]:
        yield tf.io.serialize_tensor(array).numpy()
        yield tf.make_tensor_proto(array.ravel()[1:2], shape=[100]).SerializeToString()
        yield proto.from_array(array, typed_fields=True).SerializeToString()
        if array.dtype not in (np.uint32, np.uint64):
            yield proto.from_array(array, proto.ArrayProto).SerializeToString()
