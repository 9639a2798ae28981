"""Runs a region on a device: it finds or compiles the program for each call's shapes."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import jax

from unflow._process import background, gate
from unflow.compiler.backends.fallbacks import Reason
from unflow.compiler.backends.interface import Context, Region
from unflow.compiler.backends.xla import compiling, weights
from unflow.compiler.backends.xla.devices import Device, is_out_of_memory
from unflow.compiler.backends.xla.padding import bucket
from unflow.compiler.backends.xla.programs import Outline, Program, Shapes
from unflow.compiler.backends.xla.table import Declined
from unflow.dtypes import Array
from unflow.errors import Error
from unflow.ir.sizes import Size

MOST_PROGRAMS = 64
"""How many a region keeps. The one that was used least recently makes room."""
_MOST_ROUTES, _MOST_WAITING = 1024, 8
_USUAL_LENGTHS = 32, 128, 512

log = logging.getLogger("unflow")


@dataclass(eq=False)
class _Compiled:
    """What came of compiling for some shapes."""

    shapes: Shapes
    program: Program | None
    reason: Reason | None = None
    """Why there is no program. None where the shapes do not fit together, and NumPy gives the error."""
    used_at: float = field(default_factory=time.monotonic)


class DeviceExecutable:
    """An `Executable` that also raises where the device fails, or runs out of memory.

    While a model is served, no call waits for XLA. It is padded to a larger program or, if there is none,
    passed on to the CPU, and another thread compiles its own.
    """

    def __init__(self, region: Region, context: Context, device: Device, strict: bool) -> None:
        self._outline, self._shared, self._strict = Outline(region, device), context.shared, strict
        self._compiling = gate.Lock()
        self._weights: dict[Hashable, jax.Array] | None = None
        self.programs: dict[Shapes, _Compiled] = {}
        """It is replaced and never changed, so any thread may read it."""
        self._routes: dict[Shapes, tuple[_Compiled, tuple[int, ...]]] = {}
        self._waiting: dict[Shapes, background.Job] = {}

    def __call__(self, *inputs: Array) -> Any:
        outline = self._outline
        outline.device.require_own_process()
        taken = [inputs[at] for at in outline.positions]
        stated = tuple((at, tuple(taken[at].ravel().tolist())) for at in outline.stated)
        exact = Shapes(tuple([x.shape for x in taken]), stated)
        compiled, sizes = self._routes.get(exact) or self._route(exact)
        compiled.used_at = time.monotonic()
        if compiled.program is None:
            return compiled.reason and self._pass_on(compiled.reason)
        try:
            results = compiled.program.run(taken, sizes)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # A call's own transfer raises ValueError.
            raise outline.device.failure(error) from None
        return self._pass_on(Reason.BEYOND_LIMITS) if results is NotImplemented else results

    def _pass_on(self, reason: Reason) -> Any:
        what = f"the region from node {self._outline.region.applies[0].node.name!r}"
        self._shared.fallbacks.count("xla", reason, what, strict=self._strict)
        return NotImplemented

    def _route(self, exact: Shapes) -> tuple[_Compiled, tuple[int, ...]]:
        if any(0 in shape for shape in exact.inputs):
            return _Compiled(exact, None, Reason.EMPTY_TENSOR), ()
        if len(self._routes) >= _MOST_ROUTES:
            self._routes = {}
        routes, sizes = self._routes, exact.sizes_in(self._outline.padding)
        own = exact.padded_to(_buckets(sizes), self._outline.padding)
        compiled = self.programs.get(own)
        if compiled is None and self._shared.is_serving:
            self._compile_later(own)
            return self._larger(exact, sizes) or _Compiled(own, None, Reason.COMPILING), sizes
        routes[exact] = route = compiled or self._compile(own), sizes
        return route

    def _larger(self, exact: Shapes, sizes: tuple[int, ...]) -> _Compiled | None:
        """The smallest program that is ready, and that a call can be padded to."""
        fitting = [
            compiled
            for shapes, compiled in self.programs.items()
            if compiled.program and len(shapes.buckets) == len(sizes)
            if all(map(int.__ge__, shapes.buckets, sizes))
            if exact.padded_to(shapes.buckets, self._outline.padding) == shapes
        ]
        return min(fitting, key=lambda each: math.prod(each.shapes.buckets), default=None)

    def _compile_later(self, shapes: Shapes) -> None:
        def work() -> None:
            try:
                self._compile(shapes)
            finally:
                del self._waiting[shapes]

        if len(self._waiting) < _MOST_WAITING:
            self._waiting.setdefault(shapes, background.Job()).start(work)

    def _compile(self, shapes: Shapes) -> _Compiled:
        with self._compiling:
            if (compiled := self.programs.get(shapes)) is None:
                compiled = self._attempt(shapes)
                kept = sorted(self.programs.values(), key=lambda each: each.used_at)[1 - MOST_PROGRAMS :]
                self.programs, self._routes = {each.shapes: each for each in (*kept, compiled)}, {}
            return compiled

    def _attempt(self, shapes: Shapes) -> _Compiled:
        sent = self._send_weights()
        with compiling.own_settings(self._device):
            try:
                program = Program(self._outline, shapes, sent, self._device)
            except Declined:
                return _Compiled(shapes, None, Reason.BEYOND_LIMITS)
            except (Error, TypeError, ValueError, IndexError, ZeroDivisionError):
                log.debug("the shapes %s do not fit a region", shapes.inputs, exc_info=True)
                return _Compiled(shapes, None)
            try:
                program.compile(self._shared)
            except jax.errors.JaxRuntimeError as error:
                if is_out_of_memory(error):
                    raise self._outline.device.failure(error) from None
                log.warning("XLA cannot compile a region, so the CPU runs it: %s", error)
                return _Compiled(shapes, None, Reason.NOT_COMPILED)
        return _Compiled(shapes, program)

    @functools.cached_property
    def _device(self) -> Any:
        return self._outline.device.open()

    def _send_weights(self) -> dict[Hashable, jax.Array]:
        with self._compiling, compiling.own_settings(self._device):
            if self._weights is None:
                try:
                    self._weights = weights.sent(self._outline.region, self._device, self._shared)
                except (jax.errors.JaxRuntimeError, ValueError) as error:
                    raise self._outline.device.failure(error) from None
            return self._weights

    def prepare(self) -> None:
        """Send the weights, and compile for the usual sizes. One that does not fit in memory ends that."""
        self._send_weights()
        for count, shapes in enumerate(() if self._shared.is_serving else self._usual_shapes()):
            try:
                self._compile(shapes)
            except Error as error:
                if not count or error.code != "RESOURCE_EXHAUSTED":
                    raise
                log.warning(
                    "no program is prepared for the padded sizes %s or more: %s", shapes.buckets, error
                )
                return

    def _usual_shapes(self) -> Iterator[Shapes]:
        """From the smallest on. There are none if a size is open and cannot be padded."""
        outline, padding = self._outline, self._outline.padding
        stated = [(at, outline.inputs[at].known) for at in outline.stated]
        if any(elements is None for _, elements in stated):
            return
        symbolic = Shapes(*cast(Any, (tuple(x.shape for x in outline.inputs), tuple(stated))))
        for buckets in sorted(_usual_buckets(len(padding.sources), self._shared.most_rows), key=math.prod):
            shapes = symbolic.padded_to(buckets, padding)
            sizes = itertools.chain(*shapes.inputs, *(elements for _, elements in shapes.stated))
            if not any(isinstance(size, Size) for size in sizes) and all(map(all, shapes.inputs)):
                yield shapes


def _buckets(sizes: Sequence[int]) -> tuple[int, ...]:
    """The classes after the batch share one size if they are many, as the entries of sparse columns are."""
    if len(sizes) > 2:
        return bucket(sizes[0]), *[bucket(max(sizes[1:]))] * (len(sizes) - 1)
    return tuple(map(bucket, sizes))


def _usual_buckets(classes: int, most_rows: int) -> list[tuple[int, ...]]:
    """Batches that double, or fewer of them with each of a few lengths."""
    if not classes:
        return [()]
    top = bucket(most_rows)
    batches = {top, *(2**power for power in range(0, top.bit_length(), 1 if classes == 1 else 3))}
    lengths = _USUAL_LENGTHS if classes > 1 else [0]
    return [(batch, *[length] * (classes - 1)) for batch in batches for length in lengths]
