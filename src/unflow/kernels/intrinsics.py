"""Loads and stores that Numba has no words for. Each function says in Python what its instruction does."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

LANES = 8


def word_at(data: Any, at: Any) -> Any:
    """The eight bytes at `at` as an int64. In a kernel it is one load, and costs no time to compile."""
    return int.from_bytes(data[at : at + 8], sys.byteorder, signed=True)


def trailing_zeros(word: Any) -> Any:
    """Of an int64, in which 0 has 64."""
    return (int(word) & -int(word)).bit_length() - 1 if word else 64


def float_at(address: Any, index: Any) -> Any:
    """Element `index` of the float32 array at `address`, for a kernel that reads any number of arrays."""
    return ctypes.c_float.from_address(address + 4 * index).value


def add_lanes(out: Any, target: Any, address: Any, index: Any, weight: Any) -> None:
    """Add LANES weighted floats, from `float_at(address, index)` on, to `out[target:]`, all at once."""
    out[target : target + LANES] += [float_at(address, index + lane) * weight for lane in range(LANES)]


def prefetch(address: Any) -> None:
    """Ask for memory that will soon be read. It changes nothing, and any address will do."""


@functools.cache
def register() -> None:
    from llvmlite import ir
    from numba import extending, types

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        word = context.get_value_type(types.int64)
        return builder.load(
            builder.bitcast(builder.gep(array.data, arguments[1:]), word.as_pointer()), align=1
        )

    def count_zeros(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    def load_float(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats = builder.inttoptr(arguments[0], context.get_value_type(types.float32).as_pointer())
        return builder.load(builder.gep(floats, arguments[1:]))

    def add_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, target, address, index, weight = arguments
        vector = ir.VectorType(ir.FloatType(), LANES)
        source = builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [index])
        place = builder.gep(context.make_array(signature.args[0])(context, builder, out).data, [target])
        source, place = (builder.bitcast(pointer, vector.as_pointer()) for pointer in (source, place))
        weights = builder.insert_element(vector(None), weight, ir.IntType(32)(0))
        weights = builder.shuffle_vector(weights, weights, ir.VectorType(ir.IntType(32), LANES)(None))
        total = builder.fadd(
            builder.load(place, align=4), builder.fmul(builder.load(source, align=4), weights)
        )
        builder.store(total, place, align=4)
        return context.get_dummy_value()

    def fetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        to_read, into_every_cache, as_data = flag(0), flag(3), flag(1)
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind),
            [builder.inttoptr(arguments[0], pointer), to_read, into_every_cache, as_data],
        )
        return context.get_dummy_value()

    extending.type_callable(prefetch)(lambda context: lambda address: types.none)
    extending.lower_builtin(prefetch, types.int64)(fetch)
    extending.type_callable(add_lanes)(lambda context: lambda out, target, address, index, weight: types.none)
    extending.lower_builtin(add_lanes, types.Array, *[types.int64] * 3, types.float32)(add_vector)
    extending.type_callable(float_at)(lambda context: lambda address, index: types.float32)
    extending.lower_builtin(float_at, types.int64, types.int64)(load_float)
    extending.type_callable(trailing_zeros)(lambda context: lambda word: types.int64)
    extending.lower_builtin(trailing_zeros, types.int64)(count_zeros)
    extending.type_callable(word_at)(lambda context: lambda data, at: types.int64)
    extending.lower_builtin(word_at, types.Array, types.int64)(load)
