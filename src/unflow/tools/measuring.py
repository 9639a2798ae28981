"""Measures a compiled program, kernel by kernel.

The program is planned once more, with a clock round each host step and each region, which gives their real
times. Each region's back end then divides its time among its kernels.
"""

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unflow import dtypes, proto
from unflow.compiler.backends.interface import Region, Step
from unflow.compiler.backends.numpy.backend import NumPy, interpret
from unflow.compiler.backends.sharing import Shared
from unflow.compiler.frontend.deferred_ops import Outputs
from unflow.compiler.plan import Options, Plan
from unflow.dtypes import Array, DType
from unflow.errors import Origin
from unflow.ir.resources import Resource
from unflow.ir.values import Apply, Block, Staged, as_tensor


@dataclass
class Output:
    datatype: int
    shape: tuple[int, ...]
    size: int
    alias: int = -1
    """The position of the input whose memory it shares."""


@dataclass(eq=False)
class Kernel:
    apply: Apply
    name: str
    place: str
    outputs: list[Output] = field(default_factory=list)
    inputs: list[tuple["Kernel", int] | None] = field(default_factory=list)
    """For each operand, the kernel and output that it comes from; None for a constant or a feed."""
    calls: int = 0
    seconds: float = 0
    """Of all its calls in one run."""

    @property
    def node(self) -> Origin:
        return self.apply.node


def _described(array: Array, inputs: Sequence[Any]) -> Iterator[Output]:
    datatype, size = dtypes.to_datatype(array.dtype), array.nbytes
    if array.dtype.hasobject and array.size:
        first = array.flat[0]
        if isinstance(first, Outputs):  # Of an op that was left for run time.
            yield from (each for value in first.flat for each in _described(as_tensor(value), inputs))
            return
        if isinstance(first, bytes | str):
            size = sum(map(len, array.flat))
        else:
            datatype = proto.DT_RESOURCE if isinstance(first, Resource) else proto.DT_VARIANT
    shared = (
        at for at, x in enumerate(inputs) if isinstance(x, np.ndarray) and np.may_share_memory(x, array)
    )
    yield Output(datatype, array.shape, size, next(shared, -1))


def measure(
    block: Block, options: Options, shared: Shared, values: Sequence[Array], runs: int
) -> list[Kernel]:
    """The kernels of one run in their order. One in a loop appears once for each round."""
    order: list[tuple[Step, float]] = []
    first_values: dict[Step, tuple[Sequence[Array], Sequence[Array]]] = {}

    def record(step: Step, seconds: float, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        order.append((step, seconds))
        first_values.setdefault(step, (inputs, outputs))

    plan = Plan(block, options._replace(is_complete=True), shared, record)
    plan.prepare()
    samples = collections.defaultdict(list)
    for _ in range(runs + 1):
        order.clear()
        try:
            plan.run(*values)
        except Exception as error:
            raise plan.blame(error) from None
        totals: dict[Step, float] = collections.defaultdict(float)
        for step, seconds in order:
            totals[step] += seconds
        for step, seconds in totals.items():
            samples[step].append(seconds)

    kernels: dict[Step, list[Kernel]] = {}
    timeline: list[Kernel] = []
    for step, _ in order:
        if step not in kernels:
            kernels[step] = _kernels_of(step, plan, *first_values[step])
            distinct = dict.fromkeys(kernels[step])
            scale = statistics.median(samples[step][-runs:]) / sum(kernel.seconds for kernel in distinct)
            for kernel in distinct:
                kernel.seconds *= scale
        for kernel in kernels[step]:
            kernel.calls += 1
        timeline += kernels[step]
    _connect(block, list(dict.fromkeys(timeline)))
    return timeline


def _kernels_of(step: Step, plan: Plan, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Kernel]:
    """A step's kernels, whose seconds are only in proportion."""
    described: dict[Apply, list[Output]] = {}

    def describe(apply: Apply, operands: Sequence[Array], results: Sequence[Array]) -> None:
        described[apply] = [each for result in results for each in _described(as_tensor(result), operands)]

    if not isinstance(step, Region):
        describe(step, inputs, outputs)
        return [Kernel(step, step.primitive.name, NumPy.name, described[step], seconds=1)]
    profiles = (backend.profile(step, plan.context, inputs) for backend in (*step.backends, NumPy()))
    times = next(filter(None, profiles))
    if any(time.outputs is None for time in times):
        interpret(step, *inputs, observer=describe)
    kernels: dict[int, Kernel] = {}
    for time in times:  # One in a loop is listed for each round.
        types = described[time.apply] if time.outputs is None else _outputs(time.outputs)
        kernels.setdefault(id(time), Kernel(time.apply, time.name, time.place, types, seconds=time.seconds))
    return [kernels[id(time)] for time in times]


def _outputs(types: Sequence[tuple[DType, tuple[int, ...]]]) -> list[Output]:
    return [
        Output(dtypes.to_datatype(dtype), shape, math.prod(shape) * dtype.itemsize) for dtype, shape in types
    ]


def _connect(block: Block, kernels: list[Kernel]) -> None:
    """Find each kernel's inputs. An operation that was fused away passes on its own latest input."""
    by_apply = collections.defaultdict(list)
    order = {kernel: position for position, kernel in enumerate(kernels)}
    for kernel in kernels:
        by_apply[kernel.apply].append(kernel)
    made: dict[Staged, tuple[Kernel, int] | None] = {}

    def source(value: Any) -> tuple[Kernel, int] | None:
        return made.get(value) if type(value) is Staged else None

    def visit(block: Block) -> None:
        for apply in block.applies:
            for inner in apply.blocks:
                made.update(zip(inner.params, map(source, apply.operands)))
                visit(inner)
            inputs = list(map(source, apply.operands))
            if apply.blocks:
                made.update(zip(apply.outputs, map(source, apply.blocks[-1].results)))
            for kernel in by_apply[apply]:
                kernel.inputs = [each if each and order[each[0]] < order[kernel] else None for each in inputs]
                inputs = [(kernel, 0)] if kernel.outputs else inputs
            latest = max(filter(None, inputs), key=lambda each: order[each[0]], default=None)
            for position, output in enumerate(() if apply.blocks else apply.outputs):
                own = latest and latest[0].apply is apply and position < len(latest[0].outputs)
                made[output] = (latest[0], position) if latest and own else latest

    visit(block)
