"""Compares a compiled plan with the plain program on a real input, and switches off what makes them differ.

The plain program is the one that the ops recorded, without rewrites, run one operation at a time on NumPy.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unflow import dtypes
from unflow import prims as p
from unflow._process import blas, gate
from unflow.compiler.backends.narrow_tables import with_paged_tables
from unflow.compiler.frontend.deferred_ops import deferred
from unflow.compiler.frontend.type_feedback import GuardFailed
from unflow.compiler.optimize import rounding
from unflow.compiler.plan import COMPILER, Plan, backends_for
from unflow.compiler.rows import RowsInterfere
from unflow.dtypes import Array
from unflow.errors import DeadlineError, Error
from unflow.ir.interpret import FrugalInterpreter
from unflow.ir.trace import Trace, eagerly
from unflow.ir.values import Apply, Block, Effect
from unflow.model.entry import Entry
from unflow.model.variants import Variant

_ULPS = 32
"""How far jitter moves a number. It covers the error of a sum of some thousands of terms."""

Outcome: TypeAlias = Sequence[Array] | Error
"""A call's results, or its error."""


class Inconclusive(Exception):
    """The call cannot be checked. The message says why, and holds nothing of the input."""


class Verdict(NamedTuple):
    compiled: Outcome
    plain: Outcome
    differing: list[Array]
    """For each result, a mask of the elements that differ. It is empty if either side has failed."""
    culprits: list[str]
    """The names of what made the two differ, which is now switched off. It is empty if they agree."""


class SelfCheck:
    """Checks the calls of one entry. The plain program may hold up to `most_bytes` of tensors at a time."""

    def __init__(self, entry: Entry, most_bytes: float = np.inf) -> None:
        self._entry, self._most_bytes = entry, most_bytes
        self._plain: dict[Plan, Block] = {}
        """The plain program of the plan that was checked last."""

    def __call__(self, arrays: Sequence[Array]) -> Verdict:
        """A call that touches state or draws random numbers is not run. Deadlines are honoured."""
        with gate.entered(), blas.Limit(self._entry.options.threads):
            return self._check(arrays)

    def _check(self, arrays: Sequence[Array]) -> Verdict:
        plan, stage = self._compiled_for(arrays)
        if plan not in self._plain:
            self._plain = {plan: _repeatable(stage(rewrite=False).block)}
        plain = self._plain[plan]
        case = _Case(plain, arrays, self._most_bytes, is_narrow=bool(self._entry.options.narrowing))
        compiled = case.run_plan(plan)
        verdict = Verdict(compiled, case.plain, case.differing(compiled), [])
        if case.agrees(compiled):
            return verdict
        if not case.agrees(case.interpret(plain)):
            raise Inconclusive("the model gives another answer each time")
        while True:
            culprits = self._culprits(case, plan, stage)
            verdict.culprits.extend(culprits)
            self._entry.compilation.switch_off(culprits)
            try:
                plan, stage = self._compiled_for(arrays)
                if case.agrees(case.run_plan(plan)):
                    return verdict
            except (Inconclusive, DeadlineError):
                return verdict

    def _compiled_for(self, arrays: Sequence[Array]) -> tuple[Plan, Callable[..., Trace]]:
        """The plan that serves these inputs, and a function that records its program with other settings."""
        (plan, variant), assumption = repeatable_plan(self._entry, arrays), self._entry.assumption_for(arrays)
        return plan, functools.partial(self._entry.stage, assumption, variant.feedback, annotate=None)

    def _culprits(self, case: _Case, plan: Plan, stage: Callable[..., Trace]) -> list[str]:
        """The first rewrite that changes the answer, or else the back ends without which it is right."""
        options, fired = self._entry.options, stage().rewrites.fired

        def is_wrong_after(count: int) -> bool:
            return not case.agrees(case.interpret(stage(limit=count).block))

        try:
            if fired and not case.agrees(case.interpret(plan.exact_block)):
                return [fired[bisect.bisect_left(range(1, len(fired)), True, key=is_wrong_after)]]
        except (Inconclusive, DeadlineError):  # The answer is known to be wrong, so no rewrite is trusted.
            return list(dict.fromkeys(fired))
        backends = [backend.name for backend in reversed(backends_for(options))]
        for count in range(1, len(backends) + 1):
            for suspects in itertools.combinations(backends, count):
                without = options._replace(disabled=options.disabled.union(suspects))
                if case.agrees(case.run_plan(Plan(plan.block, without))):
                    return list(suspects)
        return [COMPILER]


def repeatable_plan(entry: Entry, arrays: Sequence[Array]) -> tuple[Plan, Variant]:
    """The plan that serves these inputs, and its variant, if it gives them one answer and changes nothing."""
    variant = entry.compile(entry.assumption_for(arrays))
    if variant.plan is None or not p.meets_preconditions(variant.plan.block, arrays):
        raise Inconclusive("it is not compiled")
    if variant.uses_state:
        raise Inconclusive("it touches variables or tables that change")
    _repeatable(variant.plan.block)
    return variant.plan, variant


def _repeatable(block: Block) -> Block:
    """The block, if running it again changes nothing and gives the same answer."""
    for apply in block.walk():
        # A deferred op that may touch state has marked the whole call as doing so.
        if apply.effect in (Effect.RANDOM, Effect.STATE) and not (
            apply.blocks or apply.primitive is deferred or apply.primitive.repeatable
        ):
            raise Inconclusive("it draws random numbers, or depends on something other than its inputs")
    return block


class _Case:
    """One input, and the plain program's answer to it."""

    def __init__(self, plain: Block, arrays: Sequence[Array], most_bytes: float, *, is_narrow: bool) -> None:
        self.arrays, self._most_bytes, self._is_narrow = arrays, most_bytes, is_narrow
        self.plain = self.interpret(plain)
        self._jittered = functools.cache(functools.partial(self.interpret, plain))
        self._jitters = list(rounding.jitters(_ULPS))

    def interpret(self, block: Block, jitter: rounding.Jitter | None = None) -> Outcome:
        if not p.meets_preconditions(block, self.arrays):
            raise Inconclusive("its sizes are beyond those that can be compiled")
        block = with_paged_tables(block) if self._is_narrow else block
        interpreter = _BoundedInterpreter(block, jitter, self._most_bytes)
        with eagerly():
            return _outcome(lambda: interpreter.call(block, *self.arrays), lambda error: error)

    def run_plan(self, plan: Plan) -> Outcome:
        if self._is_narrow:  # Calibration has held the back ends to the rewritten program.
            return self.interpret(plan.exact_block)
        plan.prepare()  # Otherwise a back end that is slow to compile would not answer yet.
        return _outcome(lambda: plan.run(*self.arrays), plan.blame)

    def agrees(self, outcome: Outcome) -> bool:
        if isinstance(outcome, Error) or isinstance(self.plain, Error):
            return isinstance(outcome, Error) and isinstance(self.plain, Error)
        return not any(mask.any() for mask in self.differing(outcome))

    def differing(self, outcome: Outcome) -> list[Array]:
        plain = self.plain
        if isinstance(outcome, Error) or isinstance(plain, Error):
            return []
        runs = map(self._jittered, self._jitters)
        jittered = ([None] * len(plain) if isinstance(run, Error) else run for run in runs)
        return rounding.unexplained(list(map(_excess, outcome, plain)), plain, jittered)


def _outcome(run: Callable[[], Sequence[Array]], blame: Callable[[Exception], Exception]) -> Outcome:
    try:
        return run()
    except Exception as cause:
        if any(isinstance(each, GuardFailed | RowsInterfere) for each in (cause, cause.__context__)):
            raise Inconclusive("a guard sends it another way") from None
        error = blame(cause)
        if isinstance(error, DeadlineError) or not isinstance(error, Error):
            raise error from None
        if error.code == "RESOURCE_EXHAUSTED":
            raise Inconclusive("the check would take too much memory") from None
        return error


def _excess(got: Array, plain: Array) -> Array:
    """By how much each element is beyond the tolerance of its type."""
    if (got.dtype, got.shape) != (plain.dtype, plain.shape):
        return np.array(np.inf)
    if plain.dtype.hasobject and plain.size and type(plain.flat[0]) is not bytes:
        return np.zeros(plain.shape)  # A handle or a list is another object in each run.
    if not rounding.is_inexact(plain.dtype):
        return rounding.gaps(got, plain)
    # Where the plain program overflows, a rewrite need not.
    finite = np.isfinite(plain)
    sizes = np.where(finite, np.abs(plain), 0).astype(float)
    relative, share = dtypes.tolerances(plain.dtype)
    return np.where(finite, rounding.gaps(got, plain) - relative * sizes - share * sizes.max(initial=0), 0)


class _BoundedInterpreter(FrugalInterpreter):
    """Stops at a limit of memory."""

    def __init__(self, block: Block, jitter: rounding.Jitter | None, most_bytes: float) -> None:
        super().__init__(block)
        self._jittered, self._most_bytes = rounding.JitteredInterpreter(jitter), most_bytes

    def evaluate(self, apply: Apply, operands: Sequence[Array]) -> Sequence[Array]:
        return super().evaluate(apply, operands) if apply.blocks else self._jittered.evaluate(apply, operands)

    def release(self, apply: Apply) -> None:
        if sum(x.nbytes for x in self.values.values() if 0 not in x.strides) > self._most_bytes:
            raise Error("the limit of memory is reached", code="RESOURCE_EXHAUSTED")
        super().release(apply)
