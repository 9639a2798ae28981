"""Matches a regular expression against packed UTF-8 strings, by backtracking that never repeats a step.

A character is seen only as a mask of the pattern's classes that hold it. A program is a row of
(kind, mask, next, other) for each instruction, and starts at its last. A kernel gives up on a text that
is too long or is not UTF-8, or that has a character past its alphabet.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64

from unflow.kernels.jit import (
    Bytes,
    Int64s,
    Int64s2,
    OutBools,
    OutBytes,
    OutInt64s,
    OutInt64s2,
    allocating_kernel,
    subroutine,
)
from unflow.kernels.strings.spans import length_of, span, start_of

STEP, FORK, BEHIND, AHEAD, BOUNDARY, SAVE, MATCH = range(7)
"""A fork's mask is its own bit, and it prefers `next`. A save keeps the position in the slot `other`."""
ANYTHING, EDGE = 1, 2
"""Every mask of a character has the first bit. The two ends of a text have both."""
ASCII = 128
GAVE_UP = -1
SLOTS = 20
_LONGEST_TEXT = 2**20


@subroutine
def _classify(data: Any, text: Any, edges: Any, classes: Any, masks: Any, offsets: Any, tried: Any) -> Any:
    """Find the class mask and the offset of each character of a text, and mark no fork as tried.

    The characters go from position 1 on, between two ends. Returns the position of the second end.
    """
    if length_of(text) + 2 > len(masks):
        return GAVE_UP
    at, count = start_of(text), 1
    end = at + length_of(text)
    masks[0] = ANYTHING | EDGE
    while at < end:
        point: Any = np.int64(data[uint64(at)])
        entry = point
        offsets[uint64(count)] = at
        at += 1
        if point >= ASCII:
            more = 1 if point < 0xE0 else 2 if point < 0xF0 else 3
            if not 0xC2 <= point <= 0xF4 or at + more > end:
                return GAVE_UP
            point &= 0x3F >> more
            for _ in range(more):
                if data[at] & 0xC0 != 0x80:
                    return GAVE_UP
                point, at = point << 6 | data[at] & 0x3F, at + 1
            if point >= edges[-1] or (more > 1 and point < 2 << 5 * more):
                return GAVE_UP
            entry, width = ASCII, len(edges) - ASCII
            while width > 1:
                half = width >> 1
                entry, width = entry + half * (edges[uint64(entry + half)] <= point), width - half
        masks[uint64(count)] = classes[uint64(entry)]
        count += 1
    masks[count], offsets[count] = ANYTHING | EDGE, end
    _clear(tried, count + 1)
    return count


@subroutine
def _match_from(start: Any, program: Any, firsts: Any, masks: Any, tried: Any, stack: Any, slots: Any) -> Any:
    """Where the preferred match ends, or 0. `tried` has the bits of the forks that were met at each place."""
    line, at, depth = uint64(len(program) - 1), uint64(start), 0
    while True:
        kind, mask, after = program[line, 0], program[line, 1], uint64(program[line, 2])
        if kind == STEP:
            passes = masks[at] & mask != 0
            at += uint64(1)
        elif kind == FORK:
            other = uint64(program[line, 3])
            repeats = program[after, 0] == STEP and program[after, 2] == line
            while True:
                passes = tried[at] & mask == 0
                if not passes:
                    break
                tried[at] |= mask
                if not masks[at] & firsts[after]:
                    after = other
                    break
                if masks[at] & firsts[other]:
                    if depth == len(stack):
                        return GAVE_UP
                    stack[depth, 0], stack[depth, 1], depth = other, at, depth + 1
                if not repeats:
                    break
                at += uint64(1)
        elif kind == SAVE:
            if depth == len(stack):
                return GAVE_UP
            slot = program[line, 3]
            stack[depth, 0], stack[depth, 1], depth = ~slot, slots[slot], depth + 1
            slots[slot], passes = at, True
        elif kind == MATCH:
            return np.int64(at)
        else:
            behind, ahead = masks[at - uint64(1)], masks[at]
            passes = (behind if kind == BEHIND else ahead if kind == AHEAD else behind ^ ahead) & mask != 0
        line = after
        while not passes:
            if not depth:
                return 0
            depth -= 1
            passes = stack[depth, 0] >= 0
            if passes:
                line, at = uint64(stack[depth, 0]), uint64(stack[depth, 1])
            else:
                slots[~stack[depth, 0]] = stack[depth, 1]


@subroutine
def _scratch(spans: Any) -> Any:
    """Arrays with room for the longest text. If that is too long they have none, so the first text fails."""
    longest = 0
    for text in spans:
        longest = max(longest, length_of(text))
    room = 0 if longest > _LONGEST_TEXT else longest + 2
    masks, offsets, tried = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, np.int64)
    return masks, offsets, tried, np.empty((4 * room + 256, 2), np.int32), np.empty(SLOTS, np.int64)


@subroutine
def _clear(numbers: Any, count: Any) -> None:
    for at in range(count):
        numbers[at] = 0


@subroutine
def _copy(out: Any, used: Any, source: Any, start: Any, stop: Any) -> Any:
    if used + stop - start <= len(out):
        for offset in range(stop - start):
            out[uint64(used + offset)] = source[uint64(start + offset)]
    return used + stop - start


@allocating_kernel
def match_at_start(
    data: Bytes,
    spans: Int64s,
    program: Int64s2,
    firsts: Int64s,
    edges: Int64s,
    classes: Int64s,
    out: OutBools,
) -> int:
    """Whether the program matches at the start of each string.

    `firsts` has, for each instruction, a mask that the next character must share a bit with.

    The characters from `edges[i]` up to the next edge have the mask `classes[i]`. Each of ASCII has its own.
    """
    masks, offsets, tried, stack, slots = _scratch(spans)
    for row in range(len(spans)):
        end = _classify(data, spans[row], edges, classes, masks, offsets, tried)
        if end == GAVE_UP:
            return GAVE_UP
        found = _match_from(1, program, firsts, masks, tried, stack, slots)
        if found == GAVE_UP:
            return GAVE_UP
        out[row] = found > 0
    return 0


@allocating_kernel
def replace(
    data: Bytes,
    spans: Int64s,
    program: Int64s2,
    firsts: Int64s,
    edges: Int64s,
    classes: Int64s,
    template: Int64s,
    everywhere: bool,
    out: OutBytes,
    out_spans: OutInt64s,
) -> int:
    """Replace the program's matches in each string.

    `template` holds bytes, and `~n` for group n. Writes what fits, and returns the room that it needs.
    """
    masks, offsets, tried, stack, slots = _scratch(spans)
    used, first = 0, firsts[-1]
    for row in range(len(spans)):
        end = _classify(data, spans[row], edges, classes, masks, offsets, tried)
        if end == GAVE_UP:
            return GAVE_UP
        _clear(slots, SLOTS)
        row_start, copied, at, last_end = used, 1, 1, 0
        while at <= end:
            while not masks[uint64(at)] & (first | EDGE):
                at += 1
            found = _match_from(at, program, firsts, masks, tried, stack, slots)
            if found == GAVE_UP:
                return GAVE_UP
            if found and found != last_end:  # No empty match follows another match.
                used = _copy(out, used, data, offsets[copied], offsets[at])
                slots[0], slots[1] = at, found
                for item in template:
                    if item >= 0:
                        if used < len(out):
                            out[used] = item
                        used += 1
                    elif slots[2 * ~item]:
                        used = _copy(
                            out, used, data, offsets[slots[2 * ~item]], offsets[slots[2 * ~item + 1]]
                        )
                # Forks past the match have failed, and would again. Those at its end may have led to it.
                copied = last_end = found
                tried[found] = 0
                if not everywhere:
                    break
            if found:
                _clear(slots, SLOTS)
            at = max(found, at + 1)
        used = _copy(out, used, data, offsets[copied], offsets[end])
        out_spans[row] = span(row_start, used - row_start)
    return used


@allocating_kernel
def find_groups(
    data: Bytes,
    spans: Int64s,
    program: Int64s2,
    firsts: Int64s,
    edges: Int64s,
    classes: Int64s,
    found: OutInt64s2,
) -> int:
    """For each match: its string, where group 1 starts and stops, and where the match stops.

    Each search sees only the text after the last match. There is room for one a byte. It also gives up where
    the group took no part, or where a match takes nothing and so would be found for ever.
    """
    masks, offsets, tried, stack, slots = _scratch(spans)
    count, first = 0, firsts[-1]
    for row in range(len(spans)):
        end = _classify(data, spans[row], edges, classes, masks, offsets, tried)
        if end == GAVE_UP:
            return GAVE_UP
        at = rest = 1
        while at <= end:
            while not masks[uint64(at)] & (first | EDGE):
                at += 1
            slots[2] = 0
            stop = _match_from(at, program, firsts, masks, tried, stack, slots)
            if stop == GAVE_UP or (stop and (stop == rest or not slots[2])):
                return GAVE_UP
            at += 1
            if stop:
                found[count, 0], found[count, 1] = row, offsets[slots[2]]
                found[count, 2], found[count, 3] = offsets[slots[3]], offsets[stop]
                count, at, rest = count + 1, stop, stop
                masks[stop - 1], tried[stop] = ANYTHING | EDGE, 0
    return count
