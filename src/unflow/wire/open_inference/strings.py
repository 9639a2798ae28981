"""BYTES tensors in the raw form, in which each string follows its length as four little-endian bytes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from unflow.dtypes import Array, Tensors
from unflow.errors import InputError
from unflow.kernels.jit import Bytes, Int64s, OutInt64s, kernel
from unflow.kernels.strings.spans import LARGEST_BUFFER, span
from unflow.wire import request_limits
from unflow.wire.packed import PackedInputs, Pieces, padded_buffer

_LENGTH = struct.Struct("<I")
_FEW = 128
"""Up to this many strings, a request does not wait for Numba to start."""


def to_raw(array: Array) -> bytes:
    items = array.ravel().tolist()
    return b"".join(chain.from_iterable(zip(map(_LENGTH.pack, map(len, items)), items)))


class StringReader:
    """Reads all the string tensors of a request together."""

    def __init__(self, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> None:
        self._names, self._pieces = names, Pieces(shapes)
        request_limits.check_count(self._pieces.total)

    def read(self, raws: Sequence[bytes], may_pack: bool = False) -> Tensors:
        """The tensors by name. With `may_pack`, many strings come as `PackedInputs`."""
        pieces, size = self._pieces, sum(map(len, raws))
        if pieces.total <= _FEW or not _LENGTH.size * pieces.total <= size <= LARGEST_BUFFER // 2:
            return dict(zip(self._names, pieces.split(self._one_by_one(raws))))
        buffer, spans = padded_buffer(raws, size), np.empty(pieces.total, np.int64)
        sizes = np.fromiter(map(len, raws), np.int64, len(raws))
        if (faulty := _find_strings(buffer, sizes, pieces.counts, spans)) >= 0:
            raise self._misfit(faulty)
        if may_pack:
            return PackedInputs.of(self._names, pieces.split(spans), buffer)
        from unflow.prims import unpack

        return dict(zip(self._names, pieces.split(unpack.numpy(buffer, spans))))

    def _one_by_one(self, raws: Sequence[bytes]) -> Array:
        items: list[bytes] = []
        length_at = _LENGTH.unpack_from
        for index, (raw, count) in enumerate(zip(raws, self._pieces.counts.tolist())):
            end = 0
            try:
                for _ in range(count):
                    start = end + 4
                    end = start + length_at(raw, end)[0]
                    items.append(raw[start:end])
            except struct.error:
                raise self._misfit(index) from None
            if end != len(raw):
                raise self._misfit(index)
        return np.fromiter(items, object, len(items))

    def _misfit(self, index: int) -> InputError:
        return InputError(
            f"input {self._names[index]!r}: its data is not the {self._pieces.counts[index]} strings that its"
            " shape takes, each after its length in four bytes"
        )


def prepare() -> None:
    """Compile the kernel, so that the first large request does not wait for Numba."""
    _find_strings.compiled  # noqa: B018


@kernel
def _find_strings(data: Bytes, sizes: Int64s, counts: Int64s, spans: OutInt64s) -> int:
    """Fill `spans`. Returns the first tensor that is not exactly its count of strings, or else -1."""
    at, end, found = 0, 0, 0
    for tensor in range(len(sizes)):
        end += sizes[tensor]
        for _ in range(counts[tensor]):
            if at + 4 > end:
                return tensor
            length: Any = 0
            for place in range(4):
                length |= np.int64(data[np.uint64(at + place)]) << 8 * place
            spans[found] = span(at + 4, length)
            at, found = at + 4 + length, found + 1
        if at != end:
            return tensor
    return -1
