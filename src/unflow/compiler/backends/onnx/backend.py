"""Which operations go to ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence

from unflow import prims as p
from unflow.compiler.backends import costs
from unflow.compiler.backends.interface import (
    Backend,
    Context,
    Executable,
    KernelTime,
    Region,
    Step,
    Uses,
)
from unflow.compiler.backends.onnx.builder import ELEMENT_TYPES
from unflow.compiler.backends.onnx.halves import widen_halves
from unflow.compiler.backends.onnx.integers import multiply_integers_as_floats, round_without_casts
from unflow.compiler.backends.onnx.rules import RULES
from unflow.compiler.backends.onnx.sessions import Session
from unflow.compiler.backends.scheduling import alternate, leave_preparation
from unflow.dtypes import Array, float16, int8, int16, uint16
from unflow.ir.sizes import CannotStage, same
from unflow.ir.values import Apply, Block, Effect, Tensor, type_of

_NARROW = (float16, int8, int16, uint16)


class OnnxRuntime(Backend):
    name, cost = "onnx_runtime", costs.ONNX_RUNTIME
    uses_threads = copies_weights = True
    rules = (multiply_integers_as_floats, round_without_casts)
    passes = (widen_halves,)

    def supports(self, apply: Apply) -> bool:
        operands = apply.operands[:1] if apply.primitive is p.check else apply.operands
        if apply.effect > Effect.CHECK or not all(map(_fits, (*operands, *apply.outputs))):
            return False
        try:
            return RULES.find(apply.primitive, apply.operands, apply.params) is not None
        except (CannotStage, IndexError):
            return False

    def compile(self, region: Region, context: Context) -> Executable:
        return Session(region, context).executable()

    def claim(self, applies: list[Apply], uses: Uses) -> list[Step]:
        chosen = set(filter(self.supports, applies))
        if not self.everywhere:
            _leave_narrow_ends(applies, chosen)
            leave_preparation(applies, uses.block, chosen, lambda apply: apply.primitive.heavy)
        steps: list[Step] = []
        for is_chosen, run in alternate(applies, chosen):
            saves_calls = self.cost.seconds(len(run)) < costs.NUMPY.seconds(len(run))
            gains = saves_calls or any(_gains(each, uses.block) for each in run)
            steps += [uses.region(run, self)] if is_chosen and (gains or self.everywhere) else run
        return steps

    def profile(self, region: Region, context: Context, inputs: Sequence[Array]) -> list[KernelTime] | None:
        from unflow.compiler.backends.onnx.profiling import kernel_times

        return kernel_times(region, context, inputs)


def _fits(value: Tensor) -> bool:
    dtype, shape, _ = type_of(value)
    return shape is not None and dtype in ELEMENT_TYPES and not any(same(size, 0) for size in shape)


def _gains(apply: Apply, block: Block) -> bool:
    """Whether the operation alone is worth a call."""
    if apply.primitive is p.transpose_p:  # NumPy's is a view, until a result has to be copied.
        return block.parent is None and any(x is apply.outputs[0] for x in block.results)
    return apply.primitive.heavy or apply.primitive is p.softmax


def _leave_narrow_ends(applies: list[Apply], chosen: set[Apply]) -> None:
    """Leave to NumPy the steps on narrow types that come before or after all the heavy ones.

    Those are look-ups in quantised tables, and the casts of inputs and outputs. Machine code can then take
    the rest.
    """
    heavy = [apply for apply in applies if apply.primitive.heavy and apply in chosen]
    after, before = set(heavy), set(heavy)
    for apply in applies if heavy else ():
        if any(x.producer in after for x in apply.inputs()):
            after.add(apply)
    for apply in reversed(applies):
        if apply in before:
            before.update(x.producer for x in apply.inputs() if x.producer)
    for apply in (chosen - (after & before)) if heavy else ():
        if any(type_of(x).dtype in _NARROW for x in (*apply.operands, *apply.outputs)):
            chosen.discard(apply)
