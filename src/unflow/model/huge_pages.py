"""Gathers a model's middling weights into chunks that the system can back with huge pages.

NumPy asks for huge pages from 4 MiB on. Without them, look-ups in many smaller embedding tables spend a
third of their time on misses of the processor's address cache.
"""

import math

import numpy as np

from unflow.dtypes import Array
from unflow.formats import Checkpoint
from unflow.formats.checkpoint import ALIGNMENT, allocate_aligned

_GATHERED_BYTES = range(64 << 10, 4 << 20)
_CHUNK_BYTES = 16 << 20
_FEWEST_VALUES = 2 << 20


class Chunks:
    """An `allocate` for `unflow.load`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._is_worthwhile = sum(math.prod(checkpoint.spec(name)[1]) for name in checkpoint) > _FEWEST_VALUES
        self._free = np.empty(0, np.uint8)

    def __call__(self, name: str, array: Array) -> Array:
        if not self._is_worthwhile or array.nbytes not in _GATHERED_BYTES or array.dtype.hasobject:
            return array
        if len(self._free) < array.nbytes:
            self._free = allocate_aligned((_CHUNK_BYTES,), self._free.dtype)
        moved = np.ndarray(array.shape, array.dtype, self._free)
        moved[...] = array
        self._free = self._free[array.nbytes + -array.nbytes % ALIGNMENT :]
        return moved
