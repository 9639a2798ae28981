"""This process's counters and histograms, and Prometheus's text format.

prometheus_client cannot be used: it would add `_total` to TensorFlow Serving's names.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, TypeAlias

Labels: TypeAlias = tuple[Any, ...]
Snapshot: TypeAlias = dict[tuple[str, Labels], list[float]]
"""By metric and labels: the count in each bucket, if it has buckets, and then the sum."""

_METRICS: dict[str, "Metric"] = {}
_MOST_PATHS = 1000
"""Each version has a path of its own, and a server may see a new one every minute."""


class Metric:
    """A histogram with the given upper bounds, or without any a counter."""

    def __init__(
        self, name: str, labels: Labels = (), bounds: Iterable[float] = (), *, prefix: str = ":tensorflow:"
    ) -> None:
        self.name, self.labels, self.bounds = prefix + name, labels, list(bounds)
        self.series: dict[Labels, list[float]] = {}
        _METRICS[self.name] = self

    def add(self, labels: Labels = (), value: float = 1) -> bool:
        """Count a value, and return whether it began a new series.

        It needs no lock, because the interpreter does not change threads inside a `+=` of numbers.
        """
        cells = self.series.get(labels)
        if cells is None:
            if self.labels[:1] == ("model_path",):
                for old in list(self.series)[: 1 - _MOST_PATHS]:
                    self.series.pop(old, None)
            self.series.setdefault(labels, [0] * (len(self.bounds) + 2 if self.bounds else 1))
            self.add(labels, value)
            return True
        cells[-1] += value
        if self.bounds:
            cells[bisect_left(self.bounds, value)] += 1
        return False


_MICROSECONDS = [10 * 1.8**power for power in range(33)]
_QUEUED_MICROSECONDS = [100 * 1.2**power for power in range(52)]
_ROWS = [2.0**power for power in range(14)]
_EXAMPLES = [2.0**power for power in range(15)]

request_count = Metric("serving:request_count", ("model_name", "status"))
request_latency = Metric("serving:request_latency", ("model_name", "API", "entrypoint"), _MICROSECONDS)
runtime_latency = Metric("serving:runtime_latency", ("model_name", "API", "runtime"), _MICROSECONDS)
warmup_latency = Metric("serving:model_warmup_latency", ("model_path", "status"), _MICROSECONDS)
example_counts = Metric("serving:request_example_counts", ("model",), _EXAMPLES)
queuing_latency = Metric(
    "serving:batching_session:queuing_latency", ("thread_pool_name",), _QUEUED_MICROSECONDS
)
input_batch_size = Metric("serving:batching_session:input_batch_size", (), _ROWS)
processed_batch_size = Metric("serving:batching_session:processed_batch_size", (), _ROWS)
load_attempts = Metric("cc:saved_model:load_attempt_count", ("model_path", "status"))
load_latency = Metric("cc:saved_model:load_latency", ("model_path",))
fallbacks = Metric("fallbacks_total", ("model_name", "source", "reason"), prefix="unflow_")
self_checks = Metric("self_checks_total", ("model_name", "outcome"), prefix="unflow_")
log_records = Metric("log_records_total", ("log", "outcome"), prefix="unflow_")
version_requests = Metric("version_requests_total", ("model_name", "version", "status"), prefix="unflow_")
version_latency = Metric(
    "version_latency_microseconds", ("model_name", "version"), _MICROSECONDS, prefix="unflow_"
)
_BY_VERSION = {metric.name: metric for metric in (version_requests, version_latency)}
_example_total = Metric("serving:request_example_count_total", ("model",))
_graph_runs = Metric("core:graph_runs")
_graph_run_time = Metric("core:graph_run_time_usecs")


def snapshot() -> Snapshot:
    """With the counters that follow from a histogram, which a request thus need not add to."""
    taken = {
        (name, labels): cells.copy()
        for name, metric in _METRICS.items()
        for labels, cells in metric.series.copy().items()
    }
    derived: list[Snapshot] = []
    for (name, labels), cells in taken.items():
        if name == request_latency.name:
            derived.append({(request_count.name, (labels[0], "OK")): [sum(cells[:-1])]})
        elif name == version_latency.name:
            derived.append({(version_requests.name, (*labels, "OK")): [sum(cells[:-1])]})
        elif name == example_counts.name:
            derived.append({(_example_total.name, labels): cells[-1:]})
        elif name == runtime_latency.name:
            derived.append(
                {(_graph_runs.name, ()): [sum(cells[:-1])], (_graph_run_time.name, ()): cells[-1:]}
            )
    return merge([taken, *derived])


def forget_versions(is_kept: Callable[[str, int], bool]) -> None:
    """Drop this process's series of all other versions."""
    for metric in _BY_VERSION.values():
        for labels in [each for each in metric.series if not is_kept(*each[:2])]:
            del metric.series[labels]


def only_versions(taken: Snapshot, is_kept: Callable[[str, int], bool]) -> Snapshot:
    """A snapshot without the series of other versions."""
    return {key: cells for key, cells in taken.items() if key[0] not in _BY_VERSION or is_kept(*key[1][:2])}


def merge(snapshots: Iterable[Snapshot]) -> Snapshot:
    total: Snapshot = {}
    for taken in snapshots:
        for key, cells in taken.items():
            total[key] = [a + b for a, b in zip(total[key], cells)] if key in total else cells
    return total


def render(taken: Snapshot) -> str:
    lines, previous = [], None
    for (name, labels), cells in sorted(taken.items()):
        metric = _METRICS[name]
        if name != previous:
            lines.append(f"# TYPE {name} {'histogram' if metric.bounds else 'counter'}\n")
            previous = name
        lines += _samples(metric, labels, cells)
    return "".join(lines)


_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _samples(metric: Metric, labels: Labels, cells: list[float]) -> Iterator[str]:
    pairs = [f'{key}="{str(value).translate(_ESCAPES)}"' for key, value in zip(metric.labels, labels)]

    def sample(suffix: str, value: float, *more: str) -> str:
        return f"{metric.name}{suffix}{{{','.join([*pairs, *more])}}} {round(value)}\n"

    if not metric.bounds:
        yield sample("", cells[-1])
        return
    for bound, count in zip([*(f"{bound:g}" for bound in metric.bounds), "+Inf"], accumulate(cells)):
        yield sample("_bucket", count, f'le="{bound}"')
    yield sample("_sum", cells[-1])
    yield sample("_count", sum(cells[:-1]))
