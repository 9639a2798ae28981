"""Sparse and ragged values, as signatures take and return them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Sparse:
    """The tensor of shape `dense_shape` that has `values[i]` at `indices[i]`."""

    indices: Any
    values: Any
    dense_shape: Any


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of unequal length: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    With more than one ragged axis, `values` is a `Ragged` in its turn.
    """

    values: Any
    row_splits: Any
