"""Searches along a sequence, in which each step depends on the last."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from unflow.kernels.jit import OutFloat64s, OutInt64s, OutInt64s2, allocating_kernel, kernel, subroutine

Float64s2: TypeAlias = Any
OutFloat64s2: TypeAlias = Any

_NEVER = -np.inf


@subroutine
def _weakest(totals: Any, count: int) -> int:
    weakest = 0
    for slot in range(count):
        if totals[slot] <= totals[weakest]:
            weakest = slot
    return weakest


@allocating_kernel
def beam_search(scores: Float64s2, width: int, paths: OutInt64s2, log_probabilities: OutFloat64s) -> int:
    """CTC's prefix search over log probabilities [time, class], whose last class is the blank.

    Each of the best prefixes goes to the end of a row of `paths`. Gives how many prefixes there are.
    As in TensorFlow, candidates are tried one by one against the weakest prefix in the beam.
    """
    classes = scores.shape[1]
    # The tree of all prefixes that have been in the beam. A slot of -1 says that one has left it.
    parents, labels, slots = [0], [-1], [0]
    children = {-1: 0}
    nodes = np.zeros(width, np.int64)
    totals, blanks, endings = np.zeros(width), np.zeros(width), np.full(width, _NEVER)
    count = 1
    for step in scores:
        old_nodes, old_totals, old_blanks = nodes[:count].copy(), totals[:count].copy(), blanks[:count].copy()
        first_child, next_child = np.full(count, -1), np.full(count, -1)
        for slot in range(count):
            node = nodes[slot]
            if node:
                above = slots[parents[node]]
                if above >= 0:
                    first_child[above], next_child[slot] = slot, first_child[above]
                    repeat = labels[node] == labels[parents[node]]
                    endings[slot] = np.logaddexp(
                        endings[slot], old_blanks[above] if repeat else old_totals[above]
                    )
                endings[slot] += step[labels[node]]
            blanks[slot] = old_totals[slot] + step[-1]
            totals[slot] = np.logaddexp(blanks[slot], endings[slot])
        weakest = _weakest(totals, count)
        for slot in range(old_nodes.size):
            node = old_nodes[slot]
            if not old_totals[slot] > (totals[weakest] if count == width else _NEVER):
                continue
            for label in range(classes - 1):
                total = step[label] + (old_blanks[slot] if label == labels[node] else old_totals[slot])
                if not total > (totals[weakest] if count == width else _NEVER):
                    # A child that has been pushed out by now, and fails again, loses its own turn.
                    other = first_child[slot]
                    while other >= 0:
                        if labels[old_nodes[other]] == label and slots[old_nodes[other]] < 0:
                            old_totals[other] = _NEVER
                        other = next_child[other]
                    continue
                child = children.setdefault(node * classes + label, len(slots))
                if child == len(slots):
                    parents.append(node)
                    labels.append(label)
                    slots.append(-1)
                if slots[child] >= 0:
                    continue
                place = count
                if count == width:
                    place, slots[nodes[weakest]] = weakest, -1
                count = max(count, place + 1)
                slots[child], nodes[place] = place, child
                totals[place], blanks[place], endings[place] = total, _NEVER, total
                weakest = _weakest(totals, count) if count == width else 0
        for slot in range(1, count):  # Insertion sort, the best first.
            while slot and totals[slot] > totals[slot - 1]:
                nodes[slot], nodes[slot - 1] = nodes[slot - 1], nodes[slot]
                for values in (totals, blanks, endings):
                    values[slot], values[slot - 1] = values[slot - 1], values[slot]
                slot -= 1
        for slot in range(count):
            slots[nodes[slot]] = slot
    for slot in range(min(count, len(paths))):
        node, at = nodes[slot], paths.shape[1]
        log_probabilities[slot] = totals[slot]
        while node:
            at -= 1
            paths[slot, at], node = labels[node], parents[node]
    return count


@kernel
def pool_violators(rows: OutFloat64s2, segments: OutInt64s2, sums: OutFloat64s, starts: OutInt64s) -> None:
    """Replace each row by the nearest one that never rises, and number its flat runs. The rest is scratch."""
    for index in range(len(rows)):
        row, count = rows[index], 0
        for at in range(row.size):
            total, start = row[at], at
            while count and sums[count - 1] / (start - starts[count - 1]) < total / (at + 1 - start):
                count -= 1
                total, start = total + sums[count], starts[count]
            sums[count], starts[count] = total, start
            count += 1
        for segment in range(count):
            end = starts[segment + 1] if segment + 1 < count else row.size
            for at in range(starts[segment], end):
                row[at], segments[index, at] = sums[segment] / (end - starts[segment]), segment
