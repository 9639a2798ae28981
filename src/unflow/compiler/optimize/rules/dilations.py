"""Recognises dilated convolutions, which TensorFlow writes as SpaceToBatch, a plain one and BatchToSpace.

Their padding is wide, so it also takes out the work that padding alone causes.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from unflow import prims as p
from unflow.compiler.optimize.registry import is_constant, made_by, only_use_of, rewrite, unreshaped
from unflow.ir.sizes import Dim, same, same_shape
from unflow.ir.trace import current_trace
from unflow.ir.values import Tensor
from unflow.ops.blocks import from_batch_order, to_batch_order
from unflow.prims.windows import Ints, Pads, window_counts


def _before_reshape(x: Tensor) -> Tensor:
    source = made_by(x, p.reshape_p, p.regroup_p)
    return source.operands[0] if source else x


@rewrite(p.transpose_p)
def dilate(tiles: Tensor, *, perm: tuple[int, ...]) -> Tensor | None:
    """`batch_to_space(conv(space_to_batch(x))) -> conv(x, dilations=blocks)`.

    By now those two ops are each a transpose between reshapes.
    """
    count = (tiles.ndim - 2) // 2
    if count < 1 or perm != from_batch_order(count, 2 * count + 2):
        return None
    conv = made_by(unreshaped(_before_reshape(tiles)), p.conv)
    moved = made_by(_before_reshape(conv.operands[0]), p.transpose_p) if conv else None
    if not conv or not moved or moved.params["perm"] != to_batch_order(count, 2 * count + 2):
        return None
    [split], given, result = moved.operands, conv.operands[0], conv.outputs[0]
    batch, *pairs, channels = split.shape
    sizes, blocks = pairs[::2], pairs[1::2]
    units = given.ndim - 2 - count  # A convolution over one axis runs as one over two.
    plain = {*conv.params["strides"], *conv.params["dilations"]} == {1} and not np.any(conv.params["pads"])
    if not plain or units < 0 or any(type(block) is not int for block in blocks):
        return None
    counts = result.shape[1 + units : -1]
    if not same_shape(given.shape, (batch * math.prod(blocks), *[1] * units, *sizes, channels)):
        return None
    if not same_shape(tiles.shape, (*blocks, batch, *counts, result.shape[-1])) or not same(
        math.prod(result.shape[1 : 1 + units]), 1
    ):
        return None
    spread = [size * block for size, block in zip(sizes, blocks)]
    x = p.reshape(split, [batch, *[1] * units, *spread, channels])
    y = p.conv(x, *conv.operands[1:], **conv.params | {"dilations": (*[1] * units, *blocks)})
    return p.reshape(y, [tiles.shape[axis] for axis in perm])


@rewrite(p.slice_p)
def crop_by_padding_less(y: Tensor, start: Tensor, stop: Tensor, *, axis: int, step: int) -> Tensor | None:
    """`conv(x, pads)[a:b] -> conv(x, smaller pads)`.

    SpaceToBatch pads an image to a multiple of the dilation, and BatchToSpace crops the result again.
    """
    conv = only_use_of(y, p.conv)
    if not conv or step != 1 or not 0 < axis < y.ndim - 1 or not (is_constant(start) and is_constant(stop)):
        return None
    if type(size := y.shape[axis]) is not int or conv.params["strides"][axis - 1] != 1:
        return None
    kept, pads = range(size)[start.item() : stop.item()], list(conv.params["pads"])
    before, after = pads[axis - 1]
    pads[axis - 1] = before - kept.start, after - (size - kept.stop)
    if not kept or min(pads[axis - 1]) < 0:
        return None
    current_trace().node = conv.node
    return p.conv(*conv.operands, **conv.params | {"pads": tuple(pads)})


@rewrite(p.conv)
def drop_idle_taps(
    x: Tensor, w: Tensor, *bias: Tensor, strides: Ints, dilations: Ints, pads: Pads
) -> Tensor | None:
    """`conv(x, w) -> conv(x, w[taps])`, without the taps that meet only padding, as on a small image."""
    if not is_constant(w):
        return None
    counts = window_counts(x.shape[1:-1], w.shape[:-2], strides, dilations, pads)
    axes = zip(x.shape[1:-1], counts, w.shape, strides, dilations, pads)
    cuts, smaller = zip(*itertools.starmap(_taps_that_meet, axes))
    if smaller == tuple(pads) or not np.isfinite(w).all():
        return None
    kept = np.ascontiguousarray(w[cuts])
    spread = tuple(dilation if width > 1 else 1 for dilation, width in zip(dilations, kept.shape))
    return p.conv(x, kept, *bias, strides=strides, dilations=spread, pads=smaller)


def _taps_that_meet(
    size: Dim, count: Dim | None, width: int, stride: int, dilation: int, pad: tuple[int, int]
) -> tuple[slice, tuple[int, int]]:
    """Along one axis: the taps from the first to the last that reach the input, and the padding for those."""
    if type(size) is not int or type(count) is not int or not (size and count):
        return slice(None), pad
    before, after = pad
    first = max(-(((count - 1) * stride - before) // dilation), 0)
    last = min((size - 1 + before) // dilation, width - 1)
    smaller = before - first * dilation, after - (width - 1 - last) * dilation
    return (slice(first, last + 1), smaller) if first <= last and min(smaller) >= 0 else (slice(None), pad)
