"""Lets a loop call the NumPy rule of a step that has no rule here, so that the rest stays machine code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from unflow.compiler.backends.llvm import boundary
from unflow.compiler.backends.llvm.boundary import python
from unflow.compiler.backends.llvm.ir import INT32
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.registry import fits
from unflow.compiler.backends.llvm.tensors import Buffer, LazyTensor, Memory
from unflow.dtypes import Array
from unflow.ir.values import Apply, Effect, is_staged


def can_host(apply: Apply) -> bool:
    """Whether it takes and gives plain numbers, and may run again if the call fails later."""
    values = *filter(is_staged, apply.operands), *apply.outputs
    is_plain = all(fits(x) and not x.dtype.hasobject for x in values)
    is_cheap = not (apply.primitive.heavy or apply.primitive.reads_sizes)
    return is_plain and is_cheap and apply.effect <= Effect.RANDOM


def _on_arrays(apply: Apply) -> Callable[..., tuple[Array, ...] | None]:
    """The rule as a function of the staged operands. It gives contiguous arrays, or None if it fails."""
    rule = apply.primitive.specialize(*apply.operands, **apply.params)
    rule = rule or functools.partial(apply.primitive.numpy, **apply.params)
    places = [at for at, x in enumerate(apply.operands) if is_staged(x)]
    types = [(x.dtype, x.ndim) for x in apply.outputs]

    def call(*arrays: Array) -> tuple[Array, ...] | None:
        operands = list(apply.operands)
        for at, array in zip(places, arrays):
            operands[at] = array
        try:
            given = rule(*operands)
        except Exception:  # Python then drives the loop, and raises this with its node.
            return None
        results = [np.asarray(x, order="C") for x in (given if apply.many else [given][: len(types)])]
        return tuple(results) if [(x.dtype, x.ndim) for x in results] == types else None

    return call


def write(m: Machine, apply: Apply, operands: Sequence[LazyTensor]) -> list[Buffer]:
    """Write the call. `operands` are the staged ones."""
    was_unlocked = ~m.equal(m.load(m.thread), 0)
    boundary.relock(m, m.thread)
    arguments = boundary.new_tuple(m, len(operands), arguments_slot := m.object_slot())
    arrays = []
    for position, x in enumerate(operands):
        m.bound(x.shape)
        arrays.append(array := m.new_array(x.shape, x.dtype))
        m.call(python("PyTuple_SetItem"), arguments, position, array, kind=INT32)
    for array, x in zip(arrays, operands):
        m.write(Buffer(m, x.dtype, x.shape, boundary.data_of(m, array), Memory()), x)
    boundary.relock(m, m.thread)  # A formula may have taken memory, which lets go of the GIL.
    results = m.call(python("PyObject_CallObject"), m.address_of_object(_on_arrays(apply)), arguments)
    m.store(results, results_slot := m.object_slot())
    m.require(~m.equal(results, 0), "raised")
    m.require(~m.equal(results, id(None)))
    arrays = [m.call(python("PyTuple_GetItem"), results, at) for at in range(len(apply.outputs))]
    copies = []
    for array, output in zip(arrays, apply.outputs):
        found = boundary.sizes_of(m, array, output.ndim)
        for size, stated in zip(found, output.shape):
            m.require(type(stated) is not int or m.equal(size, stated))
        shape = [stated if type(stated) is int else size for size, stated in zip(found, output.shape)]
        copies.append(m.writable(Buffer(m, output.dtype, shape, boundary.data_of(m, array), Memory())))
    boundary.relock(m, m.thread)
    for slot in (arguments_slot, results_slot):
        boundary.drop(m, slot)
    with m.when(was_unlocked):
        m.store(m.call(python("PyEval_SaveThread")), m.thread)
    return copies
