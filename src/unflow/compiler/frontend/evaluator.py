"""Runs a graph's ops in order. On arrays it computes, and on staged values it records a program."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from unflow import deadlines
from unflow import prims as p
from unflow.compiler.frontend import dataflow, grappler
from unflow.compiler.frontend.deferred_ops import Outputs, VariableRef, defer, read, share_memory
from unflow.compiler.frontend.effects import may_vary, writes_state
from unflow.compiler.frontend.failures import Failures
from unflow.compiler.frontend.inlining import Inlining
from unflow.compiler.frontend.schedule import PASS_ON, FunctionSchedules, Schedule
from unflow.dtypes import DType
from unflow.errors import Error, Origin, UnsupportedError
from unflow.graph import structure
from unflow.graph.nodes import FunctionRef, Graph, Library, Node, Port
from unflow.graph.structure import Conditional, Loop, Step
from unflow.ir.resources import Store
from unflow.ir.sizes import CannotStage
from unflow.ir.trace import Trace, active, eagerly
from unflow.ir.values import Apply, Effect, Tensor, is_typed, producer
from unflow.ops.framework import registry
from unflow.ops.framework.refusals import why_unsupported
from unflow.ops.framework.registry import CustomCall, Op, Ref, Site

_failures: ContextVar[Failures | None] = ContextVar("failures", default=None)


def _at(origin: Origin, action: Callable[[], Any]) -> Any:
    if trace := active.get():
        trace.node = origin
    try:
        return action()
    except (Error, ValueError, TypeError) as error:
        raise origin.blame(error) from None


def _read_at(node: Node, value: Any) -> Tensor:
    return _at(node.origin, lambda: read(value))


def _keep(outputs: Any) -> None:
    """Keep a target's operations in the program: it runs, and may fail, though nothing uses its results."""
    for value in outputs.flat if type(outputs) is Outputs else ():
        if producer(value):
            p.keep(value)
            if failures := _failures.get():
                failures.note_node([value], (), ())


def _note(failures: Failures, op: Op | None, inputs: list[Any], outputs: Any, applies: list[Apply]) -> None:
    if op is not None and op.effect and any(apply.effect is Effect.STATE for apply in applies):
        failures.note_write()
    if type(outputs) is not Outputs or (op is not None and op.effect):
        failures.note_node(inputs, (), applies)
    elif op is not None and not op.calls_functions:  # A function's own nodes have been noted.
        failures.note_node(inputs, outputs.flat, applies)


class Evaluator:
    """Runs the graph and the functions of one model, on the state in `store`."""

    def __init__(self, library: Library, store: Store) -> None:
        self.library, self.store = library, store
        self.schedules = FunctionSchedules(library)
        self._inlining: weakref.WeakKeyDictionary[Trace, Inlining] = weakref.WeakKeyDictionary()

    def symbolic_gradient(
        self, ref: FunctionRef, inputs: Sequence[Tensor], types: Sequence[DType]
    ) -> list[Tensor]:
        """The results of a SymbolicGradient op. Autodiff builds on this class, so subclasses give them."""
        raise NotImplementedError

    def compiled(self, function: Callable[..., list[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """A function of the model, for many calls on arrays. The compiler builds on this class too."""
        return function

    def schedule(
        self, graph: Graph, fetches: Sequence[Port], targets: Sequence[str], fed: Iterable[Port]
    ) -> Schedule:
        """The nodes that a call runs, as Grappler would have rewritten them."""
        context = grappler.Context(self.library, self.schedules, self._compute, self.keeps)
        return grappler.rewritten(graph, Schedule(graph, fetches, targets, fed), context)

    def keeps(self, node: Node) -> bool:
        """Whether Grappler's rewrites must leave a node alone, because this evaluator treats it specially."""
        return False

    def _compute(self, node: Node, inputs: list[Tensor]) -> Tensor:
        with eagerly():
            return self._invoke(node, registry.find(node.op, self.library.custom_ops), *inputs).flat[0]

    def run(self, schedule: Schedule, feeds: Sequence[Tensor]) -> list[Tensor]:
        """The fetched tensors, for a feed at each of the schedule's fed ports."""
        trace = active.get()
        if schedule.steps is None and trace is not None:
            cause = CannotStage("the graph's control flow is not structured")
            outputs = defer(
                trace, lambda *feeds: Outputs([self.run(schedule, feeds)]), feeds, cause, effect=True
            )
            return [outputs.pick(Port("", position))[0] for position in range(len(schedule.fetches))]
        token = _failures.set(failures := Failures() if trace else None)
        try:
            groups = _Frame(self, schedule, dict(zip(schedule.fed, feeds, strict=True)), {}).run()
        finally:
            _failures.reset(token)
        results = [group[0] for group in groups]
        if trace and failures:
            failures.finish(trace.block, results)
        return results

    def call(self, ref: FunctionRef, *arguments: Tensor) -> Outputs:
        function = self.library.instantiate(ref)
        if len(arguments) != (expected := sum(function.arguments.values())):
            raise Error(f"function {ref.name!r} takes {expected} tensors, not {len(arguments)}")
        rest = iter(arguments)
        values = {
            name: Outputs([[next(rest) for _ in range(count)]]) for name, count in function.arguments.items()
        }
        schedule = self.schedules.of(function)
        frame, trace = _Frame(self, schedule, {}, values), active.get()
        if trace is None:
            deadlines.check()  # Recursion can take as long as any loop.
            return Outputs(frame.run(), function.outputs)
        if schedule.steps is None:
            raise CannotStage(f"the control flow of function {ref.name!r} is not structured")
        with self._inlining.setdefault(trace, Inlining()).of(function, len(schedule.nodes), trace.depth):
            return Outputs(frame.run(), function.outputs)

    def apply(self, node: Node, inputs: list[Any], *, run_for_effect: bool = False) -> Any:
        """The node's outputs. While staging, an op that cannot be staged is left for run time."""
        trace = active.get()
        if trace is not None:
            trace.node = node.origin
        op = registry.find(node.op, self.library.custom_ops)
        if VariableRef in map(type, inputs):
            refs = op.ref_inputs if op else 0
            inputs = [
                x.handle if i < refs and type(x) is VariableRef else _read_at(node, x)
                for i, x in enumerate(inputs)
            ]
        start = len(trace.block.applies) if trace else 0
        try:
            outputs: Any = self._invoke_from(registry.callers.get(), node, op, *inputs)
        except Exception as cause:
            if trace is None:
                raise node.origin.blame(cause, inputs) from cause.__cause__
            trace.discard_effects(start)
            trace.node = node.origin
            if trace.feedback and type(cause) is CannotStage and not is_typed(*inputs):
                inputs = [trace.feedback.typed(x, (node, position)) for position, x in enumerate(inputs)]
                if is_typed(*inputs):
                    return self.apply(node, inputs, run_for_effect=run_for_effect)
            effect = run_for_effect if isinstance(cause, UnsupportedError) else op is None or op.may_use_state
            call = functools.partial(self._invoke_from, registry.callers.get(), node, op)
            outputs = defer(trace, call, inputs, cause, effect=effect)
            if op is not None and isinstance(cause, CustomCall) and cause.result_types:
                outputs = outputs.as_declared(cause.result_types, inputs, op.outputs)
        if trace is not None and (failures := _failures.get()):
            _note(failures, op, inputs, outputs, trace.block.applies[start:])
        if op is not None and op.returns is Ref:
            return Outputs([[VariableRef(inputs[0] if inputs else outputs.pick(Port(node.name))[0])]])
        return outputs

    def _invoke_from(self, callers: tuple[Node, ...], node: Node, op: Op | None, *inputs: Tensor) -> Outputs:
        if op is not None and not op.may_use_state:
            return self._invoke(node, op, *inputs)
        site = node.original or node
        token = registry.callers.set(callers if site in callers else (*callers, site))  # Recursion adds none.
        try:
            return self._invoke(node, op, *inputs)
        finally:
            registry.callers.reset(token)

    def _invoke(self, node: Node, op: Op | None, *inputs: Tensor) -> Outputs:
        if op is None:
            if node.op not in self.library.messages:
                raise UnsupportedError(why_unsupported(node.op))
            return self.call(node.as_call(), *inputs)
        if node.prepared is None or node.prepared[0] is not op:
            node.prepared = op, self._keywords(node, op)
        return Outputs.of(op.function(*inputs, **node.prepared[1]), op.outputs)

    def _keywords(self, node: Node, op: Op) -> dict[str, Any]:
        if reason := op.why_refused(node):
            raise UnsupportedError(reason)
        keywords: dict[str, Any] = dict.fromkeys(op.sites, Site(node, self.store))
        for name in node.attr_names():
            if name in op.parsers:
                keywords[name] = op.parsers[name](node.attr(name))
            elif name in op.keywords:
                keywords[name] = self._convert(node.attr(name), name in op.text_attrs)
        return keywords

    def _convert(self, value: Any, as_text: bool) -> Any:
        if type(value) is FunctionRef:
            return _Callee(self, value)
        if type(value) is tuple:
            return tuple(self._convert(item, as_text) for item in value)
        return value.decode(errors="replace") if as_text and type(value) is bytes else value


class _Callee(NamedTuple):
    """A function attr, as an op gets it."""

    evaluator: Evaluator
    ref: FunctionRef

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return self.evaluator.call(self.ref, *arguments).flat

    @property
    def writes_state(self) -> bool:
        return writes_state(self.evaluator.library, self.ref.name)

    @property
    def passed_through(self) -> set[int]:
        return self.evaluator.library.instantiate(self.ref).passed_through()

    @property
    def may_vary(self) -> bool:
        return may_vary(self.evaluator.library, self.ref.name)

    def compiled(self) -> Callable[..., Sequence[Tensor]]:
        return self.evaluator.compiled(self.__call__)

    def gradient(self, inputs: Sequence[Tensor], types: Sequence[DType]) -> list[Tensor]:
        return self.evaluator.symbolic_gradient(self.ref, inputs, types)


class _Frame:
    """One run of a graph or of a function's body."""

    def __init__(
        self, evaluator: Evaluator, schedule: Schedule, feeds: Mapping[Port, Tensor], outputs: dict[str, Any]
    ) -> None:
        self.evaluator, self.schedule, self.feeds, self.outputs = evaluator, schedule, feeds, outputs

    def run(self) -> list[list[Tensor]]:
        schedule = self.schedule
        if schedule.steps is None:
            dataflow.interpret(
                schedule.nodes, schedule.fetches, self.given, self.evaluator.apply, self.outputs
            )
        else:
            self._run_steps(schedule.steps)
        return [self._read_all(port) for port in schedule.fetches]

    def given(self, port: Port) -> list[Any]:
        return [self.feeds[port]] if port in self.feeds else self.outputs[port.node].pick(port)

    def _read_all(self, port: Port) -> list[Tensor]:
        return _at(Origin(port.node, "fetched"), lambda: list(map(read, self.given(port))))

    def _value(self, port: Port) -> Tensor:
        return read(self.given(port)[0])

    def _run_steps(self, steps: list[Step]) -> None:
        outputs, given, failures = self.outputs, self.given, _failures.get()
        for step in steps:
            if type(step) is Conditional:
                self._run_conditional(step)
            elif type(step) is Loop:
                self._run_loop(step)
            elif type(step) is Node:
                inputs = [value for port in step.inputs for value in given(port)]
                if failures and step.controls:
                    failures.note_control_inputs(self._control_inputs(step))
                if step in self.schedule.read_before_resizing:
                    outputs[step.name] = Outputs([[share_memory(inputs[0])]])
                elif step.op == structure.TRIGGER:
                    outputs[step.name] = Outputs([[]])
                elif inputs and step.op in PASS_ON:
                    outputs[step.name] = Outputs([inputs[:1] * (2 if step.op in structure.SWITCHES else 1)])
                else:
                    for_effect = step.name in self.schedule.run_for_effect
                    outputs[step.name] = self.evaluator.apply(step, inputs, run_for_effect=for_effect)
                    if for_effect and step.name in self.schedule.targets and self.schedule.is_outermost:
                        _keep(outputs[step.name])

    def _control_inputs(self, node: Node) -> list[Any]:
        """The values that a node waits for. Those of calls and loops are left out, as many are never used."""
        found = (self.outputs.get(name) for name in node.controls if name not in self.schedule.calls)
        return [value for outputs in found if type(outputs) is Outputs for value in outputs.flat]

    def _run_conditional(self, conditional: Conditional) -> None:
        def side(index: int) -> list[Tensor]:
            self._run_steps(conditional.branches[index])
            values = [self._value(node.inputs[positions[index]]) for node, positions in conditional.merges]
            return values + [np.array(positions[index], np.int32) for _, positions in conditional.merges]

        sides = [functools.partial(side, 0), functools.partial(side, 1)]
        origin = Origin(conditional.predicate.node, "Switch")
        results = _at(origin, lambda: p.branch(self._value(conditional.predicate), sides))
        count = len(conditional.merges)
        for (node, _), value, index in zip(conditional.merges, results, results[count:]):
            self.outputs[node.name] = Outputs([[value], [index]], dataflow.MERGE_OUTPUTS)

    def _run_loop(self, loop: Loop) -> None:
        def body() -> list[Tensor]:
            self._run_steps(loop.body)
            return [self._value(variable.following) for variable in loop.variables]

        def step(*values: Tensor) -> tuple[Tensor, Callable[[], list[Tensor]]]:
            for variable, value in zip(loop.variables, values):
                self.outputs[variable.merge.name] = Outputs([[value]])
            self._run_steps(loop.test)
            return self._value(loop.predicate), body

        first = [self._value(variable.first) for variable in loop.variables]
        last = _at(Origin(loop.predicate.node, "LoopCond"), lambda: p.loop(step, first, all_change=True))
        for variable, value in zip(loop.variables, last):
            for node in variable.exits:
                self.outputs[node.name] = Outputs([[value]])
