"""Runs the requests that are waiting for a model as one call, which is the default. None waits for another.

Requests are joined only where the compiler proves that their rows cannot affect one another. That takes a
further plan, which is compiled in the background once requests have often had to wait. Until then, and
whenever a joined call fails, each request runs alone. `batching` is the alternative that flags configure.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

import numpy as np

from unflow import deadlines
from unflow._process import background
from unflow.dtypes import Array, Tensors
from unflow.serving import metrics
from unflow.serving.calls import Call
from unflow.serving.logs import log
from unflow.serving.servable import Servable
from unflow.wire.packed import PackedInputs
from unflow.wire.scanned_requests import ScannedRequest

T = TypeVar("T")

MOST_ROWS = 1024
MOST_SECONDS = 0.005
"""Joined calls are kept about this short, since the first request of one waits for the last."""
_WAITS_BEFORE_COMPILING = 32
_MOST_FORMS, _LONGEST_PAUSE = 16, 256
_ATTEMPTS, _COMPILING_SECONDS = 3, 120


class Inference(Generic[T]):
    """A request as a job for a `Lane`. Calling it runs the request alone."""

    __slots__ = ("_decode", "api", "call", "joiner", "rows", "servable")

    def __init__(
        self, servable: Servable, api: str, decode: Callable[[], Call[T]], joiner: "Joiner | None"
    ) -> None:
        self.servable, self.api, self._decode = servable, api, decode
        self.joiner = joiner
        """None once the request has had its chance to be joined."""
        self.call: Call[T] | None = None
        self.rows = 0

    def decoded(self) -> Call[T]:
        if self.call is None:
            self.call = self._decode()
        return self.call

    def __call__(self) -> T:
        return self.decoded().run(self.servable, self.api)


class Joiner:
    """Joins one version's requests. It holds no reference to the version, which may thus be unloaded.

    A *form* is a signature with a choice of inputs and outputs. Each has its own plan.
    """

    def __init__(self) -> None:
        self.most_requests = 2
        """How many to join next time. It doubles while full calls are quick, and halves after a slow one."""
        self._pause = self._next_pause = 0
        """How many requests are to run alone. It doubles while joined calls fail, as those are wasted."""
        self._waits: Counter[Hashable] = Counter()
        self._ready: set[Hashable] = set()

    def kind(self, job: Inference[Any]) -> Hashable | None:
        """Decode a request. Returns what those that it can join have in common, or None if it runs alone."""
        call = job.decoded()
        if self._pause > 0:
            self._pause -= 1
            return None
        inputs: Any = call.inputs
        shapes: Hashable
        if type(inputs) is ScannedRequest:
            job.rows, shapes = inputs.layout.rows, inputs.layout.row_shapes
        elif type(inputs) in (dict, PackedInputs) and all(
            type(x) is np.ndarray and x.ndim for x in inputs.values()
        ):
            sizes = set(map(len, inputs.values()))
            job.rows = sizes.pop() if len(sizes) == 1 else 0
            shapes = frozenset([(name, x.dtype, x.shape[1:]) for name, x in inputs.items()])
        else:
            return None
        if not 0 < job.rows <= MOST_ROWS // 2:
            return None
        if (form := _form(call)) in self._ready:
            return job.api, form, shapes
        if form in self._waits or len(self._waits) < _MOST_FORMS:
            self._waits[form] += 1
            if self._waits[form] == _WAITS_BEFORE_COMPILING:
                background.Job().start(functools.partial(self._prepare, job.servable, call))
        return None

    def _prepare(self, servable: Servable, call: Call[Any]) -> None:
        """Compile for a request's form, and try the plan on that request joined with itself."""
        from unflow.compiler.rows import RowsInterfere

        plans = [variant.plan for variant in servable.model.loaded.variants() if variant.plan]
        if any(plan.copies_many_weights for plan in plans):
            return
        for _ in range(_ATTEMPTS):
            try:
                with deadlines.deadline(_COMPILING_SECONDS):
                    _predict(servable, [call, call])
            except RowsInterfere as error:
                if error.groups is None:
                    log.info("%s: requests for %r run alone: %s", servable.source, call.signature, error)
                    return
                if type(call.inputs) is dict:  # The proof may need the types that one row alone shows.
                    row = {name: x[:1] for name, x in call.inputs.items()}
                    with contextlib.suppress(Exception), deadlines.deadline(_COMPILING_SECONDS):
                        servable.joined.predict(row, call.signature, call.outputs)
            except Exception:  # This request is bad. A later one will start another attempt.
                self._waits[_form(call)] = 0
                return
            else:
                break
        self._ready.add(_form(call))

    def run(self, jobs: Sequence[Inference[Any]]) -> list[Tensors] | None:
        """The outputs for each of several requests of one kind, or None if they must run alone."""
        from unflow.compiler.rows import RowsInterfere

        servable, calls = jobs[0].servable, [job.decoded() for job in jobs]
        started, rows = monotonic(), sum([job.rows for job in jobs])
        try:
            outputs = _predict(servable, calls)
        except Exception as error:
            if isinstance(error, RowsInterfere) and error.groups is None:
                self._ready.discard(_form(calls[0]))
            self.most_requests = max(2, len(jobs) // 2)
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 2, _LONGEST_PAUSE)
            return None
        seconds, self._next_pause = monotonic() - started, 0
        if seconds > MOST_SECONDS:
            self.most_requests = max(2, len(jobs) // 2)
        elif seconds < MOST_SECONDS / 2:
            self.most_requests = max(self.most_requests, 2 * len(jobs))
        if any(x.shape[:1] != (rows,) for x in outputs.values()):
            return None
        metrics.runtime_latency.add((servable.name, jobs[0].api, "TF1"), seconds * 1e6)
        metrics.input_batch_size.add((), rows)
        metrics.processed_batch_size.add((), rows)
        parts, end = [], 0
        for job in jobs:
            start, end = end, end + job.rows
            parts.append({name: x[start:end] for name, x in outputs.items()})
        return parts


def _form(call: Call[Any]) -> Hashable:
    inputs: Mapping[str, Array] = call.inputs
    return call.signature, call.outputs, frozenset(inputs) if type(inputs) is dict else type(inputs)


def _predict(servable: Servable, calls: Sequence[Call[Any]]) -> Tensors:
    first = calls[0]
    parts: list[Any] = [call.inputs for call in calls]
    if servable.packed and type(parts[0]) is ScannedRequest:
        return servable.packed.predict_joined(parts)
    if servable.packed and type(parts[0]) is PackedInputs:
        return servable.packed.predict_together(parts)
    joined = {name: np.concatenate([part[name] for part in parts]) for name in first.inputs}
    return servable.joined.predict(joined, first.signature, first.outputs)
