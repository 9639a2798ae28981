"""Embedding bags: for each row of a batch, the sum of some rows of a table. Many columns go in one call."""

from __future__ import annotations

from numpy import float32, int64, sqrt, uint64

from unflow.kernels.intrinsics import LANES, add_lanes, float_at, prefetch
from unflow.kernels.jit import Float32s, Int64s, Int64s2, OutFloat32s, kernel

SUM, MEAN, SQRTN = 0, 1, 2
BAD_ID, BAD_ROW = 1, 2
ONE_HOT = 0
"""The address of a table that is the identity matrix."""
AHEAD = 16
"""How many ids ahead a row is asked for. A large table's rows are rarely in the cache."""


@kernel
def fill_bags(
    count: int,
    ids: Int64s,
    lengths: Int64s,
    rows: Int64s,
    weights: Float32s,
    columns: Int64s2,
    addresses: Int64s,
    out: OutFloat32s,
) -> tuple[int, int, int]:
    """Add each column's bags to `out`, whose last `count` elements are for counting. See `prims.bags`.

    Returns a fault, its column and the offending value, or zeros.
    """
    first_id = first_row = first_weight = 0
    tallies = len(out) - count
    for column in range(len(columns)):
        row_stride, weighted, strict, combiner = (
            columns[column, 0],
            columns[column, 1],
            columns[column, 2],
            columns[column, 3],
        )
        first_shard, shards, interleaved = columns[column, 4], columns[column, 5], columns[column, 6]
        height, width = columns[column, 7], columns[column, 8]
        start, out_stride = columns[column, 9] * count + columns[column, 10], columns[column, 11]
        length, address = lengths[column], addresses[first_shard]
        short, extra = height // shards, height % shards
        per_row = length // count if count else 0
        row = taken = 0
        whole = width - width % LANES
        last_ahead = length - AHEAD if shards == 1 and address != ONE_HOT else 0
        for at in range(length):
            if at < last_ahead:
                coming = address + ids[uint64(first_id + at + AHEAD)] * width * 4
                prefetch(coming)
                prefetch(coming + width * 4 - 1)
            if row_stride:
                row = rows[uint64(first_row + at * row_stride)]
            elif taken == per_row:
                row, taken = row + 1, 0
            taken += 1
            key = ids[uint64(first_id + at)]
            if uint64(key) >= uint64(height):
                if key < 0 and not strict:
                    continue
                return BAD_ID, column, key
            if uint64(row) >= uint64(count):
                return BAD_ROW, column, row
            if shards > 1:
                if interleaved:
                    shard = int64(uint64(key) % uint64(shards))
                    key = int64(uint64(key) // uint64(shards))
                else:  # The first `extra` shards have one row more.
                    early = key < extra * (short + 1)
                    shard = int64(uint64(key if early else key - extra) // uint64(short + early))
                    key -= shard * short + min(shard, extra)
                address = addresses[uint64(first_shard + shard)]
            weight = weights[uint64(first_weight + at)] if weighted else float32(1)
            target = start + row * out_stride
            if address == ONE_HOT:
                out[uint64(target + key)] += weight
            else:
                place = 0
                while place < whole:
                    add_lanes(out, target + place, address, key * width + place, weight)
                    place += LANES
                while place < width:
                    out[uint64(target + place)] += float_at(address, key * width + place) * weight
                    place += 1
            if combiner != SUM:
                out[uint64(tallies + row)] += 1
        if combiner != SUM:
            for row in range(count):
                tally, out[tallies + row] = out[tallies + row], 0
                if tally > 1:
                    divisor = tally if combiner == MEAN else sqrt(tally)
                    for place in range(width):
                        out[uint64(start + row * out_stride + place)] /= divisor
        first_id += length
        first_row += length * row_stride
        first_weight += length if weighted else 0
    return 0, 0, 0
