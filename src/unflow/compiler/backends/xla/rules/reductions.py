"""XLA's rules for primitives that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.rules.elementwise import quotient
from unflow.compiler.backends.xla.table import FLOATS, NUMBERS, RESULT, Value, masking, rule
from unflow.dtypes import Array, DType, int64, is_integer, uint64
from unflow.ir.values import Primitive, Tensor
from unflow.ops.reductions import cumprod
from unflow.ops.searching import top_k
from unflow.prims.fused import layer_norm

_reduced_axes = masking(lambda x, *, axes: [[(0, axis)] for axis in axes])
_along_axis = masking(lambda x, *, axis: [[(0, axis), (RESULT, axis)]])


def _reduction(
    primitive: Primitive,
    dtypes: Container[DType],
    reduce: Callable[..., Value],
    neutral: Callable[[DType], Any],
) -> None:
    @rule(primitive, dtypes=dtypes, pads=_reduced_axes)
    def write(g: Lowering, x: Value, *, axes: tuple[int, ...]) -> Value:
        return reduce(g.masked(x, 0, neutral(x.dtype), axes), axes)


_reduction(p.reduce_sum, NUMBERS, lax.reduce_sum, lambda dtype: 0)
_reduction(p.reduce_prod, NUMBERS, lax.reduce_prod, lambda dtype: 1)
_reduction(p.reduce_max, NUMBERS, lax.reduce_max, lambda dtype: p.limits(dtype)[0])
_reduction(p.reduce_min, NUMBERS, lax.reduce_min, lambda dtype: p.limits(dtype)[1])
_reduction(p.reduce_all, p.BOOLS, lax.reduce_and, lambda dtype: True)
_reduction(p.reduce_any, p.BOOLS, lax.reduce_or, lambda dtype: False)


@rule(p.reduce_mean, dtypes=NUMBERS - {uint64}, pads=_reduced_axes)
def reduce_mean(g: Lowering, x: Value, *, axes: tuple[int, ...]) -> Value:
    x = g.masked(x.astype(int64) if is_integer(x.dtype) else x, 0, 0, axes)
    count = jnp.asarray(math.prod(g.length(0, axis) for axis in axes)).astype(x.dtype)
    return (lax.div if x.dtype == int64 else quotient)(lax.reduce_sum(x, axes), count)


@rule(p.arg_extremum, dtypes=NUMBERS, pads=masking(lambda x, *, axis, largest: [[(0, axis)]]))
def arg_extremum(g: Lowering, x: Value, *, axis: int, largest: bool) -> Value:
    worst = p.limits(x.dtype)[not largest]
    x = x if is_integer(x.dtype) else jnp.where(jnp.isnan(x), worst, x)
    return (lax.argmax if largest else lax.argmin)(g.masked(x, 0, worst, [axis]), axis, int64)


@rule(p.cumsum, dtypes=NUMBERS, pads=_along_axis)
def cumulative_sum(g: Lowering, x: Value, *, axis: int) -> Value:
    return lax.cumsum(x, axis)


@rule(cumprod, dtypes=p.NUMBERS, pads=_along_axis)
def cumulative_product(g: Lowering, x: Value, *, axis: int) -> Value:
    return lax.cumprod(x, axis)


def softmax_of(x: Value, *, log: bool = False) -> Value:
    shifted = x - x.max(-1, keepdims=True)
    total = (weights := lax.exp(shifted)).sum(-1, keepdims=True)
    return shifted - lax.log(total) if log else weights / total


@rule(
    p.softmax,
    dtypes=FLOATS,
    when=lambda x, *, log: x.ndim > 0,
    pads=masking(lambda x, *, log: [[(0, x.ndim - 1), (RESULT, x.ndim - 1)]]),
)
def softmax(g: Lowering, x: Value, *, log: bool) -> Value:
    return softmax_of(g.masked(x, 0, -np.inf, [x.ndim - 1]), log=log)


@rule(layer_norm, dtypes=FLOATS)
def normalized(g: Lowering, x: Value, scale: Value, shift: Value, *, epsilon: float) -> Value:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon) * scale + shift


def _is_ranking(x: Tensor, k: Tensor, *, dtype: DType, ordered: bool) -> bool:
    return ordered and x.ndim > 0 and not k.ndim and dtype in p.INTEGERS


@rule(top_k, dtypes=FLOATS | p.INTEGERS, when=_is_ranking, static=[1])
def largest(g: Lowering, x: Value, k: Array, *, dtype: DType, ordered: bool) -> tuple[Value, Value]:
    keys = x
    if not is_integer(x.dtype):  # XLA ranks NaN first, and 0 before -0.
        g.require(~jnp.isnan(x), along=0)
        keys = jnp.where(x == 0, 0, x)
    _, places = lax.top_k(keys, k.item())
    return jnp.take_along_axis(x, places, -1, mode="clip"), places
