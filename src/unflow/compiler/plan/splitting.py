"""Gives each thread its own rows of a large batch, which it takes a block at a time.

Otherwise threads share each operation, meet after it, and read one another's results. The blocks keep a
region's working memory from growing with the batch.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unflow.compiler.backends import costs
from unflow.compiler.backends.costs import usual_size
from unflow.compiler.backends.interface import Region
from unflow.compiler.plan.rows import Axes, row_axes
from unflow.dtypes import Array
from unflow.errors import Error
from unflow.ir.values import Staged

WORK_A_PART = 8_000_000
"""The least work for one thread's rows. It takes several times as long as waking the thread."""
_ROWS_A_PART = 4
_BYTES_A_BLOCK, _USES_OF_A_WEIGHT = 1 << 20, 48
"""Rows are run in blocks that hold about so many bytes at a time, which stay in a core's own cache. A block
uses the average weight at least so often, which repays reading it.
"""
WORK_A_JOINED_ELEMENT = 128
"""The work that takes as long as joining one element of the threads' results."""
_MOST_WEIGHTS = 4 * costs.FEW_WEIGHTS
"""Where each thread has its own rows, each reads all the weights."""


class Split(NamedTuple):
    inputs: Axes
    outputs: Axes
    position: int
    """Of the input whose size tells the work."""
    size_a_part: int
    size_a_block: int
    rows_a_block: int

    @property
    def least_size(self) -> int:
        return 2 * self.size_a_part


def split_of(region: Region, threads: int) -> Split | None:
    # In a loop, each step would cut up the whole sequence.
    suits = region.is_heavy and not any(x.block.parent for x in region.outputs)
    suits &= not any(backend.is_device for backend in region.backends)
    axes = row_axes(region) if suits and region.weight_count <= _MOST_WEIGHTS else None
    if axes is None:
        return None
    work = costs.usual_work(region.applies)
    if work < WORK_A_JOINED_ELEMENT * sum(usual_size(x.shape) for x in region.outputs):
        return None
    batched = (position for position, axis in enumerate(axes[0]) if axis is not None)
    position = max(batched, key=lambda at: usual_size(region.inputs[at].shape))
    row = usual_size(region.inputs[position].shape)
    part = max(WORK_A_PART * row // max(work, 1), 1)
    block = max(_BYTES_A_BLOCK * row // max(_peak_bytes(region), 1), part)
    rows = max(-(-_USES_OF_A_WEIGHT * region.weight_count // max(work, 1)), 1)
    return Split(*axes, position, part if threads > 1 else block, block, rows)


def _peak_bytes(region: Region) -> int:
    """About the most that it holds at once for one row. A cheap step with one user is taken to be fused."""
    left = collections.Counter(x for apply in region.applies for x in set(apply.inputs()))
    held: dict[Staged, int] = {}
    peak = total = 0
    for apply in region.applies:
        for x in apply.outputs:
            if (apply.primitive.heavy or left[x] > 1) and not apply.primitive.gives_view:
                held[x] = usual_size(x.shape) * x.dtype.itemsize
                total += held[x]
        peak = max(peak, total)
        for x in set(apply.inputs()):
            left[x] -= 1
            total -= 0 if left[x] else held.get(x, 0)
    return max(peak, *(usual_size(x.shape) * x.dtype.itemsize for x in left))


def run_in_parts(split: Split, threads: int, run: Callable[..., Sequence[Array]], *arguments: Array) -> Any:
    """The joined results, NotImplemented for too few rows, or None if a part fails."""
    rows = arguments[split.position].shape[split.inputs[split.position] or 0]
    size = arguments[split.position].size
    count = min(threads, rows // _ROWS_A_PART, size // split.size_a_part)
    if count < (max(2, threads / 2) if threads > 1 else 1):  # A back end's own threads would use more cores.
        return NotImplemented
    if any(x.shape[axis] != rows for x, axis in zip(arguments, split.inputs) if axis is not None):
        return NotImplemented

    blocks = max(min(size // split.size_a_block, rows // split.rows_a_block) // count, 1)
    if blocks == count == 1:
        return NotImplemented

    def run_block(start: int, stop: int) -> Sequence[Array]:
        cuts = (... if axis is None else (*[slice(None)] * axis, slice(start, stop)) for axis in split.inputs)
        return run(*(np.asarray(x[cut], order="C") for x, cut in zip(arguments, cuts)))

    def run_part(start: int, stop: int) -> list[Sequence[Array]]:
        return [run_block(*bounds) for bounds in _divided(start, stop, blocks)]

    own, *others = _divided(0, rows, count)
    futures = []
    try:
        futures += [_pool(os.getpid(), threads - 1).submit(run_part, *bounds) for bounds in others]
        parts = run_part(*own)
        # Where other calls keep the pool busy, this one does not wait for it.
        for each, bounds in zip(futures, others):
            parts += run_part(*bounds) if each.cancel() else each.result()
        return [np.concatenate(pieces, axis) for pieces, axis in zip(zip(*parts), split.outputs)]
    except Error:
        return None
    except RuntimeError:  # No thread can be started, as when the process ends.
        return NotImplemented
    finally:
        for each in futures:
            each.cancel() or each.exception()


def _divided(start: int, stop: int, count: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(start + (stop - start) * at // count for at in range(count + 1))


@functools.cache
def _pool(process: int, size: int) -> Any:
    """A forked process has none of its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(size, "unflow rows")
