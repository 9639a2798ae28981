"""Ops that find distinct values and count them."""

from __future__ import annotations

import numpy as np

from unflow.core.host import host
from unflow.core.values import Tensor, Type
from unflow.dtypes import Array, DType, int32
from unflow.errors import Error
from unflow.ops.grouping import as_count, bounds, expect_rank, number_distinct, stated_size
from unflow.ops.registry import op


@host(lambda x, *, dtype: [Type(x.dtype, (None,)), Type(dtype, x.shape[:1])])
def unique(x: Array, *, dtype: DType) -> tuple[Array, Array]:
    """The distinct elements in the order of their first occurrence, and each element's place among them."""
    expect_rank(1, x=x)
    firsts, numbers = number_distinct(x)
    return x[firsts], numbers.astype(dtype, copy=False)


@op(outputs="y idx")
def Unique(x: Tensor, *, out_idx: DType = int32) -> tuple[Tensor, ...]:
    return tuple(unique(x, dtype=out_idx))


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


def _count(values: Array, size: int, weights: Array, binary: bool, rows: Array | None, height: int) -> Array:
    """`height` rows of `size` bins, end to end. Values of `size` and more are dropped."""
    if weights.size and weights.shape != values.shape:
        raise Error(f"weights of shape {list(weights.shape)} do not fit the shape {list(values.shape)}")
    low, high = bounds(values)
    if low < 0:
        raise Error(f"cannot count the negative value {low}")
    bins = (values if rows is None else rows * size + values).ravel()
    amounts = weights.ravel() if weights.size and not binary else None
    if high >= size:
        kept = values.ravel() < size
        bins, amounts = bins[kept], None if amounts is None else amounts[kept]
    if amounts is None and not binary:
        return np.bincount(bins, minlength=height * size).astype(weights.dtype, copy=False)
    out = np.zeros(height * size, weights.dtype)
    if amounts is None:
        out[bins] = 1
    else:
        np.add.at(out, bins, amounts)
    return out


def _bin_count(size: Array) -> int:
    expect_rank(0, size=size)
    return as_count(size, "size")


@host(lambda values, size, weights: Type(weights.dtype, (stated_size(size),)))
def bincount(values: Array, size: Array, weights: Array) -> Array:
    return _count(values, _bin_count(size), weights, False, None, 1)


@op
def Bincount(values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return bincount(values, size, weights)
