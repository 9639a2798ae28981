"""Estimates what each layer's rounding adds to the outputs' error, on NumPy and so without compiling.

A program is run once exactly. At each layer a copy of the run branches off, rounds that layer, and goes on to
the outputs. If that would take long, neighbours share a copy, and their own errors tell their parts.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unflow.compiler.backends.narrow_tables import nodes_of, with_rounded_rows
from unflow.compiler.backends.precision import can_round, with_rounded_operands
from unflow.dtypes import Array
from unflow.errors import DeadlineError, Error, Origin
from unflow.ir.interpret import FrugalInterpreter
from unflow.ir.values import Apply, Block, steps_of
from unflow.model.precision.deviation import Deviation
from unflow.model.precision.survey import Case

_MOST_WORK = 6e11
"""In multiplications, for all copies together, if each ran the whole program. It is about ten seconds."""
_FEWEST_GROUPS, _MOST_GROUPS, _MOST_CASES = 8, 128, 16
_LARGEST_ERROR = 1e3
_LEAST_REACH = 1e-4
"""So much of a layer's own squared error counts in any case. A label that does not flip shows nothing."""


class Choice(NamedTuple):
    """A layer, or a look-up in a table, in a narrow type."""

    node: Origin
    precision: str
    is_table: bool


def squared_errors(choices: Sequence[Choice], cases: Sequence[Case]) -> dict[Choice, float]:
    """For each choice alone, the square of the largest error of an output. Such squares roughly add up."""
    sample = _sample(cases, _MOST_WORK / min(len(choices), _MOST_GROUPS))
    affordable = int(_MOST_WORK / max(sum(case.work for case in sample), 1))
    size = math.ceil(len(choices) / min(max(affordable, _FEWEST_GROUPS), _MOST_GROUPS))
    kinds = collections.defaultdict(list)
    for choice in choices:
        kinds[choice.precision, choice.is_table].append(choice)
    groups = [_Group(kind[at : at + size]) for kind in kinds.values() for at in range(0, len(kind), size)]
    for case in sample:
        _branch_off(groups, case)
    return {choice: cost for group in groups for choice, cost in group.costs()}


def _sample(cases: Sequence[Case], most_work: float) -> list[Case]:
    """For each program, cases from all over the range of sizes, or else just a middling one."""
    by_block = collections.defaultdict(list)
    for case in sorted(cases, key=lambda case: case.work):
        if case.block:
            by_block[case.block].append(case)
    sample = []
    for own in by_block.values():
        usual = max(sum(case.work for case in own) / len(own), 1)
        count = max(min(int(most_work / len(by_block) / usual), _MOST_CASES, len(own)), 1)
        sample += [own[((2 * at + 1) * len(own) - 1) // (2 * count)] for at in range(count)]
    return sample


class _Group:
    """Choices of one kind that are tried together."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = {choice.node: choice for choice in choices}
        _, self.precision, self.is_tables = choices[0]
        self.own = {node: Deviation() for node in self.choices}
        self.outputs: dict[tuple[str, str], Deviation] = collections.defaultdict(Deviation)
        self.has_failed = False

    def costs(self) -> Iterator[tuple[Choice, float]]:
        errors = [math.inf if self.has_failed else 0, *(each.error for each in self.outputs.values())]
        whole = min(max(errors), _LARGEST_ERROR) ** 2
        own = {node: min(each.error, _LARGEST_ERROR) ** 2 for node, each in self.own.items()}
        reach = whole / (sum(own.values()) or 1)
        return ((choice, own[node] * max(reach, _LEAST_REACH)) for node, choice in self.choices.items())


class _Rounding(FrugalInterpreter):
    def __init__(self, block: Block, exact: FrugalInterpreter, group: _Group) -> None:
        super().__init__(block, exact.values.items())
        self._group = group

    def evaluate(self, apply: Apply, operands: Sequence[Array]) -> Sequence[Array]:
        group, results = self._group, super().evaluate(apply, operands)
        for node in filter(group.choices.__contains__, dict.fromkeys(nodes_of(apply))):
            before = results
            if group.is_tables:
                results = with_rounded_rows(apply, node, group.precision, results)
            elif can_round(apply):
                results = [with_rounded_operands(apply, group.precision, operands)]
            for got, want in zip(results, before):
                if got is not want:
                    group.own[node].add(got, want)
        return results


def _branch_off(groups: Sequence[_Group], case: Case) -> None:
    assert case.block
    block, waiting = case.block, list(groups)
    exact = FrugalInterpreter(block, zip(block.params, case.call.values))
    for position, apply in enumerate(block.applies):
        nodes = {node for step in steps_of([apply]) for node in nodes_of(step)}
        for group in [group for group in waiting if not nodes.isdisjoint(group.choices)]:
            waiting.remove(group)
            copy = _Rounding(block, exact, group)
            try:
                copy.run(block.applies[position:])
            except DeadlineError:
                raise
            except Error:
                group.has_failed = True
                continue
            for name, result, want in zip(case.call.result_names, block.results, case.answer):
                group.outputs[case.call.signature.name, name].add(copy.read(result), want)
        if not waiting:
            return
        exact.run([apply])
