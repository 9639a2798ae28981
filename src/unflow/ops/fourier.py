"""Fourier transforms, in the precision of their input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unflow import prims as p
from unflow.dtypes import Array, DType, complex64, float32, int32
from unflow.errors import Error
from unflow.ir.sizes import smaller
from unflow.ir.values import Tensor, Type
from unflow.ops.framework.registry import op
from unflow.ops.math import Complex
from unflow.prims.host import host

_MANY_SAMPLES = 2**11


def _transformed(x: Tensor, lengths: Tensor, *, kind: str, axes: tuple[int, ...], dtype: DType) -> Type:
    shape = list(x.shape)
    for axis, length in zip(axes, p.to_sizes(lengths)):
        if type(length) is int and length < 0:
            raise Error(f"the length of a transform must not be negative, but is {length}")
        shape[axis] = smaller(length // 2 + 1, length) if kind == "rfft" and axis == axes[-1] else length
    return Type(dtype, tuple(shape))


@host(
    _transformed,
    source_axes=lambda axis, x, lengths, *, axes, **_: None if axis in np.mod(axes, x.ndim) else [axis, None],
)
def transform(
    x: Array, lengths: Array, *, kind: str, axes: tuple[int, ...], dtype: DType, pad: bool
) -> Array:
    """A Fourier transform of the given lengths along `axes`.

    Axes that are too long are cut. Those that are too short are an error, unless `pad`.
    """
    sizes = lengths.tolist()
    for axis, length in zip(axes, sizes):
        needed = length // 2 + 1 if kind == "irfft" and axis == axes[-1] else length
        if 0 < x.shape[axis] < needed and not pad:
            raise Error(
                f"axis {axis} has size {x.shape[axis]}, and a transform of length {length} needs {needed}"
            )
    if not x.size or min(sizes) <= 0:
        shape: Any = _transformed(x, lengths, kind=kind, axes=axes, dtype=dtype).shape
        return np.zeros(shape, dtype)
    function: Any = getattr(np.fft, kind if len(axes) == 1 else f"{kind}n")
    where = (sizes[0], axes[0]) if len(axes) == 1 else (sizes, axes)
    if kind.startswith("i") or dtype != complex64 or x.size < _MANY_SAMPLES:
        return function(x, *where)
    # Unless it has to scale, NumPy takes single precision through double, several times as slowly.
    result = function(x, *where, norm="forward")
    parts = result.view(float32) if result.flags.c_contiguous else result
    parts *= math.prod(sizes)
    return result


def _parts_types(x: Tensor, *imag: Tensor, kind: str, axis: int, length: int) -> list[Type]:
    shape = (*x.shape[:axis], length // 2 + 1 if kind == "rfft" else length, *x.shape[axis + 1 :])
    return [Type(x.dtype, shape)] * (1 if kind == "irfft" else 2)


@host(
    _parts_types,
    source_axes=lambda along, *parts, axis, **_: None if along == axis else [along] * len(parts),
    flops=lambda *parts, length, **_: (6 * length.bit_length(),),
    can_fail=lambda *parts, **_: False,
    oblivious=True,
)
def transform_parts(x: Array, *imag: Array, kind: str, axis: int, length: int) -> tuple[Array, ...]:
    """As `transform` along one axis, with complex numbers as two real tensors. Short lines end in zeros."""
    whole = np.promote_types(x.dtype, complex64)
    dtype, x = x.dtype if kind == "irfft" else whole, Complex.numpy(x, *imag, Tout=whole) if imag else x
    result = transform.numpy(x, np.array([length]), kind=kind, axes=(axis,), dtype=dtype, pad=True)
    return (result,) if kind == "irfft" else (result.real.copy(), result.imag.copy())


def _over(x: Tensor, lengths: Tensor, axes: tuple[int, ...], kind: str, asked: DType, *, pad: bool) -> Tensor:
    dtype = np.finfo(x.dtype).dtype if kind == "irfft" else np.promote_types(x.dtype, complex64)
    if dtype != asked:
        raise Error(f"a transform of {x.dtype} gives {dtype}, not {asked}")
    if lengths.ndim != 1:
        raise Error(f"fft_length must be a vector, not a tensor of shape {list(lengths.shape)}")
    p.require_same(lengths.shape[0], len(axes), "fft_length has {} elements, not {}")
    return transform(x, p.reshape(lengths, [len(axes)]), kind=kind, axes=axes, dtype=dtype, pad=pad)


def _register_over_last_axes(count: int, suffix: str) -> None:
    def last_axes(x: Tensor) -> tuple[int, ...]:
        if x.ndim < count:
            raise Error(f"the input needs rank {count} or more, not the shape {list(x.shape)}")
        return tuple(range(x.ndim - count, x.ndim))

    def whole(x: Tensor, kind: str) -> Tensor:
        return _over(x, p.from_sizes(x.shape[-count:], int32), last_axes(x), kind, x.dtype, pad=False)

    @op(f"FFT{suffix}")
    def forward(x: Tensor) -> Tensor:
        return whole(x, "fft")

    @op(f"IFFT{suffix}")
    def inverse(x: Tensor) -> Tensor:
        return whole(x, "ifft")

    @op(f"RFFT{suffix}")
    def from_real(x: Tensor, fft_length: Tensor, *, Tcomplex: DType = complex64) -> Tensor:
        return _over(x, fft_length, last_axes(x), "rfft", Tcomplex, pad=False)

    @op(f"IRFFT{suffix}")
    def to_real(x: Tensor, fft_length: Tensor, *, Treal: DType = float32) -> Tensor:
        return _over(x, fft_length, last_axes(x), "irfft", Treal, pad=False)


_register_over_last_axes(1, "")
_register_over_last_axes(2, "2D")
_register_over_last_axes(3, "3D")


def _over_any_axes(x: Tensor, lengths: Tensor, axes: Tensor, kind: str, dtype: DType) -> Tensor:
    canonical = tuple(p.canonical_axis(axis, x.ndim) for axis in np.ravel(axes).tolist())
    if not canonical or len(set(canonical)) < len(canonical):
        raise Error(f"the axes must be one or more, each once, not {list(canonical)}")
    return _over(x, lengths, canonical, kind, dtype, pad=True)


@op
def FFTND(x: Tensor, fft_length: Tensor, axes: Tensor) -> Tensor:
    return _over_any_axes(x, fft_length, axes, "fft", x.dtype)


@op
def IFFTND(x: Tensor, fft_length: Tensor, axes: Tensor) -> Tensor:
    return _over_any_axes(x, fft_length, axes, "ifft", x.dtype)


@op
def RFFTND(x: Tensor, fft_length: Tensor, axes: Tensor, *, Tcomplex: DType = complex64) -> Tensor:
    return _over_any_axes(x, fft_length, axes, "rfft", Tcomplex)


@op
def IRFFTND(x: Tensor, fft_length: Tensor, axes: Tensor, *, Treal: DType = float32) -> Tensor:
    return _over_any_axes(x, fft_length, axes, "irfft", Treal)
