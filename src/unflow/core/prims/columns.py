"""Many columns as one vector, so that one call serves them all."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from unflow.core.host import host
from unflow.core.prims.hashes import hashed
from unflow.core.prims.indexing import size_of
from unflow.core.prims.shapes import to_sizes
from unflow.core.tracing import Primitive
from unflow.core.values import Tensor, Type
from unflow.dtypes import Array, int64
from unflow.errors import Error, Origin


class Join(Primitive):
    """The elements of all operands, end to end."""

    def numpy(self, *parts: Array) -> Array:
        return np.concatenate(parts, axis=None)

    def specialize(self, *parts: Tensor) -> Callable[..., Array] | None:
        tails = {tuple(map(repr, part.shape[1:])) if part.ndim else None for part in parts}
        # Where they fit together as they are, that is several times quicker.
        return (
            (lambda *parts: np.concatenate(parts).ravel()) if len(tails) == 1 and None not in tails else None
        )

    def result(self, *parts: Tensor) -> Type:
        return Type(parts[0].dtype, (sum(map(size_of, parts)),))


join = Join("join")


def _cut(joined: Array, lengths: Array) -> list[Array]:
    ends = list(itertools.accumulate(lengths.tolist()))
    return [joined[start:end] for start, end in zip([0, *ends], ends)]


@host(lambda joined, lengths: [Type(joined.dtype, (length,)) for length in to_sizes(lengths)])
def separate(joined: Array, lengths: Array) -> list[Array]:
    return _cut(joined, lengths)


@host(lambda values, lengths: Type(values.dtype, (sum(to_sizes(lengths)),)))
def spread(values: Array, lengths: Array) -> Array:
    """Each column's value, for each of its elements."""
    return values.repeat(lengths)


@host(lambda data, spans, lengths, buckets: Type(int64, spans.shape))
def hash_columns(data: Array, spans: Array, lengths: Array, buckets: Array) -> Array:
    return hashed(data, spans, lengths.cumsum(), buckets)


class Blaming(Primitive):
    """A primitive on joined columns. If it fails, `alone` tries each column, to find the node at fault.

    `alone` takes the operands and gives a call for each column.
    """

    def __init__(self, inner: Primitive) -> None:
        super().__init__(f"joined_{inner.name}")
        self.inner = inner

    def numpy(
        self, *operands: Array, arity: int, nodes: tuple[Origin, ...], alone: Any, **params: Any
    ) -> Any:
        try:
            return self.inner.numpy(*operands[:arity], **params)
        except Error:
            for node, call in zip(nodes, alone(*operands, **params)):
                try:
                    call()
                except Error as error:
                    raise node.blame(error) from None
            raise

    def result(
        self, *operands: Tensor, arity: int, nodes: tuple[Origin, ...], alone: Any, **params: Any
    ) -> Any:
        return self.inner.result(*operands[:arity], **params)
