"""The stages of compilation, in order."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from unflow.compiler.backends.interface import Backend
from unflow.compiler.backends.sharing import Shared
from unflow.compiler.frontend.deferred_ops import deferred
from unflow.compiler.frontend.evaluator import Evaluator
from unflow.compiler.frontend.repeated_rows import REPEATS
from unflow.compiler.frontend.type_feedback import TypeFeedback
from unflow.compiler.optimize import FIRST_LOWERING_PASS, PASSES, RULES
from unflow.compiler.optimize.dead_code import remove_dead_code
from unflow.compiler.optimize.retrace import Retracer
from unflow.compiler.plan import REWRITES, Options, Plan, backends_for
from unflow.dtypes import DType
from unflow.errors import Origin, UnsupportedError
from unflow.graph.nodes import FunctionRef, Library
from unflow.ir.resources import Store
from unflow.ir.trace import Pass, Rewrites, Rule, Trace, observer
from unflow.ir.values import Block, Tensor, type_of
from unflow.ir.verify import InvalidProgram, require_types, verify

log = logging.getLogger("unflow")

if TYPE_CHECKING:
    from unflow.compiler.autodiff import Differentiator


class ModelEvaluator(Evaluator):
    """The evaluator of a loaded model. It imports autodiff when a gradient is first needed."""

    def __init__(self, library: Library, store: Store) -> None:
        super().__init__(library, store)
        self.shared = Shared()
        self.options: Callable[[], Options] = Options
        """Gives the options that the model is compiled with now."""

    def compiled(self, function: Callable[..., list[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        from unflow.compiler.callees import CompiledCallee

        return CompiledCallee(function, self.store, self._plan_for)

    def _plan_for(self, record: Callable[[Block], Sequence[Tensor]]) -> tuple[Plan, int]:
        """The plan of a program, and the epoch in which it holds."""
        options = self.options()
        trace = stage(self.store, record, **settings_for(options))
        return Plan(trace.block, options, self.shared), trace.epoch

    @functools.cached_property
    def differentiator(self) -> Differentiator:
        from unflow.compiler.autodiff import Differentiator

        return Differentiator(self.library, self.store)

    def symbolic_gradient(
        self, ref: FunctionRef, inputs: Sequence[Tensor], types: Sequence[DType]
    ) -> list[Tensor]:
        return self.differentiator.symbolic_gradient(ref, inputs, types)


def settings_for(options: Options) -> dict[str, Any]:
    """The arguments of `stage` that follow from a model's options."""
    return {
        "rewrite": options.rewrite and REWRITES not in options.disabled,
        "backends": backends_for(options),
        "disabled": options.disabled,
        "strict": options.strict,
    }


def stage(
    store: Store,
    record: Callable[[Block], Sequence[Tensor]],
    *,
    rewrite: bool,
    backends: Sequence[Backend] = (),
    disabled: Container[str] = (),
    strict: bool = False,
    limit: int | None = None,
    feedback: TypeFeedback | None = None,
    annotate: Callable[[Trace], None] | None = None,
) -> Trace:
    """The program that `record` makes: it adds the block's params and returns its results.

    The `backends` that will run it add their own rules and passes.
    `disabled` names the rules and passes to leave out, and only the first `limit` rewrites take effect.
    One that raises or gives a malformed result is reported and passed over or, with `strict`, raised.
    `annotate` may add to the program once it is simplified, and before its columns are fused.
    """
    rules, passes = _rewrites_for(backends)
    rules = [rule for rule in rules if rewrite and rule.name not in disabled]
    while True:
        trace = Trace(Rewrites(rules, limit))
        trace.feedback, trace.epoch = feedback, store.epoch
        with trace.activate(), np.errstate(all="ignore"):
            trace.block.results = list(record(trace.block))
        if store.epoch == trace.epoch:  # Otherwise it wrote a variable that it had taken for a constant.
            break
    remove_dead_code(trace.block)
    verify(trace.block)
    rewrites = trace.rewrites
    with np.errstate(all="ignore"):
        for each in passes:
            if annotate and each is FIRST_LOWERING_PASS:
                annotate(trace)
                verify(trace.block)
            if rewrite and each.__name__ not in disabled:
                trace.block = (
                    rewrites.attempt(each.__name__, _run, each, trace.block, rewrites) or trace.block
                )
    _report_faults(rewrites, strict)
    return trace


def with_shapes(block: Block, shapes: Sequence[tuple[int, ...] | None], options: Options) -> Block:
    """An optimised program, recorded again for inputs of exactly these shapes. Its weights are the same."""
    rules, _ = _rewrites_for(backends_for(options))
    rewrites = Rewrites(rule for rule in rules if options.is_rewriting and rule.name not in options.disabled)
    with np.errstate(all="ignore"):
        sized = Retracer(block, rewrites).result(shapes)
    verify(sized)
    _report_faults(rewrites, options.strict)
    return sized


def _report_faults(rewrites: Rewrites, strict: bool) -> None:
    for name, fault in rewrites.faults.items():
        if strict:
            raise InvalidProgram(f"the rewrite {name} is at fault: {fault}") from fault
        log.warning("the rewrite %s is at fault, and was passed over", name, exc_info=fault)


def _rewrites_for(backends: Sequence[Backend]) -> tuple[list[Rule], list[Pass]]:
    rules = [*RULES, *(rule for backend in backends for rule in backend.rules)]
    own = [each for backend in backends for each in backend.passes]
    at = PASSES.index(FIRST_LOWERING_PASS)
    passes = [*PASSES[:at], hoist_shared_rows, *own, *PASSES[at:]]
    for backend in backends:
        rules = [new for each in rules if (new := backend.replaces.get(each, each))]
        passes = [new for each in passes if (new := backend.replaces.get(each, each))]
    return rules, passes


def hoist_shared_rows(block: Block, rewrites: Rewrites) -> Block:
    """`f(repeat(row)) -> repeat(f(row))`. It is listed here because it rests on `rows`, above `optimize`."""
    if not any(apply.primitive in REPEATS for apply in block.applies):
        return block
    from unflow.compiler.rows.hoisting import hoist

    return hoist(block, rewrites)


_EVERY_RULE, _EVERY_PASS = _rewrites_for(backends_for(Options()))
NAMES = (*(rule.name for rule in _EVERY_RULE), *(each.__name__ for each in _EVERY_PASS))
"""The names of all rules and passes, those of the back ends too."""


def _run(transform: Pass, before: Block, rewrites: Rewrites) -> Block | None:
    """The verified result of a pass, or None if it found nothing to do."""
    if (after := transform(before, rewrites)) is before:
        return None
    verify(after)
    require_types([*after.params, *after.results], list(map(type_of, [*before.params, *before.results])))
    if watching := observer.get():
        watching.transformed(transform.__name__, before, after)
    return after


def refusals(block: Block) -> dict[Origin, str]:
    """The nodes that cannot be run, with the reasons, unless all lie in branches that a call may not take."""
    found = {
        apply.node: (apply.outputs[0].block is block, str(apply.params["cause"]))
        for apply in block.walk()
        if apply.primitive is deferred and isinstance(apply.params["cause"], UnsupportedError)
    }
    certain = any(outermost for outermost, _ in found.values())
    return {node: reason for node, (_, reason) in found.items()} if certain else {}
