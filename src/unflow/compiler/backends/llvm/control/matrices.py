"""Small factorisations and linear systems, as a Kalman filter or an implicit integrator has in each round.

They leave to LAPACK a matrix that is large, or singular, or nearly so.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.movement import transpose
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.tensors import KINDS, Buffer, Index, LazyTensor
from unflow.ir.values import Tensor
from unflow.ops import solvers
from unflow.ops.decompositions import Cholesky

_LARGEST = 48


def _are_matrices(first: Tensor, *others: Tensor, **params: bool) -> bool:
    return first.ndim >= 2 and all((x.dtype, x.ndim) == (first.dtype, first.ndim) for x in others)


def _square(m: Machine, x: LazyTensor, columns: Number, *, adjoint: bool = False) -> LazyTensor:
    """The matrices of a system with so many right-hand sides."""
    m.require_equal(x.shape[-2], x.shape[-1])
    m.decline_unless(x.shape[-1] * x.shape[-1] * m.larger(columns, x.shape[-1]) <= _LARGEST**3)
    return transpose(m, x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if adjoint else x


def _copy(m: Machine, x: LazyTensor) -> Buffer:
    m.write(out := m.empty(x.shape, x.dtype), x)
    return out


def _minus_sum(
    m: Machine, total: Value, term: Callable[[Number], Value], stop: Number, start: Number = 0
) -> Value:
    return m.fold(lambda at, held: [held - term(at)], [total], stop, start)[0]


@rule(Cholesky, dtypes=p.FLOATS, when=_are_matrices, only_in_loops=True)
def cholesky(m: Machine, x: LazyTensor) -> LazyTensor:
    x, out = m.stored(_square(m, x, 0)), m.zeros(x.shape, x.dtype)

    def factor(batch: Index, i: Number, j: Number) -> Value:
        return _minus_sum(m, x[*batch, i, j], lambda k: out[*batch, i, k] * out[*batch, j, k], j)

    for *batch, i in m.each(x.shape[:-1]):
        for j in m.count(i):
            out[*batch, i, j] = factor(batch, i, j) / out[*batch, j, j]
        m.decline_unless((square := factor(batch, i, i)) > 0)
        out[*batch, i, i] = m.intrinsic("sqrt", square)
    return out


def _substitute(m: Machine, matrix: LazyTensor, x: Buffer, *, lower: bool) -> Buffer:
    """Solve triangular systems in place."""
    size = matrix.shape[-1]

    def solve(batch: Index, i: Number, column: Number) -> None:
        known = (i, 0) if lower else (size, i + 1)
        rest = _minus_sum(
            m, x[*batch, i, column], lambda k: matrix[*batch, i, k] * x[*batch, k, column], *known
        )
        x[*batch, i, column] = rest / matrix[*batch, i, i]

    for *batch, step, column in m.each(x.shape):
        solve(batch, step if lower else size - 1 - step, column)
    return x


def _are_broadcast_matrices(matrix: Tensor, rhs: Tensor, **params: bool) -> bool:
    return min(matrix.ndim, rhs.ndim) >= 2 and matrix.dtype == rhs.dtype


@rule(solvers.MatrixTriangularSolve, dtypes=p.FLOATS, when=_are_broadcast_matrices, only_in_loops=True)
def solve_triangular(
    m: Machine, matrix: LazyTensor, rhs: LazyTensor, *, lower: bool, adjoint: bool
) -> LazyTensor:
    m.require_equal(rhs.shape[-2], matrix.shape[-1])
    batch = m.common_shape(matrix.shape[:-2], rhs.shape[:-2])
    matrix, rhs = (m.stretched(x, [*batch, *x.shape[-2:]]) for x in (m.stored(matrix), rhs))
    matrix = _square(m, matrix, rhs.shape[-1], adjoint=adjoint)
    return _substitute(m, matrix, _copy(m, rhs), lower=lower != adjoint)


@rule(solvers.MatrixSolve, dtypes=p.FLOATS, when=_are_matrices, only_in_loops=True)
def solve(m: Machine, matrix: LazyTensor, rhs: LazyTensor, *, adjoint: bool) -> LazyTensor:
    """Gaussian elimination with partial pivoting."""
    for a, b in zip(matrix.shape[:-1], rhs.shape[:-1]):
        m.require_equal(a, b)
    upper, x = _copy(m, _square(m, matrix, rhs.shape[-1], adjoint=adjoint)), _copy(m, rhs)
    size, zero = upper.shape[-1], m.value(0, KINDS[x.dtype])

    def eliminate(batch: Index, k: Number) -> None:
        def search(i: Number, row: Value, best: Value) -> list[Value]:
            found = m.intrinsic("fabs", upper[*batch, i, k])
            return [m.select(found > best, i, row), m.larger(found, best)]

        # A pivot that is lost beside the column's earlier entries may be a zero with another rounding.
        (row, pivot), (_, above) = m.fold(search, [k, zero], size, k), m.fold(search, [k, zero], k)
        m.decline_unless((pivot > above * (64 * float(np.finfo(x.dtype).eps))) & (pivot < math.inf))
        for each in (upper, x):
            for j in m.count(each.shape[-1]):
                each[*batch, k, j], each[*batch, row, j] = each[*batch, row, j], each[*batch, k, j]
        for i in m.count(size, k + 1):
            factor = upper[*batch, i, k] / upper[*batch, k, k]
            for each, start in ((upper, k), (x, 0)):
                for j in m.count(each.shape[-1], start):
                    each[*batch, i, j] -= factor * each[*batch, k, j]

    for *batch, k in m.each(upper.shape[:-1]):
        eliminate(batch, k)
    for at in m.count(upper.size):
        m.decline_unless(m.equal(value := upper.flat()[at], value))
    return _substitute(m, upper, x, lower=False)


@rule(solvers.MatrixInverse, dtypes=p.FLOATS, when=_are_matrices, only_in_loops=True)
def invert(m: Machine, x: LazyTensor, *, adjoint: bool) -> LazyTensor:
    one = m.value(1, KINDS[x.dtype])
    identity = LazyTensor(x.dtype, x.shape, lambda index: m.select(m.equal(*index[-2:]), one, 0))
    return solve(m, x, identity, adjoint=adjoint)
