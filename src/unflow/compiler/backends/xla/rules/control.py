"""XLA's rules for loops and branches. Each carries the state of the checks along."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.rules.lists import Stacked
from unflow.compiler.backends.xla.table import Declined, Value, is_list, is_numbers, rule
from unflow.dtypes import bool_, int64
from unflow.ir.sizes import at_most, same
from unflow.ir.values import Block, Tensor


@contextlib.contextmanager
def _declining() -> Iterator[None]:
    """Shapes that do not fit are no error in a block that may not run. Nor are shapes that change."""
    try:
        yield
    except Exception as error:
        raise Declined from error


def _is_single(x: Tensor) -> bool:
    return is_numbers(x) and all(same(size, 1) for size in x.shape)


def _can_loop(*first: Tensor, blocks: tuple[Block, ...], types: Any) -> bool:
    test, body = blocks
    for column in zip(first, test.params, body.results):
        if all(map(is_list, column)):
            continue
        _, before, after = column
        if not all(map(is_numbers, column)) or any(map(at_most, (n + 1 for n in before.shape), after.shape)):
            return False
    return _is_single(test.results[0]) and test.results[0].dtype == bool_


@rule(p.loop_p, when=_can_loop, widens=False, takes_lists=True)
def loop(g: Lowering, *first: Any, blocks: tuple[Block, ...], types: Any) -> Sequence[Any]:
    test, body = blocks

    def tested(values: Sequence[Any]) -> Any:
        [proceeds] = g.call(test, *values)
        return list(values), proceeds.reshape(()), g.state

    def advance(carried: Any) -> Any:
        values, _, state = carried
        with g.starting_from(state):
            g.call(test, *values)  # The body may use its values. XLA drops the rest.
            g.count_round()
            return tested(g.call(body))

    with _declining():
        values, proceeds, state = tested(first)
        if any(isinstance(x, Stacked) and x.rows is None for x in values):
            following, _, _ = jax.eval_shape(lambda *carried: advance(carried), values, proceeds, state)
            values = list(map(_with_room_like, values, following))
        values, _, g.state = lax.while_loop(
            lambda c: c[1] & c[2].may_go_on, advance, (values, proceeds, state)
        )
    return values


def _with_room_like(x: Any, other: Any) -> Any:
    return x.with_room(other.rows.shape[1:]) if isinstance(x, Stacked) and other.rows is not None else x


def _can_branch(index: Tensor, *, blocks: tuple[Block, ...], types: Any) -> bool:
    results = (x for block in blocks for x in block.results)
    return _is_single(index) and index.dtype.kind in "bi" and all(map(is_numbers, results))


@rule(p.branch_p, when=_can_branch, widens=False)
def branch(g: Lowering, index: Value, *, blocks: tuple[Block, ...], types: Any) -> Sequence[Value]:
    def run(block: Block, state: Any) -> Any:
        with g.starting_from(state):
            return g.call(block), g.state

    index, last = index.reshape(()).astype(int64), len(blocks) - 1
    picked = jnp.where((index < 0) | (index > last), last, index).astype(jnp.int32)
    with _declining():
        results, g.state = lax.switch(picked, [functools.partial(run, block) for block in blocks], g.state)
    return results
