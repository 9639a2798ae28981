"""TensorProto, against TensorFlow, and PAI-EAS's ArrayProto. Both must survive being written and read."""

import contextlib
from random import Random

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from fuzz.mutation import mutate_message
from unflow import Error, dtypes, proto

_MOST_COMPARED = 10_000


def run(data: bytes) -> None:
    for kind in (proto.ArrayProto, proto.TensorProto):
        with contextlib.suppress(DecodeError, Error):
            message = kind.FromString(data)
            array = proto.to_array(message)
            if array.size > _MOST_COMPARED:
                continue
            _assert_same(proto.to_array(proto.from_array(array, kind, datatype=message.dtype)), array)
            if kind is proto.TensorProto and (message.dtype == proto.DT_STRING or array.dtype.kind in "iufc"):
                with contextlib.suppress(tf.errors.OpError, UnicodeDecodeError):
                    theirs = tf.raw_ops.ParseTensor(
                        serialized=data, out_type=dtypes.without_ref(message.dtype)
                    )
                    _assert_same(array, np.asarray(theirs.numpy(), array.dtype))


def _assert_same(got: dtypes.Array, want: dtypes.Array) -> None:
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if got.dtype.hasobject:
        assert list(map(repr, got.flat)) == list(map(repr, want.flat))
    else:
        assert got.tobytes() == want.tobytes() or np.array_equal(got, want, equal_nan=True)


def mutate(data: bytes, rng: Random) -> bytes:
    return mutate_message(rng.choice([proto.TensorProto] * 3 + [proto.ArrayProto]), data, rng)
