"""Ops that rank elements and search among sorted ones."""

from __future__ import annotations

import math

import numpy as np

from unflow.core.host import host
from unflow.core.values import Tensor, Type
from unflow.dtypes import Array, DType, float32, int32, int64, is_float, is_narrow_float
from unflow.errors import Error
from unflow.ops.grouping import as_count, expect_rank, stated_size
from unflow.ops.registry import op

_SMALL = 512
"""Up to this many elements, the fewest NumPy calls are the quickest way."""


def _top_k_types(x: Tensor, k: Tensor, *, dtype: DType) -> list[Type]:
    shape = (*x.shape[:-1], stated_size(k))
    return [Type(x.dtype, shape), Type(dtype, shape)]


@host(_top_k_types)
def top_k(x: Array, k: Array, *, dtype: DType) -> tuple[Array, Array]:
    """The largest `k` along the last axis, largest first, and their indices. Of equals, the first wins."""
    expect_rank(0, k=k)
    count = as_count(k, "k")
    if x.ndim == 0 or x.shape[-1] < count:
        raise Error(f"cannot take the top {count} from a tensor of shape {list(x.shape)}")
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    columns = _top_columns(rows.astype(float32) if is_narrow_float(x.dtype) else rows, count)
    shape = (*x.shape[:-1], count)
    return _pick(rows, columns).reshape(shape), columns.astype(dtype).reshape(shape)


def _pick(rows: Array, columns: Array) -> Array:
    return rows.take(columns + np.arange(len(rows))[:, None] * rows.shape[1])


def _top_columns(rows: Array, k: int) -> Array:
    width = rows.shape[1]
    if k == 0:
        return np.zeros((len(rows), 0), int64)
    if k == 1:
        return np.asarray(rows.argmax(1))[:, None]
    if rows.size <= _SMALL or 4 * k > width:
        return _descending_order(rows)[:, :k]
    top = np.partition(rows, width - k, axis=1)[:, width - k :]
    if (top != top).any():
        return _descending_order(rows)[:, :k]
    least = top[:, :1]
    [places] = (rows >= least).ravel().nonzero()
    if len(places) > len(rows) * k:
        tied = rows == least
        wanted = (top == least).sum(1, keepdims=True)
        [places] = ((rows > least) | (tied & (tied.cumsum(1, dtype=int32) <= wanted))).ravel().nonzero()
    places = places.reshape(-1, k)
    return _pick(places, _descending_order(rows.take(places))) % width


def _descending_order(rows: Array) -> Array:
    """A stable sort of each row."""
    if rows.size <= _SMALL or rows.itemsize != 4:
        return rows.shape[1] - 1 - rows[:, ::-1].argsort(1, kind="stable")[:, ::-1]
    # With the column in its low half, a key can go through NumPy's vectorised sort, which is not stable.
    if is_float(rows.dtype):
        bits = np.where(rows == rows, rows + 0, np.nan).view(int32)
        rows = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (~rows).astype(int64) << (31 if rows.dtype.kind == "u" else 32) | np.arange(rows.shape[1])
    keys.sort(axis=1)
    return np.asarray(keys & 0x7FFFFFFF)


@op(outputs="values indices", ignore="sorted")
def TopKV2(x: Tensor, k: Tensor, *, index_type: DType = int32) -> tuple[Tensor, ...]:
    return tuple(top_k(x, k, dtype=index_type))


@op(outputs="values indices", ignore="sorted")
def TopK(x: Tensor, *, k: int) -> tuple[Tensor, ...]:
    return TopKV2(x, np.array(k))


@host(lambda rows, values, *, dtype: Type(dtype, values.shape))
def search_sorted(rows: Array, values: Array, *, side: str, dtype: DType) -> Array:
    """Where each row of `values` would go in its sorted row. `side` is "left" or "right"."""
    if rows.ndim != 2 or values.ndim != 2 or len(rows) != len(values):
        raise Error(f"cannot search the shape {list(rows.shape)} for values of shape {list(values.shape)}")
    few = len(rows) <= 16 or values.shape[1] >= 32
    if not few or np.count_nonzero(rows[:, 1:] >= rows[:, :-1]) < rows.size - len(rows):
        return _bisect(rows, values, side).astype(dtype)
    out = np.empty(values.shape, dtype)
    for at in range(len(rows)):
        out[at] = rows[at].searchsorted(values[at], "left" if side == "left" else "right")
    if side == "left":
        out[values != values] = 0
    return out


def _bisect(rows: Array, values: Array, side: str) -> Array:
    """All searches in step. They probe where TensorFlow does, so rows with NaN or out of order agree too."""
    width, flat = rows.shape[1], rows.ravel()
    starts = np.arange(len(rows))[:, None] * width
    first, count = starts + np.zeros(values.shape, int64), np.full(values.shape, width)
    for _ in range(width.bit_length()):
        half = count >> 1
        middle = flat.take(first + half, mode="clip")
        beyond = (middle < values if side == "left" else ~(values < middle)) & (count > 0)
        first += beyond * (half + 1)
        count = (count - beyond) >> 1
    return np.asarray(first - starts)


@op
def LowerBound(sorted_inputs: Tensor, values: Tensor, *, out_type: DType = int32) -> Tensor:
    return search_sorted(sorted_inputs, values, side="left", dtype=out_type)


@op
def UpperBound(sorted_inputs: Tensor, values: Tensor, *, out_type: DType = int32) -> Tensor:
    return search_sorted(sorted_inputs, values, side="right", dtype=out_type)
