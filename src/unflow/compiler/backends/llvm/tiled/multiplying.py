"""The generator of products: the loops that feed blocks of matrices to kernels.

Every product is a sum over *chunks* of a block of rows times a packed right matrix. A convolution's chunks
are parts of its window. Each element is summed in one order, whatever the tiles and the threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled import skipping
from unflow.compiler.backends.llvm.tiled.kernels import kernel, row_kernel
from unflow.compiler.backends.llvm.tiled.machine import Slabs, TiledMachine
from unflow.compiler.backends.llvm.tiled.packing import Packed, Rows
from unflow.compiler.backends.llvm.tiled.pairing import Pairing, Scaled
from unflow.dtypes import int64

_CACHED_FLOATS = 96 << 10
"""A block of rows, and its block of results, each take up to this many. Both stay in a core's own cache."""
_TALLEST_BLOCK, _WIDEST_BLOCK = 130, 384
_WIDEST_PAIRED = 1024
"""Each block scales its rows anew."""
_WORK_A_TASK = 2**17
_TASKS_A_THREAD = 4


def multiply_block(
    m: TiledMachine,
    out: Buffer,
    left: Rows,
    right: Packed,
    matrix: Number,
    panels: tuple[Number, Number],
    chunk: Number = 0,
    next_matrix: Number = None,
    prefetches: bool = True,
    skips_zeros: bool = False,
) -> None:
    """Put into the matrix `out`, or after the first chunk add to it, the product with a range of panels."""
    first, last = panels
    if skips_zeros and _may_skip_zeros(left, right):
        packed = right.address(matrix, first, chunk * left.depth), right.panel_size, last - first
        operands = out.address, out.shape[1], left.address, left.stride, *packed, left.count, left.depth
        last = m.select(m.call(skipping.skipping_kernel(right.tile), *operands, chunk) > 0, first, last)
    if not right.tile.paired and (type(left.count) is not int or left.count == 1):
        with m.when(is_row := m.equal(m.value(left.count), 1)):
            start, step = right.address(matrix, first, chunk * left.depth), right.panel_size
            weights = start, step, last - first, left.depth
            m.call(row_kernel(right.tile), out.address, right.tile.width, left.address, *weights, chunk)
        last = m.select(is_row, first, last)
    after = (
        right.address(matrix, first, (chunk + 1) * left.depth)
        if next_matrix is None
        else right.address(next_matrix, first)
    )
    for panel in m.count(last, first):
        target = out.address + (panel - first) * (right.tile.width * out.dtype.itemsize)
        source, following = (right.address(matrix, at, chunk * left.depth) for at in (panel, panel + 1))
        arguments = target, out.shape[1], left.address, left.stride, source, left.count, left.depth, chunk
        m.call(
            kernel(right.tile),
            *arguments,
            m.select(panel + 1 < last, following, after) if prefetches else source,
        )


def _may_skip_zeros(left: Rows, right: Packed) -> bool:
    is_deep = type(left.depth) is int and left.depth >= skipping.terms_a_step(right.tile)
    return right.is_finite and is_deep and right.count >= skipping.fewest_panels(right.tile)


class Blocks:
    """Cuts a batch of products into tasks, each a range of rows by a range of panels.

    A task's rows are up to `height`, and its results fit a matrix of that height and of `stride` columns.
    """

    def __init__(
        self,
        m: TiledMachine,
        batch: Number,
        rows: Number,
        depth: Number,
        right: Packed,
        height: Number,
        width: int,
    ) -> None:
        self._m, self._batch, self._rows, self._right = m, batch, rows, right
        tile = right.tile
        self._tiles, tiles = m.ceiling(rows, tile.rows), m.larger(m.quotient(height, tile.rows), 1)
        panels = m.smaller(max(width // tile.width, 1), right.count)
        self.height, self.stride = tiles * tile.rows, panels * tile.width + tile.lanes
        affordable = m.quotient(batch * rows * depth * right.count * tile.width, _WORK_A_TASK)
        threads = m.larger(m.smaller(m.threads, affordable), 1)
        wanted = m.ceiling(m.select(threads > 1, m.smaller(threads * _TASKS_A_THREAD, affordable), 1), batch)
        down, across = m.ceiling(self._tiles, tiles), m.ceiling(right.count, panels)
        # With too few tasks, threads share the columns first, so that each weight is read by one of them.
        across = m.smaller(m.larger(across, m.ceiling(m.smaller(wanted, threads), down)), right.count)
        across = m.select(
            down * batch < threads, m.smaller(m.ceiling(across, threads) * threads, right.count), across
        )
        down = m.larger(down, m.ceiling(m.smaller(wanted, threads), across))
        is_uneven = m.quotient(across * batch, threads) * threads < across * batch
        self._down = m.smaller(m.select(is_uneven, m.ceiling(down, threads) * threads, down), self._tiles)
        self._across = across

    def __iter__(self) -> Iterator[tuple[Value, Number, Number, Number, tuple[Number, Number]]]:
        """For each task: its thread, matrix, first row, number of rows and range of panels."""
        m, step = self._m, self._right.tile.rows
        for thread, matrix, down, across in m.tasks(self._batch, self._down, self._across):
            first, last = m.part_of(self._tiles, self._down, down)
            panels = m.part_of(self._right.count, self._across, across)
            yield thread, matrix, first * step, m.smaller(last * step, self._rows) - first * step, panels


class Left(NamedTuple):
    """The left matrices of a product, each with a row for each index of the shape `rows`, of `chunks * depth`
    elements.
    """

    rows: Index
    chunks: int
    depth: Number
    block: Callable[[Buffer, Number, Number, Number, Number], Rows]
    """`block(room, matrix, first_row, row_count, chunk)` finds a block where it lies, or gathers it in
    `room`.
    """
    room: Callable[[Number], Number] | None = None
    """The size of the room for a block of so many rows, where that is not just the block's own."""
    decoder: Callable[[Buffer, Number, Number], Callable[[Value, Number], Value]] | None = None
    """For a block of narrow rows, `decoder(room, matrix, row)` turns sums at some columns into floats."""


def no_room(height: Number) -> int:
    return 0


def multiply(
    m: TiledMachine,
    batch: Number,
    left: Left,
    right: Packed,
    right_of: Callable[[Number], Number],
    visit: Callable[[Number, Index, Number, Value], None],
    pairing: Pairing | None = None,
) -> None:
    """Write the loops of a batch of products. They call `visit(matrix, row, columns, vector)`.

    With `pairing`, there must be one chunk.
    """
    height = m.smaller(m.larger(m.quotient(_CACHED_FLOATS, left.depth), _TALLEST_BLOCK // 2), _TALLEST_BLOCK)
    blocks = Blocks(
        m,
        batch,
        rows := math.prod(left.rows),
        left.chunks * left.depth,
        right,
        height,
        _WIDEST_PAIRED if pairing or left.decoder else _WIDEST_BLOCK,
    )
    dtype, tallest = right.tile.dtype, m.smaller(blocks.height, rows)
    results = m.for_each_thread(blocks.height * blocks.stride * (2 if pairing else 1), dtype)
    rooms = (
        results
        if left.room is no_room
        else m.for_each_thread(left.room(tallest) if left.room else tallest * left.depth, dtype)
    )
    if pairing:
        scaled_rows = m.for_each_thread((blocks.height + tallest) * pairing.stride)
        places, terms = m.for_each_thread(tallest, int64), m.for_each_thread(tallest * 3)
    for thread, matrix, top, count, panels in blocks:
        out = results(thread).with_shape([blocks.height, blocks.stride])
        for chunk in m.count(left.chunks):
            block = left.block(rooms(thread), matrix, top, count, chunk)
            if pairing:
                both = scaled_rows(thread).with_shape([blocks.height + tallest, pairing.stride])
                scaled = Scaled(both, places(thread), terms(thread).with_shape([tallest, 3]), blocks.height)
                _multiply_in_pairs(m, out, pairing.scale(block, scaled), block, scaled, right, panels)
            else:
                multiply_block(m, out, block, right, right_of(matrix), panels, chunk, skips_zeros=True)
        start, stop = (panel * right.tile.width for panel in panels)
        for row, index in m.rows(top, count, left.rows):
            place, own = (
                (scaled.places[row], [scaled.terms[row, at] for at in range(3)]) if pairing else (row, [])
            )
            decode = left.decoder and left.decoder(rooms(thread), matrix, row)
            for columns in m.result_columns(start, stop, right.columns, right.tile.lanes):
                total = out[place, columns + -start]
                total = decode(total, columns) if decode else total
                visit(matrix, index, columns, pairing.result(total, own, columns) if pairing else total)


def _multiply_in_pairs(
    m: TiledMachine,
    out: Buffer,
    paired: Value,
    left: Rows,
    scaled: Scaled,
    right: Packed,
    panels: tuple[Number, Number],
) -> None:
    """The paired rows go to the top of `out`, and the others below its height."""
    plain = right._replace(tile=right.tile._replace(paired=False))
    for top, count, weights in ((0, paired, right), (scaled.height, left.count - paired, plain)):
        with m.when(count > 0):
            rows = Rows(scaled.rows.address_of([top, 0]), scaled.rows.shape[1], count, left.depth)
            multiply_block(m, out.part(top * out.shape[1], out.shape), rows, weights, 0, panels)


def left_matrices(m: TiledMachine, x: LazyTensor, leading: Callable[[Number], Index], rows: Index) -> Left:
    """`leading(matrix)` is where a matrix lies in `x`. A formula is worked out as its block is gathered."""
    depth = x.shape[-1]
    x = m.stored(x) if isinstance(x, Slabs) and x.rank < x.ndim - 1 else x

    def block(room: Buffer, matrix: Number, top: Number, count: Number, chunk: Number) -> Rows:
        if isinstance(x, Buffer):
            start = x.address_of([*leading(matrix), *[0] * (len(rows) + 1)])
            return Rows(start + top * depth * x.dtype.itemsize, depth, count, depth)
        for row, index in m.rows(top, count, rows):
            m.write_slab(room.part(row * depth, [depth]), x, [*leading(matrix), *index])
        return Rows(room.address, depth, count, depth)

    return Left(rows, 1, depth, block, no_room if isinstance(x, Buffer) else None)
