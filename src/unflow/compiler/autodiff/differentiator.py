"""Runs a graph under a tape, and honours what the graph itself says about its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unflow.compiler.autodiff.tape import Tape, filled, is_differentiable, refusing
from unflow.compiler.calls import Outputs
from unflow.compiler.evaluator import Evaluator
from unflow.core import prims as p
from unflow.core.resources import Store, Variable
from unflow.core.sizes import CannotStage
from unflow.core.tracing import taping
from unflow.core.values import Tensor, is_staged
from unflow.dtypes import DType, boxed
from unflow.errors import Error, UnsupportedError
from unflow.graph.nodes import FunctionRef, Library, Node
from unflow.ops import math
from unflow.ops.lists import TensorList
from unflow.ops.registry import Op
from unflow.proto import GraphDef, NodeDef

_MASKED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "DivNoNan": lambda x, y: p.where(p.equal(y, 0), 0, p.divide(x, p.where(p.equal(y, 0), 1, y))),
    "MulNoNan": lambda x, y: p.where(p.equal(y, 0) & (p.is_nan(x) | p.is_inf(x)), 0, x) * y,
    "Xdivy": lambda x, y: math.Xdivy(x, p.where(p.equal(x, 0), 1, y)),
    "Xlogy": lambda x, y: math.Xlogy(x, p.where(p.equal(x, 0), 1, y)),
    "Xlog1py": lambda x, y: math.Xlog1py(x, p.where(p.equal(x, 0), 1, y)),
}
"""Ops that discard a NaN, in forms that never make one: it would come back as a gradient."""
_STRAIGHT_THROUGH = ("FakeQuant", "QuantizeAndDequantize")
"""TensorFlow's gradients of these are not those of what they compute."""
_OVERRIDE = "_gradient_op_type"


class Differentiator(Evaluator):
    """It needs nodes of its own, since a node remembers the evaluator that calls its functions."""

    def __init__(self, graph_def: GraphDef, store: Store) -> None:
        super().__init__(Library(graph_def), store)
        library = graph_def.library
        self._gradient_defs = {each.function_name: each.gradient_func for each in library.gradient}

    @property
    def differentiator(self) -> Differentiator:
        return self

    def symbolic_gradient(
        self, ref: FunctionRef, inputs: Sequence[Tensor], types: Sequence[DType]
    ) -> list[Tensor]:
        """`inputs` are the function's arguments, one for each of `types`, and then its outputs' gradients."""
        if ref.name in self._gradient_defs:
            return self.call(ref._replace(name=self._gradient_defs[ref.name]), *inputs).flat
        arguments, dys = list(inputs[: len(types)]), inputs[len(types) :]
        tape, watched = Tape(), {}
        for at, x in enumerate(arguments):
            if is_differentiable(x.dtype):
                arguments[at] = watched[at] = tape.watch(x)
            elif x.dtype.hasobject and x.size and type(x.flat[0]) is Variable:
                watched[at] = tape.watch_variable(x.flat[0])
            elif x.dtype.hasobject and x.size and type(x.flat[0]) is not bytes:
                raise UnsupportedError("unflow has no gradient with respect to a list or another variant")
        with tape.recording():
            ys = self._call_function_or_op(ref, arguments)
        if len(ys) != len(dys):
            raise Error(f"{ref.name!r} has {len(ys)} outputs, and {len(dys)} gradients are given")
        for y, dy in zip(ys, dys):
            if is_differentiable(y.dtype) and y.shape != dy.shape:
                raise Error(f"an output has the shape {list(y.shape)}, and its gradient {list(dy.shape)}")
            if y.dtype.hasobject and y.size and not is_staged(y) and type(y.flat[0]) is TensorList:
                raise UnsupportedError("unflow has no gradient of a function that returns a list")
        found = dict(zip(watched, tape.gradients(ys, dys, list(watched.values()))))
        return [found[at] if at in found else p.zeros(x.shape, types[at]) for at, x in enumerate(arguments)]

    def _call_function_or_op(self, ref: FunctionRef, arguments: list[Tensor]) -> list[Tensor]:
        if ref.name in self.library.messages:
            return self.call(ref, *arguments).flat
        return self.apply(Node(NodeDef(name=ref.name, op=ref.name, attr=ref.attrs), None), arguments).flat

    def call(self, ref: FunctionRef, *arguments: Tensor) -> Outputs:
        tape = taping.get()
        if tape is None or ref.name not in self._gradient_defs:
            return super().call(ref, *arguments)
        values, node = list(map(tape.value, arguments)), tape.node
        with tape.paused():
            outputs = self.call(ref, *values)

        def pull(dys: list[Tensor], wanted: list[int]) -> list[Tensor]:
            gradient = ref._replace(name=self._gradient_defs[ref.name])
            dxs = self.call(gradient, *values, *filled(dys, outputs.flat)).flat
            if len(dxs) != len(values):
                raise Error(f"{gradient.name!r} gives {len(dxs)} gradients for {len(values)} arguments")
            return [dxs[at] for at in wanted]

        tape.node = node
        return _regrouped(outputs, tape.note(list(map(tape.source, arguments)), outputs.flat, pull))

    def apply(self, node: Node, inputs: list[Any], *, run_for_effect: bool = False) -> Any:
        tape = taping.get()
        while tape is not None:
            tape.node, tape = node.origin, tape.outer
        return super().apply(node, inputs, run_for_effect=run_for_effect)

    def _invoke(self, node: Node, op: Op | None, *inputs: Tensor) -> Outputs:
        tape = taping.get()
        if tape is not None and node.op == "StopGradient":
            return Outputs([[_stopped(tape, inputs[0])]])
        if tape is None or not any(map(is_staged, inputs)):
            return self._invoke_plainly(node, op, inputs)
        if reason := _why_refused(node):
            return self._invoke_opaquely(tape, node, op, inputs, reason)
        if node.op in _MASKED:
            return Outputs.of(_MASKED[node.op](*inputs), ())
        try:
            return super()._invoke(node, op, *inputs)
        except CannotStage:
            return self._invoke_opaquely(tape, node, op, inputs, "unflow has no gradient for it")

    def _invoke_plainly(self, node: Node, op: Op | None, inputs: Sequence[Tensor]) -> Outputs:
        try:
            return super()._invoke(node, op, *inputs)
        except CannotStage:  # It looked into a value inside a list.
            raise UnsupportedError("unflow has no gradient for it") from None

    def _invoke_opaquely(
        self, tape: Tape, node: Node, op: Op | None, inputs: Sequence[Tensor], reason: str
    ) -> Outputs:
        """The op's results, which are refused only if a gradient comes back to them."""
        with tape.paused():
            outputs = self._invoke(node, op, *map(tape.value, inputs))
        return _regrouped(outputs, tape.note(inputs, outputs.flat, refusing(reason)))


def _why_refused(node: Node) -> str | None:
    if node.op == "PreventGradient":
        return f"the model forbids a gradient here: {node.attr('message', b'').decode(errors='replace')!r}"
    if node.op.startswith(_STRAIGHT_THROUGH):
        return "unflow has no gradient for it"
    override = node.attr(_OVERRIDE, b"").decode(errors="replace")
    if override and not override.startswith("PartitionedCall"):
        return f"its gradient was replaced in Python, by {override!r}"
    return None


def _stopped(tape: Tape | None, x: Tensor) -> Tensor:
    if not is_staged(x) and x.shape == () and type(held := x.item()) is TensorList:
        items = [None if item is None else _stopped(tape, item) for item in held.items()]
        return boxed(held.with_items(items))
    while tape is not None:
        x, tape = tape.value(x), tape.outer
    return x


def _regrouped(outputs: Outputs, flat: list[Tensor]) -> Outputs:
    rest = iter(flat)
    return Outputs([[next(rest) for _ in group] for group in outputs.groups], outputs.names)
