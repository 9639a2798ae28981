"""Ops that find distinct values, and that count values in bins."""

from __future__ import annotations

from typing import Any

import numpy as np

from unflow import prims as p
from unflow.dtypes import Array, DType, float64, int16, int32, int64, is_integer, is_narrow_float
from unflow.errors import Error
from unflow.ir.sizes import smaller
from unflow.ir.values import Tensor, Type
from unflow.ops.framework.registry import op
from unflow.ops.helpers.grouping import (
    as_count,
    bounds,
    combine_into,
    expect_rank,
    number_distinct,
    row_ids,
    row_keys,
    row_lengths,
    runs,
    sorting_order,
    stated_shape,
    stated_size,
)
from unflow.ops.sparse import Sparse, check_inside, check_sparse, sparse_types, with_one_length
from unflow.prims.host import Host, host

_COUNT_OUTPUTS = "output_indices output_values output_dense_shape"

_IN_CACHE = 2**15
"""The temporaries for this many values stay in the cache."""


@host(lambda x, *, dtype: [Type(x.dtype, (None,)), Type(dtype, x.shape[:1])])
def unique(x: Array, *, dtype: DType) -> tuple[Array, Array]:
    """The distinct elements in the order of their first occurrence, and each element's place among them."""
    expect_rank(1, x=x)
    # In 16 bits, TensorFlow tells -0 from 0.
    firsts, numbers = number_distinct(
        np.where(x == x, x.view(int16), np.nan) if is_narrow_float(x.dtype) else x
    )
    return x[firsts], numbers.astype(dtype, copy=False)


@op(outputs="y idx")
def Unique(x: Tensor, *, out_idx: DType = int32) -> tuple[Tensor, ...]:
    return tuple(unique(x, dtype=out_idx))


def _unique_slices_types(x: Tensor, *, axis: int, dtype: DType) -> list[Type]:
    return [Type(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :])), Type(dtype, (x.shape[axis],))]


@host(_unique_slices_types)
def unique_slices(x: Array, *, axis: int, dtype: DType) -> tuple[Array, Array]:
    slices = np.moveaxis(x, axis, 0)
    # Once equal elements have equal numbers, equal slices have equal bytes.
    codes = np.ascontiguousarray(slices if is_integer(x.dtype) else number_distinct(slices.ravel())[1])
    keys = (
        codes.ravel().view(f"V{codes.nbytes // len(slices)}").astype(object)
        if x.size
        else np.zeros(len(slices))
    )
    firsts, numbers = number_distinct(keys)
    return x.take(firsts, axis), numbers.astype(dtype, copy=False)


@op(outputs="y idx")
def UniqueV2(x: Tensor, axis: Tensor, *, out_idx: DType = int32) -> tuple[Tensor, ...]:
    if axis.ndim != 1 or len(axis) > 1:
        raise Error(f"axis must be a vector of at most one element, not {axis}")
    along = p.canonical_axis(axis, x.ndim) if len(axis) else None
    if along is None or x.ndim == 1:
        return Unique(x, out_idx=out_idx)
    return tuple(unique_slices(x, axis=along, dtype=out_idx))


@host(lambda numbers, distinct, *, axis: Type(numbers.dtype, (distinct.shape[axis],)))
def occurrences(numbers: Array, distinct: Array, *, axis: int) -> Array:
    return np.bincount(numbers, minlength=distinct.shape[axis]).astype(numbers.dtype)


@op(outputs="y idx count")
def UniqueWithCounts(x: Tensor, *, out_idx: DType = int32) -> tuple[Tensor, ...]:
    y, idx = Unique(x, out_idx=out_idx)
    return y, idx, occurrences(idx, y, axis=0)


@op(outputs="y idx count")
def UniqueWithCountsV2(x: Tensor, axis: Tensor, *, out_idx: DType = int32) -> tuple[Tensor, ...]:
    y, idx = UniqueV2(x, axis, out_idx=out_idx)
    return y, idx, occurrences(idx, y, axis=int(axis.sum()))


@host(lambda x, y, *, dtype: [Type(x.dtype, (None,)), Type(dtype, (None,))])
def list_diff(x: Array, y: Array, *, dtype: DType) -> tuple[Array, Array]:
    expect_rank(1, x=x, y=y)
    if x.dtype.hasobject or len(x) + len(y) < 256:
        found = np.fromiter(map(set(y.tolist()).__contains__, x.tolist()), bool, len(x))
    else:
        found = np.isin(x, y)
    [kept] = (~found).nonzero()
    return x[kept], kept.astype(dtype)


@op(outputs="out idx")
def ListDiff(x: Tensor, y: Tensor, *, out_idx: DType = int32) -> tuple[Tensor, ...]:
    return tuple(list_diff(x, y, dtype=out_idx))


def _check_counted(values: Array, weights: Array) -> int:
    """Check the values and their weights. Returns the largest value, or -1 if there is none."""
    if weights.size and weights.shape != values.shape:
        raise Error(f"weights of shape {list(weights.shape)} do not fit the shape {list(values.shape)}")
    low, high = bounds(values)
    if low < 0:
        raise Error(f"cannot count the negative value {low}")
    return high


def _tally(bins: Array, size: int, weights: Array, binary: bool) -> Array:
    """Add up the weights in each bin. Without weights, each value counts as one."""
    if not (weights.size or binary):
        return np.bincount(bins, minlength=size).astype(weights.dtype, copy=False)
    out = np.zeros(size, weights.dtype)
    if binary:
        out[bins] = 1
    else:
        combine_into(out, bins, weights, "add")
    return out


def _count(
    values: Array, size: Array, weights: Array, binary: bool, rows: Array | None = None, height: int = 1
) -> Array:
    """A vector of bins or, given the row of each value, a matrix. Values of `size` and more are dropped."""
    width = as_count(size, "size")
    high = _check_counted(values, weights)
    bins, weights = (values if rows is None else rows * width + values).ravel(), weights.ravel()
    if high >= width:
        kept = values.ravel() < width
        bins, weights = bins[kept], weights[kept] if weights.size else weights
    out = _tally(bins, height * width, weights, binary)
    return out if rows is None else out.reshape(height, width)


@host(
    lambda values, size, weights: Type(weights.dtype, (stated_size(size),)),
    ragged_axes=lambda values, *_: "n>a #a n? -> a" if values.ndim == 1 else None,
)
def bincount(values: Array, size: Array, weights: Array) -> Array:
    return _count(values.ravel(), size, weights.ravel(), False)


@op
def Bincount(values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return bincount(values, size, weights)


@host(
    lambda values, size, weights: Type(weights.dtype, (*values.shape[:-1], stated_size(size))),
    ragged_axes=lambda values, *_, binary: "n>a #a n? -> a" if values.ndim == 1 else "a . a? -> a",
)
def dense_bincount(values: Array, size: Array, weights: Array, *, binary: bool) -> Array:
    if values.ndim < 2:
        return _count(values, size, weights, binary)
    expect_rank(2, input=values)
    return _count(values, size, weights, binary, np.arange(len(values))[:, None], len(values))


@op
def DenseBincount(values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    if values.ndim == weights.ndim == 1 and not binary_output:
        return bincount(values, size, weights)
    return dense_bincount(values, size, weights, binary=binary_output)


def _sparse_rows(indices: Array, values: Array, shape: Array) -> tuple[Array | None, int]:
    sizes = check_sparse(indices, values, shape)
    if not sizes:
        raise Error("cannot count in a sparse tensor of rank 0")
    check_inside(indices, sizes)
    return (None, 1) if len(sizes) == 1 else (indices[:, 0], sizes[0])


def _sparse_bins_type(indices: Tensor, values: Tensor, shape: Tensor, size: Tensor, weights: Tensor) -> Type:
    sizes = stated_shape(shape)
    return Type(weights.dtype, None if sizes is None else (*sizes[:-1][:1], stated_size(size)))


@host(
    _sparse_bins_type,
    ragged_axes=lambda indices, *_, binary: "n>a n #a,~ . n? -> a" if indices.shape[1] == 2 else None,
)
def sparse_bincount(
    indices: Array, values: Array, shape: Array, size: Array, weights: Array, *, binary: bool
) -> Array:
    return _count(values, size, weights, binary, *_sparse_rows(indices, values, shape))


@op
def SparseBincount(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    size: Tensor,
    weights: Tensor,
    *,
    binary_output: bool = False,
) -> Tensor:
    return sparse_bincount(indices, values, shape, size, weights, binary=binary_output)


@host(
    lambda splits, values, size, weights: Type(weights.dtype, (splits.shape[0] - 1, stated_size(size))),
    ragged_axes="a|n n . n? -> a",
)
def ragged_bincount(splits: Array, values: Array, size: Array, weights: Array, *, binary: bool) -> Array:
    lengths = row_lengths(splits, values.size)
    return _count(values.ravel(), size, weights.ravel(), binary, row_ids(lengths), len(lengths))


@op
def RaggedBincount(
    splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False
) -> Tensor:
    return ragged_bincount(splits, values, size, weights, binary=binary_output)


def _count_sparsely(
    values: Array, weights: Array, rows: Array | None, height: int, *, least: int, most: int, binary: bool
) -> Sparse:
    """The bins that are not empty. There are `most` bins to a row or, if that is -1, at least `least`."""
    high = _check_counted(values, weights)
    width = most if most >= 0 else max(high + 1, least, 1)
    [kept] = (values.ravel() < width).nonzero()
    columns = [values.ravel()] if rows is None else [rows, values.ravel()]
    bins = np.stack(columns, 1, dtype=int64)[kept]
    keys = row_keys(bins)
    order = sorting_order(keys)
    starts, numbers = runs(keys[order])
    counts = _tally(numbers, len(starts), weights.ravel()[kept[order]] if weights.size else weights, binary)
    return bins[order[starts]], counts, np.array([height, width][-len(columns) :], int64)


@host(lambda values, weights: sparse_types(weights, values.ndim))
def dense_counts(values: Array, weights: Array, **options: Any) -> Sparse:
    if values.ndim == 1:
        return _count_sparsely(values, weights, None, 1, **options)
    if values.ndim != 2 or not len(values):
        raise Error(f"values must be a vector or have rows, not the shape {list(values.shape)}")
    return _count_sparsely(
        values, weights, np.arange(len(values)).repeat(values.shape[1]), len(values), **options
    )


@host(lambda indices, values, shape, weights: sparse_types(weights, smaller(shape.shape[0], 2)))
def sparse_counts(indices: Array, values: Array, shape: Array, weights: Array, **options: Any) -> Sparse:
    return _count_sparsely(values, weights, *_sparse_rows(indices, values, shape), **options)


@host(lambda splits, values, weights: sparse_types(weights, 2))
def ragged_counts(splits: Array, values: Array, weights: Array, **options: Any) -> Sparse:
    lengths = row_lengths(splits, values.size)
    if not len(lengths):
        raise Error("cannot count in a ragged tensor without rows")
    return _count_sparsely(values, weights, row_ids(lengths), len(lengths), **options)


def _define_counts(name: str, counts: Host) -> None:
    @op(name, outputs=_COUNT_OUTPUTS)
    def count(
        *inputs: Tensor, binary_output: bool, minlength: int = -1, maxlength: int = -1
    ) -> tuple[Tensor, ...]:
        return with_one_length(counts(*inputs, least=minlength, most=maxlength, binary=binary_output))


_define_counts("DenseCountSparseOutput", dense_counts)
_define_counts("SparseCountSparseOutput", sparse_counts)
_define_counts("RaggedCountSparseOutput", ragged_counts)


@host(lambda values, limits, count, *, dtype: Type(dtype, (stated_size(count),)))
def histogram(values: Array, limits: Array, count: Array, *, dtype: DType) -> Array:
    """Count values in bins of equal width. Those outside the limits go to the first and the last bin."""
    bins = as_count(count, "nbins")
    if limits.shape != (2,) or not limits[0] < limits[1] or not bins:
        raise Error(f"cannot divide the range {limits} into {bins} bins")
    low, high = limits.astype(float64)
    step = high / bins - low / bins
    if not 0 < step < np.inf:
        raise Error(f"cannot divide the range {limits} into {bins} bins")
    if (values != values).any():
        raise Error("the values of a histogram cannot be NaN")
    counts, flat, size = np.zeros(bins, dtype), values.ravel(), max(_IN_CACHE, bins)
    for start in range(0, len(flat), size):
        places = flat[start : start + size].astype(float64)
        places -= low
        places /= step
        counts += np.bincount(places.clip(0, bins - 1, places).astype(int64), minlength=bins)
    return counts


@op
def HistogramFixedWidth(
    values: Tensor, value_range: Tensor, nbins: Tensor, *, dtype: DType = int32
) -> Tensor:
    return histogram(values, value_range, nbins, dtype=dtype)
