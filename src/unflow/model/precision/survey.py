"""Runs the exact model on the calibration requests, for its answers and for what each layer would gain."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from unflow.compiler.backends import costs
from unflow.compiler.backends.interface import Backend, Region
from unflow.compiler.backends.narrow_tables import look_ups, nodes_of
from unflow.compiler.backends.precision import Narrowing
from unflow.compiler.plan import Plan, backends_for
from unflow.compiler.plan.placement import place
from unflow.dtypes import Array
from unflow.errors import DeadlineError, Error, Origin
from unflow.ir.interpret import FrugalInterpreter
from unflow.ir.values import Apply, Block, is_staged
from unflow.model.requests.fitting import Fitted
from unflow.model.self_check import repeatable_plan

_WORK_A_STEP, _WORK_A_NUMBER = 100_000, 50
"""What NumPy takes for each operation and for each number of a result, in multiplications."""


class Case(NamedTuple):
    """A request, with the exact model's answer."""

    call: Fitted
    answer: Sequence[Array]
    block: Block | None
    """The program that gave it on NumPy, if one did."""
    work: int


class Survey:
    """The answers come from the NumPy rules, which need no compilation and show each layer's real sizes."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self.cases: list[Case] = []
        self.layers: dict[Origin, list[Array]] = {}
        """Every node with a product or a convolution, and its weights."""
        self.tables: dict[Origin, list[Array]] = {}
        """Every look-up in a large table, and that table's shards."""
        self.have_kernels: set[Origin] = set()
        self.reached: set[Origin] = set()
        self.seconds_saved: dict[Origin, float] = collections.defaultdict(float)
        self.multiplications = collections.Counter[Origin]()
        self._backends: dict[Apply, Backend] = {}
        self._plans: set[Plan] = set()
        self._work = 0

    def add(self, call: Fitted) -> None:
        """Raises `Inconclusive`, and runs nothing, if the call would not give one answer every time."""
        plan, variant = repeatable_plan(call.entry, call.values)
        if variant.feedback:  # A run teaches the compiler the types that it cannot infer.
            call.entry(call.values)
            plan, variant = repeatable_plan(call.entry, call.values)
        if plan not in self._plans:
            self._plans.add(plan)
            self._list_layers(plan, call)
        self._work = 0
        try:
            answer = FrugalInterpreter(plan.block, observer=self._observe).call(plan.block, *call.values)
        except DeadlineError:
            raise
        except Error:  # Either a guard sends it another way, or this raises the error as a caller gets it.
            self.cases.append(Case(call, call.entry(call.values), None, 0))
        else:
            self.cases.append(Case(call, answer, plan.block, self._work))

    def _list_layers(self, plan: Plan, call: Fitted) -> None:
        for apply in plan.block.walk():
            if _is_layer(apply):
                _extend(self.layers, apply.node, (x for x in apply.operands[1:] if not is_staged(x)))
        for node, shards in () if call.entry.options.accelerator else look_ups(plan.exact_block):
            _extend(self.tables, node, shards)
        placed = place(plan.block, backends_for(call.entry.options), Narrowing(self._precision))
        for region in (step for steps in placed.values() for step in steps if isinstance(step, Region)):
            self._backends |= dict.fromkeys(region.narrow_layers, region.backends[0])
            self.have_kernels |= {apply.node for apply in region.narrow_layers}

    def _observe(self, apply: Apply, operands: Sequence[Array], results: Sequence[Array]) -> None:
        self.reached.update(nodes_of(apply))
        self._work += _WORK_A_STEP + sum(x.size for x in results) * _WORK_A_NUMBER
        if _is_layer(apply):
            self._work += (work := costs.work_of(apply, operands, results[0]))
            self.multiplications[apply.node] += work
        if backend := self._backends.get(apply):
            saved = backend.seconds_saved(apply, self._precision, operands, results[0])
            self.seconds_saved[apply.node] += saved


def _is_layer(apply: Apply) -> bool:
    """Whether it sums products. A normalisation or a resize is heavy too."""
    return apply.primitive.heavy and bool(apply.primitive.flops(*apply.operands, **apply.params))


def _extend(arrays: dict[Origin, list[Array]], node: Origin, more: Iterable[Array]) -> None:
    arrays[node] = distinct([*arrays.get(node, ()), *more])


def distinct(arrays: Iterable[Array]) -> list[Array]:
    return list({(x.ctypes.data, x.nbytes): x for x in arrays}.values())
