"""Sends a region's constants to the device, where all the programs of a model share them.

They are arguments of a program. As its constants, each padded size would hold a copy, and so would the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import numpy as np

from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.sharing import Shared
from unflow.compiler.backends.xla.table import RULES, bfloat16, operands_of
from unflow.dtypes import Array, float32
from unflow.ir.values import Apply, Staged, steps_of
from unflow.prims.bags import EmbeddingTable

Form: TypeAlias = tuple[Callable[[Any], Any], ...]
"""The changes that an operand goes through before a rule gets it."""
_LARGEST_INLINED = 8
"""A constant of so few elements is part of the program, where XLA can simplify with it."""


def _narrowed(x: Any) -> Any:
    return x.astype(bfloat16)


def form_of(apply: Apply, position: int, region: Region) -> Form:
    rule = RULES[apply.primitive]
    own = (rule.forms[position],) if position in rule.forms else ()
    return (*own, _narrowed) if position in rule.narrows and apply in region.narrow_layers else own


def key_of(constant: Array, form: Form) -> Hashable:
    return id(constant), form


def sent(region: Region, device: Any, shared: Shared) -> dict[Hashable, jax.Array]:
    """The region's weights by `key_of`, and its embedding tables by themselves."""
    weights: dict[Hashable, jax.Array] = {}
    for apply in steps_of(region.applies):
        rule = RULES[apply.primitive]
        taken = [(at, x) for at, x in enumerate(operands_of(apply)) if at not in rule.static]
        constants = [(x, form_of(apply, at, region)) for at, x in taken]
        for x, form in (*constants, *((x, ()) for block in apply.blocks for x in block.results)):
            if type(x) is not Staged and x.size > _LARGEST_INLINED:
                send = functools.partial(_send, x, form, device)
                weights[key_of(x, form)] = shared.derived(x, (device, x.dtype, form), send)
        for table in rule.tables(**apply.params) if rule.tables else ():
            if (found := shared.sessions.get((device, table))) is None:
                found = shared.sessions[device, table] = _send(_whole(table), (), device)
            weights[table] = found
    return weights


def _send(x: Array, form: Form, device: Any) -> Any:
    for change in form:
        x = change(x)
    return jax.device_put(x, device).block_until_ready()


def _whole(table: EmbeddingTable) -> Array:
    """The table as one matrix, in the order of its ids."""
    if not table.interleaved:
        return table.shards[0] if len(table.shards) == 1 else np.concatenate(table.shards)
    whole = np.empty((table.height, table.width), float32)
    for at, shard in enumerate(table.shards):
        whole[at :: len(table.shards)] = shard
    return whole
