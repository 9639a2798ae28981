"""The shape arithmetic in the gradients that TensorFlow wrote into a training step."""

from __future__ import annotations

from typing import Any

import numpy as np

from unflow import prims as p
from unflow.compiler.optimize.registry import is_constant, made_by, rewrite
from unflow.ir.sizes import Dim, same, same_shape
from unflow.ir.values import Tensor, is_typed
from unflow.ops.arrays import strided_index
from unflow.ops.reductions import AT_RUN_TIME
from unflow.ops.scatter import slice_into_zeros
from unflow.ops.segments import dynamic_stitch
from unflow.ops.shapes import BroadcastGradientArgs
from unflow.prims.shapes import is_trackable

_WHOLE = slice(None, None, 1)


@rewrite(dynamic_stitch)
def stitch_sizes(*inputs: Tensor) -> Tensor | None:
    """`dynamic_stitch(constants, sizes) -> sizes`.

    Gradients work out the shape of a reduction that keeps its axes in this way.
    """
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    if not all(is_constant(at) and is_trackable(x) and at.shape == x.shape for at, x in zip(indices, data)):
        return None
    sizes = dict(zip(np.concatenate(indices, axis=None).tolist(), (n for x in data for n in p.to_sizes(x))))
    if sorted(sizes) != list(range(len(sizes))):
        return None
    return p.from_sizes([sizes[at] for at in range(len(sizes))], data[0].dtype)


@rewrite(BroadcastGradientArgs)
def nothing_was_broadcast(first: Tensor, second: Tensor) -> list[Tensor] | None:
    """`broadcast_gradient_axes(a, a) -> [], []`."""
    return (
        [np.empty(0, first.dtype)] * 2
        if first is second and made_by(first, p.sizes) and first.ndim == 1
        else None
    )


@rewrite(p.reshape_p, needs_types=False)
def undo_broadcast(total: Tensor, shape: Tensor) -> Tensor | None:
    """`reshape(sum(x, broadcast_gradient_axes(a, b)), a) -> reshape(sum(x, constant_axes), a)`.

    The axes are those that a broadcast stretched. An axis of size one may be summed or not, so it is enough
    to know those that are certain to be one.
    """
    source = made_by(total, AT_RUN_TIME["Sum"])
    asked = made_by(source.operands[1], BroadcastGradientArgs) if source else None
    if source is None or asked is None or not all(x.ndim == 1 and is_trackable(x) for x in asked.operands):
        return None
    x, axes = source.operands
    shapes: list[Any] = [p.to_sizes(each) for each in asked.operands]
    if x.ndim != max(map(len, shapes)):
        return None
    own, other = ((1,) * (x.ndim - len(each)) + each for each in (shapes[axes.index], shapes[1 - axes.index]))
    stretched = [axis for axis, size in enumerate(own) if same(size, 1)]
    kept = tuple(x.shape[axis] if axis in stretched else size for axis, size in enumerate(own))
    if not same_shape(kept, x.shape) or not all(same(x.shape[axis], other[axis]) for axis in stretched):
        return None
    return p.reshape(p.reduce_sum(x, stretched), shape)


@rewrite(p.reshape_p, needs_types=False)
def keep_summed_axes(total: Tensor, shape: Tensor) -> Tensor | None:
    """`reshape(sum(x, axes), shape) -> reshape(sum(x, axes, keep_dims=True), shape)`, for axes of a run.

    The sum then has a known rank. The gradient of a loop pops such axes from a stack.
    """
    source = made_by(total, AT_RUN_TIME["Sum"])
    if source is None or source.params["keep_dims"] or is_typed(total) or not is_typed(*source.operands):
        return None
    return p.reshape_p(source.primitive(*source.operands, keep_dims=True), shape)


@rewrite(slice_into_zeros)
def slice_gradient_as_pad(shape: Tensor, *operands: Tensor, **masks: int) -> Tensor | None:
    """`strided_slice_grad(shape, dy) -> pad(reshape(dy))`, for a slice of whole axes and constant ranges."""
    *bounds, dy = operands
    if not (shape.ndim == 1 and is_trackable(shape) and all(map(is_constant, bounds))):
        return None
    if bounds[0].ndim != 1 or len({x.shape for x in bounds}) > 1 or (bounds[2] != 1).any():
        return None
    sizes, index = p.to_sizes(shape), strided_index(*bounds, **masks)
    spare = len(sizes) - sum(item is not None and item is not ... for item in index)
    at = index.index(...) if ... in index else len(index)
    index = (*index[:at], *[_WHOLE] * spare, *index[at + 1 :])
    ranges = list(map(_range_of, (item for item in index if item is not None), sizes))
    if spare < 0 or None in ranges:
        return None
    lengths = [stop - start for start, stop in filter(None, ranges)]
    axes = iter(lengths)
    sliced = [(item, 1 if item is None else next(axes)) for item in index]
    if not same_shape(dy.shape, tuple(length for item, length in sliced if type(item) is not int)):
        return None
    widths = [(start, size - stop) for (start, stop), size in zip(filter(None, ranges), sizes)]
    return p.pad(p.reshape(dy, lengths), widths)


def _range_of(item: slice | int, size: Dim) -> tuple[Dim, Dim] | None:
    """The positions that an item of an index takes, if they are known."""
    if item == _WHOLE:
        return 0, size
    if type(size) is not int:
        return None
    if isinstance(item, slice):
        start, stop, _ = item.indices(size)
        return start, max(start, stop)
    return (item % size, item % size + 1) if -size <= item < size else None
