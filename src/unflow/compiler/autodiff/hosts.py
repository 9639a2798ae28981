"""Gradients of host ops: containers, segments, scatters, sparse and ragged tensors, and linear algebra."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unflow import prims as p
from unflow.compiler.autodiff.arithmetic import swapped
from unflow.compiler.autodiff.movement import scattered
from unflow.compiler.autodiff.registry import CONTAINERS, named, rule
from unflow.compiler.autodiff.tape import Tape, summed_to
from unflow.dtypes import Array
from unflow.errors import UnsupportedError
from unflow.ir.values import Primitive, Tensor
from unflow.ops import (
    fourier,
    lists,
    patches,
    ragged,
    ragged_to_dense,
    scatter,
    searching,
    segments,
    solvers,
    sparse,
    sparse_math,
    stacks,
    tensor_arrays,
)
from unflow.ops.helpers import elements
from unflow.ops.math import conjugate

CONTAINERS.update(
    each
    for module in (lists, stacks, tensor_arrays)
    for each in vars(module).values()
    if isinstance(each, Primitive)
)


@rule(elements.unstack)
def _unstack(at: int, dys: list[Tensor], ys: Any, x: Tensor) -> Tensor:
    return p.stack(dys)


@rule(elements.stack)
def _stack(at: int, dy: Tensor, y: Tensor, *items: Tensor) -> Tensor:
    return dy[at, ...]


def _by_tracing(primitive: Primitive, at: int, dy: Any, y: Any, *operands: Tensor, **params: Any) -> Tensor:
    """The gradient of a primitive that only copies elements.

    It runs the primitive on the elements' numbers, to see where each one goes.
    """
    numbered = [
        np.arange(1.0, 1 + math.prod(x.shape)).reshape(x.shape) if position == at else
        np.zeros(x.shape) if x.dtype == operands[at].dtype else x
        for position, x in enumerate(operands)
    ]  # fmt: skip
    places, shape = primitive(*numbered, **params), operands[at].shape
    pairs = zip(dy, places) if type(places) is tuple else [(dy, places)]
    parts = [
        scattered(each, place.astype(np.int64) - 1, 0, math.prod(shape))
        for each, place in pairs
        if place.dtype == np.float64
    ]
    return p.reshape(functools.reduce(p.add, parts), shape)


for _primitive in (
    ragged.ragged_gather,
    ragged.ragged_fill_empty_rows,
    ragged_to_dense.ragged_to_dense,
    scatter.slice_into_zeros,
    scatter.update_slice,
    segments.dynamic_partition,
    segments.dynamic_stitch,
    sparse.sparse_concat,
    sparse.sparse_fill_empty_rows,
    sparse.sparse_reorder,
    sparse.sparse_slice,
    sparse.sparse_split,
    sparse.sparse_to_dense,
    sparse_math.dense_at,
):
    rule(_primitive)(functools.partial(_by_tracing, _primitive))


@rule(segments.segment_reduce, segments.unsorted_segment_reduce)
def _segments(
    at: int, dy: Tensor, y: Tensor, data: Tensor, ids: Array, *count: Array, combiner: str
) -> Tensor:
    def of_segment(x: Tensor) -> Tensor:  # A negative id takes the zeros after the last segment.
        padded = p.pad(x, [(0, int(axis == 0)) for axis in range(x.ndim)])
        return p.gather(padded, np.where(ids < 0, x.shape[0], ids))

    if combiner == "prod":
        raise UnsupportedError("unflow has no gradient for it")
    if combiner == "sum":
        return of_segment(dy)
    takes_part = np.ones(data.shape, bool) if combiner == "mean" else p.equal(data, of_segment(y))
    shares = p.cast(takes_part, dy.dtype)
    counts = segments.unsorted_segment_reduce(shares, ids, np.array(y.shape[0]), combiner="sum")
    return shares * of_segment(dy / p.maximum(counts, 1))


@rule(segments.sparse_segment_reduce)
def _sparse_segments(
    at: int, dy: Tensor, y: Tensor, data: Tensor, indices: Array, ids: Array, *count: Array, combiner: str
) -> Tensor:
    return segments.sparse_segment_gradient(dy, indices, ids, np.array(data.shape[0]), combiner=combiner)


@rule(scatter.scatter_into_zeros)
def _scatter(
    at: int, dy: Tensor, y: Tensor, indices: Array, updates: Tensor, shape: Array, skip_bad: bool
) -> Any:
    return named("GatherNd")(dy, indices, bad_indices_policy="IGNORE" if skip_bad else "")


@rule(scatter.scatter_nd)
def _scatter_nd(
    at: int, dy: Tensor, y: Tensor, x: Tensor, indices: Array, updates: Tensor, *, how: str, skip_bad: bool
) -> Tensor:
    if how not in ("update", "add", "sub"):
        raise UnsupportedError("unflow has no gradient for it")
    if at:
        picked = _scatter(at, dy, y, indices, updates, np.array(x.shape), skip_bad)
        return -picked if how == "sub" else picked
    zeros = p.zeros(updates.shape, dy.dtype)
    return scatter.scatter_nd(dy, indices, zeros, how=how, skip_bad=skip_bad) if how == "update" else dy


@rule(searching.top_k)
def _top_k(at: int, dys: list[Tensor], ys: Any, x: Tensor, k: Array, **params: Any) -> Tensor:
    starts = np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * x.shape[-1]
    return p.reshape(scattered(dys[0], starts + ys[1], 0, math.prod(x.shape)), x.shape)


@rule(solvers.MatrixInverse)
def _inverse(at: int, dy: Tensor, y: Tensor, x: Tensor, *, adjoint: bool) -> Tensor:
    dx = -p.matmul(swapped(y), p.matmul(dy, swapped(y)))
    return _adjoint(dx) if adjoint else dx


@rule(solvers.MatrixDeterminant)
def _determinant(at: int, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return p.expand_dims(p.multiply(dy, y), (-2, -1)) * swapped(solvers.MatrixInverse(x))


@rule(solvers.MatrixSolve)
def _solve(at: int, dy: Tensor, y: Tensor, matrix: Tensor, rhs: Tensor, *, adjoint: bool) -> Tensor:
    for_rhs = solvers.MatrixSolve(swapped(_adjoint(matrix) if adjoint else matrix), dy)
    if at:
        return summed_to(for_rhs, rhs.shape)
    for_matrix = -p.matmul(for_rhs, swapped(y))
    return summed_to(_adjoint(for_matrix) if adjoint else for_matrix, matrix.shape)


def _adjoint(x: Tensor) -> Tensor:
    return conjugate(swapped(x))


def _through(
    formula: Callable[..., Any], at: int, dy: Any, y: Any, *operands: Tensor, **params: Any
) -> Tensor:
    """The gradient of `formula`, which computes in other primitives what this one does."""
    tape = Tape()
    x = tape.watch(operands[at])
    with tape.recording():
        ys = formula(*operands[:at], x, *operands[at + 1 :], **params)
    ys, dys = (ys, dy) if type(y) is tuple else ([ys], [dy])
    return tape.gradients(ys, dys, [x])[0]


def _sparse_product(
    indices: Array, values: Tensor, shape: Array, b: Tensor, *, adjoint_a: bool, adjoint_b: bool
) -> Tensor:
    rows, columns = indices.T[::-1] if adjoint_a else indices.T
    terms = (
        p.gather(_adjoint(b) if adjoint_b else b, columns)
        * (conjugate(values) if adjoint_a else values)[:, None]
    )
    return scattered(terms, rows, 0, shape.item(int(adjoint_a)))


rule(sparse_math.sparse_dense_matmul)(functools.partial(_through, _sparse_product))


@rule(patches.MaxPoolWithArgmax)
def _pool_with_argmax(at: int, dys: list[Tensor], ys: Any, x: Tensor, **attrs: Any) -> Tensor:
    return named("MaxPoolGradWithArgmax")(
        x, dys[0], ys[1], include_batch_in_index=attrs["include_batch_in_index"]
    )


@rule(fourier.transform)
def _fourier(
    at: int, dy: Tensor, y: Tensor, x: Tensor, lengths: Array, *, kind: str, axes: tuple[int, ...], **_: Any
) -> Tensor:
    """The gradient of a Fourier transform, whose matrix is symmetric and so is its own transpose."""
    dtype, last = np.promote_types(dy.dtype, np.complex64), axes[-1]
    whole = "ifft" if kind.startswith("i") else "fft"
    dx = fourier.transform(p.cast(dy, dtype), lengths, kind=whole, axes=axes, dtype=dtype, pad=True)
    if kind == "irfft":  # Each frequency stands for its mirror image too, unless it is its own.
        bins = np.arange(lengths.item(-1) // 2 + 1)
        counts = np.where(2 * bins % lengths.item(-1), 2, 1).astype(dtype)
        dx = p.slice_axis(dx, last, 0, len(bins)) * p.expand_dims(counts, range(1, x.ndim - last))
    dx = dx[tuple(slice(size) for size in x.shape)]
    return p.pad(dx, [(0, wanted - size) for wanted, size in zip(x.shape, dx.shape)])
