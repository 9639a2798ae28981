"""Kernels that bring equal keys, and the rows that they name, together."""

from __future__ import annotations

import numpy as np

from unflow.kernels.jit import Float32s2, Int64s, Int64s2, OutFloat32s2, OutInt64s, kernel

ADD, MULTIPLY, MINIMUM, MAXIMUM = range(4)


@kernel
def combine_rows(out: OutFloat32s2, targets: Int64s, rows: Float32s2, sources: Int64s, how: int) -> None:
    """Combine `rows[sources[i]]` into `out[targets[i]]`. The caller has checked both indices."""
    for at in range(targets.size):
        total, row = out[targets[at]], rows[sources[at]]
        if how == ADD:
            for column in range(row.size):
                total[column] += row[column]
        elif how == MULTIPLY:
            for column in range(row.size):
                total[column] *= row[column]
        elif how == MINIMUM:
            for column in range(row.size):
                total[column] = np.minimum(total[column], row[column])
        else:
            for column in range(row.size):
                total[column] = np.maximum(total[column], row[column])


@kernel
def number_keys(keys: Int64s, slots: OutInt64s, firsts: OutInt64s, numbers: OutInt64s) -> int:
    """Number the distinct keys in the order of their first positions, and return their count.

    `slots` holds zeros, and its size is a power of two that is larger than that of `keys`.
    """
    count, mask = 0, slots.size - 1
    for at in range(keys.size):
        mixed = np.uint64(keys[at])
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(mixed >> np.uint64(32)) & mask
        while slots[slot] and keys[firsts[slots[slot] - 1]] != keys[at]:
            slot = (slot + 1) & mask
        if not slots[slot]:
            firsts[count] = at
            count += 1
            slots[slot] = count
        numbers[at] = slots[slot] - 1
    return count


@kernel
def flatten_indices(indices: Int64s2, sizes: Int64s, increasing: bool, out: OutInt64s) -> bool:
    """Each index's flat position. Returns whether all lie within `sizes` and, if asked, rise."""
    last = -1
    for entry in range(len(indices)):
        position = 0
        for axis in range(len(sizes)):
            if not 0 <= indices[entry, axis] < sizes[axis]:
                return False
            position = position * sizes[axis] + indices[entry, axis]
        if increasing and position <= last:
            return False
        out[entry] = last = position
    return True
