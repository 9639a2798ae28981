"""XLA's rules for lists of a fixed length, whose elements have one shape. None leaves its region."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.table import (
    DTYPES,
    RESULT,
    Declined,
    Groups,
    Value,
    is_list,
    no_axes,
    rule,
)
from unflow.dtypes import Array, DType, int64
from unflow.ir.values import Apply, Tensor
from unflow.ops import lists
from unflow.ops.framework.registry import ShapeAttr
from unflow.ops.helpers.elements import is_complete, merged


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """A list as one tensor, in which an element that is not set is zeros."""

    rows: Value | None
    """None until the shape of an element has been seen."""
    has_any: Value
    length: int = dataclasses.field(metadata={"static": True})
    dtype: DType = dataclasses.field(metadata={"static": True})
    shape: ShapeAttr = dataclasses.field(metadata={"static": True})

    def with_room(self, shape: tuple[int, ...]) -> Stacked:
        if self.rows is None:
            return dataclasses.replace(self, rows=jnp.zeros((self.length, *shape), self.dtype))
        if self.rows.shape[1:] != shape:
            raise Declined
        return self

    def read(self, g: Lowering, dtype: DType, stated: Array) -> Value:
        """The rows. An element that is not set needs a shape, from the others or as it is stated."""
        shape = merged(self.shape, _shape(stated))
        if dtype != self.dtype or (self.rows is None and not is_complete(shape)):
            raise Declined
        if not is_complete(shape):
            g.require(self.has_any)
        rows = self.with_room(shape).rows if self.rows is None else self.rows  # type: ignore[arg-type]
        merged(shape, rows.shape[1:])  # type: ignore[union-attr]
        return rows


def _shape(stated: Array) -> ShapeAttr:
    if stated.ndim != 1 and stated.tolist() != -1:
        raise ValueError("it is not a shape")
    return tuple(size if size >= 0 else None for size in stated.tolist()) if stated.ndim else None


def _index(g: Lowering, index: Value, source: Stacked) -> Value:
    index = index.reshape(()).astype(int64)
    g.require((index >= 0) & (index < source.length))
    return index


def _element_axes(*members: tuple[int, int], ranked: int) -> Any:
    """Each member is a position, and how many axes come before those of an element there."""

    def groups(apply: Apply) -> Groups:
        rank = (*apply.operands, *apply.outputs)[ranked].ndim - dict(members)[ranked]
        return [[(at, axis + skipped) for at, skipped in members] for axis in range(rank)]

    return groups


def _on_list(handle: Tensor, *others: Tensor, resize_if_index_out_of_bounds: bool = False, **_: Any) -> bool:
    return is_list(handle) and not resize_if_index_out_of_bounds and not any(map(is_list, others))


_LIST: dict[str, Any] = {"takes_lists": True, "widens": False}


@rule(
    lists.TensorListReserve,
    when=lambda *_, element_dtype: element_dtype in DTYPES,
    static=[0, 1],
    pads=no_axes,
    **_LIST,
)
def reserve(g: Lowering, shape: Array, count: Array, *, element_dtype: DType) -> Stacked:
    if count.item() <= 0:
        raise Declined
    return Stacked(None, jnp.array(False), count.item(), element_dtype, _shape(shape))


@rule(
    lists.TensorListFromTensor,
    dtypes=DTYPES,
    when=lambda x, shape: x.ndim > 0,
    static=[1],
    pads=_element_axes((0, 1), (RESULT, 0), ranked=0),
    **_LIST,
)
def from_tensor(g: Lowering, x: Value, shape: Array) -> Stacked:
    merged(_shape(shape), x.shape[1:])
    return Stacked(x, jnp.array(True), len(x), x.dtype, _shape(shape))


@rule(
    lists.TensorListSetItem, when=_on_list, pads=_element_axes((0, 0), (2, 0), (RESULT, 0), ranked=2), **_LIST
)
def set_item(g: Lowering, target: Stacked, index: Value, x: Value, **params: bool) -> Stacked:
    merged(target.shape, x.shape)
    rows = lax.dynamic_update_index_in_dim(target.with_room(x.shape).rows, x, _index(g, index, target), 0)
    return dataclasses.replace(target, rows=rows, has_any=jnp.array(True))


@rule(
    lists.TensorListGetItem,
    when=_on_list,
    static=[2],
    pads=_element_axes((0, 0), (RESULT, 0), ranked=RESULT),
    **_LIST,
)
def get_item(g: Lowering, source: Stacked, index: Value, shape: Array, *, element_dtype: DType) -> Value:
    return lax.dynamic_index_in_dim(source.read(g, element_dtype, shape), _index(g, index, source), 0, False)


@rule(
    lists.TensorListStack,
    when=_on_list,
    static=[1],
    pads=_element_axes((0, 0), (RESULT, 1), ranked=RESULT),
    **_LIST,
)
def stack(g: Lowering, source: Stacked, shape: Array, *, element_dtype: DType, num_elements: int) -> Value:
    if num_elements not in (-1, source.length):
        raise ValueError("the list has another length")
    return source.read(g, element_dtype, shape)
