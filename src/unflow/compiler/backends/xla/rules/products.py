"""XLA's rules for matrix products, attention and recurrent layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.rules.reductions import softmax_of
from unflow.compiler.backends.xla.table import FLOATS, RESULT, RULES, Groups, Value, masking, rule
from unflow.dtypes import float32, int8, int16, uint8, uint16
from unflow.ir.values import Apply, Primitive, Tensor
from unflow.prims.fused import Steps, after_steps, attention
from unflow.prims.recurrent import gru, lstm

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "Sigmoid": lax.logistic,
    "Tanh": lax.tanh,
    "Relu": lambda x: jnp.maximum(x, 0),
    "HardSigmoid": lambda x: jnp.clip(x, 0, 1),
}


def _totals(g: Lowering, x: Value) -> dict[str, Any]:
    """How a product of `x` is summed: in 32 bits or more, and with no operand rounded on the way."""
    return {"precision": g.precision, "preferred_element_type": jnp.promote_types(x.dtype, _least(x))}


def _least(x: Value) -> Any:
    return float32 if x.dtype in FLOATS else np.int32


@rule(
    p.matmul,
    dtypes=FLOATS | p.INTEGERS | {int8, int16, uint8, uint16},
    pads=masking(lambda a, b: [[(0, a.ndim - 1), (1, b.ndim - 2)]]),
    widens=False,
    narrows=[0, 1],
)
def matmul(g: Lowering, a: Value, b: Value) -> Value:
    a, b = g.masked(a, 0, 0, [a.ndim - 1]), g.masked(b, 1, 0, [b.ndim - 2])
    return jnp.matmul(a, b, **_totals(g, a))


@rule(p.affine, dtypes=FLOATS, widens=False, narrows=[0, 1])
def affine(g: Lowering, x: Value, w: Value, bias: Value) -> Value:
    return jnp.matmul(x, w, **_totals(g, x)) + bias


def _has_plain_steps(*operands: Tensor, scale: float, before: Steps, after: Steps) -> bool:
    return all(step.primitive in RULES for step in (*before, *after))


def _key_axes(query: Tensor, key: Tensor, value: Tensor, *others: Tensor, **params: Any) -> Groups:
    return [[(1, 1), (2, 1), *((3 + at, 3) for at in range(len(others)))]]


@rule(attention, dtypes=p.FLOATS, when=_has_plain_steps, pads=masking(_key_axes), narrows=[0, 1, 2])
def attend(
    g: Lowering,
    query: Value,
    key: Value,
    value: Value,
    *others: Value,
    scale: float,
    before: Steps,
    after: Steps,
) -> Value:
    def compute(primitive: Primitive, *operands: Value, **params: Any) -> Value:
        return RULES[primitive].write(g, *operands, **params)

    def of_true_keys(scores: Value, fill: float) -> Value:
        is_true = g.masked(jnp.ones(key.shape[:2], bool), 1, False, [1])[:1]
        return jnp.where(is_true, scores, fill) if g.is_padded(1, 1) else scores

    scores = jnp.matmul(query.transpose(0, 2, 1, 3), key.transpose(0, 2, 3, 1), **_totals(g, query)) * scale
    weights = softmax_of(of_true_keys(after_steps(before, scores, others, compute), -np.inf))
    weights = of_true_keys(after_steps(after, weights, others, compute), 0) if after else weights
    value = g.masked(value, 2, 0, [1]).transpose(0, 2, 1, 3)
    return jnp.matmul(weights.astype(value.dtype), value, **_totals(g, value)).transpose(0, 2, 1, 3)


def _recurrent_axes(apply: Apply) -> Groups:
    """Steps that are padding lie past every row's length."""
    states = range(len(apply.outputs) - 1)
    rows = [
        (0, 1),
        (1, 0),
        (RESULT, 1),
        *((at, 0) for state in states for at in (5 + state, RESULT - 1 - state)),
    ]
    return [[(0, 0), (RESULT, 0)], rows]


def _recurrent(primitive: Primitive) -> Callable[[Callable[..., Any]], None]:
    """Makes a rule of a function like `Recurrent.step`."""

    def register(step: Callable[..., tuple[Value, ...]]) -> None:
        @rule(primitive, dtypes=p.FLOATS, pads=_recurrent_axes)
        def write(
            g: Lowering,
            x: Value,
            lengths: Value,
            w: Value,
            r: Value,
            bias: Value,
            *states: Value,
            skips_zeros: bool = False,
            **params: Any,
        ) -> Any:
            def times(x: Value, w: Value) -> Value:
                return lax.dot_general(x, w, (((x.ndim - 1,), (1,)), ((), ())), g.precision)

            def advance(states: tuple[Value, ...], now: tuple[Value, Value]) -> Any:
                running = (now[0] < lengths)[:, None]
                following = step(times, now[1], r, bias[len(w) :], *states, **params)
                states = tuple(jnp.where(running, new, old) for new, old in zip(following, states))
                return states, jnp.where(running, states[0], 0)

            last, outputs = lax.scan(advance, states, (jnp.arange(len(x)), times(x, w) + bias[: len(w)]))
            if skips_zeros:  # A NaN may have come of a connection that the model does not have.
                g.require(~jnp.isnan(outputs).any(-1, keepdims=True), along=0)
            return outputs, *last

    return register


@_recurrent(lstm)
def _lstm_step(
    times: Any, given: Value, r: Value, bias: Value, h: Value, c: Value, *, activations: Any
) -> Any:
    gate, candidate, output = (_ACTIVATIONS[name] for name in activations)
    i, o, f, new = jnp.split(given + times(h, r) + bias, 4, axis=1)
    c = gate(f) * c + gate(i) * candidate(new)
    return gate(o) * output(c), c


@_recurrent(gru)
def _gru_step(
    times: Any, given: Value, r: Value, bias: Value, h: Value, *, activations: Any, linear_before_reset: int
) -> Any:
    gate, candidate = (_ACTIVATIONS[name] for name in activations)
    both = 2 * h.shape[1]
    recalled = times(h, r) + bias if linear_before_reset else times(h, r[:both]) + bias[:both]
    keep, reset = jnp.split(gate(given[:, :both] + recalled[:, :both]), 2, axis=1)
    recalled = reset * recalled[:, both:] if linear_before_reset else times(reset * h, r[both:]) + bias[both:]
    return (keep * h + (1 - keep) * candidate(given[:, both:] + recalled),)
