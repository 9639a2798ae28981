"""Decides which versions each worker loads, and by default how many workers there are.

Every other version is run by the supervisor alone, on all cores. Workers help only against the GIL, and a
model with much work in a call does not hold the GIL meanwhile.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from unflow._process import memory
from unflow._process.cpus import available_cpus
from unflow.serving.servable import Servable
from unflow.serving.settings import MIB, Settings

if TYPE_CHECKING:
    from unflow.ir.values import Apply

_MAX_COPIED_BYTES = 16 * MIB
_MOST_WORK = 2**25
"""The multiplications for one row, which take about half a millisecond on one core."""
_WORKER_BYTES = 100 * MIB
"""A worker with its libraries, before it loads a model."""


@dataclass(frozen=True)
class Need:
    """The bytes of memory that a version takes when the workers run it."""

    in_each: int = 0
    once: int = 0

    def __add__(self, other: "Need") -> "Need":
        return Need(self.in_each + other.in_each, self.once + other.once)


def most_workers(settings: Settings) -> int:
    """By default. Other systems do not spread gRPC's connections, and a plugin may keep state of its own."""
    if sys.platform != "linux" or settings.plugins or settings.model_plugins:
        return 1
    return max(1, available_cpus() // (settings.op_threads or 1))


def belongs_to_supervisor(servable: Servable) -> bool:
    """Whether a compiled model has state, or dense weights too large for a packed copy in each worker."""
    model = servable.model
    if servable.may_have_state:
        return True
    return (model.dense_bytes if model.signatures else model.path.stat().st_size) > _MAX_COPIED_BYTES


def gains_by_threads(servable: Servable) -> bool:
    """Whether one row is so much work that a lone request would be slower on a worker's one core."""
    from unflow.compiler.backends import costs

    plans = [variant.plan for variant in servable.model.loaded.variants() if variant.plan]
    return any(costs.usual_work(filter(_is_known, plan.block.walk())) > _MOST_WORK for plan in plans)


def _is_known(apply: "Apply") -> bool:
    from unflow.ir.values import is_typed

    return all(map(is_typed, (*apply.operands, *apply.outputs)))


def need_of(path: str, growth: int) -> Need:
    """The need of a version whose load made this process grow by so many bytes. Its checkpoint is shared."""
    weights = sum(file.stat().st_size for file in Path(path, "variables").glob("*.data-*"))
    try:
        is_in_memory = memory.is_in_memory(tempfile.gettempdir())
    except OSError:  # There is no temporary folder, which the first use of it will say.
        is_in_memory = False
    return Need(max(0, growth - weights), weights * (2 if is_in_memory else 1))


def affordable_workers(need: Need) -> int:
    """How many fit in half of the memory that their files leave. The rest is for requests and models."""
    return max(0, memory.total_memory() - need.once) // 2 // (_WORKER_BYTES + need.in_each)


def loads_at_once(need: Need) -> int:
    """A worker that loads a version holds its largest weight for a moment, before it maps that."""
    return max(1, memory.total_memory() // 8 // (1 + need.once + need.in_each))
