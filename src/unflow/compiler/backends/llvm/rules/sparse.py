"""Between sparse and dense tensors, and their products."""

from __future__ import annotations

from typing import Any

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.movement import is_short, transpose
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.rules.scatter import require_shape
from unflow.compiler.backends.llvm.rules.strings import cut
from unflow.compiler.backends.llvm.tensors import LazyTensor, flat, item, items
from unflow.compiler.optimize.rules.embeddings import flat_places
from unflow.dtypes import bool_, int64
from unflow.ir.sizes import same
from unflow.ir.values import Tensor
from unflow.ops.sparse import sparse_to_dense
from unflow.ops.sparse_math import sparse_dense_matmul
from unflow.prims.columns import place


def _is_plain(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, **params: Any) -> bool:
    plain = indices.ndim == 2 and is_short(shape) and values.ndim <= 1 and not default.ndim
    return plain and shape.dtype in p.INTEGERS


def _flat_place(indices: LazyTensor, entry: Number, sizes: list[Number]) -> Number:
    return flat([item(indices, (entry, axis)) for axis in range(len(sizes))], sizes)


@rule(place, sparse_to_dense, dtypes=p.INTEGERS, when=_is_plain)
def to_dense(
    m: Machine,
    indices: LazyTensor,
    shape: LazyTensor,
    values: LazyTensor,
    default: LazyTensor,
    *,
    cuts: bool = False,
    validate: bool = False,
) -> LazyTensor:
    sizes = items(shape)
    m.require_equal(indices.shape[1], len(sizes))
    for size in values.shape:
        m.require_equal(size, indices.shape[0])
    out = m.full(sizes, default[()], values.dtype)

    def put(entry: Number, previous: Value) -> list[Number]:
        inside = m.value(True, "i1")
        for axis, size in enumerate(sizes):
            inside &= m.within(item(indices, (entry, axis)), size)
        position = _flat_place(indices, entry, sizes)
        m.require(cuts or inside)
        m.require(not validate or position > previous)
        with m.when(inside):
            out.flat()[position] = values[(entry,) * values.ndim]
        return [position]

    m.fold(put, [-1], indices.shape[0])
    return out


@rule(flat_places, dtypes={int64}, when=lambda indices, shape: is_short(shape))
def flatten(m: Machine, indices: LazyTensor, shape: LazyTensor) -> LazyTensor:
    sizes = items(shape)
    m.require_equal(indices.shape[1], len(sizes))
    return LazyTensor(
        int64, [indices.shape[0], 1], lambda index: m.value(_flat_place(indices, index[0], sizes)), 1
    )


@rule(p.argwhere, dtypes={bool_}, when=lambda x: x.ndim > 0)
def argwhere(m: Machine, x: LazyTensor) -> LazyTensor:
    out, count = m.empty([x.size, x.ndim], int64), m.full((), 0, int64)
    for index in m.each(x.shape):
        row = count[()]
        for axis, at in enumerate(index):
            out[row, axis] = at
        count[()] = row + item(x, index)
    return cut(out, count[()])


def _is_plain_product(indices: Tensor, values: Tensor, shape: Tensor, b: Tensor, **adjoints: bool) -> bool:
    ranks = [x.ndim for x in (indices, values, shape, b)]
    are_floats = values.dtype == b.dtype and b.dtype in p.FLOATS
    return ranks == [2, 1, 1, 2] and same(shape.shape[0], 2) and shape.dtype in p.INTEGERS and are_floats


@rule(sparse_dense_matmul, dtypes=p.INTEGERS, when=_is_plain_product, gains_alone=True)
def multiply(
    m: Machine,
    indices: LazyTensor,
    values: LazyTensor,
    shape: LazyTensor,
    b: LazyTensor,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> LazyTensor:
    order = -1 if adjoint_a else 1
    (height, depth), b = items(shape)[::order], m.stored(transpose(m, b, perm=(1, 0)) if adjoint_b else b)
    require_shape(m, indices, (values.size, 2))
    m.require_equal(depth, b.shape[0])
    out, indices = m.zeros([height, b.shape[1]], b.dtype), m.stored(indices)
    for entry in m.count(values.size):
        row, column = [item(indices, (entry, axis)) for axis in range(2)][::order]
        m.decline_unless(m.within(row, height) & m.within(column, depth))  # An empty result has no errors.
        value = values[entry]
        for at in m.chunks(b.shape[1], m.lanes):
            out[row, at] = out[row, at] + b[column, at] * value
    return out
