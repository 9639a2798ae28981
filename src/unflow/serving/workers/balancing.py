"""Evens out the workers' HTTP connections.

Whichever worker wakes first takes a new connection, and a client's pool then keeps it for hours. So a busy
worker with more than its share ends a few. The clients connect again, mostly to workers that have time.
"""

from collections.abc import Sequence
from typing import NamedTuple

SECONDS = 1
_BUSY_CORES = 0.4


class Crowd(NamedTuple):
    """A worker's connections that have brought a request lately, and the cores that it used meanwhile."""

    connections: int
    cores: float


def surpluses(crowds: Sequence[Crowd]) -> list[int]:
    """How many connections each worker should end."""
    counts = [crowd.connections for crowd in crowds]
    share = -(-sum(counts) // max(1, len(counts)))
    return [
        count - share if cores > _BUSY_CORES and count > share and count > 1.5 * min(counts) else 0
        for count, cores in crowds
    ]
