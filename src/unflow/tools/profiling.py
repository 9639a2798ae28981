"""Where a model's time and memory go, by its own node names and scopes."""

import collections
import itertools
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from unflow import dtypes
from unflow._process.terminal import counted, in_bytes, in_seconds, shown, table
from unflow.errors import Error, InputError, UnsupportedError
from unflow.formats import open_model
from unflow.formats.files import StrPath
from unflow.ir.values import Block
from unflow.model.precision.goal import CalibrationSet
from unflow.model.requests.reading import Requests, read_requests
from unflow.signatures import format_shape
from unflow.tools.measuring import Kernel, measure
from unflow.tools.requests import NEEDS_REAL_INPUTS, Call, Caller, goal_of

_WARM_UP_CALLS = 2
_SECONDS_TO_SPEND = 1
_FEWEST_RUNS, _MOST_RUNS = 5, 1000
_SCOPE_DEPTH = 32
_SMALLEST_SCOPE_SHOWN = 0.02
_KERNELS_SHOWN = 3
_BAR = 20
_FAULTS_OF_THE_MODEL = ("UNIMPLEMENTED", "FAILED_PRECONDITION")


@dataclass
class NodeCost:
    """A node's kernels. They also do the work of nodes that were fused into them or merged with them."""

    name: str
    op: str
    seconds: float
    output_bytes: int
    """New memory for results, in one round if it lies in a loop."""
    calls: int
    kernels: list[str]
    """The slowest first."""
    places: list[str]

    @property
    def run_as(self) -> str:
        return "+".join(self.kernels[:_KERNELS_SHOWN]) + "+..." * (len(self.kernels) > _KERNELS_SHOWN)


@dataclass
class Scope:
    name: str
    seconds: float
    output_bytes: int
    children: list["Scope"]


@dataclass
class Profile:
    model: str
    signature: str
    inputs: dict[str, str]
    made_up_inputs: bool
    threads: int
    runs: int
    seconds: float
    """The median of ordinary calls, with nothing watching."""
    kernel_seconds: float
    weight_bytes: int
    peak_bytes: int
    """The most that results hold at once, if each is freed after its last use."""
    nodes: list[NodeCost]
    ops: dict[str, float]
    scopes: list[Scope]
    fallbacks: dict[str, float]
    """How often in a call a slower way answered, by what gave no answer and why."""
    timeline: list[Kernel] = field(repr=False)

    def __str__(self) -> str:
        return self.format()

    def summary(self) -> list[str]:
        shapes = ", ".join(f"{name} {kind}" for name, kind in itertools.islice(self.inputs.items(), 4))
        shapes += f" and {len(self.inputs) - 4} more" if len(self.inputs) > 4 else ""
        origin = (
            "made up from the signature; real ones may take another time"
            if self.made_up_inputs
            else "as given"
        )
        return [
            f"Inputs, {origin}: {shapes or 'none'}",
            f"{in_seconds(self.seconds)} a call: the median of {self.runs:,}, "
            f"on {counted(self.threads, 'thread')}",
            f"Timed one by one, its {counted(len(self.timeline), 'kernel call')} "
            f"take {in_seconds(self.kernel_seconds)}",
            f"Memory: {in_bytes(self.weight_bytes)} of weights, "
            f"and about {in_bytes(self.peak_bytes)} of results at the peak",
            *(f"Fallback to NumPy, {count:g} a call: {cause}" for cause, count in self.fallbacks.items()),
        ]

    def share(self, seconds: float) -> float:
        return seconds / self.kernel_seconds if self.kernel_seconds else 0

    def format(self, top: int = 20) -> str:
        def cost(seconds: float) -> tuple[str, str]:
            return in_seconds(seconds), f"{self.share(seconds):.1%}"

        def scope_rows(scopes: list[Scope], depth: int) -> Iterable[tuple[str, ...]]:
            for scope in scopes:
                if (scope.children or "/" in scope.name) and self.share(
                    scope.seconds
                ) >= _SMALLEST_SCOPE_SHOWN:
                    yield *cost(scope.seconds), in_bytes(scope.output_bytes), "  " * depth + scope.name
                    yield from scope_rows(scope.children, depth + 1)

        title = f"{self.model}, signature {self.signature!r}" if self.signature else self.model
        nodes = [
            (*cost(n.seconds), in_bytes(n.output_bytes), str(n.calls), n.op, n.run_as, n.name)
            for n in self.nodes[:top]
        ]
        ops = [
            (*cost(s), op, "#" * round(_BAR * self.share(s)))
            for op, s in itertools.islice(self.ops.items(), top)
        ]
        lines = [
            *map(shown, [title, *self.summary()]),
            "",
            f"By node ({len(nodes)} of {len(self.nodes):,}), each with those fused into it or merged with it",
        ]
        lines += table([("time", "share", "results", "calls", "op", "run as", "node"), *nodes], range(4))
        if scopes := list(scope_rows(self.scopes, 0)):
            lines += ["", "By scope", *table(scopes, range(3))]
        return "\n".join([*lines, "", "By op", *table(ops, range(2))])


def profile(
    path: StrPath,
    inputs: Requests | None = None,
    *,
    tags: str | Iterable[str] | None = None,
    signature: str | None = None,
    outputs: Sequence[str] = (),
    batch: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    runs: int | None = None,
    precision: str | None = None,
    calibration: Requests | None = None,
    tolerance: float | None = None,
) -> Profile:
    """Time one request: a dict of inputs, the first in a file, or one of `batch` rows that is made up.

    `runs` is how many calls to time; by default, as many as take a second. `precision`, `calibration`
    and `tolerance` are as for `load`, and the inputs serve for calibration unless it has others.
    """
    if inputs is not None and batch is not None:
        raise InputError("a batch size is for made-up inputs, not for given ones")
    inputs = list(inputs) if precision and isinstance(inputs, Iterator) else inputs
    request = None if inputs is None else next(read_requests(inputs), None)
    if inputs is not None and request is None:
        raise InputError("the input holds no request")
    files = open_model(path, tags)
    goal = goal_of(files, precision, CalibrationSet(calibration, signature, outputs), inputs, tolerance)
    caller = Caller(files, threads, signature, outputs, goal, device)
    call = caller.made_up(caller.candidates[0], batch or 1) if request is None else caller.fit(request)
    try:
        call.run()
        (counts := caller.model.fallbacks.counts).clear()
        times = _time_calls(call, runs)
    except Error as error:
        if request is None and error.code not in _FAULTS_OF_THE_MODEL:
            raise InputError(f"{NEEDS_REAL_INPUTS}: {error}") from None
        raise
    calls = _WARM_UP_CALLS + len(times)
    fallbacks = {f"{source}, {reason}": count / calls for (source, reason), count in counts.items()}
    plan = call.entry.variant_for(call.values).plan
    if plan is None:
        raise UnsupportedError(f"{call.entry.what} is not compiled, so it has no program to profile")
    timeline = measure(plan.block, call.entry.options, call.entry.evaluator.shared, call.values, len(times))
    kernels = list(dict.fromkeys(timeline))
    nodes = _by_node(kernels)
    ops: dict[str, float] = collections.defaultdict(float)
    for node in nodes:
        ops[node.op] += node.seconds
    return Profile(
        model=str(caller.model.path),
        signature=call.signature.name,
        inputs={
            f.name: f"{dtypes.name_of(x.dtype)} {format_shape(x.shape)}"
            for f, x in zip(call.entry.feeds, call.values)
        },
        made_up_inputs=request is None,
        threads=caller.options.threads,
        runs=len(times),
        seconds=statistics.median(times),
        kernel_seconds=sum(ops.values()),
        weight_bytes=_weight_bytes(plan.block),
        peak_bytes=_peak_bytes(kernels),
        nodes=nodes,
        ops=dict(sorted(ops.items(), key=lambda item: -item[1])),
        scopes=_by_scope([(node.name.split("/", _SCOPE_DEPTH), node) for node in nodes]),
        fallbacks=fallbacks,
        timeline=timeline,
    )


def _time_calls(call: Call, runs: int | None) -> list[float]:
    for _ in range(_WARM_UP_CALLS):
        call.entry(call.values)
    times: list[float] = []
    end = time.perf_counter() + _SECONDS_TO_SPEND
    while len(times) < (runs or (_MOST_RUNS if time.perf_counter() < end else _FEWEST_RUNS)):
        started = time.perf_counter()
        call.entry(call.values)
        times.append(time.perf_counter() - started)
    return times


def new_bytes(kernel: Kernel) -> int:
    return sum(output.size for output in kernel.outputs if output.alias < 0)


def node_name(kernel: Kernel) -> str:
    return kernel.node.name or "(inputs)"


def _by_node(kernels: list[Kernel]) -> list[NodeCost]:
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[node_name(kernel), kernel.node.op or "(inputs)"].append(kernel)
    nodes = [
        NodeCost(
            name,
            op,
            sum(kernel.seconds for kernel in group),
            sum(map(new_bytes, group)),
            max(kernel.calls for kernel in group),
            list(dict.fromkeys(kernel.name for kernel in sorted(group, key=lambda each: -each.seconds))),
            sorted({kernel.place for kernel in group}),
        )
        for (name, op), group in groups.items()
    ]
    return sorted(nodes, key=lambda node: -node.seconds)


def _by_scope(named: list[tuple[list[str], NodeCost]]) -> list[Scope]:
    groups = collections.defaultdict(list)
    for parts, node in named:
        groups[parts[0], len(parts) > 1].append((parts[1:], node))
    scopes = []
    for (name, has_children), group in groups.items():
        children = _by_scope(group) if has_children else []
        if len(children) == 1:
            name, children = f"{name}/{children[0].name}", children[0].children
        nodes = [node for _, node in group]
        scopes.append(
            Scope(name, sum(n.seconds for n in nodes), sum(n.output_bytes for n in nodes), children)
        )
    return sorted(scopes, key=lambda scope: -scope.seconds)


def _weight_bytes(block: Block) -> int:
    constants = {id(x): x.nbytes for apply in block.walk() for x in apply.operands if type(x) is np.ndarray}
    return sum(constants.values())


def _peak_bytes(kernels: list[Kernel]) -> int:
    last_use = {kernel: position for position, kernel in enumerate(kernels)}
    for position, kernel in reversed(list(enumerate(kernels))):
        is_view = any(output.alias >= 0 for output in kernel.outputs)
        for source, _ in filter(None, kernel.inputs):
            last_use[source] = max(last_use[source], last_use[kernel] if is_view else position)
    changes = [0] * (len(kernels) + 1)
    for position, kernel in enumerate(kernels):
        changes[position] += new_bytes(kernel)
        changes[last_use[kernel] + 1] -= new_bytes(kernel)
    return max(itertools.accumulate(changes))
