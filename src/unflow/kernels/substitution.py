"""Forward and back substitution, for the blocks on the diagonal of triangular systems."""

from __future__ import annotations

from typing import Any

from numpy import uint64

from unflow.dtypes import DType, float32, float64
from unflow.kernels.jit import Int64s, Kernel, for_vectors_of, kernel


def _kernel_for(dtype: DType) -> Kernel:
    def substitute(
        x: Any, which: Int64s, size: int, first: int, last: int, lower: bool, transposed: bool, out: Any
    ) -> None:
        """Solve in place for the unknowns from `first` to `last`, as if there were no others.

        `x` is [matrices, size, size] and `out` is [systems, size, columns], both flat. `which` has each
        system's matrix. No size is zero.
        """
        columns = len(out) // len(which) // size
        down, across = (1, size) if transposed else (size, 1)
        for system in range(len(which)):
            for step in range(last - first):
                row = first + step if lower else last - 1 - step
                factors, own = which[system] * size * size + row * down, (system * size + row) * columns
                for known in range(first if lower else row + 1, row if lower else last):
                    factor, other = x[uint64(factors + known * across)], own + (known - row) * columns
                    for at in range(columns):
                        out[uint64(own + at)] -= factor * out[uint64(other + at)]
                pivot = x[uint64(factors + row * across)]
                for at in range(columns):
                    out[uint64(own + at)] /= pivot

    return kernel(for_vectors_of(dtype, "substitute", substitute))


SUBSTITUTIONS = {dtype: _kernel_for(dtype) for dtype in (float32, float64)}
