"""Ops that reduce the rows of a tensor by segment, and that part rows and merge them again."""

from __future__ import annotations

import numpy as np

from unflow import dtypes
from unflow import prims as p
from unflow.dtypes import Array, DType, float32, is_integer, is_narrow_float
from unflow.errors import Error
from unflow.ir.values import Tensor, Type
from unflow.ops.framework.registry import op
from unflow.ops.helpers.grouping import (
    as_count,
    bounds,
    check_range,
    combine_into,
    is_sorted,
    runs,
    stated_size,
)
from unflow.prims.host import host

_STEPS = {"sum": "add", "mean": "add", "prod": "mul", "min": "min", "max": "max"}
_RUN_STEPS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_LONG_SEGMENT = 16
LONG_SUM, _BLOCK = 2**12, 512


def extreme(dtype: DType, combiner: str, *, finite: bool) -> Array:
    """What a minimum or a maximum starts from."""
    if is_integer(dtype):
        return np.array(np.iinfo(dtype).max if combiner == "min" else np.iinfo(dtype).min, dtype)
    infinity = np.array(np.inf if combiner == "min" else -np.inf, dtype)
    return np.asarray(np.nextafter(infinity, np.zeros((), dtype))) if finite else infinity


def _reduce(rows: Array, ids: Array, count: int, combiner: str, *, finite: bool = False) -> Array:
    shape = (count, *rows.shape[1:])
    if combiner in ("min", "max"):
        out = np.full(shape, extreme(rows.dtype, combiner, finite=finite))
    else:
        out = (np.ones if combiner == "prod" else np.zeros)(shape, rows.dtype)
    combine_into(out, ids, rows, _STEPS[combiner])
    return out


def _add_sorted(out: Array, ids: Array, rows: Array, sources: Array | None = None) -> None:
    """Adds each row to its segment. Long segments are summed in blocks, which keeps them accurate."""
    if out.dtype == float32 and len(ids) > LONG_SUM and (ids[LONG_SUM:] == ids[:-LONG_SUM]).any():
        firsts, blocks = runs(ids + np.arange(len(ids)) // _BLOCK)
        subtotals = np.zeros((len(firsts), *out.shape[1:]), float32)
        combine_into(subtotals, blocks, rows, "add", sources)
        ids, rows, sources = ids[firsts], subtotals, None
    combine_into(out, ids, rows, "add", sources)


def _sorted_count(ids: Array, num_segments: Array | None = None) -> int:
    """The number of segments, once the ids are seen to be in order."""
    needed = ids.item(-1) + 1 if len(ids) else 0
    if len(ids) and (ids.item(0) < 0 or not is_sorted(ids)):
        raise Error(f"segment ids must be sorted and not negative, but are {ids}")
    if num_segments is None:
        return int(needed)
    count = as_count(num_segments, "num_segments")
    if needed > count:
        raise Error(f"segment id {needed - 1} is not in [0, {count})")
    return count


def _lengths(ids: Array, count: int, rank: int) -> Array:
    """The segments' lengths, or 1 for an empty one, ready to broadcast over rows."""
    return np.maximum(np.bincount(ids, minlength=count), 1).reshape(count, *[1] * (rank - 1))


@host(lambda data, ids: Type(data.dtype, (None, *data.shape[1:])), ragged_axes="n n>a -> a!")
def segment_reduce(data: Array, ids: Array, *, combiner: str) -> Array:
    """Reduce the rows of each segment.

    `ids` are sorted. `combiner` is "sum", "mean", "prod", "min" or "max".
    """
    if ids.ndim != 1 or data.shape[:1] != ids.shape:
        raise Error(f"segment ids of shape {list(ids.shape)} do not fit data of shape {list(data.shape)}")
    count = _sorted_count(ids)
    is_long_sum = combiner == "sum" and data.dtype in p.FLOATS and len(ids) > _LONG_SEGMENT * count
    if data.ndim == 1 and len(ids) and (combiner in ("min", "max") or is_long_sum):
        out, starts = np.zeros(count, data.dtype), np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])
        out[ids[starts]] = _RUN_STEPS[combiner].reduceat(data, starts)  # Each run is one vectorised call.
        return out
    if combiner == "sum":
        _add_sorted(out := np.zeros((count, *data.shape[1:]), data.dtype), ids, data)
        return out
    out = _reduce(data, ids, count, combiner)
    if combiner == "mean":
        lengths = _lengths(ids, count, data.ndim).astype(data.dtype)
        return np.asarray((p.truncate_divide if is_integer(data.dtype) else p.divide).numpy(out, lengths))
    if combiner in ("min", "max"):
        is_empty = np.ones(count, bool)
        is_empty[ids] = False
        out[is_empty] = 0
    return out


@host(
    lambda data, ids, count: Type(data.dtype, (stated_size(count), *data.shape[ids.ndim :])),
    ragged_axes=lambda data, ids, count, **_: "n n>a #a -> a" if ids.ndim == 1 else None,
)
def unsorted_segment_reduce(data: Array, ids: Array, num_segments: Array, *, combiner: str) -> Array:
    """Reduce the rows of each segment, with ids in any order.

    Rows with a negative id are dropped. `combiner` is "sum", "prod", "min" or "max".
    """
    if data.shape[: ids.ndim] != ids.shape:
        raise Error(f"segment ids of shape {list(ids.shape)} do not fit data of shape {list(data.shape)}")
    count = as_count(num_segments, "num_segments")
    rows, ids = data.reshape(ids.size, *data.shape[ids.ndim :]), ids.ravel()
    low, high = bounds(ids)
    if high >= count and data.size:
        raise Error(f"segment id {high} is not in [0, {count})")
    if low < 0:
        rows, ids = rows[ids >= 0], ids[ids >= 0]
    return _reduce(rows, ids, count, combiner, finite=True)


def _sparse_segment_type(data: Tensor, indices: Tensor, ids: Tensor, count: Tensor = None) -> Type:
    return Type(data.dtype, (None if count is None else stated_size(count), *data.shape[1:]))


@host(_sparse_segment_type)
def sparse_segment_reduce(
    data: Array, indices: Array, ids: Array, num_segments: Array | None = None, *, combiner: str
) -> Array:
    """Reduce `data[indices]` by sorted `ids`. `combiner` is "sum", "mean" or "sqrtn"."""
    _check_selection(data, indices, ids)
    count = _sorted_count(ids, num_segments)
    check_range(indices, len(data))
    if is_narrow_float(data.dtype):
        out = np.zeros((count, *data.shape[1:]), float32)
        _add_sorted(out, ids, data[indices].astype(float32))
    else:
        out = np.zeros((count, *data.shape[1:]), data.dtype)
        _add_sorted(out, ids, data, indices)
    if combiner != "sum":
        out /= _divisors(ids, count, out, combiner)
    return out.astype(data.dtype, copy=False)


def _check_selection(data: Array, indices: Array, ids: Array) -> None:
    if data.ndim == 0 or indices.ndim != 1 or indices.shape != ids.shape:
        raise Error(
            f"indices of shape {list(indices.shape)} and segment ids of shape {list(ids.shape)} "
            f"cannot select rows from the shape {list(data.shape)}"
        )


def _divisors(ids: Array, count: int, rows: Array, combiner: str) -> Array:
    lengths = _lengths(ids, count, rows.ndim).astype(rows.dtype)
    return np.sqrt(lengths) if combiner == "sqrtn" else lengths


def _define_sorted(name: str) -> None:
    @op(f"Segment{name}")
    def reduce(data: Tensor, ids: Tensor) -> Tensor:
        return segment_reduce(data, ids, combiner=name.lower())


def _define_unsorted(name: str) -> None:
    @op(f"UnsortedSegment{name}", f"Segment{name}V2")
    def reduce(data: Tensor, ids: Tensor, num_segments: Tensor) -> Tensor:
        return unsorted_segment_reduce(data, ids, num_segments, combiner=name.lower())


def _define_sparse(name: str) -> None:
    @op(f"SparseSegment{name}", f"SparseSegment{name}WithNumSegments", ignore="sparse_gradient")
    def reduce(data: Tensor, indices: Tensor, ids: Tensor, *num_segments: Tensor) -> Tensor:
        return sparse_segment_reduce(data, indices, ids, *num_segments, combiner=name.lower())


def _spread(grad: Array, indices: Array, ids: Array, height: int, combiner: str) -> Array:
    """Add each segment's gradient to the rows that it was reduced from."""
    wide = grad.astype(float32) if is_narrow_float(grad.dtype) else grad
    out = np.zeros((height, *grad.shape[1:]), wide.dtype)
    if height:
        check_range(ids, len(grad), "segment ids")
        check_range(indices, height)
        if combiner != "sum":
            wide = wide / _divisors(ids, len(grad), wide, combiner)
        combine_into(out, indices, wide, "add", ids)
    return out.astype(grad.dtype, copy=False)


@host(lambda grad, indices, ids, height: Type(grad.dtype, (stated_size(height), *grad.shape[1:])))
def sparse_segment_gradient(
    grad: Array, indices: Array, ids: Array, height: Array, *, combiner: str
) -> Array:
    _check_selection(grad, indices, ids)
    return _spread(grad, indices, ids, as_count(height, "output_dim0"), combiner)


@host(lambda grad, indices, *_: [Type(grad.dtype, (None, *grad.shape[1:])), Type(indices.dtype, (None,))])
def sparse_segment_gradient_rows(
    grad: Array, indices: Array, ids: Array, height: Array, *, combiner: str
) -> tuple[Array, Array]:
    """The gradient of only the rows that `indices` names, and their sorted numbers."""
    _check_selection(grad, indices, ids)
    count = as_count(height, "dense_output_dim0")
    indices = indices if count else indices[:0]
    check_range(indices, count)
    distinct, numbers = np.unique(indices, return_inverse=True)
    return _spread(grad, numbers, ids, len(distinct), combiner), distinct


def _define_gradients(name: str) -> None:
    @op(f"SparseSegment{name}Grad")
    def dense(grad: Tensor, indices: Tensor, ids: Tensor, height: Tensor) -> Tensor:
        return sparse_segment_gradient(grad, indices, ids, height, combiner=name.lower())

    @op(f"SparseSegment{name}GradV2", outputs="output sorted_unique_indices")
    def rows(grad: Tensor, indices: Tensor, ids: Tensor, height: Tensor) -> tuple[Tensor, ...]:
        return tuple(sparse_segment_gradient_rows(grad, indices, ids, height, combiner=name.lower()))


for _name in ("Sum", "Mean", "Prod", "Min", "Max"):
    _define_sorted(_name)
for _name in ("Sum", "Prod", "Min", "Max"):
    _define_unsorted(_name)
for _name in ("Sum", "Mean", "SqrtN"):
    _define_sparse(_name)
    _define_gradients(_name)


@host(lambda data, partitions, *, count: [Type(data.dtype, (None, *data.shape[partitions.ndim :]))] * count)
def dynamic_partition(data: Array, partitions: Array, *, count: int) -> tuple[Array, ...]:
    if data.shape[: partitions.ndim] != partitions.shape:
        raise Error(f"partitions of shape {list(partitions.shape)} do not fit the shape {list(data.shape)}")
    check_range(partitions, count, "partitions")
    rows, partitions = data.reshape(partitions.size, *data.shape[partitions.ndim :]), partitions.ravel()
    if count <= 4:
        return tuple([rows.compress(partitions == part, 0) for part in range(count)])
    # NumPy sorts the narrow integers by radix.
    rows = rows.take(partitions.astype(np.min_scalar_type(count)).argsort(kind="stable"), 0)
    ends = np.bincount(partitions, minlength=count).cumsum().tolist()
    return tuple([rows[start:end] for start, end in zip([0, *ends], ends)])


@op
def DynamicPartition(data: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    return list(dynamic_partition(data, partitions, count=num_partitions))


def _stitched_type(*inputs: Tensor) -> Type:
    data = inputs[len(inputs) // 2]
    return Type(data.dtype, (None, *data.shape[inputs[0].ndim :]))


@host(_stitched_type)
def dynamic_stitch(*inputs: Array) -> Array:
    """Interleave the rows of several tensors.

    The inputs are all the indices and then all the data. Later rows replace earlier ones.
    """
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    low, high = bounds(np.concatenate(indices, axis=None))
    if low < 0:
        raise Error(f"the index {low} is negative")
    inner = data[0].shape[indices[0].ndim :]
    out = dtypes.zeros((high + 1, *inner), data[0].dtype)
    for index, rows in zip(indices, data):
        if rows.shape != index.shape + inner:
            raise Error(f"data of shape {list(rows.shape)} must have the shape {list(index.shape + inner)}")
        out[index.ravel()] = rows.reshape(index.size, *inner)
    return out


@op("DynamicStitch", "ParallelDynamicStitch")
def DynamicStitch(*inputs: Tensor) -> Tensor:
    return dynamic_stitch(*inputs)
