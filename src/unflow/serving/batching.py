"""Joins requests along their first axis and runs them as one.

Only requests of the same shape are joined, so no row is padded to fit another, and only where they cannot
affect one another's answers. A batch that fails is run again request by request, and what cannot be joined
runs alone.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from time import monotonic
from typing import Any

import numpy as np

from unflow.dtypes import Tensors
from unflow.errors import Error
from unflow.serving import metrics
from unflow.serving.calls import Call
from unflow.serving.scheduler import Lane, too_late
from unflow.serving.servable import Servable
from unflow.serving.settings import Batching

_MAX_PIECES = 1000


@dataclass(slots=True)
class _Member:
    """A request in a batch, or one piece of a request that is too large for one."""

    inputs: Tensors
    rows: int
    is_piece: bool
    expiry: float
    arrival: float
    outputs: asyncio.Future[Tensors | None]
    """None if it has to run alone."""


@dataclass(eq=False)
class _Batch:
    """The requests of one signature and shape that wait to be run together."""

    key: Hashable
    api: str
    signature: str
    outputs: tuple[str, ...] | None
    members: list[_Member] = field(default_factory=list)
    rows: int = 0
    due: bool = False


class Batcher:
    """One version's batches. Everything but `_run_joined` runs on the event loop."""

    def __init__(self, servable: Servable, config: Batching, lane: Lane) -> None:
        self._servable, self._config, self._lane = servable, config, lane
        self._loop = asyncio.get_running_loop()
        self._free_threads = config.threads or servable.settings.device_runs or servable.settings.cores
        self._waiting: list[_Batch] = []
        self._open: dict[Hashable, _Batch] = {}
        self.requests = 0
        """How many are in a batch now."""

    async def run(self, api: str, call: Call[Any], expiry: float) -> Tensors:
        sizes = {len(x) if getattr(x, "ndim", 0) else 0 for x in call.inputs.values()}
        rows, limit = sizes.pop() if len(sizes) == 1 else 0, self._config.max_rows
        if 0 < rows <= limit * (_MAX_PIECES if self._config.split else 1) and self._can_join(call, rows):
            pieces = [
                self._join(api, call, start, min(limit, rows - start), expiry)
                for start in range(0, rows, limit)
            ]
            self.requests += 1
            try:
                parts = [outputs for piece in pieces if (outputs := await piece) is not None]
            finally:
                self.requests -= 1
                for piece in pieces:
                    piece.cancel()
            if len(parts) == len(pieces) and (whole := _concatenate(parts)) is not None:
                return whole
        if monotonic() > expiry:
            raise too_late()
        alone = partial(self._run_alone, api, call, rows)
        return await self._lane.run(alone, expiry)

    def _can_join(self, call: Call[Any], rows: int) -> bool:
        if (call.signature, call.outputs) in self._servable.joined.unjoinable:
            return False
        if len(self._waiting) < self._config.max_waiting_batches:
            return True
        batch = self._open.get(_key(call))
        if batch and batch.rows + rows <= self._config.max_rows:
            return True
        if self._free_threads:  # Many shapes are waiting for their time, but the model is not busy.
            return False
        raise Error("the model's batch queue is full; try again later", code="RESOURCE_EXHAUSTED")

    def _join(
        self, api: str, call: Call[Any], start: int, rows: int, expiry: float
    ) -> asyncio.Future[Tensors | None]:
        key, now = _key(call), monotonic()
        batch = self._open.get(key)
        if batch and batch.rows + rows > self._config.max_rows:
            self._close(batch)
            batch = None
        if batch is None:
            batch = self._open[key] = _Batch(key, api, call.signature, call.outputs)
            self._waiting.append(batch)
            self._loop.call_later(self._config.wait, self._make_due, batch)
        if now + 2 * self._config.wait > expiry:
            self._loop.call_later((expiry - now) / 2, self._make_due, batch)
        inputs = {name: array[start : start + rows] for name, array in call.inputs.items()}
        is_piece = any(len(array) != rows for array in call.inputs.values())
        member = _Member(inputs, rows, is_piece, expiry, now, self._loop.create_future())
        batch.members.append(member)
        batch.rows += rows
        timer = self._loop.call_later(expiry - now, _settle, member, None)
        member.outputs.add_done_callback(lambda _: timer.cancel())
        if batch.rows == self._config.max_rows:
            self._close(batch)
        return member.outputs

    def _close(self, batch: _Batch) -> None:
        del self._open[batch.key]
        self._make_due(batch)

    def _make_due(self, batch: _Batch) -> None:
        batch.due = True
        self._start_batches()

    def _start_batches(self) -> None:
        while self._free_threads and (batch := next((each for each in self._waiting if each.due), None)):
            self._waiting.remove(batch)
            if self._open.get(batch.key) is batch:
                del self._open[batch.key]
            members, batch.members = [each for each in batch.members if not each.outputs.done()], []
            if not members:
                continue
            now, expiry = monotonic(), min(member.expiry for member in members)
            if len(members) > 1:  # If one of them never ends, the others have time left to run alone.
                expiry = (now + expiry) / 2
            for member in members:
                metrics.queuing_latency.add((self._config.name,), (now - member.arrival) * 1e6)
            self._free_threads -= 1
            running = self._lane.run(partial(self._run_joined, batch, members), expiry)
            running.add_done_callback(partial(self._finish, members))

    def _finish(self, members: list[_Member], running: asyncio.Future[list[Tensors] | None]) -> None:
        parts = None if running.exception() else running.result()
        for index, member in enumerate(members):
            _settle(member, parts[index] if parts else None)
        self._free_threads += 1
        self._start_batches()

    def _run_joined(self, batch: _Batch, members: list[_Member]) -> list[Tensors] | None:
        """Each member's outputs, or None if they must run alone."""
        from unflow.compiler.rows import RowsInterfere

        servable, rows = self._servable, sum(member.rows for member in members)
        inputs, size = self._pad([member.inputs for member in members], rows)
        entry = None
        try:
            entry = servable.joined.entry(inputs, batch.signature, batch.outputs)
            outputs = servable.run(batch.api, inputs, batch.signature, batch.outputs, joined=True)
        except RowsInterfere as error:
            if error.groups is None:
                servable.joined.unjoinable.add((batch.signature, batch.outputs))
                if entry:
                    entry.tell(error)
            return None
        metrics.input_batch_size.add((), rows)
        metrics.processed_batch_size.add((), size)
        # A request's rows are padded to its own longest, which its pieces do not know.
        if entry.pads and any(member.is_piece for member in members):
            return None
        if len(members) == 1 and size == rows and not members[0].is_piece:
            return [outputs]
        if any(array.shape[:1] != (size,) for array in outputs.values()):
            return None
        edges = accumulate((member.rows for member in members), initial=0)
        return [{name: array[start:end] for name, array in outputs.items()} for start, end in pairwise(edges)]

    def _run_alone(self, api: str, call: Call[Any], rows: int) -> Tensors:
        """A request's own outputs. It is filled up only to the fixed size that its model declares."""
        signature, inputs, size = self._servable.signature_if_any(call.signature), call.inputs, rows
        specs = signature.inputs.values() if signature else map(self._servable.spec, inputs)
        fixed = {spec.shape[0] for spec in specs if spec.shape}
        if 0 < rows <= self._config.max_rows and self._allowed_size(rows) in fixed:
            inputs, size = self._pad([inputs], rows)
        outputs = self._servable.run(api, inputs, call.signature, call.outputs)
        if size == rows:
            return outputs
        if any(getattr(array, "shape", ())[:1] != (size,) for array in outputs.values()):
            return self._servable.run(api, call.inputs, call.signature, call.outputs)
        return {name: array[:rows] for name, array in outputs.items()}

    def _allowed_size(self, rows: int) -> int:
        allowed = self._config.allowed_sizes
        return allowed[bisect_left(allowed, rows)] if allowed else rows

    def _pad(self, parts: list[Tensors], rows: int) -> tuple[Tensors, int]:
        """The parts as one, filled up to an allowed size with copies of a row, and that size."""
        size = self._allowed_size(rows)
        if size > rows:
            parts = [*parts, {name: array[:1].repeat(size - rows, 0) for name, array in parts[-1].items()}]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, size


def _key(call: Call[Any]) -> Hashable:
    shapes = frozenset((name, array.dtype, array.shape[1:]) for name, array in call.inputs.items())
    return call.signature, call.outputs, shapes


def _settle(member: _Member, outputs: Tensors | None) -> None:
    if not member.outputs.done():
        member.outputs.set_result(outputs)


def _concatenate(parts: list[Tensors]) -> Tensors | None:
    if len(parts) == 1:
        return parts[0]
    if any(len({part[name].shape[1:] for part in parts}) > 1 for name in parts[0]):
        return None
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
