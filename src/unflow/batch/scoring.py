"""Scores the rows of a part: in order, on every core, and with each failing row found."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from unflow.batch import readers, results
from unflow.batch.inputs import Part
from unflow.batch.padding import fillers
from unflow.batch.readers.binary import FILE_COLUMN
from unflow.batch.readers.rows import WHOLE_COLUMN, Problem, Request, Rows
from unflow.batch.settings import Settings
from unflow.dtypes import Array
from unflow.errors import Error, InputError
from unflow.model import Model
from unflow.model.arrow.arrays import from_numpy, plain
from unflow.model.arrow.caller import Binding, Caller, Prepared, caller_for, caller_for_graph
from unflow.model.arrow.cells import Uneven
from unflow.model.arrow.joined import RowRunner, may_have_rows, reason_of
from unflow.model.arrow.matching import BadRows, Finder, no_column
from unflow.model.arrow.numbers import Dialect
from unflow.signatures import DEFAULT_SIGNATURE

_MOST_BATCH_ROWS = 512
_BATCH_BYTES = 512 << 10
_WORKING_BYTES = 32 << 20
"""A call's values should take about this much at most. Larger ones leave the cache, and leave cores idle."""
_FIRST_ROWS = 8
"""The first call compiles the model on one thread, and shows how much memory a row needs."""
_BATCHES_PER_TASK = 16
_SMALL_PART_BYTES = 16 << 10
"""Below this, starting threads takes longer than scoring."""


class Scored(NamedTuple):
    """The scores of some rows, and the problems of those that have none."""

    table: pa.Table | None
    problems: list[Problem]
    skipped: int = 0
    progress: float = 0.0
    """How much of its part is done."""


def _caller(model: Model, settings: Settings) -> Caller:
    names = list(model.signatures)
    if not names and not settings.signature:
        if functions := [] if settings.outputs else list(model.functions):
            raise InputError(f"the model has no signatures: name one of {functions} with --signature")
        return caller_for_graph(model.loaded, settings.outputs or (), settings.renamed)
    signature = settings.signature or (names[0] if len(names) == 1 else DEFAULT_SIGNATURE)
    return caller_for(model.loaded, signature, settings.outputs)


class Scorer:
    """Scores parts with one model, under one job's settings."""

    def __init__(self, model: Model, settings: Settings, threads: int) -> None:
        self.model, self.settings, self.threads = model, settings, threads
        self.caller = caller = _caller(model, settings)
        self.request = Request(settings, caller)
        self._most_rows: int | None = None
        """How many rows suit the model's working memory, once a call has shown that."""
        known = [want.name for want in (*caller.inputs, *caller.features)]
        if unknown := [name for name in settings.renamed if name not in known]:
            raise InputError(f"--column: the model has no input {unknown[0]!r}. It takes {known}")
        self.padding = fillers(caller, settings.padding)
        if not known:
            raise InputError(f"{caller.entry.what} has no inputs")
        if both := [name for name in settings.keep if name in caller.outputs]:
            raise InputError(f"--keep {both[0]}: the model has an output of that name")

    def score(self, part: Part) -> Iterator[Scored]:
        """The part's scores, in order. The first row that fails is an Error, unless rows may be rejected."""
        waiting: collections.deque[Future[Scored]] = collections.deque()
        pool, most = None, 2 * self.threads
        try:
            for task in self._tasks(part):
                if pool is None and part.size not in range(1, _SMALL_PART_BYTES) and self._is_stateless:
                    pool = ThreadPoolExecutor(self.threads)
                if pool is None:  # Calls that change the model's state must keep their order.
                    yield self._checked(task.run())
                    continue
                waiting.append(pool.submit(task.run))
                while len(waiting) > most or (waiting and waiting[0].done()):
                    yield self._checked(waiting.popleft().result())
            while waiting:
                yield self._checked(waiting.popleft().result())
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)

    @property
    def changes_state(self) -> bool:
        """Whether the model touches state. This compiles it, and so may tell that its rows run one by one."""
        signature = self.caller.signature
        shapes = [spec.shape for name, spec in signature.inputs.items() if name not in signature.defaults]
        if not shapes or any(shape == () or (shape and shape[0]) for shape in shapes):
            return self.caller.entry.compile().uses_state
        return self.caller.joined(frozenset(signature.defaults)).prepare().uses_state

    @property
    def _is_stateless(self) -> bool:
        """False until a call has compiled the model."""
        variants = [variant for entry in self.caller.entries for variant in entry.variants.values()]
        return bool(variants) and not any(variant.uses_state for variant in variants)

    def _checked(self, scored: Scored) -> Scored:
        if scored.problems and not self.settings.reject_rows:
            raise InputError(str(scored.problems[0]))
        return scored

    def _tasks(self, part: Part) -> Iterator[_Task]:
        name, layout, columns = readers.name_of(part), None, None
        for rows in readers.read(part, self.request):
            count = rows.table.num_rows
            if (count or not rows.problems) and rows.table.num_columns and rows.table.column_names != layout:
                try:
                    layout, columns = rows.table.column_names, self._columns(rows)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
            problems = collections.deque(sorted(rows.problems, key=lambda problem: problem.row))
            for batch, start, stop in self._spans(rows, columns):
                before = []
                while problems and (stop == count or problems[0].row < rows.numbers[stop]):
                    before.append(problems.popleft())
                yield _Task(self, name, rows, columns, batch, np.arange(start, stop), before)

    def _spans(self, rows: Rows, columns: _Columns | None) -> Iterator[tuple[_Batch, int, int]]:
        """The rows of each task. The job's first task has been run by the time that the next is asked for."""
        count, first = rows.table.num_rows, 0
        batch = self._batch(rows, columns) if count and columns else _Batch(1, False, False)
        if not (batch.is_fixed or self.settings.batch_size) and min(batch.rows, count) > _FIRST_ROWS:
            if self._most_rows is None:
                yield batch, 0, (first := _FIRST_ROWS)
                needed = max(entry.varying_bytes for entry in self.caller.entries)
                self._most_rows = max(_WORKING_BYTES * first // max(needed, 1), _FIRST_ROWS)
            batch = batch._replace(rows=min(batch.rows, 1 << self._most_rows.bit_length() - 1))
        step = batch.rows * min(_BATCHES_PER_TASK, max(1, count // (batch.rows * self.threads)))
        for start in range(first, max(count, 1), step):
            yield batch, start, min(start + step, count)

    def _columns(self, rows: Rows) -> _Columns:
        names, caller = rows.table.column_names, self.caller
        if rows.are_whole and caller.only_string:
            binding = Binding({caller.only_string: [names.index(WHOLE_COLUMN)]}, False)
        else:
            binding = self.request.bind(names)
        keep = self.settings.keep
        if rows.files and FILE_COLUMN not in caller.outputs:
            keep = tuple(dict.fromkeys([FILE_COLUMN, *keep]))
        places: dict[str, Any] = dict(zip(keep, map(Finder(names, keep), keep)))
        if absent := [name for name, at in places.items() if at is None]:
            raise no_column(absent, names, names)
        return _Columns(binding, places)

    def _batch(self, rows: Rows, columns: _Columns) -> _Batch:
        sources, caller = columns.binding.sources, self.caller
        fed = [caller.only_string] if columns.binding.as_examples and caller.only_string else sources
        shapes = [caller.signature.inputs[want.name].shape for want in fed]
        if set(shapes) == {()}:
            return _Batch(1, False, True)
        if () in shapes:  # Each row has its own value of the scalar.
            return _Batch(1, True, False)
        if fixed := caller.fixed_rows(want.name for want in fed):
            return _Batch(fixed, True, False)
        size = sum(rows.table.column(at).nbytes for places in sources.values() for at in places)
        fitting = max(1, _BATCH_BYTES * rows.table.num_rows // max(size, 1))
        return _Batch(
            self.settings.batch_size or min(_MOST_BATCH_ROWS, 1 << fitting.bit_length() - 1), False, False
        )


class _Columns(NamedTuple):
    binding: Binding
    kept: dict[str, int]


class _Batch(NamedTuple):
    rows: int
    is_fixed: bool
    """Whether the model takes just that many."""
    is_scalar: bool
    """Whether the model takes one row, without an axis for rows."""


class _Task:
    """The scoring of a few batches, on one thread. Rows are named by their positions in `rows`."""

    def __init__(
        self,
        scorer: Scorer,
        name: str,
        rows: Rows,
        columns: Any,
        batch: _Batch,
        chosen: Array,
        problems: list[Problem],
    ) -> None:
        self.caller, self.settings, self.name, self.rows = scorer.caller, scorer.settings, name, rows
        self.columns, self.batch, self.chosen, self.problems = columns, batch, chosen, problems
        settings = scorer.settings
        self.dialect = Dialect(
            rows.decimal, settings.missing, settings.list_separator, scorer.padding, settings.pads_start
        )
        self.scores: list[tuple[Array, dict[str, pa.Array]]] = []

    def run(self) -> Scored:
        try:
            self._convert(self.chosen)
        except Error as error:
            error.args = (f"{self.name}: {error}",)
            raise
        self.problems.sort(key=lambda problem: problem.row)
        is_first = not len(self.chosen) or not self.chosen[0]
        return Scored(self._table(), self.problems, self.rows.skipped * is_first, self.rows.progress or 0.0)

    def _take(self, table: pa.Table, chosen: Array) -> pa.Table:
        is_run = chosen[-1] - chosen[0] + 1 == len(chosen)
        return table.slice(chosen[0], len(chosen)) if is_run else table.take(from_numpy(chosen))

    def _convert(self, chosen: Array) -> None:
        while len(chosen):
            try:
                prepared = self.caller.prepare(
                    self._take(self.rows.table, chosen), self.columns.binding, self.dialect
                )
            except BadRows as error:
                for at, reason in error.reasons.items():
                    self._reject(chosen[at], error.column, reason)
                chosen = np.delete(chosen, list(error.reasons))
                continue
            except Uneven as error:  # Padding would be a guess, so rows of each shape go together.
                assert error.groups is not None
                for group in np.unique(error.groups):
                    self._convert(chosen[error.groups == group])
                return
            self._score(prepared, chosen)
            return

    def _score(self, prepared: Prepared, chosen: Array) -> None:
        """`prepared` holds the rows at the positions `chosen`."""

        def is_wanted(rows: Array) -> bool:
            """Without a file for rejects, only the first failing row will be reported."""
            failed = [] if self.settings.reject_rows else [problem.row for problem in self.problems]
            return not failed or self.rows.numbers[chosen[rows[0]]] < min(failed)

        batch = self.batch
        runner = RowRunner(self.caller, prepared, fixed=batch.rows * (batch.is_fixed or batch.is_scalar))
        for start in range(0, len(chosen), batch.rows):
            together = np.arange(start, min(start + batch.rows, len(chosen)))
            for rows, outputs in runner.pieces(together, is_wanted):
                if isinstance(outputs, Error):
                    self._reject(chosen[rows[0]], "", reason_of(outputs))
                else:
                    self._keep(chosen[rows], outputs)

    def _keep(self, chosen: Array, outputs: dict[str, Any]) -> None:
        batch, columns = self.batch, {}
        size = batch.rows if batch.is_fixed else len(chosen)
        for name, value in outputs.items():
            spec = self.caller.outputs[name]
            try:
                columns[name] = results.column(name, value, spec, size, batch.is_fixed, batch.is_scalar)
            except InputError as error:
                if len(chosen) > 1 or not may_have_rows(spec, size * batch.is_fixed):
                    raise
                self._reject(chosen[0], "", str(error))  # Such as a line that holds two records.
                return
        self.scores.append((chosen, {name: each[: len(chosen)] for name, each in columns.items()}))

    def _reject(self, at: int, column: str, reason: str) -> None:
        rows, data = self.rows, ""
        if self.settings.reject_rows and not rows.files:
            cells = {
                name: cells[at].as_py() for name, cells in zip(rows.table.column_names, rows.table.columns)
            }
            cells.pop(WHOLE_COLUMN, None)
            data = json.dumps(cells, ensure_ascii=False, default=_printable)
        self.problems.append(
            Problem(rows.files[at] if rows.files else self.name, int(rows.numbers[at]), column, reason, data)
        )

    def _table(self) -> pa.Table | None:
        if not self.scores:
            return None
        positions = np.concatenate([chosen for chosen, _ in self.scores])
        scores = pa.concat_tables([pa.table(each) for _, each in self.scores], promote_options="permissive")
        if (positions[1:] < positions[:-1]).any():
            scores, positions = scores.take(from_numpy(positions.argsort())), np.sort(positions)
        kept = (
            self._take(self.rows.table.select(list(self.columns.kept.values())), positions)
            if self.columns.kept
            else None
        )
        columns = [*(map(plain, kept.columns) if kept else ()), *scores.combine_chunks().columns]
        return pa.Table.from_arrays(columns, [*self.columns.kept, *scores.column_names])


def _printable(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
