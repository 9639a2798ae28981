"""Convolutions whose groups are narrower than a vector, such as depthwise ones.

A vector holds the outputs of several groups. Neighbouring pixels are summed at once, so that each loaded
vector serves several of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.jit import vector_unit
from unflow.compiler.backends.llvm.tensors import KINDS, Index
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Visit, Weights, lanes_of
from unflow.compiler.backends.llvm.tiled.windows import Windows

_MOST_UNROLLED = 32
"""The most taps along a line of the window, times the channels of a group."""
_TASK_ELEMENTS = 2**12


def _lanes(w: Weights) -> int:
    return min(lanes_of(w.dtype), 1 << w.shape[-1].bit_length() >> 1)


def suits(w: Weights, groups: int) -> bool:
    *_, taps, depth, outputs = w.shape
    is_narrow = groups > 1 and _lanes(w) % (2 * outputs // groups) == 0
    return is_narrow and depth <= outputs // groups and taps * depth <= _MOST_UNROLLED


def _pixels_at_once(length: Number) -> int:
    most = vector_unit().registers // 4
    return -(-length // -(-length // most)) if type(length) is int and length else most


def convolution(m: TiledMachine, windows: Windows, w: Weights) -> Callable[[Visit], None]:
    """A function that writes the loops."""
    x, (*outer_window, taps, depth, outputs) = m.stored(windows.x), w.shape
    *line_shape, length = windows.shape
    size, channels = x.shape[-2:]
    lanes, each_group, zeros = _lanes(w), outputs * depth // channels, windows.zeros(channels)
    pixels, kind, weights = _pixels_at_once(length), KINDS[x.dtype], m.constant(w.array)
    stride, dilation = windows.strides[-1], windows.dilations[-1]

    def add_taps(place: Index, outer: Index, start: Number, totals: Sequence[Value]) -> list[Value]:
        (*index, first), is_inside = windows.source(place, [*outer, 0], unchecked=1)
        line, loaded, totals = x.address_of([*index, 0, 0]), {}, list(totals)
        inputs = m.ramp(m.quotient(start, each_group) * depth, lanes // each_group * depth)
        for offset in sorted({at * stride + tap * dilation for at in range(pixels) for tap in range(taps)}):
            is_pixel = m.within(m.value(first + offset), m.select(is_inside, size, 0))
            address = line + (first + offset) * (x.dtype.itemsize * channels)
            loaded[offset] = m.load(m.select(is_pixel, address, zeros), inputs, kind)
        for channel in range(depth):
            order = [lane // each_group * depth + channel for lane in range(lanes)]
            factors = [weights[*outer, tap, channel, m.ramp(start, lanes)] for tap in range(taps)]
            for pixel in range(pixels):
                for tap, factor in enumerate(factors):
                    vector = loaded[pixel * stride + tap * dilation]
                    vector = m.shuffle(vector, order) if each_group > 1 else vector
                    totals[pixel] = m.intrinsic("fmuladd", vector, factor, totals[pixel])
        return totals

    def produce(visit: Visit) -> None:
        rooms, blocks = m.for_each_thread(pixels * outputs, x.dtype), m.ceiling(length, pixels)
        count = math.prod(line_shape) * blocks
        groups = m.ceiling(count, max(_TASK_ELEMENTS // (pixels * outputs * depth), 1))
        for thread, group in m.tasks(groups):
            room = rooms(thread).with_shape([pixels, outputs])
            first, last = m.part_of(count, groups, group)
            for _, (*line, block) in m.rows(first, last - first, [*line_shape, blocks]):
                place = [*line, block * pixels]
                for column in m.count(outputs, 0, lanes):
                    start = m.smaller(column, outputs - lanes)

                    def step(
                        tap: Number, *totals: Value, place: Index = place, start: Number = start
                    ) -> list[Value]:
                        return add_taps(place, m.unflattened(tap, outer_window), start, totals)

                    totals = m.fold(step, [m.value(0, kind, lanes)] * pixels, math.prod(outer_window))
                    for pixel, total in enumerate(totals):
                        room[pixel, m.ramp(start, lanes)] = total
                for pixel in m.count(m.smaller(length - block * pixels, pixels)):
                    for at in m.result_columns(0, outputs, outputs, m.lanes):
                        visit([*line, block * pixels + pixel, at], room[pixel, at])

    return produce
