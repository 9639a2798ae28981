"""Moves a call's tensors to the device and back. The small ones travel together, as one buffer of words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from unflow.compiler.backends.xla.table import Value
from unflow.dtypes import Array, DType, bool_, uint32

_MOST_PACKED_BYTES = 256 << 10
"""Copying so much takes about as long as starting one more transfer."""


class _Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    words: slice | None
    """Where it lies in the buffer. None if it travels alone."""

    @property
    def stored(self) -> DType:
        return uint32 if self.dtype == bool_ else self.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def is_small(self) -> bool:
        return self.stored.itemsize >= 4 and self.size <= _MOST_PACKED_BYTES

    def within(self, buffer: Array) -> Array:
        return np.ndarray(self.shape, self.stored, buffer, 4 * self.words.start)  # type: ignore[union-attr]


class Parcels:
    """How some tensors travel: as the buffer, if it holds any, and then the large ones."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._slots, self._length = list[_Slot](), 0
        slots = [_Slot(tuple(x.shape), np.dtype(x.dtype), None) for x in tensors]
        has_company = sum(slot.is_small for slot in slots) > 1
        for slot in slots:
            if has_company and slot.is_small:
                slot = slot._replace(words=slice(self._length, self._length + slot.size // 4))
                self._length += (slot.size + 7) // 8 * 2
            self._slots.append(slot)

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        alone = [(slot.shape, slot.dtype) for slot in self._slots if not slot.words]
        return [
            jax.ShapeDtypeStruct(*each) for each in [((self._length,), uint32)] * bool(self._length) + alone
        ]

    def pack(self, arrays: Sequence[Array]) -> list[Array]:
        """On the host. An array that is smaller than its slot is padded with zeros."""
        parcels = [buffer := np.zeros(self._length, uint32)] if self._length else []
        for slot, x in zip(self._slots, arrays):
            if slot.words or x.shape != slot.shape:
                room = slot.within(buffer) if slot.words else np.zeros(slot.shape, slot.dtype)
                room[... if x.shape == slot.shape else tuple(map(slice, x.shape))] = x
                x = room
            if not slot.words:
                parcels.append(x)
        return parcels

    def unpack(self, parcels: Sequence[jax.Array]) -> list[Array]:
        """On the host, as views that cannot be written to. It waits for the device."""
        for parcel in parcels[1:]:
            parcel.copy_to_host_async()
        rest = map(np.asarray, parcels)
        buffer: Any = next(rest) if self._length else None
        return [slot.within(buffer) if slot.words else next(rest) for slot in self._slots]

    def joined(self, values: Sequence[Value]) -> list[Value]:
        """As `pack`, in a program."""
        parts: list[Value] = []
        for slot, x in zip(self._slots, values):
            if slot.words:
                words = lax.bitcast_convert_type(x.astype(slot.stored), uint32).ravel()
                parts += [words, np.zeros(1, uint32)] if words.size % 2 else [words]
        alone = [x for slot, x in zip(self._slots, values) if not slot.words]
        return [lax.concatenate(parts, 0), *alone] if parts else alone

    def separated(self, parcels: Sequence[Value]) -> list[Value]:
        """As `unpack`, in a program."""
        rest = iter(parcels)
        buffer: Any = next(rest) if self._length else None

        def taken(slot: _Slot) -> Value:
            words = buffer[slot.words].reshape((*slot.shape, 2) if slot.stored.itemsize == 8 else slot.shape)
            return lax.bitcast_convert_type(words, slot.stored).astype(slot.dtype)

        return [taken(slot) if slot.words else next(rest) for slot in self._slots]
