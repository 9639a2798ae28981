"""XLA's rules for convolutions, pools and resizing."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.table import FLOATS, NUMBERS, Value, rule
from unflow.dtypes import Array, float32
from unflow.ir.values import Tensor
from unflow.prims import resize as resizing
from unflow.prims.windows import Ints, Pads, has_plain_windows


def _last_axis_first(w: Any) -> Any:
    """A filter as cuDNN reads it for channels-last images. XLA would otherwise transpose it in each call."""
    return w.transpose(w.ndim - 1, *range(w.ndim - 1))


def _convolved(
    g: Lowering, x: Value, w: Value, *geometry: Any, is_transposed: bool, groups: int = 1
) -> Value:
    """cuDNN sums halves in float32 by itself, and gives its result in the operands' dtype."""
    last, spatial = x.ndim - 1, tuple(range(1, x.ndim - 1))
    image, ends = (0, last, *spatial), (last, 0) if is_transposed else (0, last)
    numbers = lax.ConvDimensionNumbers(image, (*ends, *spatial), image)
    return lax.conv_general_dilated(
        x, w, *geometry, dimension_numbers=numbers, feature_group_count=groups, precision=g.precision
    )


_CONVOLUTION: dict[str, Any] = {
    "dtypes": FLOATS,
    "when": lambda x, *others, **geometry: 3 <= x.ndim <= 5,
    "widens": False,
    "forms": {1: _last_axis_first},
    "narrows": [0, 1],
}


@rule(p.conv, **_CONVOLUTION)
def conv(g: Lowering, x: Value, w: Value, *bias: Value, strides: Ints, dilations: Ints, pads: Pads) -> Value:
    groups = x.shape[-1] // w.shape[-1]
    return sum(bias, _convolved(g, x, w, strides, pads, None, dilations, is_transposed=False, groups=groups))


@rule(p.conv_transpose, **_CONVOLUTION)
def conv_transpose(g: Lowering, x: Value, w: Value, *, strides: Ints, dilations: Ints) -> Value:
    pads = [((width - 1) * dilation,) * 2 for width, dilation in zip(w.shape[1:], dilations)]
    flipped = lax.rev(w, range(1, w.ndim - 1))  # XLA knows this form, and gives it to cuDNN as one kernel.
    return _convolved(g, x, flipped, [1] * len(strides), pads, strides, dilations, is_transposed=True)


def _pooled(x: Value, first: Any, combine: Any, window: Ints, strides: Ints, pads: Pads) -> Value:
    geometry = (1, *window, 1), (1, *strides, 1), ((0, 0), *pads, (0, 0))
    return lax.reduce_window(x, np.array(first, x.dtype), combine, *geometry)


@rule(p.pool, p.unbounded_pool, dtypes=FLOATS, when=has_plain_windows)
def pool(g: Lowering, x: Value, *, mean: bool, **geometry: Any) -> Value:
    if mean:
        ones = jnp.ones((1, *x.shape[1:-1], 1), x.dtype)
        counts = _pooled(ones, 0, lax.add, **geometry) if np.any(geometry["pads"]) else None
        total = _pooled(x, 0, lax.add, **geometry)
        # The barrier keeps XLA from folding the counts as it compiles, which is slow.
        return total / (
            int(np.prod(geometry["window"])) if counts is None else lax.optimization_barrier(counts)
        )
    least = p.least_finite(x.dtype) if g.apply.primitive is p.pool else -np.inf
    return _pooled(jnp.where(x > least, x, least), -np.inf, lax.max, **geometry)  # NaN is skipped.


def _is_image(x: Tensor, size: Tensor, **modes: bool) -> bool:
    return x.ndim == 4


@rule(resizing.resize, dtypes=NUMBERS, when=_is_image, static=[1], widens=False)
def resize(
    g: Lowering, x: Value, size: Array, *, linear: bool, align_corners: bool, half_pixel: bool
) -> Value:
    wanted = resizing.new_size(x, size)
    x = x.astype(float32) if linear else x
    for axis in () if wanted == x.shape[1:3] else (2, 1):
        geometry = x.shape[axis], wanted[axis - 1], align_corners, half_pixel
        if linear:
            sources, weights = resizing.linear_sources(*geometry)
            low, high = (jnp.take(x, each, axis, mode="clip") for each in sources)
            x = low + (high - low) * weights.reshape(-1, *[1] * (3 - axis))
        else:
            x = jnp.take(x, resizing.nearest_sources(*geometry), axis, mode="clip")
    return x
