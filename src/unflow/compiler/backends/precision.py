"""Narrow arithmetic: which layers may use it, and how it rounds their operands.

It is a permission, and changes no program. A back end that has narrow kernels for a layer says so by
`Backend.narrows`, and its region then lists the layer. Whatever else runs that region computes it exactly.
`Plan.narrow_layers` tells which layers are narrow, and the tiled back end's `has_instructions` whether this
processor can have any.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unflow import prims as p
from unflow.dtypes import Array, float32, from_name
from unflow.errors import Origin
from unflow.ir.values import Apply
from unflow.prims.fused import attention

INT8, BFLOAT16 = PRECISIONS = "int8", "bfloat16"
STEPS = 254
"""The range of some activations is cut into so many steps. One more lets zero fall on a step."""
LARGEST_WEIGHT = 127
LEAST_RANGE = 2.0**-100
"""A smaller range is widened to this, so that its inverse is finite."""


class Narrowing(NamedTuple):
    """The layers that may compute in a narrower type, by the nodes that they came from."""

    precision: str
    layers: frozenset[Origin] | None = None
    """None permits every layer."""
    tables: tuple[tuple[Origin | None, str], ...] = ()
    """Look-ups, each with the precision in which it reads its table. None stands for all the others."""

    def permits(self, apply: Apply) -> bool:
        return self.layers is None or apply.node in self.layers


def quantized_weights(w: Array, largest: int = LARGEST_WEIGHT, axis: int = -2) -> tuple[Array, Array]:
    """Integers up to `largest` in size, and the scale that they share along `axis`."""
    scales = np.maximum(np.abs(w).max(axis, keepdims=True, initial=0), LEAST_RANGE) / float32.type(largest)
    return np.rint(w / scales).astype(np.int8), scales


def can_round(apply: Apply) -> bool:
    """Whether it is a layer that `with_rounded_operands` takes."""
    is_layer = apply.primitive in (p.matmul, p.affine, p.conv, p.conv_transpose, attention)
    return is_layer and apply.outputs[0].type.dtype == float32


def with_rounded_operands(apply: Apply, precision: str, operands: Sequence[Array]) -> Array:
    """A layer's result by its NumPy rule, from operands that are rounded as narrow kernels round them.

    It estimates a layer's error without compiling it. It leaves out the rounding of attention's weights.
    """
    x, w, *others = operands
    is_attention = apply.primitive is attention
    if precision == BFLOAT16:
        x, w = map(_as_bfloat16, (x, w))
        others[:is_attention] = map(_as_bfloat16, others[:is_attention])
    elif is_attention:
        x, w, others[0] = _as_activations(x, (-1,)), _as_weights(w, -1), _as_weights(others[0], 1)
    elif apply.primitive is p.conv:
        x = _as_activations(x, (-1,) if set(w.shape[:-2]) == {1} else tuple(range(1, x.ndim)))
        w = _as_weights(w.reshape(-1, w.shape[-1]), 0).reshape(w.shape)
    else:
        x, w = _as_activations(x, (-1,)), _as_weights(w, -1 if apply.primitive is p.conv_transpose else -2)
    return apply.primitive.numpy(x, w, *others, **apply.params)


def _as_bfloat16(x: Array) -> Array:
    return x.astype(from_name(BFLOAT16)).astype(float32)


def _as_weights(w: Array, axis: int) -> Array:
    return np.multiply(*quantized_weights(w, axis=axis))


def _as_activations(x: Array, axes: tuple[int, ...]) -> Array:
    low, high = (reduce(x, axes, keepdims=True, initial=0) for reduce in (np.min, np.max))
    step = np.maximum(high - low, LEAST_RANGE) / STEPS
    return np.rint(x / step) * step
