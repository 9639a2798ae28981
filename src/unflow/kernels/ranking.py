"""Top-k by threshold: only a score that beats the k-th best so far is looked at.

A candidate is an int64 whose order is its rank: the score's bits, then the column counted down, and last
whether the score is -0, which ranks as 0.
"""

from __future__ import annotations

from typing import Any

from numpy import float32, int32, int64, nan, uint64

from unflow.kernels.intrinsics import SCANNED, exceeding, multiply_columns, trailing_zeros
from unflow.kernels.jit import (
    Float32s,
    Float32s2,
    Int64s2,
    OutFloat32s,
    OutFloat32s2,
    OutInt64s,
    OutInt64s2,
    kernel,
    subroutine,
)

LAST_COLUMN = 2**31 - 1
SHORT_ROW = 16
_MAGNITUDE = 2**31 - 1
_NAN = -(2**31)


@subroutine
def _candidate(score: Any, column: Any) -> Any:
    bits = int64(float32(score).view(int32))
    ordered = _NAN if score != score else -(bits & _MAGNITUDE) if bits < 0 else bits
    return ordered << 32 | (LAST_COLUMN - column) << 1 | (bits == _NAN)


@subroutine
def _score_of(candidate: Any) -> Any:
    ordered = candidate >> 32
    sign = _NAN if ordered < 0 or candidate & 1 else 0
    return int32(min(abs(ordered), _MAGNITUDE) | sign).view(float32)


@subroutine
def _select(held: Any, count: Any, k: Any) -> None:
    """Quickselect: move the `k` best of `count` distinct candidates to the front, the worst of them last."""
    low: Any = 0
    high, seed = count - 1, uint64(count)
    while low < high:
        seed = seed * uint64(6364136223846793005) + uint64(1)
        chosen = low + int64((seed >> uint64(32)) * uint64(high - low + 1) >> uint64(32))
        pivot, held[chosen] = held[chosen], held[high]
        edge = uint64(low)
        for at in range(uint64(low), uint64(high)):  # It has no branch to mispredict.
            candidate = held[at]
            held[at], held[edge] = held[edge], candidate
            edge += uint64(candidate > pivot)
        held[high], held[edge] = held[edge], pivot
        if int64(edge) >= k - 1:
            high = int64(edge) - 1
        if int64(edge) <= k - 1:
            low = int64(edge) + 1


@subroutine
def _scan(scores: Any, first_column: Any, k: Any, held: Any, count: Any, threshold: Any) -> Any:
    """Add the scores that pass to the `count` candidates held. Returns their count and the next threshold."""
    for start in range(0, len(scores), SCANNED):
        left = len(scores) - start
        passed = exceeding(scores, start, threshold) if left >= SCANNED else (1 << left) - 1
        if not passed:
            continue
        while passed:
            at = start + trailing_zeros(passed)
            held[uint64(count)] = _candidate(scores[uint64(at)], first_column + at)
            count, passed = count + 1, passed & passed - 1
        if count + SCANNED > len(held):
            _select(held, count, k)
            count, threshold = k, _score_of(held[k - 1])
    return count, threshold


@kernel
def keep_best(scores: Float32s2, k: int, candidates: OutInt64s2) -> None:
    """Leave each row's `k` best first, in no order, among candidates with room for over `k + SCANNED`."""
    for row in range(len(scores)):
        count, _ = _scan(scores[row], 0, k, candidates[row], 0, float32(nan))  # Every score passes NaN.
        _select(candidates[row], count, k)


@kernel
def rank_short_rows(scores: Float32s2, held: OutInt64s, values: OutFloat32s2, columns: OutInt64s2) -> None:
    """Each row's best, in order. A score's place is the count of better ones, which takes no branch.

    `held` has room for two rows of SHORT_ROW, and is filled with the least int64.
    """
    width, room = scores.shape[1], uint64(SHORT_ROW)
    for row in range(len(scores)):
        for column in range(width):
            held[column] = _candidate(scores[row, column], column)
        for column in range(width):
            place = uint64(0)
            for other in range(room):
                place += uint64(held[other] > held[column])
            held[room + place] = column
        for rank in range(uint64(values.shape[1])):
            columns[row, rank] = chosen = held[room + rank]
            values[row, rank] = scores[row, uint64(chosen)]


@kernel
def keep_best_products(
    x: Float32s2,
    w: Float32s2,
    bias: Float32s,
    k: int,
    candidates: OutInt64s2,
    counts: OutInt64s,
    thresholds: OutFloat32s,
    scores: OutFloat32s,
) -> None:
    """As `keep_best`, for `x @ w` plus a bias, which may be empty.

    `scores` is room for a block of columns, a multiple of SCANNED. All rows meet a block while it is in the
    cache. Equal columns get equal scores wherever they lie, which a BLAS does not promise.
    """
    width = w.shape[1]
    for row in range(len(x)):
        counts[row], thresholds[row] = 0, nan
    for first in range(0, width, len(scores)):
        start = min(first, width - len(scores))  # The last block overlaps the one before it.
        for row in range(len(x)):
            for at in range(0, len(scores), SCANNED):
                multiply_columns(scores, at, x[row], w, start + at)
            for each in range(uint64(len(scores) if len(bias) else 0)):
                scores[each] += bias[uint64(start) + each]
            counts[row], thresholds[row] = _scan(
                scores[first - start :], first, k, candidates[row], counts[row], thresholds[row]
            )
    for row in range(len(x)):
        _select(candidates[row], counts[row], k)


@kernel
def read_candidates(candidates: Int64s2, scores: OutFloat32s2, columns: OutInt64s2) -> None:
    """The scores and the columns of sorted candidates, the best first."""
    k = candidates.shape[1]
    for row in range(len(candidates)):
        for at in range(k):
            candidate = candidates[row, k - 1 - at]
            scores[row, at] = _score_of(candidate)
            columns[row, at] = LAST_COLUMN - (candidate >> 1 & LAST_COLUMN)
