"""Writes the lines of a plan that call one step: a NumPy rule, or a compiled region."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from unflow.compiler.backends.fallbacks import CompilerFault, Reason
from unflow.compiler.backends.interface import Context, Region, Step
from unflow.compiler.frontend.deferred_ops import deferred
from unflow.compiler.plan.executables import CompiledRegion
from unflow.compiler.plan.source import Body
from unflow.dtypes import Array
from unflow.ir.sizes import CannotStage
from unflow.ir.values import Apply, Effect, Staged, Tensor, is_typed

Probe = Callable[[Step, float, Sequence[Array], Sequence[Array]], None]
"""Is shown each step after it has run, with its seconds, its inputs and its outputs."""


class CallSites:
    """For the steps of one plan. A plan without a `probe` holds no trace of one."""

    def __init__(self, context: Context, strict: bool, probe: Probe | None) -> None:
        self._context, self._strict, self._probe = context, strict, probe
        self.regions: list[CompiledRegion] = []
        self.on_host: set[Apply] = set()
        """The operations that are written as NumPy calls, which may warn and give views."""
        self._borrowed: set[Staged] = set()

    def copy_inputs(self, body: Body, steering: Mapping[Staged, Step | None]) -> None:
        """Copy these inputs of the plan, except where their only reader does that itself, at less cost."""
        for x, reader in steering.items():
            is_sure = isinstance(reader, Region) and reader.backends and not reader.least_input
            if is_sure and cast(Region, reader).backends[0].copies_borrowed:
                self._borrowed.add(x)
            else:
                _copy(body, x)

    def write(self, body: Body, step: Step) -> None:
        if isinstance(step, Apply):
            self._host(body, step)
        elif not step.backends:
            for apply in step.applies:
                self._host(body, apply)
        elif step.least_input:
            size = " + ".join(f"{body.name(x)}.size" for x in step.inputs)
            with body.under(f"if {size} < {step.least_input:d}:"):
                self.write(body, _without_first_backend(step))
            with body.under("else:"):
                self._region(body, dataclasses.replace(step, backends=step.backends[:1]))
        else:
            self._region(body, step)

    def _host(self, body: Body, apply: Apply) -> None:
        self.on_host.add(apply)
        primitive, arguments = apply.primitive, body.listed(apply.operands)
        typed = is_typed(*apply.operands) or primitive.effect is Effect.CHECK
        function = primitive.specialize(*apply.operands, **apply.params) if typed else None
        if function is None:
            function = primitive.numpy
            arguments += "".join(f"{key}={body.constant(value)}, " for key, value in apply.params.items())
        call = f"{body.constant(function)}({arguments})"
        if apply.outputs:
            call = f"{body.targets(apply.outputs) if apply.many else body.define(apply.outputs[0])} = {call}"
        with self._timed(body, apply, apply.operands):
            body.line(call, apply.node, apply.operands)
        for output in apply.outputs:
            name = body.name(output)
            if not output.type.shape:  # NumPy may have returned a bare scalar.
                body.line(f"{name} = as_tensor({name})")
            if self._strict:
                body.line(f"{body.constant(_verify)}({name}, {body.constant(output)})", apply.node)
        if primitive is deferred:
            body.line(body.call(self._counter_for(apply), ()))

    def _counter_for(self, apply: Apply) -> Callable[[], None]:
        """An op that raised an error while it was staged, and answers when it runs, shows a fault of ours."""
        cause = apply.params["cause"]
        reason = Reason.UNKNOWN_UNTIL_RUN if isinstance(cause, CannotStage) else Reason.UNEXPLAINED
        what = f"node {apply.node.name!r}, which raised {cause!r}"
        return functools.partial(
            self._context.shared.fallbacks.count, "compiler", reason, what, strict=self._strict
        )

    def _region(self, body: Body, region: Region) -> None:
        borrowed = frozenset(self._borrowed.intersection(region.inputs))
        compiled = CompiledRegion(dataclasses.replace(region, borrowed=borrowed), self._context, self._strict)
        if compiled.has_failed:
            for x in borrowed:
                _copy(body, x)
            return self.write(body, _without_first_backend(region))
        self.regions.append(compiled)
        call = body.call(compiled.first, region.inputs)
        if split := compiled.split:
            is_small = f"{body.name(region.inputs[split.position])}.size < {split.least_size:d}"
            call = f"{call} if {is_small} else {body.call(compiled.in_parts, region.inputs)}"
        with self._timed(body, region, region.inputs):
            # A deadline stops a loop, and the error names it.
            body.line(f"results = {call}", next((each.node for each in region.applies if each.blocks), None))
            with body.under("if results is None or results is NotImplemented:"):
                body.line(f"results = {body.constant(compiled.rest)}(results, {body.listed(region.inputs)})")
            body.line(f"({body.targets(region.outputs)}) = results")
            return body.line("del results")

    @contextlib.contextmanager
    def _timed(self, body: Body, step: Step, inputs: Iterable[Tensor]) -> Iterator[None]:
        if self._probe:
            body.line(f"started = {body.constant(time.perf_counter)}()")
        yield
        if self._probe:
            seconds = f"{body.constant(time.perf_counter)}() - started"
            values = f"({body.listed(inputs)}), ({body.listed(step.outputs)})"
            body.line(f"{body.constant(self._probe)}({body.constant(step)}, {seconds}, {values})")


def _copy(body: Body, x: Staged) -> None:
    body.line(f"{body.name(x)} = {body.name(x)}.copy()")


def _without_first_backend(region: Region) -> Region:
    return dataclasses.replace(region, backends=region.backends[1:], least_input=0)


def _verify(array: Any, value: Staged) -> None:
    dtype, shape, _ = value.type
    sizes_agree = shape is None or (
        len(shape) == array.ndim and all(type(a) is not int or a == b for a, b in zip(shape, array.shape))
    )
    if not sizes_agree or (dtype is not None and dtype != array.dtype):
        name = value.producer and value.producer.primitive
        raise CompilerFault(f"{name} gave {array.dtype}{array.shape}, and its rule says {dtype}{shape}")
