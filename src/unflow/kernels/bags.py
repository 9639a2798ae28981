"""Embedding bags: for each row of a batch, the sum of some rows of a table. Many columns go in one call."""

from __future__ import annotations

from numpy import float32, int64, sqrt, uint64

from unflow.kernels.intrinsics import (
    LANES,
    add_bfloat16_lanes,
    add_int8_lanes,
    add_lanes,
    bfloat16_at,
    float_at,
    int8_at,
    prefetch,
)
from unflow.kernels.jit import Float32s, Int64s, Int64s2, OutFloat32s, OutInt64s, kernel

SUM, MEAN, SQRTN = 0, 1, 2
FLOAT32, INT8, BFLOAT16 = 0, 1, 2
"""How a table's rows are stored: see `prims.narrow_rows`."""
BAD_ID, BAD_ROW, BAD_LENGTH = 1, 2, 3
ONE_HOT = 0
"""The address of a table that is the identity matrix."""
AHEAD = 24
"""How many ids ahead a row is asked for. A large table's rows are rarely in the cache."""
_SKIPPED = -1

# The columns of a plan, which has a row for each feature column.
RANK, WEIGHTED, STRICT, COMBINER, FIRST_SHARD, SHARDS, INTERLEAVED, HEIGHT, WIDTH, START, OFFSET, STRIDE = (
    range(12)
)
FORMAT, ROW_BYTES = 12, 13


@kernel
def fill_bags(
    count: int,
    ids: Int64s,
    lengths: Int64s,
    rows: Int64s,
    weights: Float32s,
    plan: Int64s2,
    addresses: Int64s,
    sources: OutInt64s,
    out: OutFloat32s,
) -> tuple[int, int, int]:
    """Add each column's bags to `out`, whose last `count` elements are for counting. See `prims.bags`.

    `sources` has room for the ids and AHEAD more. Returns a fault, its column and the value, or zeros.
    """
    first = 0
    for column in range(len(plan)):
        first_shard, shards, interleaved = (
            plan[column, FIRST_SHARD],
            plan[column, SHARDS],
            plan[column, INTERLEAVED],
        )
        height, address, strict = plan[column, HEIGHT], addresses[first_shard], plan[column, STRICT]
        size = 1 if address == ONE_HOT else plan[column, ROW_BYTES]
        short, extra = height // shards, height % shards
        if uint64(lengths[column]) > uint64(len(ids) - first):
            return BAD_LENGTH, column, lengths[column]
        for at in range(first, first + lengths[column]):
            key = ids[uint64(at)]
            if uint64(key) >= uint64(height):
                if key >= 0 or strict:
                    return BAD_ID, column, key
                sources[uint64(at)] = _SKIPPED
                continue
            if shards > 1:
                if interleaved:
                    shard = int64(uint64(key) % uint64(shards))
                    key = int64(uint64(key) // uint64(shards))
                else:  # The first `extra` shards have one row more.
                    early = key < extra * (short + 1)
                    shard = int64(uint64(key if early else key - extra) // uint64(short + early))
                    key -= shard * short + min(shard, extra)
                address = addresses[uint64(first_shard + shard)]
            sources[uint64(at)] = address + key * size
        first += lengths[column]

    first = first_row = first_weight = 0
    tallies = len(out) - count
    for column in range(len(plan)):
        rank, weighted, combiner = plan[column, RANK], plan[column, WEIGHTED], plan[column, COMBINER]
        start, stride = plan[column, START] * count + plan[column, OFFSET], plan[column, STRIDE]
        length, width = lengths[column], plan[column, WIDTH]
        if first_row + length * rank > len(rows) or first_weight + length * weighted > len(weights):
            return BAD_LENGTH, column, length
        one_hot = addresses[plan[column, FIRST_SHARD]] == ONE_HOT
        form, size = plan[column, FORMAT], plan[column, ROW_BYTES]
        per_row = length // count if count else 0
        row = taken = 0
        whole = width - width % LANES
        for at in range(length):
            coming = sources[uint64(first + at + AHEAD)]
            prefetch(coming)
            prefetch(coming + size - 1)
            if rank:
                row = rows[uint64(first_row + at * rank)]
            elif taken == per_row:
                row, taken = row + 1, 0
            taken += 1
            source = sources[uint64(first + at)]
            if source == _SKIPPED:
                continue
            if uint64(row) >= uint64(count):
                return BAD_ROW, column, row
            weight = weights[uint64(first_weight + at)] if weighted else float32(1)
            target = start + row * stride
            if one_hot:
                out[uint64(target + source)] += weight
            elif form == FLOAT32:
                place = 0
                while place < whole:
                    add_lanes(out, target + place, source, place, weight)
                    place += LANES
                while place < width:
                    out[uint64(target + place)] += float_at(source, place) * weight
                    place += 1
            elif form == INT8:
                place, weight = 0, weight * bfloat16_at(source + width, 0)
                while place < whole:
                    add_int8_lanes(out, target + place, source, place, weight)
                    place += LANES
                while place < width:
                    out[uint64(target + place)] += int8_at(source, place) * weight
                    place += 1
            else:
                place = 0
                while place < whole:
                    add_bfloat16_lanes(out, target + place, source, place, weight)
                    place += LANES
                while place < width:
                    out[uint64(target + place)] += bfloat16_at(source, place) * weight
                    place += 1
            if combiner != SUM:
                out[uint64(tallies + row)] += 1
        if combiner != SUM:
            for row in range(count):
                tally, out[tallies + row] = out[tallies + row], 0
                if tally > 1:
                    divisor = tally if combiner == MEAN else sqrt(tally)
                    for place in range(width):
                        out[uint64(start + row * stride + place)] /= divisor
        first += length
        first_row += length * rank
        first_weight += length if weighted else 0
    return 0, 0, 0
