"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from unflow import prims as p
from unflow.dtypes import Array, DType, int64, is_integer
from unflow.errors import Error
from unflow.ir.values import Tensor, Type, is_staged
from unflow.ops.framework.registry import op
from unflow.ops.math import conjugate
from unflow.prims.axes import other_axes
from unflow.prims.host import Host, host, like_first

AT_RUN_TIME: dict[str, Host] = {}
"""Each reduction, over axes that only the run knows."""


def _axes(indices: Tensor, rank: int) -> tuple[int, ...]:
    axes = p.canonical_axes(indices, rank)  # An empty list reduces nothing.
    if len(axes) != np.size(indices):
        raise Error(f"the axes {np.ravel(indices).tolist()} name one axis twice")
    return axes


def _reduced_type(x: Tensor, indices: Tensor, *, keep_dims: bool) -> Type:
    dropped = 0 if keep_dims else p.size_of(indices)
    return Type(x.dtype, (None,) * (x.ndim - dropped) if isinstance(dropped, int) else None)


def _reduction(name: str, reduce: Callable[..., Tensor]) -> None:
    @host(_reduced_type)
    def reduce_at_run_time(x: Array, indices: Array, *, keep_dims: bool) -> Array:
        if name == "Sum" and not indices.size:  # As in each step of a gradient where nothing was broadcast.
            return x
        return reduce(x, _axes(indices, x.ndim), keep_dims)

    AT_RUN_TIME[name] = reduce_at_run_time

    @op(name)
    def reduction(x: Tensor, reduction_indices: Tensor, *, keep_dims: bool = False) -> Tensor:
        if is_staged(reduction_indices):
            return reduce_at_run_time(x, reduction_indices, keep_dims=keep_dims)
        return reduce(x, _axes(reduction_indices, x.ndim), keep_dims)


def _euclidean_norm(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    total = p.reduce_sum(x * conjugate(x), axes, keepdims)
    return (
        p.cast(p.sqrt(p.cast(total, np.dtype(np.float64))), x.dtype) if is_integer(x.dtype) else p.sqrt(total)
    )


_reduction("Sum", p.reduce_sum)
_reduction("Prod", p.reduce_prod)
_reduction("Mean", p.reduce_mean)
_reduction("Max", p.reduce_max)
_reduction("Min", p.reduce_min)
_reduction("All", p.reduce_all)
_reduction("Any", p.reduce_any)
_reduction("EuclideanNorm", _euclidean_norm)


@op
def ArgMax(x: Tensor, dimension: Tensor, *, output_type: DType = int64) -> Tensor:
    return p.cast(p.arg_extremum(x, axis=p.canonical_axis(dimension, x.ndim), largest=True), output_type)


@op
def ArgMin(x: Tensor, dimension: Tensor, *, output_type: DType = int64) -> Tensor:
    return p.cast(p.arg_extremum(x, axis=p.canonical_axis(dimension, x.ndim), largest=False), output_type)


@host(like_first, source_axes=other_axes)
def cumprod(x: Array, *, axis: int) -> Array:
    return np.cumprod(x, axis, x.dtype)


@host(like_first, source_axes=other_axes)
def _cumulative_logsumexp(x: Array, *, axis: int) -> Array:
    def compute(x: Array) -> Array:
        if not (missing := np.isnan(x)).any():
            return np.logaddexp.accumulate(x, axis)
        # TensorFlow takes a NaN for a copy of the total so far, which thus doubles.
        doubled = missing.cumsum(axis) * np.log(2)
        return np.logaddexp.accumulate(np.where(missing, -np.inf, x - doubled), axis) + doubled

    return p.through_float32(compute)(x)


def _scan(name: str, accumulate: Callable[..., Tensor], identity: float) -> None:
    @op(name)
    def scan(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        if np.ndim(axis):
            raise Error(f"the axis must be a scalar, not of shape {list(axis.shape)}")
        axis = p.canonical_axis(axis, x.ndim)
        x = p.reverse(x, axis) if reverse else x
        if exclusive:
            widths = [(int(each == axis), 0) for each in range(x.ndim)]
            x = p.slice_axis(p.pad(x, widths, identity), axis, 0, x.shape[axis])
        totals = accumulate(x, axis=axis)
        return p.reverse(totals, axis) if reverse else totals


_scan("Cumsum", p.cumsum, 0)
_scan("Cumprod", cumprod, 1)
_scan("CumulativeLogsumexp", _cumulative_logsumexp, -np.inf)
