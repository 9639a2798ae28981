"""Chooses the layers and tables of a model that become narrow, and measures the result."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Iterator, Sequence

from unflow import deadlines
from unflow._process import blas, reclaiming
from unflow._process.warning import warn_caller
from unflow.compiler.backends.llvm.jit import sparing_memory
from unflow.compiler.backends.llvm.tiled.backend import instruction_for
from unflow.compiler.backends.narrow_tables import PAGED_TABLES, narrow_copy
from unflow.compiler.backends.precision import BFLOAT16, INT8, Narrowing
from unflow.dtypes import Array
from unflow.errors import DeadlineError, Error, InputError, Origin, PrecisionWarning, UnsupportedError
from unflow.ir.trace import eagerly
from unflow.model.entry import Entry
from unflow.model.loaded import LoadedGraph, Predictor
from unflow.model.precision import report
from unflow.model.precision.deviation import Deviation
from unflow.model.precision.estimates import Choice, squared_errors
from unflow.model.precision.goal import Goal
from unflow.model.precision.report import Calibration, Layer, OutputError
from unflow.model.precision.search import most_that_fit
from unflow.model.precision.survey import Survey, distinct
from unflow.model.requests.fitting import Fitted, Fitter
from unflow.model.requests.reading import Request, read_requests
from unflow.model.restoring import LONGEST_LOAD_SECONDS
from unflow.model.self_check import Inconclusive
from unflow.prims import fast_paths
from unflow.prims.narrow_rows import has_lost_rows, row_bytes
from unflow.signatures import Signature, unshareable

MOST_REQUESTS = 1000


def calibrate(loaded: LoadedGraph, goal: Goal) -> Calibration:
    """Make as much of the model narrow as the tolerance allows. Its plans are compiled when this returns."""
    if goal.calibration.confines_files:
        loaded.evaluator.store.files.confined = True
    loaded.shared += tuple(x for x in goal.calibration.shared if not unshareable(x, loaded.signatures))
    with deadlines.deadline(LONGEST_LOAD_SECONDS), sparing_memory():
        found = _Guard(loaded, goal).run()
    gc.collect()  # The plans that were tried are full of cycles.
    reclaiming.release()
    return found


class _ServingFitter(Fitter):
    """Fits requests to the very entries that `predict` calls, so that what is measured is what serves."""

    def fitted(self, request: Request) -> Fitted:
        call = super().fitted(request)
        predictor = self._predictor(call.signature)
        return (
            Fitted(call.signature, *predictor.shared.routed(call.values))
            if predictor and predictor.shared
            else call
        )

    def _entry_for(self, signature: Signature) -> Entry:
        predictor = self._predictor(signature)
        return predictor.entry if predictor else super()._entry_for(signature)

    def _predictor(self, signature: Signature) -> Predictor | None:
        name, outputs = signature.name, tuple(signature.outputs)
        if not self.loaded.offers(name):
            return None
        is_whole = outputs == tuple(self.loaded.signature(name).outputs)
        return self.loaded.predictor(name if is_whole else (name, *outputs))


class _Guard:
    def __init__(self, loaded: LoadedGraph, goal: Goal) -> None:
        self._loaded, self._goal, self._precision = loaded, goal, goal.precision
        self._survey, self._notes = Survey(goal.precision), list[str]()
        device = loaded.compilation.options.accelerator
        self._instruction = device.name if device else instruction_for(goal.precision)
        self._copies: list[Array] = []
        """Narrow tables, which are held so that each is made once."""

    def run(self) -> Calibration:
        self._take_survey()
        gains = self._gains()
        chosen = list(gains)
        errors = self._measure(chosen)
        if chosen and _worst(errors).error > self._goal.tolerance:
            chosen, errors = self._retreat(gains, errors)
        self._warn_of_what_is_left(chosen)
        return self._report(gains, chosen, errors)

    @contextlib.contextmanager
    def _on_numpy(self) -> Iterator[None]:
        with eagerly(), fast_paths.avoided(), blas.Limit(self._loaded.compilation.options.threads):
            yield

    def _take_survey(self) -> None:
        given, left_out = self._goal.calibration, dict[str, None]()
        fitter = _ServingFitter(self._loaded, given.signature, given.outputs)
        requests = read_requests(() if given.requests is None else given.requests, self._notes.append)
        self._loaded.compilation.narrow(Narrowing(self._precision, frozenset(), PAGED_TABLES), None)
        calls = []
        for number, request in enumerate(itertools.islice(requests, MOST_REQUESTS), 1):
            with _about_request(number):
                calls.append(call := fitter.fitted(request))
                call.entry.variant_for(call.values)  # This may show that others' weights can change.
        for number, call in enumerate(calls, 1):
            try:
                with _about_request(number), self._on_numpy():
                    self._survey.add(call)
            except Inconclusive as reason:
                left_out[f"{call.entry.what} cannot be calibrated, since {reason}"] = None
        if not self._survey.cases:
            if left_out:
                raise UnsupportedError("; ".join(left_out))
            raise InputError(f"{self._precision} needs calibration requests, and there are none")
        if not any(x.size for case in self._survey.cases for x in case.answer):
            raise InputError("the calibration requests give only empty outputs, so nothing can be measured")
        self._notes += [f"{each[0].upper()}{each[1:]}, so it stays exact." for each in left_out]
        if next(requests, None):
            self._notes.append(f"Only the first {MOST_REQUESTS:,} requests were used.")

    def _gains(self) -> dict[Choice, float]:
        """What may be chosen, with its share of all the time, or of all the memory, that can be saved."""
        survey = self._survey
        saved = {node: survey.seconds_saved[node] for node in survey.layers if survey.seconds_saved[node] > 0}
        total = sum(saved.values())
        gains = {Choice(node, self._precision, False): seconds / total for node, seconds in saved.items()}
        memory = self._weight_bytes(Narrowing(self._precision, frozenset()))
        for node, shards in survey.tables.items():
            size = sum(x.nbytes for x in shards)
            for precision in self._precisions_for(shards) if node in survey.reached else ():
                smaller = sum(len(x) * row_bytes(x.shape[1], precision) for x in shards)
                gains[Choice(node, precision, True)], size = (size - smaller) / memory, smaller
        return gains

    def _precisions_for(self, shards: Sequence[Array]) -> list[str]:
        """The steps by which a table gets smaller. int8 has a scale in each row, and holds no NaN."""
        width = shards[0].shape[1]
        if self._precision == BFLOAT16 or row_bytes(width, INT8) >= row_bytes(width, BFLOAT16):
            return [BFLOAT16]
        copies = [narrow_copy(shard, INT8, self._loaded.evaluator.shared) for shard in shards]
        if any(map(has_lost_rows, copies)):
            return [BFLOAT16]
        self._copies += copies
        return [BFLOAT16, INT8]

    def _narrowing(self, chosen: Sequence[Choice]) -> Narrowing:
        narrowest_last = sorted(chosen, key=lambda choice: choice.precision == INT8)
        tables = {choice.node: choice.precision for choice in narrowest_last if choice.is_table}
        layers = frozenset(choice.node for choice in chosen if not choice.is_table)
        return Narrowing(self._precision, layers, tuple(tables.items()))

    def _adopt(self, chosen: Sequence[Choice]) -> None:
        measured = {port for case in self._survey.cases for port in case.call.entry.schedule.fetches}
        self._loaded.compilation.narrow(self._narrowing(chosen) if chosen else None, frozenset(measured))

    def _measure(self, chosen: Sequence[Choice]) -> list[OutputError]:
        """Each output's error, from the model as it runs with these choices."""
        self._adopt(chosen)
        deviations: dict[tuple[str, str], Deviation] = collections.defaultdict(Deviation)
        for call, answer, *_ in self._survey.cases:
            try:
                results = call.entry(call.values) if chosen else answer
            except Error as error:
                if isinstance(error, DeadlineError) or error.code == "RESOURCE_EXHAUSTED":
                    raise
                return [OutputError(call.signature.name, name, math.inf) for name in call.result_names]
            for name, got, want in zip(call.result_names, results, answer):
                deviations[call.signature.name, name].add(got, want)
        return [OutputError(*key, deviation.error) for key, deviation in deviations.items()]

    def _retreat(
        self, gains: dict[Choice, float], errors_of_all: list[OutputError]
    ) -> tuple[list[Choice], list[OutputError]]:
        """The choices that gain most for their error and fit the tolerance together, and their errors."""
        tolerance = self._goal.tolerance
        with self._on_numpy():
            costs = squared_errors(list(gains), self._survey.cases)
        order = sorted(
            gains, key=lambda each: (math.sqrt(costs[each]) > tolerance, costs[each] / gains[each])
        )
        errors = {len(order): errors_of_all}

        def error_of(count: int) -> float:
            errors[count] = self._measure(order[:count])
            return _worst(errors[count]).error

        lists = [costs[each] for each in order], [gains[each] for each in order]
        count = most_that_fit(*lists, tolerance, _worst(errors_of_all).error, error_of)
        if not count:
            raise self._refusal(order[0], _worst(errors[1]), _worst(errors_of_all))
        if count != next(reversed(errors)):
            error_of(count)
        return order[:count], errors[count]

    def _refusal(self, mildest: Choice, least: OutputError, most: OutputError) -> Error:
        def described(output: OutputError) -> str:
            if output.error == math.inf:
                return f"output {output.name!r} fails, or changes its shape or where it is finite"
            return f"output {output.name!r} has an error of {output.error:.2g}"

        return Error(
            f"{self._precision} cannot meet the tolerance of {self._goal.tolerance:g}. With only node"
            f" {mildest.node.name!r} in {mildest.precision}, {described(least)}. With all that would gain,"
            f" {described(most)}. Allow more, or keep the model's own precision",
            code="FAILED_PRECONDITION",
        )

    def _warn_of_what_is_left(self, chosen: Sequence[Choice]) -> None:
        survey, precision = self._survey, self._precision
        if survey.layers and not survey.have_kernels and not self._instruction:
            left = "only tables are narrow" if chosen else "the model stays exact"
            message = f"This processor has no instructions that multiply {precision}, so {left}."
        elif not chosen:
            message = f"No layer or table would gain by {precision}, so the model stays exact."
        else:
            return
        self._notes.append(message)
        warn_caller(f"{self._loaded.path}: {message}", PrecisionWarning)

    def _weight_bytes(self, narrowing: Narrowing) -> int:
        """A weight that is read in two types is held in both."""
        held, tables = collections.defaultdict[str, list[Array]](list), dict(narrowing.tables)
        for node, weights in self._survey.layers.items():
            held[narrowing.precision if node in (narrowing.layers or ()) else ""] += weights
        for node, shards in self._survey.tables.items():
            held[tables.get(node, "")] += shards
        return sum(_bytes_in(precision, x) for precision, arrays in held.items() for x in distinct(arrays))

    def _report(
        self, gains: dict[Choice, float], chosen: Sequence[Choice], errors: list[OutputError]
    ) -> Calibration:
        survey, narrowing = self._survey, self._narrowing(chosen)
        describe = functools.partial(self._layer, gains, set(chosen))
        work = survey.multiplications
        return Calibration(
            self._precision,
            self._goal.tolerance,
            len(survey.cases),
            errors,
            [
                *(describe(node, True) for node in survey.tables),
                *(describe(node, False) for node in survey.layers),
            ],
            self._weight_bytes(narrowing),
            self._weight_bytes(Narrowing(self._precision, frozenset())),
            sum(work[node] for node in narrowing.layers or ()) / max(work.total(), 1),
            self._instruction if narrowing.layers else "",
            self._notes,
        )

    def _layer(self, gains: dict[Choice, float], chosen: set[Choice], node: Origin, is_table: bool) -> Layer:
        choices = [Choice(node, precision, is_table) for precision in (INT8, BFLOAT16)]
        precision = next((each.precision for each in choices if each in chosen), report.EXACT)
        if precision == self._precision:
            reason = ""
        elif Choice(node, self._precision, is_table) in gains:
            reason = report.TOO_COSTLY
        elif not is_table and node not in self._survey.have_kernels:
            reason = report.NO_KERNEL
        elif node not in self._survey.reached:
            reason = report.NOT_REACHED
        else:
            reason = report.UNFIT_ROWS if is_table else report.NO_GAIN
        return Layer(*node, is_table, precision, reason)


@contextlib.contextmanager
def _about_request(number: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"calibration request {number}: {error}",)
        raise


def _worst(errors: Sequence[OutputError]) -> OutputError:
    return max(errors, key=lambda each: each.error)


def _bytes_in(precision: str, x: Array) -> int:
    """The scales of a table's rows are counted, and stand in for those of a layer's columns."""
    return x.size // x.shape[-1] * row_bytes(x.shape[-1], precision) if precision and x.ndim > 1 else x.nbytes
