"""Winograd's inner product, which trades multiplications for additions.

`a1 * b1 + a2 * b2 = (a1 + b2) * (a2 + b1) - a1 * a2 - b1 * b2`, and the last two terms are summed only once
for each row and each column. It pays on processors whose adders would otherwise stand idle.

Its rounding is that of the plain sum only if the four numbers are of one size. So weights and rows are
scaled, and the plain sum takes whatever has no typical size: sparse weights, and rows that a few elements
dominate.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from unflow.compiler.backends.llvm.ir import FLOAT, Number, Value
from unflow.compiler.backends.llvm.jit import vector_unit
from unflow.compiler.backends.llvm.tensors import Buffer
from unflow.compiler.backends.llvm.tiled.kernels import PAIRED_GROUP
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Weights
from unflow.compiler.backends.llvm.tiled.packing import Packed, Rows, holds_integers, pack_constant
from unflow.dtypes import Array, float32, float64

_SHORTEST_SIDE, _FEWEST_WEIGHTS = 128, 2**15
"""Below these, scaling the rows costs more than is gained."""
_FEWEST_CONTRIBUTORS = 16
"""A paired row's size is spread over so many elements. Not all of them can meet a tiny weight."""
_ROWS_AHEAD = 4
_TINY = 2.0**-8
_LEAST_SQUARE, _GREATEST_SQUARE = 2.0**-80, 2.0**80
_NO_SQUARE = 2.0**-240
_SHRINK = 2.0**-24
"""It keeps a huge row from overflowing where the weights were scaled up."""


def _root_as_power_of_two(squares: Array) -> Array:
    return np.exp2(np.rint(np.log2(np.maximum(squares, _NO_SQUARE)) / 2))


def _scales(w: Array) -> Array:
    """The sizes of the rows, those of the columns, the columns' own terms, and their factors, end to end.

    It is empty if the weights do not suit. The sizes are powers of two, so dividing by them is exact.
    """
    squares = np.square(w, dtype=float64)
    by_column = squares.mean(0)
    if not by_column.max() < _GREATEST_SQUARE or holds_integers(w):
        return np.empty(0, float32)
    by_row = squares @ (1 / np.maximum(by_column, _NO_SQUARE)) / w.shape[1]
    # With random signs, the terms that are taken off again stay small also where nothing is negative.
    rows = _root_as_power_of_two(by_row) * np.random.default_rng(0).choice([-1, 1], len(w))
    columns = _root_as_power_of_two(rows**-2 @ squares / len(w))
    scaled = w / rows.astype(float32)[:, None] / columns.astype(float32)
    tiny = np.count_nonzero(np.abs(scaled) < _TINY, 0) - np.count_nonzero(by_row < _NO_SQUARE)
    if (tiny[by_column >= _NO_SQUARE] > _FEWEST_CONTRIBUTORS // 2 + len(w) // 64).any():
        return np.empty(0, float32)
    groups = scaled[: len(w) & -PAIRED_GROUP].reshape(-1, PAIRED_GROUP, w.shape[1])
    own = (groups[:, 0] * groups[:, 1]).sum(0, float64)
    return np.concatenate([rows, columns, own, columns * (by_column > 0)], dtype=float32)


def pack_in_pairs(m: TiledMachine, w: Weights) -> tuple[Packed, Pairing] | None:
    """A matrix, packed for Winograd's inner product if that suits it and the processor."""
    depth, columns = w.size // max(w.shape[-1], 1), w.shape[-1]
    is_large = min(depth, columns) >= _SHORTEST_SIDE and w.size >= _FEWEST_WEIGHTS
    if not (vector_unit().has_spare_adders and is_large and w.dtype == float32):
        return None
    with np.errstate(all="ignore"):
        scales = m.shared.derived(w.array, "scales", lambda: _scales(w.array.reshape(depth, columns)))
    if not len(scales):
        return None
    rows, sizes, own, factors = np.split(scales, [depth, depth + columns, depth + 2 * columns])
    right = pack_constant(
        m, w.array, columns, "matrices", lambda x: x.reshape(depth, -1) / rows[:, None] / sizes, paired=True
    )
    m.kept.append(scales)
    return right, Pairing(m, *map(m.unknown_constant, (rows, factors, own)))


class Scaled(NamedTuple):
    """One thread's memory for a block of rows."""

    rows: Buffer
    """The paired rows from the top, and the others from `height` on."""
    places: Buffer
    terms: Buffer
    """For each row: its size, its own term, and 1 if it is paired."""
    height: Number


class Pairing(NamedTuple):
    """What undoes the scaling of a packed matrix, and takes off the columns' own terms."""

    m: TiledMachine
    input_sizes: Buffer
    column_sizes: Buffer
    column_terms: Buffer

    @property
    def stride(self) -> int:
        """Of the scaled rows. An odd number of cache lines keeps them in different sets of the cache."""
        return (self.input_sizes.size + 15) & -16 | 16

    def scale(self, left: Rows, room: Scaled) -> Value:
        """Scale a block of rows into `room`, and give the number of those that can be paired."""
        m, depth = self.m, left.depth
        zeros, whole, grouped = m.value(0, FLOAT, m.lanes), depth & -m.lanes, depth & -PAIRED_GROUP

        def scale_row(row: Number, paired: Value) -> list[Value]:
            def element(at: Number) -> Value:
                return m.load(left.address, row * left.stride + at, FLOAT) * self.input_sizes[at]

            def measure(at: Number, total: Value, squares: Value) -> list[Value]:
                m.prefetch(left.address + ((row + _ROWS_AHEAD) * left.stride + at) * float32.itemsize)
                x = element(m.ramp(at, total.lanes))
                return [total + m.intrinsic("fabs", x), m.intrinsic("fmuladd", x, x, squares)]

            sums = (m.across_lanes(each) for each in m.fold(measure, [zeros] * 2, whole, 0, m.lanes))
            total, squares = m.fold(measure, list(sums), depth, whole)
            is_usual = (squares > _LEAST_SQUARE) & (squares < _GREATEST_SQUARE)
            pairs = is_usual & (total * total >= squares * float(_FEWEST_CONTRIBUTORS))
            typical = _power_of_two_below(m, m.intrinsic("sqrt", squares * (2 / depth)))
            size = m.select(
                pairs, typical, m.select(squares < _GREATEST_SQUARE, m.value(1, FLOAT), 1 / _SHRINK)
            )
            room.places[row] = place = m.select(pairs, paired, room.height + row - paired)

            def store(at: Number, own: Value) -> list[Value]:
                """Only the first lane of each group sums a pair."""
                ramp = m.ramp(at, own.lanes)
                room.rows[place, ramp] = x = element(ramp) * (1 / size)
                return [m.intrinsic("fmuladd", x, m.shuffle(x, [lane ^ 1 for lane in range(own.lanes)]), own)]

            [wide] = m.fold(store, [zeros], whole, 0, m.lanes)
            [rest] = m.fold(store, [m.value(0, FLOAT, PAIRED_GROUP)], grouped, whole, PAIRED_GROUP)
            for at in m.count(depth, grouped):
                room.rows[place, at] = element(at) * (1 / size)
            own = sum(
                (m.shuffle(wide, [lane]) for lane in range(0, m.lanes, PAIRED_GROUP)), m.shuffle(rest, [0])
            )
            own, share = m.select(pairs, own, 0), m.change("uitofp", pairs, FLOAT)
            room.terms[row, 0], room.terms[row, 1], room.terms[row, 2] = size, own, share
            return [paired + m.widen(pairs)]

        return m.fold(scale_row, [0], left.count)[0]

    def result(self, total: Value, terms: list[Value], columns: Number) -> Value:
        """A vector of results, from the kernel's sums and the row's `terms`."""
        size, own, share = terms
        total = self.m.intrinsic("fmuladd", self.column_terms[columns], -share, total - own)
        return total * self.column_sizes[columns] * size


def _power_of_two_below(m: TiledMachine, x: Value) -> Value:
    return m.change("bitcast", m.change("bitcast", x, "i32") & 0x7F800000, FLOAT)
