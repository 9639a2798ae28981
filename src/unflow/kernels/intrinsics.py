"""Instructions that Numba does not expose. Each function says in Python what its instruction does."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

LANES = 8
SCANNED = 32
_formulas: list[Callable[..., Any]] = []
extensions: list[Callable[[], None]] = []
"""Functions that tell Numba of other modules' instructions. Each runs once, before a kernel is compiled."""


def word_at(data: Any, at: Any) -> Any:
    """The eight bytes at `at` as an int64. In a kernel it is one load, and costs no time to compile."""
    return int.from_bytes(data[at : at + 8], sys.byteorder, signed=True)


def trailing_zeros(word: Any) -> Any:
    """The number of trailing zero bits of an int64. For 0 it is 64."""
    return (int(word) & -int(word)).bit_length() - 1 if word else 64


def float_at(address: Any, index: Any) -> Any:
    """Element `index` of the float32 array at `address`, for a kernel that reads any number of arrays."""
    return ctypes.c_float.from_address(address + 4 * index).value


def add_lanes(out: Any, target: Any, address: Any, index: Any, weight: Any) -> None:
    """Add LANES weighted floats, from `float_at(address, index)` on, to `out[target:]`, all at once."""
    out[target : target + LANES] += [float_at(address, index + lane) * weight for lane in range(LANES)]


def int8_at(address: Any, index: Any) -> Any:
    """As `float_at`, for an array of int8. The result is a float32."""
    return float(ctypes.c_int8.from_address(address + index).value)


def bfloat16_at(address: Any, index: Any) -> Any:
    """As `float_at`, for an array of bfloat16 at any address. The result is a float32."""
    return struct.unpack("<f", bytes(2) + ctypes.string_at(address + 2 * index, 2))[0]


def add_int8_lanes(out: Any, target: Any, address: Any, index: Any, weight: Any) -> None:
    out[target : target + LANES] += [int8_at(address, index + lane) * weight for lane in range(LANES)]


def add_bfloat16_lanes(out: Any, target: Any, address: Any, index: Any, weight: Any) -> None:
    out[target : target + LANES] += [bfloat16_at(address, index + lane) * weight for lane in range(LANES)]


def exceeding(scores: Any, at: Any, threshold: Any) -> Any:
    """A bit for each of SCANNED float32 from `at` on, set if it exceeds the threshold or either is NaN."""
    return sum((not scores[at + lane] <= threshold) << lane for lane in range(SCANNED))


def multiply_columns(out: Any, at: Any, x: Any, w: Any, column: Any) -> None:
    """Put a float32 vector's products with SCANNED columns into `out[at:]`. Each adds its terms in order."""
    out[at : at + SCANNED] = x @ w[:, column : column + SCANNED]


def prefetch(address: Any) -> None:
    """Ask for memory that will soon be read. It changes nothing, and any address will do."""


def formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets kernels call a function of `formulas` on float32. Its instructions are emitted in place."""
    _formulas.append(function)
    return function


def _operator(on_reals: str, on_integers: str = "") -> Callable[[_Value, Any], _Value]:
    def emit(x: _Value, y: Any) -> _Value:
        name = on_reals if str(x.value.type) == "float" else on_integers
        return x.code.emit(name, *x.code.alike(x, y))

    return emit


class _Value:
    """One of Numba's LLVM values, with the operators that formulas use."""

    def __init__(self, code: _Code, value: Any) -> None:
        self.code, self.value = code, value

    __add__, __sub__ = _operator("fadd", "add"), _operator("fsub", "sub")
    __mul__, __truediv__ = _operator("fmul"), _operator("fdiv")
    __and__, __or__ = _operator("", "and_"), _operator("", "or_")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")

    def __rsub__(self, other: float) -> _Value:
        return self.code.emit("fsub", *self.code.alike(other, self))

    def __rtruediv__(self, other: float) -> _Value:
        return self.code.emit("fdiv", *self.code.alike(other, self))

    def __neg__(self) -> _Value:
        return self.code.emit("fneg", self.value)

    def __lt__(self, other: Any) -> _Value:
        return self.code.emit("fcmp_ordered", "<", *self.code.alike(self, other))

    def __gt__(self, other: Any) -> _Value:
        return self.code.emit("fcmp_ordered", ">", *self.code.alike(self, other))


class _Code:
    """Numba's instruction builder, with those methods of the LLVM back end's `Code` that formulas use."""

    def __init__(self, builder: Any, types: dict[str, Any]) -> None:
        self._builder, self._types = builder, types

    def emit(self, instruction: str, *arguments: Any) -> _Value:
        return _Value(self, getattr(self._builder, instruction)(*arguments))

    def alike(self, *operands: Any) -> list[Any]:
        """The LLVM values of the operands. A Python number takes the type of the others."""
        kind = next(x.value.type for x in operands if type(x) is _Value)
        number = float if str(kind) == "float" else int
        return [x.value if type(x) is _Value else kind(number(x)) for x in operands]

    def select(self, condition: _Value, x: Any, y: Any) -> _Value:
        return self.emit("select", condition.value, *self.alike(x, y))

    def equal(self, x: _Value, y: Any) -> _Value:
        return self.emit(
            "fcmp_ordered" if str(x.value.type) == "float" else "icmp_signed", "==", *self.alike(x, y)
        )

    def change(self, how: str, x: _Value, kind: str) -> _Value:
        return self.emit(how, x.value, self._types[kind])

    def intrinsic(self, name: str, *operands: Any) -> _Value:
        from llvmlite import ir

        real = self._types["float"]
        kind = ir.FunctionType(real, [real] * len(operands))
        return self.emit(
            "call",
            self._builder.module.declare_intrinsic(f"llvm.{name}", [real], kind),
            self.alike(*operands),
        )


@functools.cache
def register() -> None:
    """Tells Numba how to compile the functions above."""
    from llvmlite import ir
    from numba import extending, types
    from numba.core import cgutils

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        word = context.get_value_type(types.int64)
        return builder.load(
            builder.bitcast(builder.gep(array.data, arguments[1:]), word.as_pointer()), align=1
        )

    def count_zeros(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    def load_floats(builder: Any, address: Any, index: Any, bits: int, lanes: int) -> Any:
        """Numbers of 8, 16 or 32 bits, which are int8, bfloat16 or float32, as float32."""

        def kind(element: Any) -> Any:
            return ir.VectorType(element, lanes) if lanes > 1 else element

        first = builder.gep(builder.inttoptr(address, ir.IntType(bits).as_pointer()), [index])
        stored = builder.load(builder.bitcast(first, kind(ir.IntType(bits)).as_pointer()), align=1)
        if bits == 8:
            return builder.sitofp(stored, kind(ir.FloatType()))
        if bits == 16:
            words = kind(ir.IntType(32))
            stored = builder.shl(builder.zext(stored, words), words([16] * lanes if lanes > 1 else 16))
        return builder.bitcast(stored, kind(ir.FloatType()))

    def load_float(bits: int, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return load_floats(builder, arguments[0], arguments[1], bits, 1)

    def add_vector(bits: int, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, target, address, index, weight = arguments
        vector = ir.VectorType(ir.FloatType(), LANES)
        place = builder.gep(context.make_array(signature.args[0])(context, builder, out).data, [target])
        place = builder.bitcast(place, vector.as_pointer())
        weights = builder.insert_element(vector(None), weight, ir.IntType(32)(0))
        weights = builder.shuffle_vector(weights, weights, ir.VectorType(ir.IntType(32), LANES)(None))
        terms = builder.fmul(load_floats(builder, address, index, bits, LANES), weights)
        builder.store(builder.fadd(builder.load(place, align=4), terms), place, align=4)
        return context.get_dummy_value()

    scanned = ir.VectorType(ir.FloatType(), SCANNED)

    def scanned_at(builder: Any, array: Any, at: Any) -> Any:
        return builder.bitcast(builder.gep(array.data, [at]), scanned.as_pointer())

    def repeated(builder: Any, x: Any) -> Any:
        first = builder.insert_element(scanned(None), x, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), SCANNED)(None))

    def compare_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scores = context.make_array(signature.args[0])(context, builder, arguments[0])
        loaded = builder.load(scanned_at(builder, scores, arguments[1]), align=4)
        passed = builder.fcmp_unordered(">", loaded, repeated(builder, arguments[2]))
        return builder.zext(builder.bitcast(passed, ir.IntType(SCANNED)), ir.IntType(64))

    def multiply_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, x, w = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2, 3))
        depth, width = cgutils.unpack_tuple(builder, w.shape)
        kind = ir.FunctionType(scanned, [scanned] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{SCANNED}f32")
        total = cgutils.alloca_once_value(builder, scanned(None))
        with cgutils.for_range(builder, depth) as loop:
            factor = repeated(builder, builder.load(builder.gep(x.data, [loop.index])))
            place = scanned_at(builder, w, builder.add(builder.mul(loop.index, width), arguments[4]))
            terms = [factor, builder.load(place, align=4), builder.load(total)]
            builder.store(builder.call(multiply_add, terms), total)
        builder.store(builder.load(total), scanned_at(builder, out, arguments[1]), align=4)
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

    def register_formula(function: Callable[..., Any]) -> None:
        def inline(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            code = _Code(builder, {"float": ir.FloatType(), "i32": ir.IntType(32)})
            return function(*(_Value(code, each) for each in arguments)).value

        extending.type_callable(function)(lambda context: lambda x, y=None: types.float32)
        extending.lower_builtin(function, types.VarArg(types.float32))(inline)

    for function in _formulas:
        register_formula(function)
    extending.type_callable(prefetch)(lambda context: lambda address: types.none)
    extending.lower_builtin(prefetch, types.int64)(fetch)
    readers = (8, int8_at, add_int8_lanes), (16, bfloat16_at, add_bfloat16_lanes), (32, float_at, add_lanes)
    for bits, read, add in readers:
        extending.type_callable(read)(lambda context: lambda address, index: types.float32)
        extending.lower_builtin(read, types.int64, types.int64)(functools.partial(load_float, bits))
        extending.type_callable(add)(lambda context: lambda out, target, address, index, weight: types.none)
        extending.lower_builtin(add, types.Array, *[types.int64] * 3, types.float32)(
            functools.partial(add_vector, bits)
        )
    extending.type_callable(exceeding)(lambda context: lambda scores, at, threshold: types.int64)
    extending.lower_builtin(exceeding, types.Array, types.int64, types.float32)(compare_vector)
    extending.type_callable(multiply_columns)(lambda context: lambda out, at, x, w, column: types.none)
    extending.lower_builtin(multiply_columns, types.Array, types.int64, *[types.Array] * 2, types.int64)(
        multiply_vector
    )
    extending.type_callable(trailing_zeros)(lambda context: lambda word: types.int64)
    extending.lower_builtin(trailing_zeros, types.int64)(count_zeros)
    extending.type_callable(word_at)(lambda context: lambda data, at: types.int64)
    extending.lower_builtin(word_at, types.Array, types.int64)(load)
