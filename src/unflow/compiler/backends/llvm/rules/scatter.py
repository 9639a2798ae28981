"""Primitives that give a tensor with some elements replaced, as a decoder's loop does in each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine, suits_vectors
from unflow.compiler.backends.llvm.rules.arithmetic import floored, maximum, minimum
from unflow.compiler.backends.llvm.rules.movement import clamped, divided, is_short, reshaped
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor, is_one, item, items
from unflow.ir.values import Tensor, is_staged
from unflow.ops import scatter as ops
from unflow.ops.segments import dynamic_stitch

_VALUES = p.NUMBERS | p.BOOLS
_COMBINERS: dict[str, Callable[[Machine, Value, Value], Value]] = {
    "add": lambda m, held, x: held + x,
    "sub": lambda m, held, x: held - x,
    # A NaN among the updates changes nothing.
    "min": lambda m, held, x: m.select(m.equal(x, x), minimum(m, held, x), held),
    "max": lambda m, held, x: m.select(m.equal(x, x), maximum(m, held, x), held),
}


def require_shape(m: Machine, x: LazyTensor, shape: Index) -> None:
    for size, wanted in zip(x.shape, shape, strict=True):
        m.require_equal(size, wanted)


def combine(m: Machine, out: Buffer, place: Index, updates: LazyTensor, index: Index, how: str) -> None:
    """Combine `updates[index]` into `out[place]`, which must be inside."""
    for at, size in zip(place, out.shape):
        m.require(m.within(at, size))
    for inner in m.each(out.shape[len(place) :], m.lanes if suits_vectors(updates) else 1):
        update = updates[*index, *inner]
        out[*place, *inner] = update if how == "update" else _COMBINERS[how](m, out[*place, *inner], update)


def can_combine(x: Tensor, indices: Tensor, updates: Tensor, how: str) -> bool:
    is_known = how == "update" or (how in _COMBINERS and x.dtype in p.NUMBERS)
    return is_known and indices.dtype in p.INTEGERS and updates.dtype == x.dtype


def _has_places(rank: int, indices: Tensor, updates: Tensor) -> bool:
    if indices.ndim < 2 or type(depth := indices.shape[-1]) is not int or not 0 < depth <= rank:
        return False
    return bool(updates.ndim == indices.ndim - 1 + rank - depth)


def _scatter_into(m: Machine, out: Buffer, indices: LazyTensor, updates: LazyTensor, how: str) -> Buffer:
    *outer, depth = indices.shape
    require_shape(m, updates, (*outer, *out.shape[depth:]))
    m.decline_unless(out.size > 0)  # Some updates of an empty tensor are errors.
    indices = m.stored(indices)
    for index in m.each(outer):
        combine(m, out, [item(indices, (*index, axis)) for axis in range(depth)], updates, index, how)
    return out


def _is_plain_scatter(x: Tensor, indices: Tensor, updates: Tensor, *, how: str, skip_bad: bool) -> bool:
    return not skip_bad and _has_places(x.ndim, indices, updates) and can_combine(x, indices, updates, how)


@rule(ops.scatter_nd, dtypes=_VALUES, when=_is_plain_scatter, updates=True)
def scatter(
    m: Machine, x: LazyTensor, indices: LazyTensor, updates: LazyTensor, *, how: str, skip_bad: bool
) -> LazyTensor:
    return _scatter_into(m, m.writable(x), indices, updates, how)


def _is_plain_sum(indices: Tensor, updates: Tensor, shape: Tensor, *, skip_bad: bool) -> bool:
    fits = is_short(shape) and shape.dtype in p.INTEGERS and _has_places(shape.shape[0], indices, updates)
    return fits and not skip_bad and can_combine(updates, indices, updates, "add")


@rule(ops.scatter_into_zeros, when=_is_plain_sum, only_in_loops=True)
def scatter_into_zeros(
    m: Machine, indices: LazyTensor, updates: LazyTensor, shape: LazyTensor, *, skip_bad: bool
) -> LazyTensor:
    return _scatter_into(m, m.zeros(items(shape), updates.dtype), indices, updates, "add")


def _has_rows(x: Tensor, indices: Tensor, updates: Tensor, *, how: str) -> bool:
    return indices.ndim == 1 and updates.ndim == x.ndim > 0 and can_combine(x, indices, updates, how)


@rule(ops.scatter_wrapped, dtypes=_VALUES, when=_has_rows, updates=True, only_in_loops=True)
def scatter_wrapped(
    m: Machine, x: LazyTensor, indices: LazyTensor, updates: LazyTensor, *, how: str
) -> LazyTensor:
    require_shape(m, updates, (indices.size, *x.shape[1:]))
    out = m.writable(x)
    for at in m.count(indices.size):
        combine(m, out, [floored(m, item(indices, at), x.shape[0])[1]], updates, [at], how)
    return out


def _is_plain_stitch(*inputs: Tensor) -> bool:
    pairs = list(zip(inputs, inputs[len(inputs) // 2 :]))
    kinds = {(rows.dtype, rows.ndim - index.ndim) for index, rows in pairs}
    return len(kinds) == 1 and all(
        index.dtype in p.INTEGERS and rows.dtype in _VALUES and rows.ndim >= index.ndim
        for index, rows in pairs
    )


@rule(dynamic_stitch, when=_is_plain_stitch, only_in_loops=True)
def stitch(m: Machine, *inputs: LazyTensor) -> LazyTensor:
    indices, data = [m.stored(x) for x in inputs[: len(inputs) // 2]], inputs[len(inputs) // 2 :]
    inner, last = data[0].shape[indices[0].ndim :], m.value(-1)
    for x in indices:
        [last] = m.fold(lambda at, held, x=x: [m.larger(item(x.flat(), at), held)], [last], x.size)
    out = m.zeros([last + 1, *inner], data[0].dtype)
    for x, rows in zip(indices, data):
        require_shape(m, rows, (*x.shape, *inner))
        for index in m.each(x.shape):
            combine(m, out, [item(x, index)], rows, index, "update")
    return out


def _is_plain_update(x: Tensor, update: Tensor, corner: Tensor) -> bool:
    fits = is_short(corner) and corner.shape[0] == x.ndim == update.ndim > 0
    return fits and corner.dtype in p.INTEGERS and update.dtype == x.dtype


@rule(ops.XlaDynamicUpdateSlice, dtypes=_VALUES, when=_is_plain_update, updates=True)
def update_block(m: Machine, x: LazyTensor, update: LazyTensor, corner: LazyTensor) -> LazyTensor:
    starts = []
    for start, size, length in zip(items(corner), x.shape, update.shape):
        m.require(length <= size)
        starts.append(m.smaller(m.larger(start, 0), size - length))
    m.write(out := m.writable(x), update, starts)
    return out


# Strided slices


class _Range(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: Number
    length: Number
    step: int = 1


def _kinds(count: int, rank: int, masks: dict[str, int]) -> list[tuple[str, int]] | None:
    """What each item of a strided slice is, and its position, with the ellipsis spelt out."""
    names = "ellipsis", "new_axis", "shrink_axis"
    kinds = [
        (next((name for name in names if masks.get(f"{name}_mask", 0) >> at & 1), "range"), at)
        for at in range(count)
    ]
    gaps = [at for kind, at in kinds if kind == "ellipsis"] or [count]
    rest = rank - sum(kind in ("shrink_axis", "range") for kind, _ in kinds)
    if len(gaps) > 1 or rest < 0:
        return None
    return [*kinds[: gaps[0]], *[("whole", 0)] * rest, *kinds[gaps[0] + 1 :]]


def _rank_of_slice(rank: int, begin: Tensor, end: Tensor, strides: Tensor, masks: dict[str, int]) -> int:
    """The rank of a slice whose steps are known to be positive, or else -1."""
    if not all(
        is_short(x) and x.dtype in p.INTEGERS and x.shape == begin.shape for x in (begin, end, strides)
    ):
        return -1
    if is_staged(strides) or not ((strides > 0) & (strides < 2**31)).all():
        return -1
    kinds = _kinds(strides.size, rank, masks)
    return -1 if kinds is None else sum(kind != "shrink_axis" for kind, _ in kinds)


def _slice_of(
    m: Machine, shape: Index, bounds: Sequence[LazyTensor], masks: dict[str, int]
) -> tuple[list[_Range], list[Number]]:
    """The range along each axis of the whole, and the shape of the slice."""
    (begins, ends, steps), ranges, sizes = map(items, bounds), list[_Range](), list[Number]()
    for kind, at in _kinds(len(steps), len(shape), masks) or ():
        if kind == "new_axis":
            sizes.append(1)
            continue
        size = shape[len(ranges)]
        if kind == "shrink_axis":
            start = m.select(begins[at] < 0, begins[at] + size, begins[at])
            m.require(m.within(start, size))
            ranges.append(_Range(start, 1))
            continue
        start, stop, step = 0, size, 1 if kind == "whole" else steps[at]
        if kind == "range":
            start = start if masks.get("begin_mask", 0) >> at & 1 else clamped(m, begins[at], size)
            stop = stop if masks.get("end_mask", 0) >> at & 1 else clamped(m, ends[at], size)
        is_whole = step == 1 and type(start) is int and start == 0 and stop is size
        length = size if is_whole else divided(m, m.larger(stop - start, 0) + (step - 1), step)
        ranges.append(_Range(start, length, step))
        sizes.append(length)
    return ranges, sizes


def _put(m: Machine, out: Buffer, ranges: Sequence[_Range], x: LazyTensor) -> Buffer:
    x = reshaped(m, x, [each.length for each in ranges])
    if all(each.step == 1 or is_one(each.length) for each in ranges):
        m.write(out, x, [each.start for each in ranges])
        return out
    for index in m.each(x.shape):
        out[[each.start + at * each.step for each, at in zip(ranges, index)]] = x[index]
    return out


def _fits_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor, **masks: int) -> bool:
    return value.dtype == x.dtype and value.ndim <= _rank_of_slice(x.ndim, begin, end, strides, masks)


@rule(ops.update_slice, dtypes=_VALUES, when=_fits_slice, updates=True, only_in_loops=True)
def update_slice(m: Machine, x: LazyTensor, *operands: LazyTensor, **masks: int) -> LazyTensor:
    ranges, sizes = _slice_of(m, x.shape, operands[:3], masks)
    return _put(m, m.writable(x), ranges, m.stretched(operands[3], sizes))


def _is_slice(shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, dy: Tensor, **masks: Any) -> bool:
    fits = is_short(shape) and dy.dtype in _VALUES
    return fits and dy.ndim == _rank_of_slice(shape.shape[0], begin, end, strides, masks)


@rule(ops.slice_into_zeros, dtypes=p.INTEGERS, when=_is_slice)
def slice_into_zeros(m: Machine, shape: LazyTensor, *operands: LazyTensor, **masks: int) -> LazyTensor:
    out = m.zeros(items(shape), operands[3].dtype)
    ranges, sizes = _slice_of(m, out.shape, operands[:3], masks)
    require_shape(m, operands[3], sizes)
    return _put(m, out, ranges, operands[3].with_shape(sizes))
