"""tf.Example and tf.SequenceExample, against TensorFlow. The first byte picks the parser."""

from random import Random

import tensorflow as tf

from fuzz.comparing import Pair
from fuzz.kernels import interpret_kernels
from fuzz.mutation import mutate_bytes, mutate_message
from unflow import proto

interpret_kernels()

_TYPES = {"i": tf.int64, "floats": tf.float32, "some_long_words": tf.string}
_FIXED = {
    key: tf.io.FixedLenFeature([2], dtype, ["", ""] if dtype == tf.string else [0, 1])
    for key, dtype in _TYPES.items()
}
_SPARSE = {key: tf.io.VarLenFeature(dtype) for key, dtype in _TYPES.items()}
_RAGGED = {key: tf.io.RaggedFeature(dtype) for key, dtype in _TYPES.items()}
_PADDED = {
    key: tf.io.FixedLenSequenceFeature([2], dtype, allow_missing=True) for key, dtype in _TYPES.items()
}
PAIRS = [
    *(
        Pair(lambda x, spec=spec: tf.io.parse_example(x, spec))
        for spec in (_FIXED, _SPARSE, _RAGGED, _PADDED)
    ),
    Pair(lambda x: tf.io.parse_sequence_example(x, _FIXED, _SPARSE)),
    Pair(lambda x: tf.io.parse_sequence_example(x, _SPARSE, _PADDED)),
    Pair(lambda x: tf.io.parse_sequence_example(x, _RAGGED, _RAGGED)),
]


def run(data: bytes) -> None:
    choice, message = sum(data[:1]), data[1:]
    # Alone, a message ends where the buffer does. In a batch, a stray offset reads its neighbour.
    PAIRS[choice % len(PAIRS)].check([message, b"", message] if choice & 128 else [message])


def mutate(data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.6:
        return mutate_bytes(data, rng)
    return data[:1] + mutate_message(proto.SequenceExample, data[1:], rng)
