"""XLA's rules for sizes, checks, and primitives that move elements about."""

from __future__ import annotations

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.table import RESULT, Groups, Value, followed, rule
from unflow.dtypes import Array, DType, int64
from unflow.ir.sizes import Size, exact_quotient, is_natural, same
from unflow.ir.values import Apply, Tensor, is_staged
from unflow.prims.layout import absolute_sizes
from unflow.prims.shapes import Formula

_FUNCTIONS: dict[str, Any] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jnp.maximum,
    "min": jnp.minimum,
}


def _evaluate(g: Lowering, formula: Formula, sources: tuple[Value, ...]) -> Value:
    """A true size, which is a number unless it depends on data or on how much of an axis is padding."""
    match formula:
        case int():
            return formula
        case "axis", position, axis:
            return g.length(position, axis)
        case "item", position, index:
            return sources[position].ravel()[index].astype(int64)
    left, right = (_evaluate(g, side, sources) for side in formula[1:])
    if formula[0] in ("floordiv", "mod"):
        g.require(right != 0)
    return _FUNCTIONS[formula[0]](left, right)


def _every_axis(apply: Apply) -> Groups:
    return [[(at, axis)] for at, x in enumerate(apply.operands) for axis in range(x.ndim)]


@rule(p.sizes, pads=_every_axis)
def sizes(g: Lowering, *sources: Value, formulas: tuple[Formula, ...], dtype: DType, shape: Any) -> Value:
    return jnp.array([_evaluate(g, formula, sources) for formula in formulas], int64).reshape(shape)


@rule(p.size_check, pads=_every_axis)
def size_check(g: Lowering, *sources: Value, formulas: Any, at_most: bool, message: str) -> tuple[()]:
    a, b = (_evaluate(g, formula, sources) for formula in formulas)
    g.require(a <= b if at_most else a == b)
    return ()


@rule(p.check, dtypes=p.BOOLS, pads=lambda apply: [[(0, axis)] for axis in range(apply.operands[0].ndim)])
def check(g: Lowering, ok: Value, *, message: Any) -> tuple[()]:
    g.require(ok, along=0)
    return ()


@rule(p.keep, pads=_every_axis)
def keep(g: Lowering, x: Value) -> tuple[()]:
    return ()


def _starts_alike(apply: Apply, before: int, after: int) -> bool:
    """Whether as many elements lie outside an axis before a reshape as outside another after it."""
    return same(math.prod(apply.operands[0].shape[:before]), math.prod(apply.outputs[0].shape[:after]))


def _reshaped_axes(apply: Apply) -> Groups:
    """An axis may take in those inside it, or give them up. Its padding then stays at its end."""
    (x, shape), [result], groups = apply.operands, apply.outputs, []
    for before, size in enumerate(x.shape):
        for after, stated in enumerate(p.to_sizes(shape)):
            if isinstance(new := result.shape[after], Size) and _starts_alike(apply, before, after):
                if isinstance(size, Size) and isinstance(stated, Size):
                    groups.append([(0, before), (1, after), (RESULT, after)])
                elif isinstance(size, Size) and exact_quotient(new, size) is not None:
                    groups.append([(0, before), (RESULT, after)])
    return groups


def _regrouped_axes(apply: Apply) -> Groups:
    return [
        [(0, before), (RESULT, after)]
        for before, size in enumerate(apply.operands[0].shape)
        for after, stated in enumerate(apply.params["sizes"])
        if isinstance(size, Size) and (stated == -1 or (type(stated) is tuple and before in stated[1:]))
        if _starts_alike(apply, before, after)
    ]


@rule(p.reshape_p, static=[1], pads=_reshaped_axes, widens=False)
def reshape(g: Lowering, x: Value, shape: Array) -> Value:
    if shape.min(initial=0) < -1:
        raise ValueError("a size is negative")
    return x.reshape(shape.tolist())


@rule(p.regroup_p, pads=_regrouped_axes, widens=False)
def regroup(g: Lowering, x: Value, *, sizes: tuple[Any, ...]) -> Value:
    return x.reshape(absolute_sizes(sizes, x.shape))


@rule(p.transpose_p, widens=False)
def transpose(g: Lowering, x: Value, *, perm: tuple[int, ...]) -> Value:
    return lax.transpose(x, perm)


def _broadcast_axes(apply: Apply) -> Groups:
    rank = apply.outputs[0].ndim
    added = rank - apply.operands[0].ndim
    return [[(1, axis), (RESULT, axis), *[(0, axis - added)] * (axis >= added)] for axis in range(rank)]


@rule(p.broadcast_p, static=[1], pads=_broadcast_axes, widens=False)
def broadcast(g: Lowering, x: Value, shape: Array) -> Value:
    return jnp.broadcast_to(x, shape.tolist())


def _sliced_axes(apply: Apply) -> Groups:
    """The first position is never padding. A prefix of a table may be as long as a padded axis."""
    [start], [stop], axis = *map(p.to_sizes, apply.operands[1:]), apply.params["axis"]
    if same(start, 0) and same(stop, 1):
        return [*followed(apply), [(0, axis)]]
    is_prefix = same(start, 0) and apply.params["step"] == 1 and is_natural(stop)
    return [*followed(apply), *[[(2, 0), (RESULT, axis)]] * is_prefix]


@rule(p.slice_p, static=[1, 2], pads=_sliced_axes, widens=False)
def slice_(g: Lowering, x: Value, start: Array, stop: Array, *, axis: int, step: int) -> Value:
    if g.pads_result(axis) and (missing := stop.item() - x.shape[axis]) > 0:
        g.decline_unless(g.value(2) <= x.shape[axis])
        return jnp.pad(x, [(0, missing * (each == axis)) for each in range(x.ndim)])
    kept = range(x.shape[axis])[start.item() : stop.item() : step]
    return lax.slice_in_dim(x, kept.start, max(kept.start, kept.stop), min(step, x.shape[axis]), axis)


@rule(p.reverse_p, widens=False)
def reverse(g: Lowering, x: Value, *, axes: tuple[int, ...]) -> Value:
    return lax.rev(x, axes)


@rule(p.concat_p, widens=False)
def concat(g: Lowering, *parts: Value, axis: int) -> Value:
    return lax.concatenate(parts, axis)


def _pads_with_scalar(x: Tensor, widths: Tensor, value: Tensor) -> bool:
    return x.ndim > 0 and not value.ndim and (is_staged(widths) or bool((widths >= 0).all()))


@rule(p.pad_p, static=[1], when=_pads_with_scalar, widens=False)
def pad(g: Lowering, x: Value, widths: Array, value: Value) -> Value:
    if (widths < 0).any():
        raise ValueError("a padding is negative")
    before, after = widths.reshape(2, -1).tolist()
    return lax.pad(x, value.astype(x.dtype), [(a, b, 0) for a, b in zip(before, after, strict=True)])


@rule(p.iota, static=[0], pads=lambda apply: [[(0, 0), (RESULT, 0)]])
def iota(g: Lowering, count: Array, *, dtype: DType) -> Value:
    return lax.iota(int64 if dtype.itemsize != 4 else np.int32, max(count.item(), 0))
