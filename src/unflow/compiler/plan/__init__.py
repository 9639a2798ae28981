"""Turns a program into a Python function, so that a call looks nothing up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from unflow import prims as p
from unflow._process import blas
from unflow.compiler.backends import costs
from unflow.compiler.backends.fallbacks import CompilerFault
from unflow.compiler.backends.interface import Backend, Context, Region, Steps
from unflow.compiler.backends.llvm.backend import MachineCode
from unflow.compiler.backends.llvm.control.backend import MachineLoops, TiledLoops
from unflow.compiler.backends.llvm.tiled.backend import TiledCode
from unflow.compiler.backends.narrow_tables import with_narrow_tables
from unflow.compiler.backends.onnx.backend import OnnxRuntime
from unflow.compiler.backends.precision import Narrowing
from unflow.compiler.backends.sharing import Shared
from unflow.compiler.backends.xla import devices
from unflow.compiler.frontend.deferred_ops import deferred
from unflow.compiler.plan.borrowing import steering_inputs
from unflow.compiler.plan.call_sites import CallSites, Probe
from unflow.compiler.plan.placement import place
from unflow.compiler.plan.python_loops import PythonLoops
from unflow.compiler.plan.source import Body, Source
from unflow.errors import Error
from unflow.ir.values import Apply, Block, Staged, is_typed

COMPILER, REWRITES, RECURRING_SHAPES = "compiler", "rewrites", "recurring_shapes"
"""Switching these off leaves nothing compiled, nothing rewritten, and no program for exact shapes."""


class Options(NamedTuple):
    """How a model is compiled. Pickled models hold these by position, so new ones go last."""

    threads: int = 1
    compile: bool = True
    """Off, every call walks the graph on NumPy."""
    rewrite: bool = True
    """Off, the program stays as the ops recorded it."""
    lower_all: bool = False
    """On, even the smallest region goes to ONNX Runtime."""
    machine_code: bool | None = None
    """Whether steps become machine code. By default they do where that pays."""
    strict: bool = False
    """On, a fallback that shows a fault of ours is raised, and host results are held to their types."""
    disabled: frozenset[str] = frozenset()
    """The names of the rules, passes and back ends that are switched off."""
    drives_outer_loops: bool = False
    """On, only loops inside others become machine code. That is for calls that machine code passes on."""
    is_complete: bool = False
    """Whether the plan is prepared before its first call, so that the time to a first answer is no object."""
    narrowing: Narrowing | None = None
    device: str = devices.CPU

    @property
    def accelerator(self) -> devices.Device | None:
        """The device that takes the dense work, unless the CPU's own back ends do."""
        return None if "xla" in self.disabled else devices.parse(self.device)

    @property
    def is_rewriting(self) -> bool:
        return self.rewrite and REWRITES not in self.disabled


def backends_for(options: Options) -> list[Backend]:
    """The back ends, in the order in which they take operations. NumPy runs the rest."""
    backends: list[Backend] = [OnnxRuntime(everywhere=options.lower_all)]
    if device := options.accelerator:
        from unflow.compiler.backends.xla.backend import Xla

        on_cpu = PythonLoops(functools.partial(_plan_on_cpu, options))
        backends = [Xla(device, on_cpu, everywhere=options.lower_all, strict=options.strict)]
        options = options._replace(disabled=options.disabled | {TiledCode.name})
    if options.machine_code is not False:
        backends.append(TiledCode(everywhere=options.lower_all))
        shared = PythonLoops(functools.partial(_plan_with_python_loops, options)), options.drives_outer_loops
        if TiledCode.name not in options.disabled:
            backends.append(TiledLoops(*shared, everywhere=options.lower_all))
        if MachineCode.name not in options.disabled:
            backends.append(MachineLoops(*shared, everywhere=bool(options.machine_code)))
        backends.append(MachineCode(everywhere=bool(options.machine_code), is_complete=options.is_complete))
    return [backend for backend in backends if backend.name not in options.disabled]


class Plan:
    """`run` takes the block's params and returns a tuple. Pass what it raises to `blame`."""

    def __init__(
        self, block: Block, options: Options, shared: Shared | None = None, probe: Probe | None = None
    ) -> None:
        self.exact_block, shared = block, shared or Shared()
        """The program as it was given. In `block`, look-ups may read narrow copies of their tables."""
        self.block = block = (
            block if options.accelerator else with_narrow_tables(block, options.narrowing, shared)
        )
        self.context = Context(block, options.threads, shared)
        self.context.shared.share_constants(block)
        self.steps = place(block, backends_for(options), options.narrowing)
        sites = CallSites(self.context, options.strict, probe)
        self._source, writer = Source(), _Writer(self.steps, sites)

        def write(body: Body) -> None:
            sites.copy_inputs(body, steering_inputs(block, self.steps[block]))
            writer.returning(body, block)

        name = self._source.function(block.params, write)
        self.run: Callable[..., tuple[Any, ...]] = self._source.load(name)
        if sites.on_host:
            self.run = np.errstate(all="ignore")(self.run)
        if any(map(_may_use_blas, sites.on_host)):
            self.run = blas.Limit(options.threads).around(self.run)
        self._unprepared = sites.regions
        self.length = sum(1 for _ in block.walk())
        compiled = {apply for apply in block.applies if not apply.blocks} - sites.on_host
        new = {x for x in block.results if type(x) is Staged and x.producer in compiled}
        self.gives_new_arrays = len(new) == len(block.results)
        """Whether no result can share memory with an input, a constant or another result."""

    def prepare(self) -> None:
        """Compile now what would otherwise wait for a large call, or for many calls."""
        for region in self._unprepared:
            region.prepare()
        self._unprepared = []

    @property
    def narrow_layers(self) -> list[Apply]:
        """The operations that compute in a narrower type once the plan is prepared."""
        regions = (step for steps in self.steps.values() for step in steps if isinstance(step, Region))
        narrow = {apply for region in regions for apply in region.narrow_layers}
        return [apply for apply in self.block.walk() if apply in narrow]

    @property
    def copies_many_weights(self) -> bool:
        """Whether a further plan like it would take much memory, since its back ends cannot share weights."""
        regions = [step for steps in self.steps.values() for step in steps if isinstance(step, Region)]
        copied = sum(
            region.weight_count
            for region in regions
            if any(backend.copies_weights for backend in region.backends)
            and not any(backend.compiles_slowly for backend in region.backends)
        )
        return copied > costs.FEW_WEIGHTS

    def blame(self, error: Exception) -> Error:
        if isinstance(error, CompilerFault):
            raise error
        return self._source.blame(error)


def _plan_with_python_loops(options: Options, block: Block, context: Context) -> Plan:
    """A stand-in starts soon. Any other is compiled in full, so that a request always gives the same bits."""
    disabled = options.disabled | {TiledCode.name} if context.is_stand_in else options.disabled
    options = options._replace(threads=context.threads, drives_outer_loops=True, disabled=disabled)
    plan = Plan(block, options._replace(is_complete=not context.is_stand_in), context.shared)
    if not context.is_stand_in:
        plan.prepare()
    return plan


def _plan_on_cpu(options: Options, block: Block, context: Context) -> Plan:
    """For the calls that a device passes on."""
    return Plan(
        block, options._replace(device=devices.CPU, narrowing=None, is_complete=False), context.shared
    )


def _may_use_blas(apply: Apply) -> bool:
    """Whether a NumPy rule may multiply or decompose matrices."""
    if apply.primitive.oblivious and not apply.primitive.heavy:
        return False
    return apply.primitive is deferred or any(
        not is_typed(x) or (x.ndim > 1 and x.dtype.kind in "fcV") for x in apply.operands
    )


class _Writer(NamedTuple):
    """Writes blocks. Each conditional and loop has a function of its own, so nesting has no limit."""

    steps: Steps
    sites: CallSites

    def returning(self, body: Body, block: Block) -> None:
        self._block(body, block)
        body.line(f"return ({body.listed(block.results)})")

    def _block(self, body: Body, block: Block, used_later: Iterable[Staged] = ()) -> None:
        exported = {value for value in (*used_later, *block.results) if type(value) is Staged}
        steps = self.steps[block]
        inputs = [step.inputs if isinstance(step, Region) else step.inputs() for step in steps]
        last_use = {value: index for index, values in enumerate(inputs) for value in values}
        last_use |= dict.fromkeys(exported, len(steps))
        for index, step in enumerate(steps):
            used = list(dict.fromkeys(inputs[index]))
            if isinstance(step, Apply) and step.blocks:
                self._control(body, step, used)
            else:
                self.sites.write(body, step)
            for value in used:
                if last_use[value] == index and value.block is block and value.producer:
                    body.release(value)

    def _control(self, body: Body, apply: Apply, params: list[Staged]) -> None:
        write = self._loop if apply.primitive is p.loop_p else self._branch
        name = body.source.function(params, lambda inner: write(inner, apply))
        body.line(f"({body.targets(apply.outputs)}) = {name}({body.listed(params)})", apply.node)

    def _branch(self, body: Body, apply: Apply) -> None:
        body.line(f"index = {body.name(apply.operands[0])}.item()")
        for index, block in enumerate(apply.blocks[:-1]):
            with body.under(f"if index == {index}:"):
                self.returning(body, block)
        self.returning(body, apply.blocks[-1])

    def _loop(self, body: Body, apply: Apply) -> None:
        test, step = apply.blocks
        first, values = body.listed(apply.operands), body.targets(test.params)
        body.line(f"({values}) = ({first})")
        with body.under("while True:"):
            self._block(body, test, used_later=step.uses())
            with body.under(f"if not {body.name(test.results[0])}:"):
                body.line(f"return ({values})")
            self._block(body, step)
            body.line(f"({values}) = ({body.listed(step.results)})")
            body.line("check_deadline()")
