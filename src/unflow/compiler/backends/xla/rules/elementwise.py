"""XLA's rules for elementwise primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.table import DTYPES, FLOATS, INTEGERS, NUMBERS, Value, rule
from unflow.dtypes import DType, float32, float64, int32, int64, is_integer, uint32, uint64
from unflow.ir.values import Primitive, Tensor
from unflow.ops.math import Bucketize, on_numpy
from unflow.prims import fused


def _plain(dtypes: Container[DType], table: dict[Primitive, Callable[..., Value]]) -> None:
    for primitive, function in table.items():
        rule(primitive, dtypes=dtypes)(lambda g, *operands, f=function, **params: f(*operands, **params))


def quotient(x: Value, y: Value) -> Value:
    """`x / y`, correctly rounded, since a floor or a cast may follow.

    XLA multiplies by the inverse of a constant or broadcast divisor, and on a GPU it divides float32 roughly.
    """
    if x.dtype == float32:
        return (x.astype(float64) / y.astype(float64)).astype(float32)
    return x / lax.optimization_barrier(jnp.broadcast_to(y, jnp.broadcast_shapes(x.shape, y.shape)))


def _gelu(x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * lax.erfc(x * -math.sqrt(0.5))


def _like(value: float, x: Value) -> Any:
    return np.array(value, x.dtype)


_plain(
    NUMBERS,
    {
        p.add: jnp.add,
        p.subtract: jnp.subtract,
        p.multiply: jnp.multiply,
        p.maximum: jnp.maximum,
        p.minimum: jnp.minimum,
        p.negative: lax.neg,
        p.absolute: jnp.abs,
        p.sign: lax.sign,
        p.relu: lambda x: lax.max(x, _like(0, x)),
        p.clip: lambda x, *, low, high: lax.min(lax.max(x, _like(low, x)), _like(high, x)),
        p.less: jnp.less,
        p.less_equal: jnp.less_equal,
    },
)
_plain(DTYPES, {p.equal: jnp.equal, p.not_equal: jnp.not_equal})
_plain(
    p.BOOLS,
    {
        p.logical_and: jnp.logical_and,
        p.logical_or: jnp.logical_or,
        p.logical_not: jnp.logical_not,
        p.where: jnp.where,
    },
)
_plain(
    FLOATS,
    {
        p.divide: quotient,
        p.power: jnp.power,
        p.floor: lax.floor,
        p.ceil: lax.ceil,
        p.rint: jnp.rint,
        p.sqrt: lax.sqrt,
        p.exp: lax.exp,
        p.log: lax.log,
        p.log1p: lax.log1p,
        p.expm1: lax.expm1,
        p.sin: lax.sin,
        p.cos: lax.cos,
        p.tanh: lax.tanh,
        p.erf: lax.erf,
        p.erfc: lax.erfc,
        p.is_nan: jnp.isnan,
        p.is_inf: jnp.isinf,
        p.sigmoid: lax.logistic,
        p.softplus: lambda x: jnp.logaddexp(x, 0),
        p.elu: lambda x: jnp.where(x < 0, lax.expm1(x), x),
        p.leaky_relu: lambda x, *, alpha: jnp.where(x > 0, x, x * alpha),
        fused.gelu: _gelu,
        fused.swish: lambda x: x * lax.logistic(x),
        fused.hard_sigmoid: lambda x, *, alpha, beta: jnp.clip(x * alpha + beta, 0, 1),
    },
)
for _dtypes, _names in (
    (FLOATS, "tan arcsin arccos arctan arctan2 sinh cosh arcsinh arccosh arctanh"),
    (INTEGERS, "bitwise_and bitwise_or bitwise_xor invert"),
):
    _plain(_dtypes, {on_numpy(getattr(np, name)): getattr(jnp, name) for name in _names.split()})


def _division(
    primitive: Primitive, of_integers: Callable[..., Value], of_floats: Callable[..., Value]
) -> None:
    @rule(primitive, dtypes=NUMBERS, widens=False)
    def divide(g: Lowering, x: Value, y: Value) -> Value:
        if not is_integer(x.dtype):
            return of_floats(x, y)
        g.require(y != 0, along=1)
        return of_integers(*jnp.broadcast_arrays(x, y))


def _own_quotient(x: Value, y: Value) -> Value:
    """In the operands' dtype, which decides on which side of a whole number it falls."""
    wide = jnp.promote_types(x.dtype, float32)
    return quotient(x.astype(wide), y.astype(wide)).astype(x.dtype)


_division(p.floor_divide, jnp.floor_divide, lambda x, y: lax.floor(_own_quotient(x, y)))
_division(p.truncate_divide, lax.div, lambda x, y: jnp.trunc(_own_quotient(x, y)))
_division(p.floor_mod, jnp.mod, jnp.mod)
_division(p.truncate_mod, lax.rem, jnp.fmod)


def _can_cast(x: Tensor, *, dtype: DType) -> bool:
    return not (x.dtype in FLOATS and dtype == uint64)


@rule(p.cast, when=_can_cast)
def cast(g: Lowering, x: Value, *, dtype: DType) -> Value:
    if x.dtype not in FLOATS or not is_integer(dtype):
        return x.astype(dtype)
    # XLA saturates. x86 gives the least integer for what does not fit, and narrower types wrap.
    wide = int64 if dtype in (int64, uint32) else int32
    least = np.iinfo(wide).min
    return jnp.where(jnp.abs(x) < -float(least), x.astype(wide), least).astype(dtype)


def _is_sorted(x: Tensor, *, boundaries: tuple[float, ...]) -> bool:
    return bool(boundaries) and bool((np.diff(np.array(boundaries, float32)) >= 0).all())


@rule(Bucketize, dtypes=p.NUMBERS, when=_is_sorted)
def bucketize(g: Lowering, x: Value, *, boundaries: tuple[float, ...]) -> Value:
    x = x if x.dtype == float64 else x.astype(float32)
    return jnp.sum(~(x[..., None] < np.array(boundaries, float32)), -1)
