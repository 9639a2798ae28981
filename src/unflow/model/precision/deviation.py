"""The one measure of what narrow numbers cost an output."""

from __future__ import annotations

import math

import numpy as np

from unflow.compiler.optimize.rounding import is_inexact
from unflow.dtypes import Array

_LEAST_SPREAD = 1e-6
"""Values that differ by less than this share of their size are one constant."""


class Deviation:
    """How far an output is from the exact model's, over any number of requests.

    For floats, `error` is the root mean square of the differences, over the standard deviation of the exact
    values. So an offset that all share hides nothing. Nor do masks and padding, since values that are equal
    on both sides are left out. For others, it is the root of the share of the values that differ.
    """

    def __init__(self) -> None:
        self._count, self._squares = 0, 0.0
        self._mean: complex = 0
        self._scatter = 0.0
        """The sum of the exact floats' squared distances from their mean."""
        self._is_discrete = False

    def add(self, got: Array, want: Array) -> None:
        if got.shape != want.shape:
            self._squares = math.inf
        elif is_inexact(want.dtype):
            with np.errstate(all="ignore"):
                self._add_floats(got, want)
        else:
            self._is_discrete = True
            self._count += want.size
            self._squares += int(np.count_nonzero(got != want))

    def _add_floats(self, got: Array, want: Array) -> None:
        moved = (got != want) & ~(np.isnan(got) & np.isnan(want))
        got, want = (x[moved].astype(complex if x.dtype.kind == "c" else float) for x in (got, want))
        if not want.size:
            return
        mean, count = complex(want.mean()), self._count + want.size
        shift = mean - self._mean
        self._squares += _sum_of_squares(got - want)
        self._scatter += want.size * (float(want.var()) + abs(shift) * abs(shift) * self._count / count)
        self._count, self._mean = count, self._mean + shift * want.size / count

    @property
    def error(self) -> float:
        """It is infinite if a shape has changed, or if a number has met NaN or an infinity."""
        if not self._squares:
            return 0
        size = self._count * abs(self._mean) * abs(self._mean)
        scale = self._scatter if self._scatter > _LEAST_SPREAD**2 * size else size
        scale = self._count if self._is_discrete else scale
        return math.sqrt(self._squares / scale) if scale > 0 and self._squares < math.inf else math.inf


def _sum_of_squares(x: Array) -> float:
    return float(np.square(np.abs(x)).sum())
