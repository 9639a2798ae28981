"""Recurrent cells that are one op each."""

from __future__ import annotations

from typing import Any

import numpy as np

from unflow import prims as p
from unflow.dtypes import int32
from unflow.ir.sizes import Dim
from unflow.ir.values import Tensor
from unflow.ops import lists
from unflow.ops.framework.registry import op
from unflow.ops.helpers.grouping import expect_rank
from unflow.ops.math import widened

_LSTM_OUTPUTS = "i cs f o ci co h"


def _require_shapes(**expected: tuple[Tensor, tuple[Dim, ...]]) -> None:
    for name, (x, shape) in expected.items():
        expect_rank(len(shape), **{name: x})
        for size, wanted in zip(x.shape, shape):
            p.require_same(size, wanted, f"an axis of {name} has size {{}}, and {{}} is expected")


def _lstm_size(x: Tensor, rank: int, cs: Tensor, h: Tensor, w: Tensor, peepholes: Any, b: Tensor) -> Dim:
    expect_rank(rank, x=x)
    expect_rank(2, cs_prev=cs)
    state = batch, size = x.shape[-2], cs.shape[1]
    _require_shapes(
        cs_prev=(cs, (batch, size)),
        h_prev=(h, state),
        w=(w, (x.shape[-1] + size, 4 * size)),
        b=(b, (4 * size,)),
    )
    for peephole in peepholes:
        _require_shapes(peephole=(peephole, (size,)))
    return size


def _lstm_step(gates: Any, cs: Tensor, peepholes: Any, cell_clip: float) -> tuple[Tensor, ...]:
    """Compute one step of an LSTM cell. `gates` are i, c, f and o before their activations."""
    i, c, f, o = gates
    if peepholes:
        i, f = i + cs * peepholes[0], f + cs * peepholes[1]
    i, f, ci = p.sigmoid(i), p.sigmoid(f), p.tanh(c)
    cs = ci * i + cs * f
    if cell_clip > 0:
        cs = p.clip(cs, low=-cell_clip, high=cell_clip)
    o, co = p.sigmoid(o + cs * peepholes[2] if peepholes else o), p.tanh(cs)
    return i, cs, f, o, ci, co, o * co


@op(outputs=_LSTM_OUTPUTS)
def LSTMBlockCell(
    x: Tensor, *inputs: Tensor, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> tuple[Tensor, ...]:
    cs, h, w, *peepholes, b = map(widened, inputs)
    peepholes = peepholes if use_peephole else []
    size = _lstm_size(x, 2, cs, h, w, peepholes, b)
    for extent in (*x.shape, size):
        p.require_at_most(1, extent, "each size must be at least {}, not {}")
    i, c, f, o = p.split(p.matmul(p.concat([widened(x), h], 1), w) + b, 1, [size] * 4)
    outputs = _lstm_step((i, c, f + forget_bias, o), cs, peepholes, cell_clip)
    return tuple(p.cast(output, x.dtype) for output in outputs)


def _block_lstm(
    steps: Tensor,
    x: Tensor,
    inputs: Any,
    order: str,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> tuple[Tensor, ...]:
    cs, h, w, *peepholes, b = map(widened, inputs)
    size = _lstm_size(x, 3, cs, h, w, peepholes, b)
    times, batch, depth = x.shape
    from_x, from_h = p.split(w, 0, [depth, size])
    forget = p.equal(p.floor_divide(p.arange(4 * size), size), order.index("f"))
    product = p.matmul(p.reshape(widened(x), [times * batch, depth]), from_x) + p.where(
        forget, b + forget_bias, b
    )
    gates = p.reshape(product, [times, batch, 4 * size])
    expect_rank(0, seq_len_max=steps)
    is_valid = p.logical_and(steps >= 0, steps <= p.scalar(times))
    p.require(is_valid, "seq_len_max must be from 0 to {}, not {}", times, steps)
    count, shape = p.cast(steps, int32), p.from_sizes(cs.shape, int32)

    def step(time: Tensor, cs: Tensor, h: Tensor, *history: Tensor) -> tuple[Tensor, Any]:
        def advance() -> list[Tensor]:
            named = dict(zip(order, p.split(p.matmul(h, from_h) + p.gather(gates, time), 1, [size] * 4)))
            results = _lstm_step([named[each] for each in "icfo"], cs, peepholes * use_peephole, cell_clip)
            kept = (lists.TensorListSetItem(each, time, result) for each, result in zip(history, results))
            return [p.add(time, 1), results[1], results[-1], *kept]

        return time < count, advance

    # The steps past the last stay unset, and so are zero.
    empty = lists.TensorListReserve(shape, p.scalar(times, int32), element_dtype=cs.dtype)
    history = p.loop(step, [np.zeros((), int32), cs, h, *[empty] * 7])[3:]
    outputs = (lists.TensorListStack(each, shape, element_dtype=cs.dtype) for each in history)
    return tuple(p.cast(p.reshape(output, [times, batch, size]), x.dtype) for output in outputs)


@op(outputs=_LSTM_OUTPUTS)
def BlockLSTM(
    steps: Tensor,
    x: Tensor,
    *inputs: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> tuple[Tensor, ...]:
    return _block_lstm(steps, x, inputs, "icfo", forget_bias, cell_clip, use_peephole)


@op(outputs=_LSTM_OUTPUTS)
def BlockLSTMV2(
    steps: Tensor, x: Tensor, *inputs: Tensor, cell_clip: float = 0.0, use_peephole: bool = False
) -> tuple[Tensor, ...]:
    return _block_lstm(steps, x, inputs, "ifco", 0.0, cell_clip, use_peephole)


@op(outputs="r u c h")
def GRUBlockCell(
    x: Tensor, h: Tensor, w_ru: Tensor, w_c: Tensor, b_ru: Tensor, b_c: Tensor
) -> tuple[Tensor, ...]:
    expect_rank(2, x=x)
    expect_rank(2, h_prev=h)
    size = h.shape[1]
    depth = x.shape[1] + size
    _require_shapes(
        h_prev=(h, (x.shape[0], size)),
        w_ru=(w_ru, (depth, 2 * size)),
        w_c=(w_c, (depth, size)),
        b_ru=(b_ru, (2 * size,)),
        b_c=(b_c, (size,)),
    )
    r, u = p.split(p.sigmoid(p.matmul(p.concat([x, h], 1), w_ru) + b_ru), 1, [size, size])
    c = p.tanh(p.matmul(p.concat([x, h * r], 1), w_c) + b_c)
    return r, u, c, u * (h - c) + c
