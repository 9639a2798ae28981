"""A request's strings as spans of one buffer, so that no Python object is made for each."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from unflow.dtypes import Array


class PackedInputs(dict[str, Array]):
    """Inputs whose strings are not Python objects, but int64 spans of `buffer`, which has one row."""

    buffer: Array

    @classmethod
    def of(cls, names: Iterable[str], spans: Iterable[Array], buffer: Array) -> "PackedInputs":
        inputs = cls(zip(names, spans))
        inputs.buffer = buffer[None]
        return inputs


def padded_buffer(parts: Iterable[bytes | memoryview], size: int) -> Array:
    """The parts, of `size` bytes in all, in a buffer of a power of two, as plans are looked up by shapes."""
    return np.frombuffer(b"".join([*parts, bytes((1 << size.bit_length()) - size)]), np.uint8)


class Pieces:
    """Cuts one flat array into tensors of given shapes."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        counts = list(map(math.prod, shapes))
        self.counts, self.total = np.array(counts, np.int64), sum(counts)
        ends = list(accumulate(counts))
        self._pieces = list(zip([0, *ends], ends, shapes))
        self._stacked = (len(shapes), *shapes[0]) if len(set(shapes)) == 1 and shapes[0] else None

    def split(self, flat: Array) -> Iterable[Array]:
        if self._stacked:
            return flat.reshape(self._stacked)
        return [flat[start:end].reshape(shape) for start, end, shape in self._pieces]
