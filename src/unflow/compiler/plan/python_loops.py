"""What answers when a loop in machine code, or a device, passes a call on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unflow._process import gate
from unflow.compiler.backends.interface import Backend, Context, Executable, Region
from unflow.dtypes import Array
from unflow.ir.values import Apply, Block


class PythonLoops(Backend):
    """Runs a region as a plan of its own, in which Python drives the loops and back ends run their steps.

    It takes no operations itself. Few regions ever need it, so `make_plan` waits for the first call.
    Like NumPy, it raises.
    """

    name = "python_loops"

    def __init__(self, make_plan: Callable[[Block, Context], Any]) -> None:
        super().__init__()
        self._make_plan = make_plan

    def supports(self, apply: Apply) -> bool:
        return False

    def compile(self, region: Region, context: Context) -> Executable:
        block = Block(region.outputs[0].block.parent if region.outputs else None)
        block.params, block.applies, block.results = region.inputs, region.applies, list(region.outputs)
        lock, plan = gate.Lock(), None

        def run(*inputs: Array) -> list[Array]:
            nonlocal plan
            if plan is None:
                with lock:
                    plan = plan or self._make_plan(block, context)
            try:
                return [x.copy() for x in plan.run(*inputs)]
            except Exception as error:
                raise plan.blame(error) from error.__cause__

        return run
