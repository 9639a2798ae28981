"""The latencies that `verify` reports: a median for each size of request, on both sides."""

import collections
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unflow._process.terminal import in_seconds, table
from unflow.model.requests.reading import Request
from unflow.tools.requests import Call

_TIMED_CALLS, _TIMED_CALLS_PER_SIZE = 15, 5
_MOST_SIZES = 12
"""With more sizes than this, those within the same power of two share a line."""


@dataclass
class Latency:
    """The median seconds of a call, over the requests of one size or of a range of sizes."""

    signature: str
    rows: tuple[int, int]
    """The fewest and the most."""
    values: tuple[int, int]
    """The fewest and the most, over all of a request's inputs."""
    requests: int
    seconds: float
    reference_seconds: float | None


class _Size(NamedTuple):
    signature: str
    values: int
    rows: int


class Timings:
    """Collects the seconds that each side took, by the size of the request."""

    def __init__(self) -> None:
        self.samples: dict[_Size, tuple[Request, Call]] = {}
        """A request of each of the first sizes, which can be timed again."""
        self._requests = collections.Counter[_Size]()
        self._ours = collections.defaultdict[_Size, list[float]](list)
        self._theirs = collections.defaultdict[_Size, list[float | None]](list)

    def add(self, request: Request, call: Call, ours: float, theirs: float | None) -> None:
        size = _Size(call.signature.name, sum(value.size for value in call.values), _rows(call))
        if len(self.samples) < _MOST_SIZES:
            self.samples.setdefault(size, (request, call))
        self._requests[size] += 1
        self._ours[size].append(ours)
        self._theirs[size].append(theirs)

    def top_up(self, ours: Callable[[Call], float], theirs: Callable[[Request, Call], float | None]) -> None:
        """Call both sides again for each size that has too few timings for a median."""
        if not self.samples or len(self._requests) > _MOST_SIZES:
            return
        wanted = max(_TIMED_CALLS_PER_SIZE, _TIMED_CALLS // len(self.samples))
        rare = [(size, sample) for size, sample in self.samples.items() if self._requests[size] <= wanted]
        # One side after the other, since each one's threads spin for a while after a call.
        for size, (request, call) in rare:
            self._theirs[size] += [theirs(request, call) for _ in range(wanted)]
        for size, (_, call) in rare:
            self._ours[size] += [ours(call) for _ in range(wanted)]

    def overall(self) -> tuple[float | None, float | None]:
        """Our median and the reference's, over all sizes."""
        return _median(self._ours.values()), _median(self._theirs.values())

    def by_size(self) -> list[Latency]:
        groups = collections.defaultdict[object, list[_Size]](list)
        for size in sorted(self._requests):
            is_exact = len(self._requests) <= _MOST_SIZES
            groups[size if is_exact else (size.signature, size.values.bit_length())].append(size)
        return [
            Latency(
                sizes[0].signature,
                (min(size.rows for size in sizes), max(size.rows for size in sizes)),
                (sizes[0].values, sizes[-1].values),
                sum(self._requests[size] for size in sizes),
                _median(self._ours[size] for size in sizes) or 0,
                _median(self._theirs[size] for size in sizes),
            )
            for sizes in groups.values()
        ]


def _rows(call: Call) -> int:
    """The longest first axis among the inputs. An input that all rows share has a shorter one."""
    rows, parts = 1, iter(call.values)
    for spec in call.signature.inputs.values():
        arrays = [next(parts) for _ in spec.components or [spec]]
        if spec.layout == "sparse":  # Its last part is its dense shape.
            rows = max([rows, *arrays[-1].ravel()[:1].tolist()])
        elif spec.components:  # A ragged tensor's outermost row splits follow its values.
            rows = max([rows, *(splits.size - 1 for splits in arrays[1:2])])
        elif arrays[0].ndim:
            rows = max(rows, len(arrays[0]))
    return rows


def _median(series: Iterable[Sequence[float | None]]) -> float | None:
    # The first call of a size may compile, on either side, so it counts only if it is the only one.
    known = [seconds for each in series for seconds in each[1:] or each if seconds is not None]
    return statistics.median(known) if known else None


def format_latencies(latencies: Sequence[Latency]) -> list[str]:
    def span(low: int, high: int) -> str:
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"

    rows = [["signature", "rows", "input values", "requests", "unflow", "reference", "speed-up"]]
    for each in latencies:
        theirs = each.reference_seconds
        rows.append(
            [
                each.signature,
                span(*each.rows),
                span(*each.values),
                f"{each.requests:,}",
                in_seconds(each.seconds),
                in_seconds(theirs) if theirs else "",
                f"{theirs / each.seconds:.2f}x" if theirs and each.seconds else "",
            ]
        )
    if not any(each.reference_seconds for each in latencies):
        rows = [row[:-2] for row in rows]
    has_several = len({each.signature for each in latencies}) > 1
    rows = rows if has_several else [row[1:] for row in rows]
    return ["Median latency:", *table(rows, range(has_several, len(rows[0]))), ""] if latencies else []
