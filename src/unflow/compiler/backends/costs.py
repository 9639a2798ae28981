"""The cost model, which estimates how long a region takes on each back end, and the limits on compiling.

Work is counted in multiplications, which `Primitive.flops` states. The figures were measured on x86-64. Only
their ratios decide anything, and near a break-even point either choice is about as good.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from unflow.dtypes import Array
from unflow.ir.sizes import Dim, Size
from unflow.ir.values import Apply

_USUAL_LENGTH = 32
"""The guess for a size that only a run knows, other than the batch."""
_ANY_WORK = 2**62


class Cost(NamedTuple):
    """The time that a back end takes for a region, which is linear in its steps and its work."""

    call: float
    step: float
    """The seconds for one call, and for each of its steps, however small their tensors are."""
    rate: float
    """The multiplications that one thread does in a second."""
    thread_gain: float = 0
    """What each further thread adds, as a share of that."""

    def seconds(self, steps: int, work: float = 0, threads: int = 1) -> float:
        meeting = _MEETING_SECONDS if threads > 1 and self.thread_gain else 0
        return self.call + meeting + self.step * steps + work * self.pace(threads)

    def pace(self, threads: int) -> float:
        """The seconds for one multiplication."""
        return 1 / (self.rate * (1 + self.thread_gain * (threads - 1)))


_MEETING_SECONDS = 3e-6
"""What it takes to hand work to other threads, and to wait for them."""
NUMPY = Cost(call=0, step=1.4e-6, rate=50e9)
ONNX_RUNTIME = Cost(call=7e-6, step=0.5e-6, rate=64e9, thread_gain=0.3)
MACHINE_CODE = Cost(call=0.3e-6, step=0.01e-6, rate=60e9)
TILED_CODE = Cost(call=2e-6, step=0.03e-6, rate=75e9, thread_gain=0.6)
USUAL_THREADS = 2
"""Operations are placed as if for so many threads, so that a program's regions are the same for any."""


def break_even(light: Cost, heavy: Cost, steps: int, threads: int = USUAL_THREADS) -> int:
    """The work beyond which the back end with the dearer calls is the quicker."""
    lead = heavy.seconds(steps, 0, threads) - light.seconds(steps, 0, threads)
    gain = light.pace(threads) - heavy.pace(threads)
    return int(lead / gain) if gain > 0 else _ANY_WORK


def usual_size(sizes: Sequence[Dim]) -> int:
    """The product of the sizes, for a batch of one."""
    # Of a sum of lengths, as in joined columns, only the longest product counts.
    unknown = {symbol for size in sizes if isinstance(size, Size) for symbol in max(size.terms, key=len)}
    return math.prod([size for size in sizes if type(size) is int] + [_USUAL_LENGTH] * (len(unknown) - 1))


def usual_work(applies: Iterable[Apply]) -> int:
    """The work of some operations for a batch of one."""
    return sum(
        usual_size((*x.shape, *apply.primitive.flops(*apply.operands, **apply.params)))
        for apply in applies
        for x in apply.outputs
    )


def work_of(apply: Apply, operands: Sequence[Array], result: Array) -> int:
    """The work that one run of an operation has done."""
    return result.size * cast(int, math.prod(apply.primitive.flops(*operands, **apply.params)))


# What compiling costs, and when it is worth that.

SECONDS_WORTH_LLVM = 25e-6
"""Saving this in each call is worth the 70 MB that LLVM takes, in a plan that does not load it anyway."""
ELEMENTS_WORTH_LLVM = 2**18
"""So is one fused loop over this many elements."""
ROUNDS_A_LOOP = 4
"""A step in a loop counts as this many."""
SECONDS_HIDING_SIZES = 0.001
"""In a call that takes this long, arithmetic on the batch size is lost beside the rest."""


def seconds_worth_compiling(steps: int) -> float:
    """How long calls take before another thread compiles better code for them: about half of the cost."""
    return 0.02 + 0.001 * steps


# Limits on compile time, in steps. Each takes a millisecond or two, and more in a long region.

LONGEST_MACHINE_CODE, LONGEST_MACHINE_LOOP, LONGEST_TILED_CODE = 500, 2000, 3000
MOST_MACHINE_CODE, MOST_MACHINE_CODE_WITH_KERNELS = 1000, 4000
"""For a whole plan."""

ELEMENTS_WORTH_THREADS = 2**15
"""A loop with an elementwise result of this size gains by tiled code, though it has no product."""
MOST_WORK_A_ROUND = 2**20
"""With more work in one round of a loop, tiled code gains more than Python's driving of the loop costs."""
FEW_WEIGHTS = 2**20
"""So many fit in a cache, so a back end may read them unpacked, and a further copy of them does no harm."""
