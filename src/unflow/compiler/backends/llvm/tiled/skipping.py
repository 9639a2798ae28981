"""The kernel of products whose left matrix has many zeros, as one has after a relu.

It takes one row at a time, and multiplies only those rows of the weights that meet no zero. Each such term
costs a load, so a block of the weights stays in the first-level cache while all the rows pass. It sums in the
order of `kernels.kernel`, so with finite weights both give the same results, and a sample may choose.
"""

from __future__ import annotations

import functools
import itertools
import operator

from unflow.compiler.backends.llvm.boundary import WORD
from unflow.compiler.backends.llvm.ir import Code, Number, Value
from unflow.compiler.backends.llvm.jit import Library, vector_unit
from unflow.compiler.backends.llvm.tensors import KINDS
from unflow.compiler.backends.llvm.tiled.kernels import BLOCK, LINE, Tile, store_or_add

_MOST_SUMS, _FEWEST_SUMS = 12, 6
"""The vectors of results in registers. With fewer, each multiply-add waits for the one before it."""
_CACHED_BYTES = 24 << 10
_TALLEST_STRIP = 136
_SAMPLES = 8
_MOST_PERCENT = {4: 40, 8: 70, 16: 60}
"""By the floats in a register: where more of a sample is not zero, the plain kernel is taken.

The two take as long at 75% on AVX2. The other figures are cautious estimates from that.
"""


def terms_a_step(tile: Tile) -> int:
    """So many terms' weights fit in the cache, and their flags in a word."""
    return min(_CACHED_BYTES // (_MOST_SUMS * tile.lanes * tile.dtype.itemsize), 64)


def fewest_panels(tile: Tile) -> int:
    return -(-_FEWEST_SUMS // tile.vectors)


@functools.cache
def skipping_kernel(tile: Tile) -> int:
    """The address of `multiply(out, out_stride, left, left_stride, panel, step, count, rows, depth, adds)`.

    It multiplies rows of at least `terms_a_step` by `count` panels that lie `step` apart, and gives 1. With
    too few panels or zeros, it gives 0 and has done nothing.
    """
    code = Code("multiply_skipping", 10)
    code.next_part()
    out, out_stride, left, left_stride, panel, panel_step, count, rows, depth, adds = code.params
    lanes, kind, size, span = tile.lanes, KINDS[tile.dtype], tile.dtype.itemsize, terms_a_step(tile)
    held = code.scratch(_TALLEST_STRIP * _MOST_SUMS * lanes * size)
    all_flags = code.scratch(BLOCK // span * _TALLEST_STRIP * WORD)
    zeros = code.area().take(_MOST_SUMS * lanes * size)

    def quotient(x: Number, y: Number) -> Value:
        return code.binary("udiv", "", x, y)

    def not_zero(row: Number, start: Number) -> Value:
        """A bit for each term from `start` on. The last step of a row overlaps the one before it."""
        first = code.smaller(start, depth - span)
        vectors = (
            code.load(left, row * left_stride + first + code.ramp(at, lanes), kind)
            for at in range(0, span, lanes)
        )
        flags = (code.lane_bits(~code.equal(x, 0)) << at * lanes for at, x in enumerate(vectors))
        return code.binary("lshr", "", functools.reduce(operator.or_, flags), start - first)

    def flags_at(offset: Value) -> Value:
        return all_flags + quotient(offset, span) * (_TALLEST_STRIP * WORD)

    def sample(at: Value, found: Value) -> list[Value]:
        row, start = (quotient(each * at, _SAMPLES) for each in (rows, depth - span))
        return [found + code.count_bits(not_zero(row, start))]

    def multiply_row(
        sources: list[Value], row: Value, step: Value, flags: Value, earlier: Value
    ) -> list[Value]:
        """The sums that lie at `earlier`, with one step's terms added."""
        places = [(source, code.ramp(at * lanes, lanes)) for source in sources for at in range(tile.vectors)]

        def add_term(_: Value, rest: Value, *totals: Value) -> list[Value]:
            at = step + code.lowest_bit(rest)
            x = code.load(left + row * left_stride * size, at, kind)
            weights = (code.load(source, at * tile.width + piece, kind) for source, piece in places)
            sums = (code.intrinsic("fmuladd", x, w, total) for w, total in zip(weights, totals))
            return [rest & (rest - 1), *sums]

        totals = [code.load(earlier, code.ramp(at * lanes, lanes), kind) for at in range(len(places))]
        return code.fold(add_term, [flags, *totals], code.count_bits(flags))[1:]

    def multiply(panels: int, first: Value, top: Value, height: Value, start: Value, stop: Value) -> None:
        sources = [panel + (first + at) * panel_step * size for at in range(panels)]
        pieces = [code.ramp(at * lanes, lanes) for at in range(panels * tile.vectors)]
        for step in code.count(stop, start, span):
            ahead = code.select(step + span < depth, (step + span) * tile.width, panels * panel_step)
            for row in code.count(height):
                for source, line in itertools.product(sources, range(0, tile.width * size, LINE)):
                    code.prefetch(source + (ahead + (row & (span - 1)) * tile.width) * size + line)
                own, flags = held + row * (_MOST_SUMS * lanes * size), code.load(flags_at(step - start), row)
                totals = multiply_row(sources, top + row, step, flags, code.select(step > start, own, zeros))
                with code.when(step + span < stop):
                    for piece, total in zip(pieces, totals):
                        code.store(total, own, piece)
                with code.when(step + span >= stop):
                    places = [(top + row) * out_stride + first * tile.width + piece for piece in pieces]
                    store_or_add(code, out, places, totals, adds + start)

    most, fewest = _MOST_SUMS // tile.vectors, fewest_panels(tile)
    code.require(count >= fewest)
    [found] = code.fold(sample, [0], _SAMPLES)
    code.require(found * 100 <= _MOST_PERCENT[vector_unit().lanes] * _SAMPLES * span)
    groups = quotient(count + (most - 1), most)
    for top in code.count(rows, 0, _TALLEST_STRIP):
        for start in code.count(depth, 0, BLOCK):
            height, stop = code.smaller(rows - top, _TALLEST_STRIP), code.smaller(start + BLOCK, depth)
            # With the flags known early, the end of a row's loop is predicted or soon corrected.
            for row in code.count(height):
                for step in code.count(stop, start, span):
                    code.store(not_zero(top + row, step), flags_at(step - start), row)
            for group in code.count(groups):
                first, last = quotient(count * group, groups), quotient(count * (group + 1), groups)
                for panels in range(min(fewest, (most + 1) // 2), most + 1):
                    with code.when(code.equal(last - first, panels)):
                        multiply(panels, first, top, height, start, stop)
    code.give(1)
    return Library(code).forever().address("multiply_skipping")
