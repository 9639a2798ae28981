"""Products and convolutions in int8 or bfloat16. Each rule takes the precision after the machine."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import FLOAT, Number, Value
from unflow.compiler.backends.llvm.rules.registry import MachineRule
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled import narrow
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Tiles, Visit, Weights
from unflow.compiler.backends.llvm.tiled.narrow import LONGEST_SUM, TERMS, Grid
from unflow.compiler.backends.llvm.tiled.rules import attention, products
from unflow.compiler.backends.llvm.tiled.rules.convolutions import by_products, has_constant_filter
from unflow.compiler.backends.llvm.tiled.windows import Windows
from unflow.compiler.backends.precision import INT8
from unflow.compiler.backends.rule_table import RuleTable
from unflow.dtypes import Array, float32
from unflow.ir.values import Tensor, is_staged
from unflow.prims import fused

RULES = RuleTable(MachineRule)

_SHORTEST_SIDE = 16
"""With a shorter sum, or fewer columns, encoding costs more than it gains."""
_MEASURED_A_TASK = 2**14


def _suits(w: Tensor, depth: Any, columns: Any) -> bool:
    sizes_suit = all(type(size) is not int or size >= _SHORTEST_SIDE for size in (depth, columns))
    is_short = type(depth) is not int or depth <= LONGEST_SUM
    return sizes_suit and is_short and (is_staged(w) or bool(np.isfinite([w.min(), w.max()]).all()))


@RULES.rule(p.matmul, p.affine, dtypes=p.FLOAT32, when=lambda a, b, *bias: _suits(b, *b.shape[-2:]))
def product(
    m: TiledMachine, precision: str, a: LazyTensor, b: LazyTensor, bias: LazyTensor | None = None
) -> LazyTensor:
    return products.product(m, a, b, bias, precision)


@RULES.rule(fused.attention, dtypes=p.FLOAT32, when=attention.can_be_narrow)
def attend(m: TiledMachine, precision: str, *operands: LazyTensor, **params: Any) -> LazyTensor:
    return attention.attention(m, *operands, precision=precision, **params)


def _has_wide_groups(x: Tensor, w: Tensor, *bias: Tensor, **geometry: Any) -> bool:
    if not has_constant_filter(x, w):
        return False
    groups = x.shape[-1] // w.shape[-2]
    fills_words = groups == 1 or w.shape[-2] % TERMS[INT8] == 0
    return fills_words and _suits(w, math.prod(w.shape[:-1]), w.shape[-1] // groups)


@RULES.rule(p.conv, dtypes=p.FLOAT32, when=_has_wide_groups)
def conv(
    m: TiledMachine,
    precision: str,
    x: LazyTensor,
    w: Weights,
    bias: LazyTensor | None = None,
    **geometry: Any,
) -> LazyTensor:
    """A window of one pixel makes it a dense layer. Otherwise an image is encoded whole, with its padding."""
    *window, depth, outputs = w.shape
    windows, groups = Windows(m, x, window, **geometry), x.shape[-1] // depth
    if groups == 1 and set(window) == {1} and not np.any(windows.pads):
        corners = [0] * len(window)
        if not windows.are_the_pixels:
            x = m.readable(x).moved(
                [*windows.shape, depth], lambda at: [*windows.source(at, corners)[0], at[-1]]
            )
        return products.product(m, x, Weights(m, w.array.reshape(depth, outputs)), bias, precision=precision)

    def by_group(array: Array) -> Array:
        whole_words = np.pad(array, [*[(0, 0)] * len(window), (0, -depth % TERMS[precision]), (0, 0)])
        return whole_words.reshape(-1, groups, outputs // groups).transpose(1, 0, 2)

    x = m.stored(x)
    right = narrow.narrow_constant(m, precision, w.array, outputs // groups, groups, by_group)
    grids = _grids_of(m, x) if right.columns else None
    produce = by_products(m, _in_words(m, precision, windows, x, grids), right.packed, groups)
    if right.columns and grids:
        factors = _factors(m, right.columns, grids, bias)

    def decoded(index: Index, total: Value) -> Value:
        if not grids:
            return total if bias is None else total + bias[index[-1]]
        scale, shift = (factors[index[0], kind, index[-1]] for kind in range(2))
        return m.intrinsic("fmuladd", narrow.as_float(total), scale, shift)

    def visit_decoded(visit: Visit) -> None:
        produce(lambda index, total: visit(index, decoded(index, total)))

    return Tiles([*windows.shape, outputs], visit_decoded)


def _grids_of(m: TiledMachine, x: Buffer) -> Buffer:
    """For each image, the step and the zero of its grid."""
    batch, size = x.shape[0], math.prod(x.shape[1:])
    parts = m.ceiling(size, _MEASURED_A_TASK)
    found, grids = m.empty([batch, parts, 2], float32), m.empty([batch, 2], float32)
    for _, image, part in m.tasks(batch, parts):
        start = part * _MEASURED_A_TASK
        piece = x.part(image * size + start, [m.smaller(size - start, _MEASURED_A_TASK)])
        found[image, part, 0], found[image, part, 1] = narrow.extremes(m, piece)
    for [image] in m.each_apart([batch], work=parts):
        extremes = narrow.extremes(m, found.part(image * parts * 2, [parts * 2]))
        grids[image, 0], grids[image, 1] = Grid.covering(m, *extremes)
    return grids


def _in_words(m: TiledMachine, precision: str, windows: Windows, x: Buffer, grids: Buffer | None) -> Windows:
    """The same windows, over an encoded copy of the input that holds its padding."""
    batch, *sizes, channels = x.shape
    pixels = [batch, *(size + sum(pad) for size, pad in zip(sizes, windows.pads))]
    words, zeros = -(-channels // TERMS[precision]), windows.zeros(channels)
    out = m.empty([*pixels, words], float32)
    for image, *place in m.each_apart(pixels, work=channels):
        index = [at - before for at, (before, _) in zip(place, windows.pads)]
        source = x.address_of([image, *index, 0])
        for at, size, pad in zip(index, sizes, windows.pads):
            source = m.select(m.within(m.value(at), size), source, zeros) if any(pad) else source
        grid = Grid(*(_held(m, grids, image, at) for at in range(2))) if grids else None
        narrow.encode_line(
            m, m.at(out.address_of([image, *place, 0]), [words]), m.at(source, [channels]), grid
        )
    geometry: Any = {"strides": windows.strides, "dilations": windows.dilations}
    return Windows(m, out, windows.window, pads=((0, 0),) * len(sizes), **geometry)


def _held(m: TiledMachine, grids: Buffer, image: Number, at: int) -> Value:
    """An element that is loaded once for a line of pixels, where the image's index is worked out."""
    return m.load(grids.address, image * 2 + at, FLOAT, early=isinstance(image, Value))


def _factors(m: TiledMachine, columns: Buffer, grids: Buffer, bias: LazyTensor | None) -> Buffer:
    """For each image and output channel, the scale and the shift that turn a sum of bytes into the result."""
    groups, _, width = columns.shape
    factors = m.empty([grids.shape[0], 2, groups * width], float32)
    for image, group, at in m.each_apart([grids.shape[0], groups, width], m.lanes):
        channel, scale = group * width + at, columns[group, 0, at] * grids[image, 0]
        shift = columns[group, 1, at] * grids[image, 1] * scale
        factors[image, 0, channel] = scale
        factors[image, 1, channel] = shift if bias is None else shift + bias[channel]
    return factors
