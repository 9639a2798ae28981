"""Stores right matrices in the order in which kernels read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from unflow.compiler.backends.llvm.ir import Number
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled.kernels import LINE, Tile, tile_for
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Weights
from unflow.dtypes import Array

_SAMPLE = 16


class Packed(NamedTuple):
    """Right matrices, cut into panels of a tile's width: [..., panels, depth, width]. The last is padded."""

    panels: Buffer
    tile: Tile
    columns: Number
    is_finite: bool = False
    """Whether they are known to be plain, finite floats, so that their products with zeros add nothing."""

    @property
    def count(self) -> Number:
        return self.panels.shape[-3]

    @property
    def panel_size(self) -> Number:
        return math.prod(self.panels.shape[-2:])

    def address(self, matrix: Number, panel: Number, depth: Number = 0) -> Number:
        *_, count, total, width = self.panels.shape
        return self.panels.address + ((matrix * count + panel) * total + depth) * (
            width * self.tile.dtype.itemsize
        )


def pack_constant(
    m: TiledMachine,
    source: Array,
    columns: int,
    how: Hashable,
    arrange: Callable[[Array], Array],
    **kind: Any,
) -> Packed:
    """The matrices `arrange(source)`, packed once for all the plans that ask for them by the same `how`.

    `kind` says which kernel reads them, as for `tile_for`.
    """
    chosen = tile_for(columns, source.dtype, **kind)

    def pack() -> Array:
        *leading, depth, _ = (matrices := arrange(source)).shape
        width = chosen.width
        shape = (*leading, -(-columns // width), depth, width)
        memory = np.zeros(math.prod(shape) + LINE, chosen.dtype)
        panels = memory[-memory.ctypes.data % LINE // memory.itemsize :][: math.prod(shape)].reshape(shape)
        for panel, start in enumerate(range(0, columns, width)):
            panels[..., panel, :, : columns - start] = matrices[..., start : start + width]
        return panels

    panels = m.shared.derived(source, (how, columns, chosen), pack)
    is_finite = (
        not (chosen.paired or chosen.precision)
        and np.isfinite([panels.min(initial=0), panels.max(initial=0)]).all()
    )
    return Packed(m.unknown_constant(panels), chosen, columns, bool(is_finite))


def pack(m: TiledMachine, x: LazyTensor, precision: str = "") -> Packed:
    """Matrices, which a constant has packed now and any other on each call.

    With a `precision`, the floats are laid out for the kernel that will read them once they are narrowed.
    """
    if isinstance(x, Weights):
        return pack_constant(m, x.array, x.shape[-1], "matrices", lambda array: array)
    *leading, depth, columns = x.shape
    tile = tile_for(columns, x.dtype, precision=precision)
    panels = m.empty([*leading, m.ceiling(columns, tile.width), depth, tile.width], x.dtype)
    if x.run_axis == x.ndim - 2:

        def source(index: Index) -> Index:
            *matrix, panel, row, at = index
            return [*matrix, row, m.smaller(panel * tile.width + at, columns - 1)]

        m.write(panels, x.moved(panels.shape, source).running_along(x.ndim - 1))
        return Packed(panels, tile, columns)
    for *matrix, panel, row in m.each_apart(panels.shape[:-1], work=tile.width):
        start = panel * tile.width
        for at in m.chunks(tile.width, tile.lanes):
            panels[*matrix, panel, row, at] = 0
        for at in m.columns(start, start + tile.width, columns, tile.lanes):
            panels[*matrix, panel, row, at + -start] = x[*matrix, row, at]
    return Packed(panels, tile, columns)


class Rows(NamedTuple):
    """A block of a left matrix in memory. The stride counts elements."""

    address: Number
    stride: Number
    count: Number
    depth: Number


def holds_integers(w: Array) -> bool:
    """Sums of such weights are exact if they are done plainly, and not after a transform."""
    return all((part == np.rint(part)).all() for part in (w.flat[:_SAMPLE], w))
