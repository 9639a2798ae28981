"""Sums, means, extremes and counts by segment."""

from __future__ import annotations

from collections.abc import Callable

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.arithmetic import converted
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.rules.scatter import can_combine, combine, require_shape
from unflow.compiler.backends.llvm.tensors import KINDS, LazyTensor, item, items
from unflow.dtypes import int64
from unflow.ir.sizes import same
from unflow.ir.values import Tensor
from unflow.ops.counting import bincount
from unflow.ops.segments import (
    LONG_SUM,
    extreme,
    segment_reduce,
    sparse_segment_reduce,
    unsorted_segment_reduce,
)

_COSTLY = 4
_DIVISORS: dict[str, Callable[[Machine, Value], Value] | None] = {
    "sum": None,
    "mean": lambda m, length: length,
    "sqrtn": lambda m, length: m.intrinsic("sqrt", length),
}


def _is_count(x: Tensor) -> bool:
    return not x.ndim and x.dtype in p.INTEGERS


def _ready(m: Machine, data: LazyTensor) -> LazyTensor:
    """One thread combines the rows, so a costly formula is worked out first, by all."""
    if data.cost < _COSTLY:
        return data
    m.work.append(data.size * data.cost)
    return m.stored(data)


def _are_unsorted(data: Tensor, ids: Tensor, count: Tensor, *, combiner: str) -> bool:
    how = "add" if combiner == "sum" else combiner
    return ids.ndim <= data.ndim and _is_count(count) and can_combine(data, ids, data, how)


def _has_float_rows(data: Tensor, ids: Tensor, *count: Tensor, combiner: str) -> bool:
    return data.dtype in p.FLOATS and data.ndim > ids.ndim


@rule(
    unsorted_segment_reduce,
    when=_are_unsorted,
    only_in_loops=lambda data, *_, **__: data.ndim > 2,
    gains_alone=_has_float_rows,
)
def reduce_unsorted(
    m: Machine, data: LazyTensor, ids: LazyTensor, count: LazyTensor, *, combiner: str
) -> LazyTensor:
    require_shape(m, ids, data.shape[: ids.ndim])
    shape, ids, data = [*items(count), *data.shape[ids.ndim :]], m.stored(ids), _ready(m, data)
    if combiner == "sum":
        out = m.zeros(shape, data.dtype)
    else:
        out = m.full(shape, extreme(data.dtype, combiner, finite=True).item(), data.dtype)
    for index in m.each(ids.shape):
        with m.when((segment := item(ids, index)) >= 0):
            combine(m, out, [m.larger(segment, 0)], data, index, "add" if combiner == "sum" else combiner)
    return out


def _are_sorted(data: Tensor, *others: Tensor, combiner: str) -> bool:
    """The others are the ids, or else the rows to select, their ids and perhaps a count."""
    are_vectors = all(x.ndim == 1 and x.dtype in p.INTEGERS for x in others[:2])
    return data.ndim == 2 and combiner in _DIVISORS and are_vectors and all(map(_is_count, others[2:]))


def _add_sorted(
    m: Machine,
    data: LazyTensor,
    source: Callable[[Number], Number],
    ids: LazyTensor,
    count: LazyTensor | None,
    combiner: str,
) -> LazyTensor:
    """`source(at)` is the row of `data` that has the id `ids[at]`."""
    ids = m.stored(ids)

    def check_order(at: Number, last: Value) -> list[Value]:
        m.require((segment := item(ids, at)) >= m.larger(last, 0))
        return [segment]

    [last] = m.fold(check_order, [m.value(-1)], ids.size)
    size = last + 1 if count is None else items(count)[0]
    out, lengths = m.zeros([size, data.shape[1]], data.dtype), m.zeros([size], int64)
    for at in m.count(ids.size):
        combine(m, out, [segment := item(ids, at)], data, [source(at)], "add")
        lengths[segment] = length = lengths[segment] + 1
        m.decline_unless(length <= LONG_SUM)
    if not (divisor := _DIVISORS[combiner]):
        return out
    kind, column = KINDS[data.dtype], lengths.with_shape([size, 1])
    return m.map(lambda x, n: x / divisor(m, converted(m, m.larger(n, 1), kind)), data.dtype, out, column)


@rule(segment_reduce, dtypes=p.FLOATS, when=_are_sorted, gains_alone=True)
def reduce_sorted(m: Machine, data: LazyTensor, ids: LazyTensor, *, combiner: str) -> LazyTensor:
    m.require_equal(data.shape[0], ids.size)
    return _add_sorted(m, _ready(m, data), lambda at: at, ids, None, combiner)


@rule(sparse_segment_reduce, dtypes=p.FLOATS, when=_are_sorted)
def reduce_selected(
    m: Machine,
    data: LazyTensor,
    rows: LazyTensor,
    ids: LazyTensor,
    count: LazyTensor | None = None,
    *,
    combiner: str,
) -> LazyTensor:
    m.require_equal(rows.size, ids.size)

    def source(at: Number) -> Number:
        m.require(m.within(row := item(rows, at), data.shape[0]))
        return row

    return _add_sorted(m, data, source, ids, count, combiner)


def _only_counts(values: Tensor, size: Tensor, weights: Tensor) -> bool:
    return (
        values.ndim == 1 and _is_count(size) and weights.dtype in p.INTEGERS and same(p.size_of(weights), 0)
    )


@rule(bincount, dtypes=p.INTEGERS, when=_only_counts)
def count_values(m: Machine, values: LazyTensor, size: LazyTensor, weights: LazyTensor) -> LazyTensor:
    out = m.zeros(items(size), weights.dtype)
    for at in m.count(values.size):
        m.require((value := item(values, at)) >= 0)
        with m.when(m.within(value, out.size)):
            out[value] = out[value] + 1
    return out
