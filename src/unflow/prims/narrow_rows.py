"""Embedding tables in int8 or bfloat16, and the look-up that reads them in place.

A narrow table is a matrix of bytes. In int8, a row is its integers and then their scale as one bfloat16, so
that a look-up finds both in the same cache line. In bfloat16, it is just its numbers.
"""

from __future__ import annotations

import numpy as np

from unflow._process import paging
from unflow.dtypes import Array, float32, from_name, int8, uint8, uint16, uint32
from unflow.ir.values import Primitive, SourceAxes, Tensor, Type
from unflow.prims.indexing import gather_p, out_of_range

INT8, BFLOAT16 = "int8", "bfloat16"
PAGED = "paged"
"""In place of a precision: the exact table is read from its file, and none of it stays in memory."""

_SCALE_BYTES = 2
_LARGEST_INTEGER = 127
_LEAST_SCALE = np.finfo(float32).tiny
_LARGEST_PEAK = 3e38
"""A row with a larger number, once its scale is rounded up, would overflow as it is read."""
_PIECE_BYTES = 1 << 20
_SPAN_BYTES = 8 << 20


def row_bytes(width: int, precision: str) -> int:
    return {INT8: width + _SCALE_BYTES, BFLOAT16: 2 * width}.get(precision, 4 * width)


def width_of(table: Tensor, precision: str) -> int:
    """The numbers in a row of a table that is stored in that way."""
    length = table.shape[1]
    return {INT8: length - _SCALE_BYTES, BFLOAT16: length // 2}.get(precision, length)


def narrowed(table: Array, precision: str) -> Array:
    """A float32 matrix as a narrow table. If it has been paged out, little of it is in memory at a time."""
    out = np.empty((len(table), row_bytes(table.shape[1], precision)), uint8)
    step = max(_PIECE_BYTES // (4 * table.shape[1]), 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(table), step):
            piece = table[start : start + step]
            (_write_int8 if precision == INT8 else _write_bfloat16)(piece, out[start : start + step])
            paging.drop_pages(table[max(start - step, 0) : start + step])
    out.flags.writeable = False
    return out


def _write_int8(rows: Array, out: Array) -> None:
    """A row that int8 cannot hold, as one with NaN, gets the scale NaN. See `has_lost_rows`."""
    peaks = np.abs(rows).max(1, keepdims=True)
    scales = np.where(peaks <= _LARGEST_PEAK, np.maximum(peaks / _LARGEST_INTEGER, _LEAST_SCALE), np.nan)
    upper_halves = ((scales.view(uint32) + 0xFFFF) >> 16).astype(uint16)  # Rounded up, so nothing saturates.
    out[:, :-_SCALE_BYTES] = np.rint(rows / _as_float32(upper_halves)).astype(int8).view(uint8)
    out[:, -_SCALE_BYTES:] = upper_halves.view(uint8)


def _write_bfloat16(rows: Array, out: Array) -> None:
    halves = rows.astype(from_name(BFLOAT16)).view(uint16)
    if (infinite := (halves & 0x7FFF) == 0x7F80).any():  # The largest numbers must not be rounded up.
        halves[infinite] = rows[infinite].view(uint32) >> 16
    out[...] = halves.view(uint8)


def _as_float32(upper_halves: Array) -> Array:
    return np.left_shift(upper_halves, 16, dtype=uint32).view(float32)


def has_lost_rows(table: Array) -> bool:
    """Whether an int8 table was made from one that holds NaN, infinity or numbers beyond 3e38."""
    return bool(table[:, -_SCALE_BYTES:].view(uint16).max(initial=0) > 0x7F80)


def widened(rows: Array, precision: str) -> Array:
    """Some rows of a narrow table, which lie along the last axis, as float32."""
    if precision == BFLOAT16:
        return _as_float32(rows.view(uint16))
    out = rows[..., :-_SCALE_BYTES].view(int8).astype(float32)
    out *= _as_float32(rows[..., -_SCALE_BYTES:].view(uint16))
    return out


def read_paged(table: Array, ids: Array) -> Array:
    """`table[ids]` for a vector of valid ids. The system maps many pages for a row, so they are dropped."""
    out, order = np.empty((len(ids), table.shape[1]), table.dtype), np.argsort(ids)
    step = max(_SPAN_BYTES // (4 * table.shape[1]), 1)
    spans, firsts = np.unique(ids[order].astype(np.int64) // step, return_index=True)
    for span, places in zip(spans.tolist(), np.split(order, firsts[1:])):
        out[places] = table[ids[places]]
        paging.drop_pages(table[max(span - 1, 0) * step : (span + 2) * step])
    return out


class GatherRows(Primitive):
    """`table[ids]` as float32, from a table that is stored in a `precision` or is PAGED."""

    def numpy(self, table: Array, ids: Array, *, precision: str) -> Array:
        if precision != PAGED:
            return widened(gather_p.numpy(table, ids, axis=0, natural=False), precision)
        if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < len(table):
            raise out_of_range(ids, len(table))
        return read_paged(table, ids.ravel()).reshape(*ids.shape, table.shape[1])

    def infer(self, table: Tensor, ids: Tensor, *, precision: str) -> Type:
        return Type(float32, (*ids.shape, width_of(table, precision)))

    def source_axes(self, axis: int, /, table: Tensor, ids: Tensor, *, precision: str) -> SourceAxes:
        return [None, axis] if axis < ids.ndim else None


gather_rows = GatherRows("gather_rows")
