"""Operands in int8 or bfloat16, for the generator of products.

Four terms of a sum, or two, share a 32-bit *word*. Words are moved as if they were floats, so every way of
feeding a kernel serves them too. In int8, weights have a scale for each column. Activations are measured as
they are encoded, a row or an image at a time, so none saturates and none depends on its batch-mates.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from unflow.compiler.backends.llvm.ir import BFLOAT, BYTE, FLOAT, INT32, Number, Value
from unflow.compiler.backends.llvm.jit import vector_unit
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Weights
from unflow.compiler.backends.llvm.tiled.multiplying import Left
from unflow.compiler.backends.llvm.tiled.packing import Packed, Rows, pack, pack_constant
from unflow.compiler.backends.precision import (
    BFLOAT16,
    INT8,
    LARGEST_WEIGHT,
    LEAST_RANGE,
    STEPS,
    quantized_weights,
)
from unflow.dtypes import Array, float32, from_name
from unflow.kernels.formulas import ROUNDER

TERMS = {INT8: 4, BFLOAT16: 2}
"""How many terms a word holds."""
LONGEST_SUM = 2**16
"""No longer a sum of bytes is certain to fit a word."""
_LARGEST_IN_PAIRS = 64
"""Without dot products, two products are first summed in 16 bits. Weights up to this never saturate those."""


def instruction_for(precision: str) -> str:
    unit = vector_unit()
    return unit.dot_product or unit.pair_product if precision == INT8 else unit.bfloat16_product


def lowest_byte() -> int:
    """Activations are signed or unsigned, as the processor's instruction takes them."""
    return -128 if vector_unit().has_signed_dot_product else 0


def _largest_weight() -> int:
    return LARGEST_WEIGHT if vector_unit().dot_product else _LARGEST_IN_PAIRS


# Activations


class Grid(NamedTuple):
    """The numbers that bytes stand for: `(byte - zero) * step`."""

    step: Value
    zero: Value

    @classmethod
    def covering(cls, m: TiledMachine, low: Value, high: Value) -> Grid:
        """The finest grid for a range that holds zero."""
        step = m.larger(high - low, LEAST_RANGE) * (1 / STEPS)
        return cls(step, float(lowest_byte()) - m.intrinsic("floor", low * (1 / step)))


def extremes(m: TiledMachine, x: Buffer) -> tuple[Value, Value]:
    """The least and the greatest of zero and some floats. The call is declined unless all are finite."""

    def widen(at: Number, low: Value, high: Value, check: Value) -> list[Value]:
        each = x[m.ramp(at, low.lanes)]
        return [m.smaller(each, low), m.larger(each, high), m.intrinsic("fmuladd", each, 0, check)]

    # Two registers at a time hide the latency. Where it can, a last one overlaps those before it.
    overlaps = type(x.size) is int and x.size >= m.lanes
    lanes = 2 * m.lanes if overlaps and x.size >= 4 * m.lanes else m.lanes
    whole = x.size & -lanes
    lows, highs, checks = m.fold(widen, [m.value(0, FLOAT, lanes)] * 3, whole, 0, lanes)
    if overlaps and whole < x.size:
        (lows, highs, checks), whole = widen(x.size - lanes, lows, highs, checks), x.size
    held = [m.across_lanes(lows, m.smaller), m.across_lanes(highs, m.larger), m.value(0, FLOAT)]
    low, high, check = m.fold(widen, held, x.size, whole)
    m.decline_unless(m.equal(checks, 0))
    m.decline_unless(high - low + check < math.inf)
    return low, high


def encoded(m: TiledMachine, x: Value, grid: Grid | None) -> Value:
    """Floats as bytes on a grid or, without one, as bfloat16."""
    if grid is None:
        return m.change("fptrunc", x, BFLOAT)
    rounded = m.intrinsic("fmuladd", x, 1 / grid.step, grid.zero + ROUNDER)
    return m.change("trunc", m.change("bitcast", rounded, INT32), BYTE)


def encode_line(m: TiledMachine, out: Buffer, x: Buffer, grid: Grid | None) -> None:
    """Fill words with a line of floats."""
    if type(x.size) is not int or x.size % TERMS[INT8 if grid else BFLOAT16]:
        out[out.size - 1] = 0
    for at in m.chunks(x.size, m.lanes):
        m.store(encoded(m, x[at], grid), out.address, at)


def encode_row(m: TiledMachine, precision: str, out: Buffer, x: Buffer) -> None:
    """Fill `row_length` words with a row of floats, and then its grid."""
    words = out.size - 2
    grid = Grid.covering(m, *extremes(m, x)) if precision == INT8 else None
    encode_line(m, out.part(0, [words]), x, grid)
    if grid:
        out[words], out[words + 1] = grid


def row_stride(words: Number) -> Number:
    """Of encoded rows, with their grids. An odd number of cache lines keeps them in different sets."""
    return (words + 17) & -16 | 16


# Weights


class NarrowMatrices(NamedTuple):
    """Packed words. In int8, `columns` is [matrices, 2, columns]: their scales, and minus their sums."""

    packed: Packed
    columns: Buffer | None

    def decoded(self, total: Value, grid: Grid, matrix: Number, at: Number) -> Value:
        """A vector of a kernel's sums, as the floats that they stand for."""
        if self.columns is None:
            return total
        m, (step, zero) = total.code, grid
        total = m.intrinsic("fmuladd", self.columns[matrix, 1, at], zero, as_float(total))
        return total * self.columns[matrix, 0, at] * step


def as_float(total: Value) -> Value:
    """A kernel's sums of bytes."""
    return total.code.change("sitofp", total.code.change("bitcast", total, INT32), FLOAT)


def as_words(terms: Array) -> Array:
    """Matrices of narrow numbers, with neighbouring rows joined in words."""
    count, (*leading, depth, columns) = float32.itemsize // terms.itemsize, terms.shape
    padded = np.zeros((*leading, depth + -depth % count, columns), terms.dtype)
    padded[..., :depth, :] = terms
    return padded.reshape(*leading, -1, count, columns).swapaxes(-1, -2).copy().view(float32)[..., 0]


def narrow_constant(
    m: TiledMachine,
    precision: str,
    source: Array,
    columns: int,
    how: Hashable,
    arrange: Callable[[Array], Array],
) -> NarrowMatrices:
    """As `pack_constant`, for an `arrange` that gives [matrices, depth, columns]."""
    quantized = functools.cache(lambda: quantized_weights(arrange(source), _largest_weight()))

    def words(source: Array) -> Array:
        return as_words(quantized()[0] if precision == INT8 else arrange(source).astype(from_name(precision)))

    def terms() -> Array:
        whole, scales = quantized()
        return np.concatenate([scales, -whole.sum(1, np.int32, keepdims=True)], 1, dtype=float32)

    packed = pack_constant(m, source, columns, how, words, precision=precision)
    if precision != INT8:
        return NarrowMatrices(packed, None)
    return NarrowMatrices(packed, m.unknown_constant(m.shared.derived(source, (how, "scales"), terms)))


def narrow_matrices(m: TiledMachine, precision: str, x: LazyTensor) -> NarrowMatrices:
    """As `pack`. What is not a constant is first packed as floats, so that no later step combines lanes."""
    if isinstance(x, Weights):
        stacked = (-1, *x.shape[-2:])
        return narrow_constant(m, precision, x.array, x.shape[-1], stacked, lambda w: w.reshape(stacked))
    m.decline_unless(m.within(x.shape[-2] - 1, LONGEST_SUM))
    right = pack(m, x, precision)
    *leading, count, depth, width = right.panels.shape
    matrices, terms = math.prod(leading), TERMS[precision]
    source = right.panels.with_shape([matrices, count, depth, width])
    out = m.empty([matrices, count, m.ceiling(depth, terms), width], float32)
    columns = m.empty([matrices, 2, count * width], float32) if precision == INT8 else None
    bits, zeros = 32 // terms, m.value(0, FLOAT, m.lanes)
    for matrix, panel, vector in m.each_apart([matrices, count, right.tile.vectors], work=depth * m.lanes):
        at = m.ramp(vector * m.lanes, m.lanes)

        def element(row: Number, place: Index = (matrix, panel), at: Number = at) -> Value:
            return m.select(m.value(row) < depth, source[*place, m.smaller(row, depth - 1), at], zeros)

        if columns:
            [largest] = m.fold(lambda row, top: [_larger_in_size(m, element(row), top)], [zeros], depth)
            m.decline_unless(largest < math.inf)
            scale = m.larger(largest, LEAST_RANGE) * (1 / _largest_weight())
            columns[matrix, 0, panel * width + at] = scale

        def join(word: Number, total: Value, place: Index = (matrix, panel), at: Number = at) -> list[Value]:
            joined = m.value(0, INT32, m.lanes)
            for term in range(terms):
                x = element(word * terms + term)
                if columns:
                    x = m.intrinsic("fmuladd", x, 1 / scale, ROUNDER)  # noqa: B023
                    total, x = total - (x - ROUNDER), m.change("bitcast", x, INT32) & 0xFF
                else:
                    x = m.change("zext", m.change("bitcast", encoded(m, x, None), "i16"), INT32)
                joined |= x << bits * term
            out[*place, word, at] = m.change("bitcast", joined, FLOAT)
            return [total]

        [total] = m.fold(join, [zeros], out.shape[2])
        if columns:
            columns[matrix, 1, panel * width + at] = total
    return NarrowMatrices(Packed(out, right.tile, right.columns), columns)


def _larger_in_size(m: TiledMachine, x: Value, top: Value) -> Value:
    """The sizes are compared by their bits, in which NaN is the largest."""
    size, held = (m.change("bitcast", each, INT32) for each in (x, top))
    return m.change("bitcast", m.larger(size & 0x7FFFFFFF, held), FLOAT)


# Products


def narrow_rows(
    m: TiledMachine, left: Left, right: NarrowMatrices, right_of: Callable[[Number], Number]
) -> Left:
    """Left matrices of one chunk, whose rows are encoded as a block is gathered."""
    precision = right.packed.tile.precision
    words = m.ceiling(left.depth, TERMS[precision])
    stride = row_stride(words)

    def block(room: Buffer, matrix: Number, top: Number, count: Number, chunk: Number) -> Rows:
        for row in m.count(count):
            floats = left.block(room.part(count * stride, [left.depth]), matrix, top + row, 1, 0)
            encode_row(m, precision, room.part(row * stride, [words + 2]), m.at(floats.address, [left.depth]))
        return Rows(room.address, stride, count, words)

    def decoder(room: Buffer, matrix: Number, row: Number) -> Callable[[Value, Number], Value]:
        grid = Grid(*(room[row * stride + words + at] for at in range(2)))
        return lambda total, at: right.decoded(total, grid, right_of(matrix), at)

    return Left(left.rows, 1, words, block, lambda height: height * stride + left.depth, decoder)
