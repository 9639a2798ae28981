"""Turns a program into a Python function, so that a call looks nothing up.

The source holds only names that are made here. All that comes from the model (constants, attrs,
node names) reaches it as the values of those names.
"""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from unflow import deadlines
from unflow.compiler import runtime
from unflow.compiler.native import placement
from unflow.compiler.native.function import Deferred, compile_or_none, compile_region
from unflow.compiler.native.streams import Stream
from unflow.compiler.parallelism import least_batch
from unflow.compiler.partition import Region
from unflow.compiler.sharing import Shared
from unflow.compiler.splitting import run_in_parts, split_of
from unflow.compiler.steps import Steps, steps_of
from unflow.core import prims as p
from unflow.core.values import Apply, Block, Effect, Staged, Tensor, as_tensor, is_typed
from unflow.dtypes import Array
from unflow.errors import Error, Origin

log = logging.getLogger("unflow")


class Options(NamedTuple):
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
    """On, a failure to compile is raised and not worked around, and host results are held to their types."""


class Probe(Protocol):
    """Watches a plan that is written for it. Other plans hold no trace of it."""

    def session(self, region: Region, threads: runtime.Threads, shared: Shared) -> runtime.Session: ...

    def marks(self, region: placement.Compiled) -> Array | None:
        """Where machine code notes its steps' times. With None, there is to be no machine code."""

    def lowers(self, region: placement.Compiled) -> bool:
        """Without machine code, whether ONNX Runtime takes its place. Otherwise the host does."""

    def record(self, step: Apply | Region, started: float, ended: float, inputs: Any, outputs: Any) -> None:
        """After each host step and region, with its operands and results."""


class Plan:
    """`run` takes the block's params and returns a tuple. Pass what it raises to `blame`."""

    def __init__(
        self, block: Block, options: Options, shared: Shared | None = None, probe: Probe | None = None
    ) -> None:
        self.block, shared = block, shared or Shared()
        shared.share_constants(block)
        writer = _Writer(
            options,
            shared,
            probe,
            steps_of(block, lower_all=options.lower_all, machine_code=options.machine_code),
        )
        writer.heavy_count = sum(apply.primitive.heavy for apply in block.walk())
        name = writer.function(block.params, lambda body: body.returning(block, 1))
        self.steps, self._origins, self._namespace = writer.steps, writer.origins, writer.namespace
        exec(compile("\n".join(writer.lines), "<plan>", "exec"), self._namespace)
        self.run: Callable[..., tuple[Any, ...]] = self._namespace[name]
        regions = [
            step for step in self.steps[block] if isinstance(step, Region) and id(step) not in writer.on_host
        ]
        if len(regions) < len(self.steps[block]):
            self.run = np.errstate(all="ignore")(self.run)
        self._reserves = writer.reserves
        made = {x for region in regions for x in region.outputs}
        new = {x for x in block.results if type(x) is Staged and x in made}
        self.gives_new_arrays = len(new) == len(block.results)
        """Whether no result can share memory with an input, a constant or another result."""

    def prepare(self) -> None:
        """Compile now what only a large call needs."""
        for reserve in self._reserves:
            reserve.open()

    def blame(self, error: Exception) -> Error:
        if isinstance(error, _WrongType):
            raise error
        origin, traceback = Origin("", ""), error.__traceback__
        while traceback is not None:
            if traceback.tb_frame.f_globals is self._namespace:
                origin = self._origins[traceback.tb_lineno - 1] or origin
            traceback = traceback.tb_next
        return origin.blame(error)


class _WrongType(AssertionError):
    pass


def _verify(array: Any, value: Staged) -> None:
    dtype, shape, _ = value.type
    sizes_agree = shape is None or (
        len(shape) == array.ndim and all(type(a) is not int or a == b for a, b in zip(shape, array.shape))
    )
    if not sizes_agree or (dtype is not None and dtype != array.dtype):
        name = value.producer and value.producer.primitive
        raise _WrongType(f"{name} gave {array.dtype}{array.shape}, and its rule says {dtype}{shape}")


class _Writer:
    def __init__(
        self,
        options: Options,
        shared: Shared,
        probe: Probe | None,
        steps: Steps,
    ) -> None:
        self.options, self.shared, self.probe, self.steps = options, shared, probe, steps
        self.compile_region = compile_region if options.strict else compile_or_none
        self.reserves: list[runtime.Reserve] = []
        self.on_host: set[int] = set()
        """The ids of the regions that are written as host steps, which may warn and give views."""
        self.heavy_count = 0
        self.lines: list[str] = []
        self.origins: list[Origin | None] = []
        self.namespace: dict[str, Any] = {"as_tensor": as_tensor, "check_deadline": deadlines.check}
        self._globals: dict[int, str] = {}
        self._serials = itertools.count()

    def constant(self, value: Any) -> str:
        if id(value) not in self._globals:
            if type(value) is np.ndarray:
                value.flags.writeable = False  # A view of it may be returned to the caller.
            self._globals[id(value)] = name = self.fresh("c")
            self.namespace[name] = value
        return self._globals[id(value)]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def function(self, params: Sequence[Staged], write: Callable[[_Body], None]) -> str:
        name, body = self.fresh("f"), _Body(self)
        body.line(0, f"def {name}({', '.join(map(body.define, params))}):")
        write(body)
        self.lines += body.lines
        self.origins += body.origins
        return name


class _Body:
    """One generated function. Each conditional and loop has its own, so nesting has no limit."""

    def __init__(self, writer: _Writer) -> None:
        self.writer = writer
        self.lines: list[str] = []
        self.origins: list[Origin | None] = []
        self.names: dict[Staged, str] = {}
        self._spare: list[str] = []

    def line(self, depth: int, text: str, origin: Origin | None = None) -> None:
        self.lines.append("    " * depth + text)
        self.origins.append(origin)

    def define(self, value: Staged) -> str:
        # Taking over the name of a value that is done with frees its memory.
        self.names[value] = self._spare.pop() if self._spare else self.writer.fresh("v")
        return self.names[value]

    def name(self, value: Tensor) -> str:
        return self.names[value] if type(value) is Staged else self.writer.constant(value)

    def listed(self, values: Iterable[Tensor]) -> str:
        return "".join(f"{self.name(value)}, " for value in values)

    def returning(self, block: Block, depth: int) -> None:
        self.block(block, depth)
        self.line(depth, f"return ({self.listed(block.results)})")

    def block(self, block: Block, depth: int, used_later: Iterable[Staged] = ()) -> None:
        exported = {value for value in (*used_later, *block.results) if type(value) is Staged}
        steps = self.writer.steps[block]
        inputs = [step.inputs if isinstance(step, Region) else step.inputs() for step in steps]
        last_use = {value: index for index, values in enumerate(inputs) for value in values}
        last_use |= dict.fromkeys(exported, len(steps))
        for index, step in enumerate(steps):
            if isinstance(step, Stream):
                self._stream(step, depth)
            elif isinstance(step, placement.Compiled):
                self._machine_code(step, depth)
            elif isinstance(step, Region):
                self._region(step, depth)
            elif step.blocks:
                self._control(step, inputs[index], depth)
            else:
                self._host(step, depth)
            for value in dict.fromkeys(inputs[index]):
                if last_use[value] == index and value.block is block and value.producer:
                    self._spare.append(self.names[value])

    def _targets(self, values: Iterable[Staged]) -> str:
        return "".join(f"{self.define(value)}, " for value in values)

    def _start_clock(self, depth: int) -> None:
        if self.writer.probe:
            self.line(depth, f"started = {self.writer.constant(time.perf_counter)}()")

    def _report(self, step: Apply | Region, inputs: Iterable[Tensor], depth: int) -> None:
        if probe := self.writer.probe:
            constant = self.writer.constant
            times = f"started, {constant(time.perf_counter)}()"
            values = f"({self.listed(inputs)}), ({self.listed(step.outputs)})"
            self.line(depth, f"{constant(probe)}.record({constant(step)}, {times}, {values})")

    def _host(self, apply: Apply, depth: int) -> None:
        constant, primitive = self.writer.constant, apply.primitive
        arguments = self.listed(apply.operands)
        typed = is_typed(*apply.operands) or primitive.effect is Effect.CHECK
        function = primitive.specialize(*apply.operands, **apply.params) if typed else None
        if function is None:
            function = primitive.numpy
            arguments += "".join(f"{key}={constant(value)}, " for key, value in apply.params.items())
        call = f"{constant(function)}({arguments})"
        if apply.outputs:
            call = f"{self._targets(apply.outputs) if apply.many else self.define(apply.outputs[0])} = {call}"
        self._start_clock(depth)
        self.line(depth, call, apply.node)
        self._report(apply, apply.operands, depth)
        for output in apply.outputs:
            if not output.type.shape:  # NumPy may have returned a bare scalar.
                self.line(depth, f"{self.names[output]} = as_tensor({self.names[output]})")
            if self.writer.options.strict:
                self.line(depth, f"{constant(_verify)}({self.names[output]}, {constant(output)})", apply.node)

    def _threads(self, region: Region) -> runtime.Threads:
        alone = sum(apply.primitive.heavy for apply in region.applies) == self.writer.heavy_count
        return runtime.Threads(self.writer.options.threads, alone)

    def _reserve(self, region: Region, open_session: Callable[..., runtime.Session]) -> runtime.Reserve:
        reserve = runtime.Reserve(region, self._threads(region), self.writer.shared, open_session)
        self.writer.reserves.append(reserve)
        return reserve

    def _in_parts(self, region: Region, function: Callable[..., Any] | None = None) -> str:
        """An expression for the results of a large batch, which is false for others. It may be empty."""
        writer = self.writer
        split = None if writer.probe or writer.options.threads == 1 else split_of(region)
        if split is None:
            return ""
        writer.reserves.append(
            reserve := runtime.Reserve(region, runtime.ONE_THREAD, writer.shared, runtime.Session)
        )
        run = reserve if function is None else lambda *part: function(*part) or reserve(*part)
        call = writer.constant(functools.partial(run_in_parts, split, writer.options.threads, run))
        size = f"{self.name(region.inputs[split.position])}.size"
        return f"({size} >= {split.least_size:d} and {call}({self.listed(region.inputs)}))"

    def _machine_code(self, region: placement.Compiled, depth: int) -> None:
        writer, arguments, marks = self.writer, self.listed(region.inputs), None
        if writer.probe and (marks := writer.probe.marks(region)) is None:
            return (self._region if writer.probe.lowers(region) else self._on_host)(region, depth)
        most_work = placement.most_work(region, writer.options.threads) if region.lowers else None
        if (function := writer.compile_region(region, most_work, marks)) is None:
            return (self._region if region.lowers else self._on_host)(region, depth)
        otherwise: Callable[..., Any] = functools.partial(runtime.replay, region)
        if region.lowers:
            otherwise = self._reserve(region, runtime.Session)
        self._start_clock(depth)
        in_parts = region.lowers and self._in_parts(region, function)
        self.line(
            depth,
            f"results = {f'{in_parts} or ' if in_parts else ''}{writer.constant(function)}({arguments})",
        )
        call = f"{writer.constant(otherwise)}({arguments})"
        self.line(depth, f"({self._targets(region.outputs)}) = {call} if results is None else results")
        self.line(depth, "del results")
        return self._report(region, region.inputs, depth)

    def _stream(self, stream: Stream, depth: int) -> None:
        writer, arguments, marks = self.writer, self.listed(stream.inputs), None
        if writer.probe and (marks := writer.probe.marks(stream)) is None:
            return self._on_host(stream, depth)
        size = " + ".join(f"{self.name(x)}.size" for x in stream.inputs)
        self.line(depth, f"if {size} < {stream.least_input:d}:")
        (self._region if stream.is_heavy else self._on_host)(stream, depth + 1)
        self.line(depth, "else:")
        deferred = Deferred(stream, functools.partial(writer.compile_region, stream, None, marks))
        self._start_clock(depth + 1)
        self.line(depth + 1, f"({self.listed(stream.outputs)}) = {writer.constant(deferred)}({arguments})")
        return self._report(stream, stream.inputs, depth + 1)

    def _on_host(self, region: Region, depth: int) -> None:
        self.writer.on_host.add(id(region))
        for apply in region.applies:
            self._host(apply, depth)

    def _region(self, region: Region, depth: int) -> None:
        constant, options = self.writer.constant, self.writer.options
        open_session = self.writer.probe.session if self.writer.probe else runtime.Session
        if options.threads > 1 and least_batch(region):
            call = f"{constant(self._reserve(region, open_session))}({self.listed(region.inputs)})"
            call = f"{in_parts} or {call}" if (in_parts := self._in_parts(region)) else call
            self._start_clock(depth)
            self.line(depth, f"({self._targets(region.outputs)}) = {call}")
            self._report(region, region.inputs, depth)
            return
        try:
            session = open_session(region, self._threads(region), self.writer.shared)
        except Exception:
            if options.strict:
                raise
            log.debug("ONNX Runtime cannot compile a region, which runs on NumPy", exc_info=True)
            self._on_host(region, depth)
            return
        feeds = ", ".join(f"{constant(name)}: {self.name(value)}" for name, value in session.feeds.items())
        replay = f"{constant(functools.partial(runtime.replay, region))}({self.listed(region.inputs)})"
        in_parts, targets = self._in_parts(region), self._targets(region.outputs)
        guard = "_, " * (len(session.output_names) - len(region.outputs))
        constant(session)
        self._start_clock(depth)
        if in_parts:
            self.line(depth, f"if results := {in_parts}:")
            self.line(depth + 1, f"({targets}), results = results, None")
            self.line(depth, "else:")
            depth += 1
        self.line(depth, "try:")
        self.line(
            depth + 1,
            f"{targets}{guard}= {constant(session.run)}({constant(session.output_names)}, {{{feeds}}}, None)",
        )
        self.line(depth, "except Exception:")
        self.line(depth + 1, f"({targets}) = {replay}")
        self._report(region, region.inputs, depth)

    def _control(self, apply: Apply, inputs: list[Staged], depth: int) -> None:
        params = list(dict.fromkeys(inputs))
        write = _Body._loop if apply.primitive is p.loop_p else _Body._branch
        call = f"{self.writer.function(params, lambda body: write(body, apply))}({self.listed(params)})"
        self.line(depth, f"({self._targets(apply.outputs)}) = {call}", apply.node)

    def _branch(self, apply: Apply) -> None:
        self.line(1, f"index = {self.name(apply.operands[0])}.item()")
        for index, block in enumerate(apply.blocks[:-1]):
            self.line(1, f"if index == {index}:")
            self.returning(block, 2)
        self.returning(apply.blocks[-1], 1)

    def _loop(self, apply: Apply) -> None:
        test, body = apply.blocks
        first = self.listed(apply.operands)
        values = self._targets(test.params)
        self.line(1, f"({values}) = ({first})")
        self.line(1, "while True:")
        self.block(test, 2, used_later=body.uses())
        self.line(2, f"if not {self.name(test.results[0])}:")
        self.line(3, f"return ({values})")
        self.block(body, 2)
        self.line(2, f"({values}) = ({self.listed(body.results)})")
        self.line(2, "check_deadline()")
