"""Lists the positions that are read, at run time, and runs a layer on those alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from unflow.compiler.backends.llvm.ir import BOOL, FLOAT, Number, Value
from unflow.compiler.backends.llvm.rules.products import with_steps
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled.machine import Slabs, TiledMachine, Tiles, Visit, Weights
from unflow.compiler.backends.llvm.tiled.masking import AtStep, Attended, Reader, Weighted
from unflow.compiler.backends.llvm.tiled.rules.products import product
from unflow.dtypes import float32, int64
from unflow.ir.values import Staged, Tensor

_UNDERFLOW = 110
"""A score so far below the highest gets a weight of zero."""


class LiveRows(NamedTuple):
    """The positions in [batch, steps]: so many `live` ones, and then the dead."""

    order: Buffer
    live: Value


def live_rows(
    m: TiledMachine, shape: Index, readers: Iterable[Reader], tensor: Callable[[Tensor], LazyTensor]
) -> LiveRows:
    batch, steps = shape
    order = m.empty([batch * steps], int64)
    testers = [_tester(m, shape, reader, tensor) for reader in readers]

    def list_row(row: Number, count: Value) -> list[Value]:
        tests = [tester(row) for tester in testers]

        def list_step(step: Number, count: Value) -> list[Value]:
            is_live, position = m.value(False, BOOL), row * steps + step
            for test in tests:
                is_live |= test(step)
            order[m.select(is_live, count, order.size - 1 - (position - count))] = position
            return [count + m.widen(is_live)]

        return m.fold(list_step, [count], steps)

    return LiveRows(order, m.fold(list_row, [0], batch)[0])


def _tester(
    m: TiledMachine, shape: Index, reader: Reader, tensor: Callable[[Tensor], LazyTensor]
) -> Callable[[Number], Callable[[Number], Value]]:
    """Given a row and then a step, it tells whether the reader needs that position."""

    def stretched(x: Tensor, wanted: Index) -> LazyTensor:
        for size, own in zip(tensor(x).shape, wanted):  # Otherwise it is the layer that is broadcast.
            m.decline_unless(m.equal(size, own) | m.equal(size, 1))
        return m.stretched(tensor(x), wanted)

    match reader:
        case AtStep(only):
            return lambda row: lambda step: m.equal(step, only)
        case Weighted(x):
            factor = stretched(x, [*shape, *x.shape[2:]])
            return lambda row: lambda step: ~m.equal(factor[row, step, *[0] * (x.ndim - 2)], 0)
    assert isinstance(reader, Attended)
    whole = [shape[0], 1, 1, shape[1]]
    masks = [
        stretched(x if isinstance(x, Staged) else np.array(x, bool if type(x) is bool else float32), whole)
        for x in reader.masks
    ]
    low, high = (
        with_steps(m, reader.steps, m.full(whole, score, float32), masks)
        for score in (-reader.bound, reader.bound)
    )

    def for_row(row: Number) -> Callable[[Number], Value]:
        lowest = m.value(-math.inf, FLOAT)
        [peak] = m.fold(lambda at, peak: [m.larger(low[row, 0, 0, at], peak)], [lowest], shape[1])
        return lambda step: ~(peak - high[row, 0, 0, step] > _UNDERFLOW)

    return for_row


def affine(
    m: TiledMachine, rows: LiveRows, precision: str, x: LazyTensor, w: Weights, bias: LazyTensor
) -> LazyTensor:
    """A layer on [batch, steps, depth], which gives its bias at the dead positions."""
    *shape, depth = (x := m.stored(x)).shape

    def place(row: Number) -> Index:
        return m.unflattened(m.load(rows.order.address, row, early=True), shape)

    live = Slabs(x.dtype, [rows.live, depth], 1, lambda index, out: m.write_slab(out, x, place(index[0])))
    live.cost = 0  # So it is gathered a block at a time, however many columns there are.
    tiles = product(m, live, w, bias, precision)
    assert isinstance(tiles, Tiles)

    def produce(visit: Visit) -> None:
        tiles.each(lambda index: visit([*place(index[0]), index[1]], tiles[index]))
        for row, at in m.each_apart([rows.order.size - rows.live, w.shape[1]], m.lanes):
            visit([*place(rows.live + row), at], bias[at])

    return Tiles([*shape, w.shape[1]], produce)
