"""Compiles a region for its back ends, and passes on the calls that one of them does not answer."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from unflow import dtypes
from unflow._process import background, blas, gate
from unflow._process.paging import page_out
from unflow.compiler.backends import costs
from unflow.compiler.backends.fallbacks import Reason
from unflow.compiler.backends.interface import Backend, Context, Executable, Region
from unflow.compiler.backends.numpy.backend import interpret
from unflow.compiler.plan import splitting
from unflow.dtypes import Array
from unflow.ir.values import Apply, steps_of

_PAUSE, _LONGEST_WAIT = 0.2, 1.0
"""In seconds. Other jobs queue behind one that waits."""


def _declines(*inputs: Array) -> Any:
    return NotImplemented


class LazyExecutable:
    """A region on one back end, which is compiled when it is first needed."""

    def __init__(self, backend: Backend, region: Region, context: Context, strict: bool) -> None:
        self._backend, self._region, self._context, self._strict = backend, region, context, strict
        self._executable: Executable | None = None
        self._lock = gate.Lock()

    def compile(self) -> Executable:
        with self._lock:
            if self._executable is None:
                try:
                    self._executable = self._backend.compile(self._region, self._context)
                except Exception:
                    _count(self._context, self._backend, self._region, Reason.NOT_COMPILED, self._strict)
                    self._executable = _declines
        return self._executable

    def prepare(self) -> None:
        self._backend.prepare(self.compile())

    def __call__(self, *inputs: Array) -> Any:
        return (self._executable or self.compile())(*inputs)

    def stand_down(self) -> None:
        """Free what it has compiled as a stand-in. A call that still needs it compiles it for good."""
        with self._lock:
            if self._context.is_stand_in:
                self._executable, self._context = None, self._context._replace(is_stand_in=False)


class SlowToCompile(LazyExecutable):
    """It passes calls on until it has been compiled, ahead of time or by another thread."""

    def __call__(self, *inputs: Array) -> Any:
        return self._executable(*inputs) if self._executable else NotImplemented


class CompiledRegion:
    """A region on all its back ends. A plan calls `first`, and then `rest` if that gave no answer."""

    def __init__(self, region: Region, context: Context, strict: bool) -> None:
        self._region, self._context, self._strict = region, context, strict
        self._lazy: list[LazyExecutable] = []
        """What only some calls need. It is compiled by the first of them, or ahead of time."""
        self.split = None if region.least_input else splitting.split_of(region, context.threads)
        self._serial: list[Executable] = []
        self._slow: list[LazyExecutable] = []
        self._stand_ins: list[LazyExecutable] = []
        """The back ends after one that is slow to compile. Once that is ready, few calls need them."""
        self._price: float | None = None
        """How long calls take on the stand-ins before compiling beside them pays. None if nothing is left."""
        self._spent = self._last_call = 0.0
        self._job = background.Job()
        self._tiers = _tiers(region)
        self._attempts = [self._compile(*tier) for tier in self._tiers]
        self.first = self._attempts[0]
        if region.least_input:
            self._lazy.clear()
        elif type(self.first) is LazyExecutable:
            self.first = self.first.compile()

    @property
    def has_failed(self) -> bool:
        """Whether its first back end could not compile it."""
        return self.first is _declines

    def _compile(self, backend: Backend, is_slow: bool) -> Executable:
        region, context = self._region, self._context._replace(is_stand_in=bool(self._slow))
        make = functools.partial(
            SlowToCompile if is_slow else LazyExecutable, backend, region, strict=self._strict
        )
        threaded = serial = make(context)
        if self.split and backend.uses_threads and context.threads > 1:
            serial = make(context._replace(threads=1))
        needed = [threaded, serial]
        (self._stand_ins if self._slow else self._slow if is_slow else self._lazy).extend(needed)
        if is_slow:
            self._price = costs.seconds_worth_compiling(len(steps_of(region.applies)))
        self._serial.append(serial)
        return threaded

    def prepare(self) -> None:
        """Compile now all that calls are likely to need."""
        for executable in self._lazy:
            executable.prepare()
        self._compile_slowly()

    def _compile_slowly(self) -> None:
        if self._price is None:
            return
        for executable in self._slow:
            executable.compile()
        for executable in self._stand_ins:
            executable.stand_down()
        self._price = None
        for weights in self._region.weights:  # The compiled code has packed them.
            page_out(weights)

    def _spend(self, seconds: float) -> None:
        """Note a call that the stand-ins took. One call alone never starts a compilation."""
        if self._price is None:
            return
        is_busy = self._spent >= costs.seconds_worth_compiling(0)
        self._spent, self._last_call = self._spent + seconds, time.monotonic()
        if is_busy and not self._job.is_started:
            self._job.start(self._compile_when_due)

    def _compile_when_due(self) -> None:
        """Compiling slows calls down, so it waits until they have paid for it or have paused."""
        limit = time.monotonic() + _LONGEST_WAIT
        while self._spent < (self._price or 0) and time.monotonic() < min(self._last_call + _PAUSE, limit):
            with gate.safe_point():
                time.sleep(_PAUSE / 4)
        self._compile_slowly()

    def rest(self, outcome: Any, *inputs: Array) -> Sequence[Array]:
        return self._go_on(self._attempts, outcome, inputs)

    def in_parts(self, *inputs: Array) -> Any:
        """As `first`, where each thread takes its own rows if there are enough."""
        assert self.split
        results = splitting.run_in_parts(self.split, self._context.threads, self._run_part, *inputs)
        return self.first(*inputs) if results is NotImplemented else results

    def _run_part(self, *inputs: Array) -> Sequence[Array]:
        return self._go_on(self._serial, self._serial[0](*inputs), inputs)

    def _go_on(
        self, attempts: Sequence[Executable], outcome: Any, inputs: Sequence[Array]
    ) -> Sequence[Array]:
        """The region's results, given what the first of the attempts returned."""
        if outcome is not None and outcome is not NotImplemented:
            return outcome
        if borrowed := self._region.borrowed:
            inputs = [x.copy() if value in borrowed else x for value, x in zip(self._region.inputs, inputs)]
        position, started = 0, time.perf_counter()
        while outcome is NotImplemented and position + 1 < len(attempts):
            position += 1
            outcome = attempts[position](*inputs)
        self._spend(time.perf_counter() - started)
        if outcome is not None and outcome is not NotImplemented:
            return outcome
        reasons = [Reason.BEYOND_LIMITS] if outcome is NotImplemented else []
        with blas.Limit(self._context.threads):
            results = interpret(self._region, *inputs, observer=functools.partial(_find_reason, reasons))
        reason = reasons[0] if reasons else Reason.UNEXPLAINED
        _count(self._context, self._tiers[position][0], self._region, reason, self._strict)
        return results


def _tiers(region: Region) -> list[tuple[Backend, bool]]:
    """The region's back ends, each with whether it is compiled only once the region is hot.

    One that would copy many weights comes twice: it first stands in for itself, and reads them in place.
    """
    tiers: list[tuple[Backend, bool]] = []
    for backend in region.backends:
        is_final = not backend.everywhere and not any(is_slow for _, is_slow in tiers)
        if is_final and backend.copies_weights and region.weight_count > costs.FEW_WEIGHTS:
            tiers.append((backend, True))
        tiers.append((backend, backend.compiles_slowly and not backend.everywhere))
    return tiers


def _find_reason(
    reasons: list[Reason], apply: Apply, operands: Sequence[Array], results: Sequence[Array]
) -> None:
    """Note the first value on which kernels are allowed to give up."""
    for x in () if reasons else (*(x for x, of in zip(operands, apply.operands) if x is not of), *results):
        if not x.size:
            reasons.append(Reason.EMPTY_TENSOR)
        elif dtypes.is_float(x.dtype) and not np.isfinite(np.abs(x).sum()):
            reasons.append(Reason.NOT_FINITE)


def _count(context: Context, backend: Backend, region: Region, reason: Reason, strict: bool) -> None:
    what = f"the region from node {region.applies[0].node.name!r}"
    context.shared.fallbacks.count(backend.name, reason, what, strict=strict)
