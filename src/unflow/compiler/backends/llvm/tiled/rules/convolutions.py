"""Convolutions of any rank, channels last: dense, grouped and depthwise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.rules import products
from unflow.compiler.backends.llvm.tensors import KINDS, Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled import depthwise, winograd
from unflow.compiler.backends.llvm.tiled.kernels import tile_for
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Tiles, Visit, Weights, lanes_of
from unflow.compiler.backends.llvm.tiled.multiplying import Left, left_matrices, multiply, no_room
from unflow.compiler.backends.llvm.tiled.packing import Packed, Rows, holds_integers, pack_constant
from unflow.compiler.backends.llvm.tiled.pairing import Pairing, pack_in_pairs
from unflow.compiler.backends.llvm.tiled.rules.table import rule
from unflow.compiler.backends.llvm.tiled.windows import Windows, padded
from unflow.dtypes import Array
from unflow.ir.values import Tensor, is_staged

_LONGEST_CHUNK = 1024
_SHORTEST_LINE, _SHORTEST_RUN, _WIDEST_BY_LINES = 40, 8, 64
_FOLDS = 1, 2, 4, 8, 16, 32
_GATHERING_COST = 1
"""What copying an element of a window costs, in the units of `Tile.cost`."""
_FOLDING_COST = 1.2
"""The steps after a folded convolution run in a loop of their own."""


def has_constant_filter(x: Tensor, w: Tensor, *bias: Tensor, **geometry: Any) -> bool:
    return not is_staged(w) and type(x.shape[-1]) is int and x.shape[-1] > 0 and w.size > 0


@rule(p.conv, dtypes=p.FLOATS, when=has_constant_filter)
def conv(
    m: TiledMachine, x: LazyTensor, w: Weights, bias: LazyTensor | None = None, **geometry: Any
) -> LazyTensor:
    *window, depth, outputs = w.shape
    windows = Windows(m, x, window, **geometry)
    groups, array = x.shape[-1] // depth, w.array
    if outputs == 1 and windows.are_the_pixels:
        return products.product(m, m.readable(x), m.constant(array.reshape(depth, 1)), bias)
    if groups == 1 and (pixels := _pixels_to_fold(windows, outputs)) > 1:
        sums = _folded(m, windows, w, pixels)
        return sums if bias is None else m.map(lambda a, b: a + b, x.dtype, sums, bias)
    if depthwise.suits(w, groups):
        produce = depthwise.convolution(m, windows, w)
    elif groups == 1 and (sizes := winograd.tile_sizes(windows, outputs)) and not holds_integers(array):
        produce = winograd.convolution(m, windows, array, sizes, bias)
        return Tiles([*windows.shape, outputs], produce)
    elif (
        groups == 1
        and (windows.are_the_pixels or w.size <= _LONGEST_CHUNK * outputs)
        and (paired := pack_in_pairs(m, w))
    ):
        produce = by_products(m, windows, paired[0], 1, paired[1])
    else:
        by_group = (-1, groups, outputs // groups)
        right = pack_constant(
            m, array, by_group[-1], by_group, lambda array: array.reshape(by_group).transpose(1, 0, 2)
        )
        produce = by_products(m, windows, right, groups)

    def with_bias(visit: Visit) -> None:
        produce(lambda index, total: visit(index, total if bias is None else total + bias[index[-1]]))

    return Tiles([*windows.shape, outputs], with_bias, x.dtype)


def by_products(
    m: TiledMachine, windows: Windows, right: Packed, groups: int, pairing: Pairing | None = None
) -> Callable[[Visit], None]:
    if groups == 1 and not pairing and _suits_lines(windows, right):
        return _line_by_line(m, padded(windows), right)
    left = _patches(m, windows, groups)

    def produce(visit: Visit) -> None:
        def finish(group: Number, row: Index, at: Number, total: Value) -> None:
            visit([*row, group * right.columns + at], total)

        multiply(m, groups, left, right, lambda group: group, finish, pairing)

    return produce


def _suits_lines(windows: Windows, right: Packed) -> bool:
    length = windows.shape[-1]
    is_long = length >= _SHORTEST_LINE if type(length) is int else len(windows.window) == 1
    run = windows.window[-1] * windows.x.shape[-1]
    gains = right.columns <= _WIDEST_BY_LINES or not np.any(windows.pads)
    return (
        is_long
        and gains
        and run >= _SHORTEST_RUN
        and windows.dilations[-1] == 1
        and not windows.are_the_pixels
    )


def _line_by_line(m: TiledMachine, windows: Windows, right: Packed) -> Callable[[Visit], None]:
    """Along a line, the windows overlap at even distances. They are a matrix that is read where it lies."""
    x, (*lines, length), (*taps, width) = m.stored(windows.x), windows.shape, windows.window
    stride, run = windows.strides[-1] * x.shape[-1], width * x.shape[-1]

    def block(room: Buffer, line: Number, top: Number, count: Number, chunk: Number) -> Rows:
        index, _ = windows.source([*m.unflattened(line, lines), top], [*m.unflattened(chunk, taps), 0])
        return Rows(x.address_of([*index, 0]), stride, count, run)

    def produce(visit: Visit) -> None:
        def finish(line: Number, row: Index, at: Number, total: Value) -> None:
            visit([*m.unflattened(line, lines), *row, at], total)

        left = Left([length], math.prod(taps), run, block, no_room)
        multiply(m, math.prod(lines), left, right, lambda line: 0, finish)

    return produce


def _patches(m: TiledMachine, windows: Windows, groups: int) -> Left:
    """The matrix with a row for each window. It is gathered a block at a time, and never stored whole."""
    depth, window = windows.x.shape[-1] // groups, windows.window
    if groups == 1 and windows.are_the_pixels:
        return left_matrices(m, windows.x, lambda _: [], windows.shape)
    # Few channels are copied a line of the window at a time, which takes pixels on both sides of each.
    by_lines = groups == 1 and depth % m.lanes > 0 and windows.dilations[-1] == 1
    windows = padded(windows) if by_lines else windows
    x, run = m.stored(windows.x), depth * (window[-1] if by_lines else 1)
    taps = [*window[:-1], 1] if by_lines else window
    cut = next((at for at in range(len(taps)) if math.prod(taps[at:]) * run <= _LONGEST_CHUNK), len(taps))
    length, zeros = math.prod(taps[cut:]) * run, windows.zeros(run)

    def block(room: Buffer, group: Number, top: Number, count: Number, chunk: Number) -> Rows:
        for row, place in m.rows(top, count, windows.shape):
            for inner in m.each(taps[cut:]):
                index, is_inside = windows.source(place, [*m.unflattened(chunk, taps[:cut]), *inner])
                source = m.select(is_inside, x.address_of([*index, group * depth]), zeros)
                target = room.with_shape([count, *taps[cut:], run])
                for at in _overlapping(m, run):
                    target[row, *inner, at] = m.load(source, at, KINDS[x.dtype])
        return Rows(room.address, length, count, length)

    return Left(windows.shape, math.prod(taps[:cut]), length, block)


def _overlapping(m: TiledMachine, size: int) -> Any:
    """Ramps of one width that cover `size`. The last overlaps the one before it."""
    lanes = min(m.lanes, 1 << size.bit_length() >> 1)
    if size <= 4 * lanes:
        return [m.ramp(min(at, size - lanes), lanes) for at in range(0, size, lanes)]
    return (
        m.ramp(m.smaller(at, size - lanes) if size % lanes else at, lanes) for at in m.count(size, 0, lanes)
    )


def stored_without_nan(m: TiledMachine, tiles: Tiles, adds_zeros: bool = True) -> Buffer:
    """The result of a filter to which zeros were added. One of them may have met an infinity."""
    out = m.empty(tiles.shape, tiles.dtype)

    def write(index: Index) -> None:
        out[index] = total = tiles[index]
        m.decline_unless(not adds_zeros or m.equal(total, total))

    tiles.each(write)
    return out


def _pixels_to_fold(windows: Windows, outputs: int) -> int:
    """How many neighbouring pixels are best computed as channels of one, so that few outputs fill vectors."""
    width, stride, length = windows.window[-1], windows.strides[-1], windows.shape[-1]

    def cost(pixels: int) -> float:
        count = -(-length // pixels) if type(length) is int else 1 / pixels
        work = tile_for(pixels * outputs, windows.x.dtype).cost(pixels * outputs) + _GATHERING_COST
        return count * (width + (pixels - 1) * stride) * work * (_FOLDING_COST if pixels > 1 else 1)

    return min(_FOLDS, key=cost) if windows.dilations[-1] == 1 and outputs < lanes_of(windows.x.dtype) else 1


def _folded(m: TiledMachine, windows: Windows, w: Weights, pixels: int) -> LazyTensor:
    """A convolution by a wider filter with a longer stride, which holds a shifted copy for each pixel."""
    (*window, width), (*strides, stride), (*pads, pad) = windows.window, windows.strides, windows.pads
    outputs, reach = w.shape[-1], (pixels - 1) * stride

    def shifted_copies(array: Array) -> Array:
        wide = np.zeros((*window, width + reach, w.shape[-2], pixels, outputs), array.dtype)
        for pixel in range(pixels):
            wide[..., pixel * stride : pixel * stride + width, :, pixel, :] = array
        return wide.reshape(-1, pixels * outputs)

    geometry: Any = {"strides": (*strides, stride * pixels), "pads": (*pads, (pad[0], pad[1] + reach))}
    wide = Windows(m, windows.x, [*window, width + reach], dilations=windows.dilations, **geometry)
    right = pack_constant(m, w.array, pixels * outputs, (w.shape, stride), shifted_copies)
    out = stored_without_nan(m, Tiles([*wide.shape, right.columns], by_products(m, wide, right, 1), w.dtype))
    whole = out.with_shape([*wide.shape[:-1], wide.shape[-1] * pixels, outputs])
    return whole.moved([*windows.shape, outputs], lambda index: index)
