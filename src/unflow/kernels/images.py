"""Loops over the pixels of crops, and over boxes."""

from __future__ import annotations

import math

import numpy as np

from unflow.kernels.jit import (
    Float32s,
    Float32s2,
    Int32s,
    OutFloat32s,
    OutFloat32s2,
    OutInt32s,
    kernel,
    subroutine,
)


@kernel
def crop_bilinear(
    pixels: Float32s2,
    height: int,
    width: int,
    images: Int32s,
    ys: Float32s2,
    xs: Float32s2,
    out: OutFloat32s2,
) -> None:
    """Sample each box's image on the grid of its `ys` and `xs`. Places outside it are left as they are.

    `pixels` and `out` have a row for each pixel. `images` must be in range.
    """
    for box in range(len(images)):
        for row in range(ys.shape[1]):
            y = ys[box, row]
            if not 0 <= y <= height - 1:
                continue
            above = (images[box] * height + math.floor(y)) * width
            below = (images[box] * height + math.ceil(y)) * width
            down = y - np.floor(y)
            for column in range(xs.shape[1]):
                x = xs[box, column]
                if not 0 <= x <= width - 1:
                    continue
                left, right, across = math.floor(x), math.ceil(x), x - np.floor(x)
                place = (box * ys.shape[1] + row) * xs.shape[1] + column
                for channel in range(pixels.shape[1]):
                    top, bottom = pixels[above + left, channel], pixels[below + left, channel]
                    top += (pixels[above + right, channel] - top) * across
                    bottom += (pixels[below + right, channel] - bottom) * across
                    out[place, channel] = top + (bottom - top) * down


@subroutine
def _intersection_over_union(boxes: Float32s2, i: int, j: int) -> float:
    """Each box has its lower corner first."""
    zero = np.float32(0)
    height = min(boxes[i, 2], boxes[j, 2]) - max(boxes[i, 0], boxes[j, 0])
    width = min(boxes[i, 3], boxes[j, 3]) - max(boxes[i, 1], boxes[j, 1])
    shared = max(height, zero) * max(width, zero)
    first = (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])
    second = (boxes[j, 2] - boxes[j, 0]) * (boxes[j, 3] - boxes[j, 1])
    return shared / (first + second - shared) if shared > 0 else zero  # type: ignore[return-value]


# The heap is arranged as libstdc++ arranges its own, which decides between equal scores unless `by_index`.


@subroutine
def _ranks_lower(scores: Float32s, i: int, j: int, by_index: bool) -> bool:
    return scores[i] < scores[j] or (by_index and scores[i] == scores[j] and i > j)


@subroutine
def _rise(heap: OutInt32s, hole: int, box: int, scores: Float32s, by_index: bool) -> None:
    while hole > 0 and _ranks_lower(scores, heap[(hole - 1) >> 1], box, by_index):
        heap[hole] = heap[(hole - 1) >> 1]
        hole = (hole - 1) >> 1
    heap[hole] = box


@subroutine
def _drop_top(heap: OutInt32s, remaining: int, scores: Float32s, by_index: bool) -> None:
    hole = 0
    while 2 * hole + 1 < remaining:
        child = 2 * hole + 2
        if child == remaining or _ranks_lower(scores, heap[child], heap[child - 1], by_index):
            child -= 1
        heap[hole] = heap[child]
        hole = child
    _rise(heap, hole, heap[remaining], scores, by_index)


@kernel
def suppress(
    boxes: Float32s2,
    are_overlaps: bool,
    rows_per_set: int,
    scores: OutFloat32s2,
    settings: Float32s,
    by_index: bool,
    selected: OutInt32s,
    selected_scores: OutFloat32s,
) -> None:
    """Greedy non-maximum suppression of each row of `scores`, into that row's share of `selected`.

    `boxes` holds one set of boxes for every `rows_per_set` rows, or else a matrix of overlaps.
    `settings` are the overlap threshold, the score threshold and sigma. With a positive sigma,
    an overlap lowers a box's score and does not remove the box.
    """
    rows, count = scores.shape
    most_overlap, least_score, sigma = settings[0], settings[1], settings[2]
    limit = len(selected) // max(rows, 1)
    heap, compared = np.empty(count, np.int32), np.empty(count, np.int32)
    for row in range(rows):
        score, first_box, first_result = scores[row], row // rows_per_set * count, row * limit
        waiting = taken = 0
        for box in range(count):
            if score[box] > least_score:
                _rise(heap, waiting, box, score, by_index)
                compared[box] = 0
                waiting += 1
        while waiting and taken < limit:
            box = heap[0]
            waiting -= 1
            _drop_top(heap, waiting, score, by_index)
            lowered, removed = score[box], False
            for earlier in range(taken - 1, compared[box] - 1, -1):
                other = selected[first_result + earlier]
                if are_overlaps:
                    overlap = boxes[box, other]
                else:
                    overlap = _intersection_over_union(boxes, first_box + box, first_box + other)
                if sigma > 0:
                    lowered *= np.exp(np.float32(-0.5) / sigma * overlap * overlap)
                    removed = not lowered > least_score
                else:
                    removed = not overlap <= most_overlap
                if removed:
                    break
            if removed:
                continue
            if lowered == score[box]:
                selected[first_result + taken], selected_scores[first_result + taken] = box, lowered
                taken += 1
            else:
                score[box], compared[box] = lowered, taken
                _rise(heap, waiting, box, score, by_index)
                waiting += 1
