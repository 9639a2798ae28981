"""Kernels whose steps depend on the ones before: merging, aligning and selecting."""

from __future__ import annotations

from typing import Any

from unflow.kernels.jit import (
    Float32s2,
    Float64s,
    Int64s,
    Int64s2,
    OutBools,
    OutInt64s,
    OutInt64s2,
    kernel,
    subroutine,
)


@kernel
def merge(a: Int64s2, b: Int64s2, a_places: OutInt64s, b_places: OutInt64s) -> int:
    """Give each row its place in the merged sequence, and return its length. Equal heads share a place."""
    i = j = count = 0
    while i < len(a) or j < len(b):
        from_a, from_b = i < len(a), j < len(b)
        for axis in range(a.shape[1]):
            if from_a and from_b:
                from_a, from_b = a[i, axis] <= b[j, axis], b[j, axis] <= a[i, axis]
        if from_a:
            a_places[i] = count
            i += 1
        if from_b:
            b_places[j] = count
            j += 1
        count += 1
    return count


@kernel
def edit_distances(
    a: Int64s, a_splits: Int64s, b: Int64s, b_splits: Int64s, costs: OutInt64s, out: OutInt64s
) -> None:
    """The Levenshtein distance of each pair of rows. `costs` is longer than any row of `b`."""
    for row in range(out.size):
        source, target = a[a_splits[row] : a_splits[row + 1]], b[b_splits[row] : b_splits[row + 1]]
        for j in range(target.size + 1):
            costs[j] = j
        for i in range(source.size):
            diagonal, left = i, i + 1
            for j in range(target.size):
                above = costs[j + 1]
                left = min(diagonal + (source[i] != target[j]), min(above, left) + 1)
                costs[j + 1], diagonal = left, above
            costs[0] = i + 1
        out[row] = costs[target.size]


@kernel
def among_top(scores: Float32s2, columns: Int64s, k: int, out: OutBools) -> None:
    """Whether each row is finite and has fewer than `k` scores above that in its column."""
    for row in range(len(scores)):
        own, better = scores[row, columns[row]], 0
        for column in range(scores.shape[1]):
            score = scores[row, column]
            better = better + (score > own) if score - score == 0 else k
            if better >= k:
                break
        out[row] = better < k


@subroutine
def _beats(row: Any, a: Any, b: Any) -> Any:
    return row[a] > row[b] or (a < b and not row[a] < row[b])


@subroutine
def _rise(row: Any, heap: Any, hole: Any, top: Any, column: Any) -> None:
    while hole > top and _beats(row, heap[(hole - 1) // 2], column):
        heap[hole] = heap[(hole - 1) // 2]
        hole = (hole - 1) // 2
    heap[hole] = column


@subroutine
def _sink(row: Any, heap: Any, top: Any, size: Any, column: Any) -> None:
    """Move the hole at `top` down to a leaf, and let `column` rise from there."""
    hole = top
    while 2 * hole + 1 < size:
        child = 2 * hole + 2
        if child == size or _beats(row, heap[child], heap[child - 1]):
            child -= 1
        heap[hole] = heap[child]
        hole = child
    _rise(row, heap, hole, top, column)


@kernel
def top_heaps(values: Float64s, width: int, heaps: OutInt64s2) -> None:
    """Leave the columns of each row's largest values in a heap, laid out as the C++ library does.

    `heaps` has one column more than are wanted, and no more than `width`.
    """
    k = heaps.shape[1] - 1
    for at in range(len(heaps)):
        row, heap = values[at * width : (at + 1) * width], heaps[at]
        for column in range(k + 1):
            heap[column] = column
        for parent in range((k - 1) // 2, -1, -1):
            _sink(row, heap, parent, k + 1, heap[parent])
        _sink(row, heap, 0, k, heap[k])
        for column in range(k + 1, width):
            if row[column] > row[heap[0]]:
                _sink(row, heap, 0, k - 1, heap[k - 1])
                _rise(row, heap, k - 1, 0, column)
