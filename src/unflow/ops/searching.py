"""Ops that rank elements and search among sorted ones."""

from __future__ import annotations

import math

import numpy as np

from unflow import prims as p
from unflow.dtypes import Array, DType, bool_, float32, float64, int32, int64, is_float, is_narrow_float
from unflow.errors import Error
from unflow.ir.values import Tensor, Type
from unflow.kernels.intrinsics import SCANNED
from unflow.kernels.ranking import (
    LAST_COLUMN,
    SHORT_ROW,
    keep_best,
    keep_best_products,
    rank_short_rows,
    read_candidates,
)
from unflow.kernels.sequences import among_top, top_heaps
from unflow.ops.framework.registry import op
from unflow.ops.helpers.grouping import as_count, expect_rank, stated_size
from unflow.prims.axes import leading_axes
from unflow.prims.fast_paths import MANY
from unflow.prims.host import host

_SMALL = 512
"""Up to this many elements, the fewest NumPy calls are the quickest way."""
_GROUPS_A_RANK = 4
_WEIGHTS_IN_CACHE = 2**12
"""So many weights stay in the first-level cache while every row is multiplied by them."""


def _top_k_types(x: Tensor, k: Tensor, *, dtype: DType) -> list[Type]:
    shape = (*x.shape[:-1], stated_size(k))
    return [Type(x.dtype, shape), Type(dtype, shape)]


@host(_top_k_types, source_axes=leading_axes(1))
def top_k(x: Array, k: Array, *, dtype: DType, ordered: bool = True) -> tuple[Array, Array]:
    """The largest `k` along the last axis, largest first, and their indices.

    Of equals, the first wins. NaN ranks below every number; in TensorFlow its rank depends on its position.
    """
    count = as_count(k, "k")
    if x.ndim == 0 or x.shape[-1] < count:
        raise Error(f"cannot take the top {count} from a tensor of shape {list(x.shape)}")
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if x.shape[-1] - 1 > np.iinfo(dtype).max:
        raise Error(f"{dtype} cannot index an axis of size {x.shape[-1]}")
    scores = rows.astype(float32) if is_narrow_float(x.dtype) else rows
    shape = (*x.shape[:-1], count)
    suits_kernel = ordered and scores.dtype == float32 and scores.size >= MANY
    if suits_kernel and x.shape[-1] <= SHORT_ROW and count > 1:
        values, columns = np.empty((len(rows), count), float32), np.empty((len(rows), count), int64)
        held = np.full(2 * SHORT_ROW, np.iinfo(int64).min)
        rank_short_rows(np.ascontiguousarray(scores), held, values, columns)
        return values.astype(x.dtype, copy=False).reshape(shape), columns.astype(dtype).reshape(shape)
    if suits_kernel and suits_threshold(count, x.shape[-1]):
        keep_best(np.ascontiguousarray(scores), count, candidates := _room_for(len(rows), count))
        return _ranked(candidates, shape, x.dtype, dtype)
    if ordered or not 1 < count < x.shape[-1]:
        columns = _top_columns(scores, count)
    else:
        columns = _heap_columns(scores, count)
    return _pick(rows, columns).reshape(shape), columns.astype(dtype).reshape(shape)


def suits_threshold(k: int, width: int) -> bool:
    """Whether a threshold passes over enough of a row to beat a sort of it all."""
    return 0 < 4 * k <= width <= LAST_COLUMN


def _room_for(rows: int, k: int) -> Array:
    return np.empty((rows, 2 * (k + SCANNED)), int64)


def _ranked(
    candidates: Array, shape: tuple[int, ...], dtype: DType, index_type: DType
) -> tuple[Array, Array]:
    best = candidates[:, : shape[-1]].copy()
    best.sort()
    values, columns = np.empty(best.shape, float32), np.empty(best.shape, int64)
    read_candidates(best, values, columns)
    return values.astype(dtype, copy=False).reshape(shape), columns.astype(index_type).reshape(shape)


@host(
    lambda x, w, bias, *, k, dtype: [Type(each, (*x.shape[:-1], k)) for each in (float32, dtype)],
    source_axes=lambda axis, x, w, bias, **params: [axis, None, None] if axis < x.ndim - 1 else None,
)
def top_products(x: Array, w: Array, bias: Array, *, k: int, dtype: DType) -> tuple[Array, Array]:
    """`top_k(x @ w + bias, k)` in float32, without storing the products.

    `w` is contiguous and has at least SCANNED columns. An empty bias stands for zeros.
    """
    rows = np.ascontiguousarray(x).reshape(math.prod(x.shape[:-1]), len(w))
    block = min(max(_WEIGHTS_IN_CACHE // len(w), SCANNED), w.shape[1]) // SCANNED * SCANNED
    room = np.empty(len(rows), int64), np.empty(len(rows), float32), np.empty(block, float32)
    keep_best_products(rows, w, bias, k, candidates := _room_for(len(rows), k), *room)
    return _ranked(candidates, (*x.shape[:-1], k), float32, dtype)


def _integer_keys(x: Array) -> Array:
    """Integers that are ordered as the float32 or float64 of `x` are, with NaN below all others."""
    bits = (x + 0).view(f"i{x.itemsize}")  # The sum turns -0 into 0.
    limits = np.iinfo(bits.dtype)
    bits ^= (bits >> limits.bits - 1) & limits.max
    bits[x != x] = limits.min
    return np.asarray(bits)


def _pick(rows: Array, columns: Array) -> Array:
    return np.asarray(rows.take(columns + np.arange(len(rows))[:, None] * rows.shape[1]))


def _heap_columns(rows: Array, k: int) -> Array:
    """The columns of each row's largest `k`, in the order of TensorFlow's heap.

    TensorFlow promises no order, but what follows in a model sees that one.
    """
    if is_float(rows.dtype) and np.isnan(rows).any():
        rows = _integer_keys(rows)
    exact = is_float(rows.dtype) or rows.itemsize < 8
    keys = rows if exact else np.unique(rows, return_inverse=True)[1]
    heaps = np.empty((len(rows), k + 1), int64)
    top_heaps(np.ascontiguousarray(keys, float64).ravel(), rows.shape[1], heaps)
    return heaps[:, :k]


def _top_columns(rows: Array, k: int) -> Array:
    """The columns of each row's largest `k`, largest first. NumPy's searches take NaN for the largest."""
    width = rows.shape[1]
    if k == 0:
        return np.zeros((len(rows), 0), int64)
    if k == 1:
        columns = np.asarray(rows.argmax(1))[:, None]
        return _top_columns(_integer_keys(rows), k) if _has_nan(_pick(rows, columns)) else columns
    if rows.size <= _SMALL or 4 * k > width:
        return _descending_order(rows)[:, :k]
    if (
        rows.size >= MANY
        and width >= 4 * _GROUPS_A_RANK * k
        and (found := _above_maxima(rows, k)) is not None
    ):
        return found
    top = np.partition(rows, width - k, axis=1)[:, width - k :]
    if _has_nan(top):
        return _top_columns(_integer_keys(rows), k)
    least = top[:, :1]
    [places] = (rows >= least).ravel().nonzero()
    if len(places) > len(rows) * k:
        tied = rows == least
        wanted = (top == least).sum(1, keepdims=True)
        [places] = ((rows > least) | (tied & (tied.cumsum(1, dtype=int32) <= wanted))).ravel().nonzero()
    chosen = places.reshape(-1, k)
    return np.asarray(_pick(chosen, _descending_order(rows.take(chosen))) % width)


def _above_maxima(rows: Array, k: int) -> Array | None:
    """Sorts only what reaches the k-th largest maximum of some groups. It gives None for NaN or many ties."""
    width, groups = rows.shape[1], max(_GROUPS_A_RANK * k, _SMALL // 2)
    if width < groups:
        return None
    maxima = rows[:, : width - width % groups].reshape(len(rows), -1, groups).max(1)
    [places] = (rows >= np.partition(maxima, -k, axis=1)[:, -k, None]).ravel().nonzero()
    if _has_nan(maxima) or len(places) > _GROUPS_A_RANK * k * len(rows):
        return None
    owners, columns = np.divmod(places, width)
    values = rows[owners, columns]
    ranked = columns[np.lexsort((-values if is_float(rows.dtype) else ~values, owners))]
    return np.asarray(ranked[owners.searchsorted(np.arange(len(rows)))[:, None] + np.arange(k)])


def _has_nan(x: Array) -> bool:
    return bool(np.count_nonzero(x != x))


def _descending_order(rows: Array) -> Array:
    """The order of a stable sort of each row, from the largest down, with NaN last."""
    if rows.size <= _SMALL or rows.itemsize != 4:
        return np.asarray((-rows if is_float(rows.dtype) else ~rows).argsort(1, kind="stable"))
    # With the column in its low half, a key can go through NumPy's vectorised sort, which is not stable.
    if is_float(rows.dtype):
        rows = _integer_keys(rows)
    keys = (~rows).astype(int64) << (31 if rows.dtype.kind == "u" else 32) | np.arange(rows.shape[1])
    keys.sort(axis=1)
    return np.asarray(keys & 0x7FFFFFFF)


@op(outputs="values indices")
def TopKV2(x: Tensor, k: Tensor, *, sorted: bool = True, index_type: DType = int32) -> tuple[Tensor, ...]:
    return tuple(top_k(x, k, dtype=index_type, ordered=sorted))


@op(outputs="values indices")
def TopK(x: Tensor, *, k: int, sorted: bool = True) -> tuple[Tensor, ...]:
    return TopKV2(x, np.array(k), sorted=sorted)


@op(outputs="values indices", ignore="recall_target reduction_input_size_override aggregate_to_topk")
def ApproxTopK(
    x: Tensor, *, k: int, reduction_dimension: int = -1, is_max_k: bool = True
) -> tuple[Tensor, ...]:
    """The exact top `k`, which TensorFlow's CPU kernel also gives."""
    axis = p.canonical_axis(reduction_dimension, x.ndim)
    values, indices = TopK(p.moveaxis(x if is_max_k else -x, axis, -1), k=k)
    return p.moveaxis(values if is_max_k else -values, -1, axis), p.moveaxis(indices, -1, axis)


@host(
    lambda predictions, targets, k: Type(bool_, targets.shape[:1]), source_axes=lambda axis, *_: [0, 0, None]
)
def in_top_k(predictions: Array, targets: Array, k: Array) -> Array:
    """Whether each row's target is among its largest `k`.

    Ties are all in. A target out of range is not, nor is any in a row that is not finite.
    """
    expect_rank(0, k=k)
    if predictions.ndim != 2 or targets.shape != predictions.shape[:1]:
        raise Error(f"targets of shape {list(targets.shape)} do not fit the shape {list(predictions.shape)}")
    if not predictions.size:
        return np.zeros(len(targets), bool_)
    columns = targets.clip(0, predictions.shape[1] - 1)
    if predictions.dtype == float32 and predictions.size >= MANY:
        found = np.empty(len(targets), bool_)
        among_top(np.ascontiguousarray(predictions), columns.astype(int64), int(k), found)
        return np.asarray(found & (columns == targets))
    better = (predictions > _pick(predictions, columns[:, None])).sum(1, dtype=int32)
    return np.asarray((better < k) & (columns == targets) & np.isfinite(predictions).all(1))


@op
def InTopKV2(predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    return in_top_k(predictions, targets, k)


@op
def InTopK(predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return in_top_k(predictions, targets, np.array(k))


@host(lambda x, n: Type(x.dtype, x.shape[:-1]), source_axes=leading_axes(1))
def nth_element(x: Array, n: Array, *, reverse: bool) -> Array:
    """The element at place `n` of each sorted row. NaN comes last, in either direction."""
    place = as_count(n, "n")
    if x.ndim == 0 or place >= x.shape[-1]:
        raise Error(f"a tensor of shape {list(x.shape)} has no element {place} on its last axis")
    rows = x.astype(float32) if is_narrow_float(x.dtype) else x
    if reverse and is_float(x.dtype):
        return (-np.partition(-rows, place)[..., place]).astype(x.dtype)
    place = -1 - place if reverse else place
    return np.partition(rows, place)[..., place].astype(x.dtype)


@op
def NthElement(x: Tensor, n: Tensor, *, reverse: bool = False) -> Tensor:
    return nth_element(x, n, reverse=reverse)


@host(
    lambda rows, values, *, dtype: Type(dtype, values.shape),
    source_axes=lambda axis, *_, **params: [None, 1] if axis else [0, 0],
)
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
    """Runs all binary searches in step. They probe where TensorFlow does, so unsorted rows agree too."""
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
