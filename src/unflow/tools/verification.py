"""Runs the same requests on unflow and on a reference, and compares the answers."""

import collections
import contextlib
import functools
import itertools
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from unflow._process.terminal import counted, shown, table
from unflow.dtypes import Array
from unflow.errors import DeadlineError, Error, InputError, PrecisionWarning, UnsupportedError
from unflow.formats import open_model
from unflow.formats.files import StrPath
from unflow.model.precision.goal import CalibrationSet, Goal
from unflow.model.requests.reading import Request, Requests, read_requests
from unflow.model.self_check import Inconclusive, SelfCheck, Verdict, repeatable_plan
from unflow.tools.comparing import EXACT, Difference, Tolerance, compare
from unflow.tools.divergence import Divergence, find_divergence
from unflow.tools.keras_reference import Keras
from unflow.tools.latency import Latency, Timings, format_latencies
from unflow.tools.references import Log, Reference, Refusal, Service, TensorFlow
from unflow.tools.requests import NEEDS_REAL_INPUTS, Call, Caller, goal_of, warm_up_file
from unflow.tools.tradeoff import Agreement, Tradeoff

_MADE_UP_BATCHES = (1, 2, 8)
_MOST_MISMATCHES_KEPT, _MOST_MISMATCHES_SHOWN = 1000, 10


@dataclass
class OutputReport:
    signature: str
    name: str
    largest_difference: float = 0
    values: int = 0
    agrees: bool = True


@dataclass
class Mismatch:
    request: int
    """Counted from 1."""
    output: str | None
    detail: str


@dataclass
class Verification:
    model: str
    reference: str
    source: str
    passed: bool = False
    requests: int = 0
    mismatched: int = 0
    refused_by_both: int = 0
    outputs: list[OutputReport] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    seconds: float | None = None
    reference_seconds: float | None = None
    latencies: list[Latency] = field(default_factory=list)
    divergence: Divergence | None = None
    culprits: list[str] = field(default_factory=list)
    """Without a reference: the rewrites and back ends that made the compiled plan differ."""
    unchecked: int = 0
    """Without a reference: the requests that could not be compared, and are not among `requests`."""
    notes: list[str] = field(default_factory=list)
    tradeoff: Tradeoff | None = None
    """With a precision, in place of `outputs`: what it costs each output, and what calibration chose."""

    def add(self, mismatches: list[Mismatch]) -> None:
        """Counts the outcome of the latest request."""
        self.mismatched += bool(mismatches)
        self.mismatches += mismatches[: _MOST_MISMATCHES_KEPT - len(self.mismatches)]
        self.passed = not self.mismatched and self.refused_by_both < self.requests

    def note_refusal(self, number: int, error: Error) -> None:
        if not self.refused_by_both:
            self.notes.append(f"Both sides refuse request {number}: {error}")
        self.refused_by_both += 1

    def note_output(self, call: Call, name: str, difference: Difference) -> None:
        output = next((x for x in self.outputs if (x.signature, x.name) == (call.signature.name, name)), None)
        if output is None:
            self.outputs.append(output := OutputReport(call.signature.name, name))
        output.largest_difference = max(output.largest_difference, difference.largest)
        output.values += difference.count
        output.agrees &= not difference.detail

    @property
    def verdict(self) -> str:
        if self.mismatched:
            return f"the answers differ for {self.mismatched:,} of {counted(self.requests, 'request')}"
        if self.tradeoff and self.tradeoff.outputs:
            gain = (self.reference_seconds or 0) / (self.seconds or 1)
            side = "within" if self.passed else "beyond"
            return (
                f"the error is {side} {self.tradeoff.calibration.tolerance:g}"
                f" on {counted(self.requests - self.refused_by_both, 'request')}, at {gain:.2f}x the speed"
            )
        if not self.requests:
            return "nothing was compared, since no request can be run twice with the same answer"
        if not self.passed:
            return "nothing was compared, since both sides refuse every request"
        refused = (
            f", and both sides refuse the other {self.refused_by_both:,}" if self.refused_by_both else ""
        )
        return f"the answers agree for {counted(self.requests - self.refused_by_both, 'request')}{refused}"

    def __str__(self) -> str:
        lines = [shown(f"{self.model} against {self.reference}, on {self.source}"), ""]
        rows = [
            (
                o.signature,
                o.name,
                f"{o.values:,}",
                f"{o.largest_difference:.3g}",
                "ok" if o.agrees else "DIFFERS",
            )
            for o in self.outputs
        ]
        lines += (
            [*table([("signature", "output", "values", "largest difference", ""), *rows], {2, 3}), ""]
            if rows
            else []
        )
        lines += self.tradeoff.format_outputs() if self.tradeoff else []
        lines += format_latencies(self.latencies)
        if self.tradeoff:
            lines += [self.tradeoff.calibration.summary, *self.tradeoff.calibration.details()]
        for each in self.mismatches[:_MOST_MISMATCHES_SHOWN]:
            output = "" if each.output is None else f", output {each.output!r}"
            lines.append(shown(f"Request {each.request}{output}: {each.detail}"))
        lines += map(shown, [*filter(None, [self.divergence]), *self.notes])
        return "\n".join([*lines, f"{'PASS' if self.passed else 'FAIL'}: {self.verdict}"])


def verify(
    path: StrPath,
    requests: Requests | None = None,
    *,
    python: StrPath | None = None,
    url: str | None = None,
    log: StrPath | None = None,
    reference_model: StrPath | None = None,
    op_libraries: StrPath | Sequence[StrPath] = (),
    token: str | None = None,
    ca_file: str | None = None,
    tags: str | Iterable[str] | None = None,
    signature: str | None = None,
    outputs: Sequence[str] = (),
    batch: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    limit: int | None = None,
    precision: str | None = None,
    calibration: Requests | None = None,
    tolerance: float | None = None,
    top_k: int = 5,
) -> Verification:
    """Hold a model against TensorFlow in the interpreter `python`, the service at `url`, or a `log`.

    For a Keras file, the reference in that interpreter is Keras.
    With none of those, the compiled plan is held against the model's own plain program.
    `requests` is a file or dicts of inputs. Without, they are the model's warm-up requests, or else made
    up. `reference_model` is what TensorFlow loads, if not the same model. `op_libraries` are the modules
    or shared libraries that register the model's other ops in TensorFlow. The verdict is in `passed`.
    With a `precision`, the model is loaded as by `load`, and is held against its exact self. The requests
    serve for calibration unless it has others. `top_k` is how many of a row's largest values are compared.
    """
    references = 3 - [python, url, log].count(None)
    if references > 1:
        raise InputError("name one reference: an interpreter with TensorFlow, a URL or a prediction log")
    if precision and references:
        raise InputError("a precision is held against the exact model. Verify that against a reference first")
    if precision and (batch is not None or top_k < 1):
        raise InputError("a precision is measured on real requests, and with a top_k of 1 or more")
    if not references and (rtol, atol) != (None, None):
        raise InputError("rtol and atol are for a reference. Without one, the tolerance follows the model")
    if reference_model is not None and python is None:
        raise InputError("a reference model is for TensorFlow to load, so it needs an interpreter")
    if op_libraries and python is None:
        raise InputError("an op library is for TensorFlow to load, so it needs an interpreter")
    if log is not None and requests is not None:
        raise InputError("a log brings its own requests")
    if batch is not None and (log is not None or requests is not None):
        raise InputError("a batch size is for made-up requests, not for given ones")
    files = open_model(path, tags)
    theirs = files if reference_model is None else open_model(reference_model, tags)
    requests = list(requests) if precision and isinstance(requests, Iterator) else requests
    calibration = list(calibration) if isinstance(calibration, Iterator) else calibration
    goal = goal_of(files, precision, CalibrationSet(calibration, signature, outputs), requests, tolerance)
    if goal:
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning):  # The report has them.
            narrow = Caller(files, threads, signature, outputs, goal, device)
        exact = Caller(files, threads, signature, outputs, device=device)
        return _weigh(narrow, exact, goal, requests, limit, top_k)
    caller = Caller(files, threads, signature, outputs, device=device)
    # A live service is sent no signature that was not asked for: one may train the model, or reset it.
    names = [""] if url else caller.candidates
    notes: list[str] = []
    source, calls = _calls(caller, requests if log is None else log, batch, bool(signature), names, notes)
    if not references:
        report = Verification(str(caller.model.path), "its plain program", source, notes=notes)
        return _check_itself(report, (call for _, call in itertools.islice(calls, limit)))
    reference: Reference = Log()
    if python is not None:
        runner = Keras if theirs.kind == "keras" else TensorFlow
        reference = runner(os.fspath(python), caller.options.threads, by_loader=files.kind == "keras")
    elif url is not None:
        reference = Service(url, token, ca_file)
    with contextlib.closing(reference):
        if isinstance(reference, TensorFlow):
            for library in [op_libraries] if isinstance(op_libraries, str | os.PathLike) else op_libraries:
                reference.load_op_library(os.fspath(library))
            reference.open(theirs)
        notes += reference.notes
        report = Verification(str(caller.model.path), reference.name, source, notes=notes)
        comparison = _Comparison(report, reference, Tolerance(rtol, atol))
        for request, call in itertools.islice(calls, limit):
            comparison.add(request, call)
        if not report.requests:
            raise InputError(". ".join([f"there is no request in {source}", *notes]))
        comparison.finish()
        share_nodes = "keras" not in (files.kind, theirs.kind)
        if comparison.first_unequal and isinstance(reference, TensorFlow) and share_nodes:
            try:
                report.divergence = find_divergence(
                    files, theirs, reference, comparison.first_unequal, comparison.tolerance
                )
                report.notes += (
                    []
                    if report.divergence
                    else ["On freshly loaded models, no node differs for that request."]
                )
            except Error as error:
                report.notes.append(f"The node at which they part could not be found: {error}")
    return report


def _calls(
    caller: Caller,
    requests: Requests | None,
    batch: int | None,
    has_signature: bool,
    names: Sequence[str],
    notes: list[str],
) -> tuple[str, Iterator[tuple[Request, Call]]]:
    if requests is None and batch is None and not has_signature:
        requests = warm_up_file(caller.files)
    if requests is None:
        sizes = [batch] * len(_MADE_UP_BATCHES) if batch else _MADE_UP_BATCHES
        made_up = (
            (Request({}), caller.made_up(name, rows, seed))
            for name in names
            for seed, rows in enumerate(sizes)
        )
        return "requests made up from the signature", made_up

    def fitted(number: int, request: Request) -> tuple[Request, Call]:
        try:
            return request, caller.fit(request)
        except InputError as error:
            raise InputError(f"request {number}: {error}") from None

    source = os.fspath(requests) if isinstance(requests, str | os.PathLike) else "the given requests"
    return source, itertools.starmap(fitted, enumerate(read_requests(requests, notes.append), 1))


def _weigh(
    narrow: Caller, exact: Caller, goal: Goal, requests: Requests | None, limit: int | None, k: int
) -> Verification:
    """Holds a narrow model against the exact one."""
    calibration, notes = narrow.model.calibration, list[str]()
    assert calibration
    if requests is None or requests is goal.calibration.requests:
        requests = goal.calibration.requests
        notes.append("These are the calibration's own requests. Others show how well it carries over.")
    source, calls = _calls(narrow, requests, None, True, [], notes)
    report = Verification(f"{narrow.model.path} in {goal.precision}", "the exact model", source, notes=notes)
    agreements = collections.defaultdict[tuple[str, str], Agreement](lambda: Agreement(k))
    timings = Timings()
    for number, (request, call) in enumerate(itertools.islice(calls, limit), 1):
        try:
            repeatable_plan(call.entry, call.values)
        except Inconclusive:
            report.unchecked += 1
            continue
        (want, their_seconds, theirs), (got, seconds, ours) = _answer(exact.fit(request)), _answer(call)
        report.requests += 1
        if ours and theirs:
            report.note_refusal(number, theirs)
        elif ours or theirs:
            side = "narrow" if ours else "exact"
            report.add([Mismatch(number, None, f"only the {side} model fails: {ours or theirs}")])
        else:
            timings.add(request, call, seconds, their_seconds)
            for name, array in got.items():
                agreements[call.signature.name, name].add(array, want[name])
    if not report.requests + report.unchecked:
        raise InputError(f"there is no request in {source}")
    timings.top_up(lambda call: _timed(call)[1], lambda request, _: _timed(exact.fit(request))[1])
    (report.seconds, report.reference_seconds), report.latencies = timings.overall(), timings.by_size()
    costs = [agreement.cost(*key) for key, agreement in agreements.items()]
    report.tradeoff = Tradeoff(calibration, k, costs)
    report.passed = bool(costs) and not report.mismatched and all(x.error <= goal.tolerance for x in costs)
    return report


def _check_itself(report: Verification, calls: Iterable[Call]) -> Verification:
    """Fills the report from a comparison of each call's compiled plan with its plain program."""
    check_of, reasons = functools.cache(SelfCheck), set[str]()
    for number, call in enumerate(calls, 1):
        try:
            _answer(call)  # A first run teaches the compiler the types that it cannot infer.
            verdict = check_of(call.entry)(call.values)
        except Inconclusive as reason:
            report.unchecked += 1
            if str(reason) not in reasons:
                reasons.add(str(reason))
                report.notes.append(f"Request {number} was not compared, since {reason}.")
            continue
        report.requests += 1
        report.culprits += verdict.culprits
        report.add(list(_differences(report, number, call, verdict)))
    if not report.requests + report.unchecked:
        raise InputError(f"there is no request in {report.source}")
    if report.culprits:
        report.notes.append(
            f"The cause is {' and '.join(report.culprits)}, which the requests after it did without."
            f" UNFLOW_DISABLE={','.join(report.culprits)} switches that off, as the server does by itself."
        )
    return report


def _differences(report: Verification, number: int, call: Call, verdict: Verdict) -> Iterator[Mismatch]:
    compiled, plain = verdict.compiled, verdict.plain
    if isinstance(compiled, Error) and isinstance(plain, Error):
        report.note_refusal(number, compiled)
    elif isinstance(compiled, Error):
        yield Mismatch(number, None, f"only the compiled plan fails: {compiled}")
    elif isinstance(plain, Error):
        yield Mismatch(number, None, f"only the plain program fails: {plain}")
    else:
        for name, got, want, differs in zip(call.fetches, compiled, plain, verdict.differing):
            difference = compare(got, want, EXACT)
            detail = ""
            if differs.any():  # The elements that rounding explains are left out.
                beyond = np.where(differs, got, want) if got.shape == want.shape else got
                detail = str(compare(beyond, want, EXACT))
                yield Mismatch(number, name, detail)
            report.note_output(call, name, Difference(difference.largest, 0, difference.count, detail))


class _Comparison:
    def __init__(self, report: Verification, reference: Reference, tolerance: Tolerance) -> None:
        self.report, self.reference, self.tolerance = report, reference, tolerance
        self.first_unequal: Call | None = None
        self._timings = Timings()

    def add(self, request: Request, call: Call) -> None:
        report = self.report
        report.requests += 1
        (got, seconds, ours), theirs = _answer(call), None
        try:
            want, their_seconds = self.reference.answer(request, call)
        except Refusal as error:
            theirs = error
        if ours and theirs:
            report.note_refusal(report.requests, ours)
            found = []
        elif ours or theirs:
            found = [
                Mismatch(
                    report.requests,
                    None,
                    f"only {'unflow' if ours else 'the reference'} fails: {ours or theirs}",
                )
            ]
        else:
            self._timings.add(request, call, seconds, their_seconds)
            found = list(self._compare(request, call, got, want))
            if found and self.first_unequal is None:
                self.first_unequal = call
        report.add(found)

    def _compare(
        self, request: Request, call: Call, got: dict[str, Array], want: dict[str, Array]
    ) -> Iterator[Mismatch]:
        for name, array in got.items():
            difference = Difference(detail="the reference does not give it")
            if name in want:
                # A regression's reply has no shape.
                difference = compare(
                    array.ravel() if request.is_regression else array, want[name], self.tolerance
                )
            self.report.note_output(call, name, difference)
            if difference.detail:
                yield Mismatch(self.report.requests, name, str(difference))

    def finish(self) -> None:
        report = self.report
        entries = [call.entry for _, call in self._timings.samples.values()]
        if not any(variant.uses_state for entry in entries for variant in entry.variants.values()):
            self._timings.top_up(lambda call: _timed(call)[1], lambda *pair: self.reference.answer(*pair)[1])
        report.seconds, report.reference_seconds = self._timings.overall()
        report.latencies = self._timings.by_size()


def _answer(call: Call) -> tuple[dict[str, Array], float, Error | None]:
    """The outputs and the seconds that they took, or else the error with which the model refuses the call."""
    try:
        return *_timed(call), None
    except UnsupportedError:
        raise
    except DeadlineError as error:  # The reference would never answer.
        raise InputError(f"{NEEDS_REAL_INPUTS}: {error}") from None
    except Error as error:
        return {}, 0, error


def _timed(call: Call) -> tuple[dict[str, Array], float]:
    started = time.perf_counter()
    results = call.run()
    seconds = time.perf_counter() - started
    return dict(zip(call.fetches, results)), seconds
