"""Where machine code meets Python: arrays in and out, memory, and the GIL.

It rests on CPython's and NumPy's C interfaces, and on the layouts that their headers fix.
`has_known_layouts` tests those before any machine code is written.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unflow.compiler.backends.llvm.ir import INT32, INT64, VOID, Code, Number, Value
from unflow.compiler.backends.llvm.jit import Library

WORD = 8
_HEADER = object.__basicsize__
_DATA, _RANK, _SIZES, _DTYPE, _FLAGS = (_HEADER + WORD * field for field in (0, 1, 2, 5, 6))
_BYTES = bytes.__basicsize__ - 1
_CONTIGUOUS_AND_ALIGNED, _ALIGNED, _WRITEABLE = 0x101, 0x100, 0x400
_NEW_FROM_DESCR, _FROM_ARRAY, _SET_BASE_OBJECT = 94, 109, 282  # Places in NumPy's table of functions.
_ABI_VERSION, _ARRAY_TYPE = 0, 2
_NUMPY_2 = 0x02000000
"""The version of NumPy's binary interface. NumPy raises it when a place in that table changes its meaning."""
_NAME, _FAST_CALL = b"machine_code", 0x80
_WITHOUT_GIL_FROM = 16384
"""Work on fewer bytes takes less time than handing the GIL to another thread and waiting for it."""


def python(name: str) -> int:
    """The address of a function of CPython's C interface."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _python_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)(python(name))


def _numpy(place: int) -> int:
    """The address at a place in NumPy's table of functions and types."""
    unwrap = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = unwrap(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return _word_at(table + WORD * place)


def _word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


@functools.cache
def has_known_layouts() -> bool:
    """Whether CPython's and NumPy's objects lie in memory as this module assumes.

    Objects with known contents are read at our offsets. No pointer is followed until all beside it is right.
    """
    # Without a GIL, another thread could free a caller's string while machine code reads it.
    if sys.implementation.name != "cpython" or "t" in getattr(sys, "abiflags", ""):
        return False
    array, text = np.zeros((3, 5), np.int64), b"layout"
    strided = array[:, ::2]
    strided.flags.writeable = False

    def int_at(x: Any, offset: int) -> int:
        return ctypes.c_int32.from_address(id(x) + offset).value

    try:
        # CPython's own `divmod` takes its arguments as machine code does.
        flags = _python_function("PyCFunction_GetFlags", ctypes.c_int, ctypes.py_object)(divmod)
        address = _python_function("PyCFunction_GetFunction", ctypes.c_void_p, ctypes.py_object)(divmod)
        known_flags = _CONTIGUOUS_AND_ALIGNED | _WRITEABLE
        return (
            _numpy(_ARRAY_TYPE) == id(np.ndarray)
            and ctypes.PYFUNCTYPE(ctypes.c_uint)(_numpy(_ABI_VERSION))() == _NUMPY_2
            and all(_word_at(id(x) + _HEADER - WORD) == id(type(x)) for x in (array, text))
            and _word_at(id(text) + _HEADER) == len(text)
            and ctypes.string_at(id(text) + _BYTES, len(text)) == text
            and _word_at(id(array) + _DATA) == array.ctypes.data
            and _word_at(id(array) + _DTYPE) == id(array.dtype)
            and int_at(array, _RANK) == array.ndim
            and [int_at(x, _FLAGS) & known_flags for x in (array, strided)] == [known_flags, _ALIGNED]
            and ctypes.string_at(_word_at(id(array) + _SIZES), 2 * WORD) == struct.pack("2q", *array.shape)
            and flags == _FAST_CALL
            and ctypes.string_at(_word_at(id(divmod) + _HEADER) + WORD, WORD + 4)
            == struct.pack("Pi", address, flags)
        )
    except (AttributeError, ValueError):  # A function or NumPy's table is not there.
        return False


class Helpers(NamedTuple):
    """The addresses of the functions below, which every compiled function calls."""

    take: int
    unlock: int
    allocate: int
    free: int
    wrap: int
    finish: int


@functools.cache
def helpers() -> Helpers:
    destructor = Library(_destroy())
    functions = _take(), _unlock(), _allocate(), _free(), _wrap(destructor.address("destroy")), _finish()
    library = Library(*functions)
    for forever in (destructor, library):  # Arrays can outlive the modules, as the interpreter ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(forever))
    return Helpers(*(library.address(function.name) for function in functions))


def _begin(name: str, count: int) -> Code:
    code = Code(name, count)
    code.next_part()
    return code


def _is(code: Code, item: Value, kind: type) -> Value:
    return code.equal(code.load(item + (_HEADER - WORD)), id(kind))


def _take() -> Code:
    """Code that gives an argument as a contiguous array of a dtype and rank, or 0. `slot` owns any copy."""
    code = _begin("take", 4)
    given, dtype, rank, slot = code.params
    code.require(_is(code, given, np.ndarray))
    code.require_equal(code.widen(code.load(given + _RANK, kind=INT32)), rank)
    flags = code.load(given + _FLAGS, kind=INT32) & _CONTIGUOUS_AND_ALIGNED
    with code.when(
        ~(code.equal(flags, _CONTIGUOUS_AND_ALIGNED) & code.equal(code.load(given + _DTYPE), dtype))
    ):
        code.call(python("Py_IncRef"), dtype, kind=VOID)
        copy = code.call(_numpy(_FROM_ARRAY), given, dtype, code.value(_CONTIGUOUS_AND_ALIGNED, INT32))
        code.store(copy, slot)
        code.require(~code.equal(copy, 0))
    copy = code.load(slot)
    code.give(code.select(code.equal(copy, 0), given, copy))
    return code


def data_of(code: Code, array: Value) -> Value:
    return code.load(array + _DATA)


def sizes_of(code: Code, array: Value, rank: int) -> list[Value]:
    sizes = code.load(array + _SIZES)
    return [code.load(sizes, axis) for axis in range(rank)]


def text_of(code: Code, item: Value, scratch: Value) -> tuple[Value, Value]:
    """The address and length of a `bytes`, or of a `str` as UTF-8. `scratch` is room for two words."""
    code.require(~code.equal(item, 0))
    is_bytes = _is(code, item, bytes)
    with code.when(is_bytes):
        code.store(item + _BYTES, scratch)
        code.store(code.load(item + _HEADER), scratch, 1)
    with code.when(~is_bytes):
        start = code.call(python("PyUnicode_AsUTF8AndSize"), item, scratch + WORD)
        code.require(~code.equal(start, 0))
        code.store(start, scratch)
    return code.load(scratch), code.load(scratch, 1)


def _unlock() -> Code:
    """Code that releases the GIL if there are enough bytes to work on. `thread` keeps the thread's state."""
    code = _begin("unlock", 2)
    thread, size = code.params
    with code.when((size >= _WITHOUT_GIL_FROM) & code.equal(code.load(thread), 0)):
        code.store(code.call(python("PyEval_SaveThread")), thread)
    code.give(0)
    return code


def relock(code: Code, thread: Value) -> None:
    """Take the GIL again, if it has been released."""
    state = code.load(thread)
    with code.when(~code.equal(state, 0)):
        code.call(python("PyEval_RestoreThread"), state, kind=VOID)
        code.store(0, thread)


def nanoseconds(code: Code, scratch: Value) -> Value:
    """The monotonic clock. `scratch` is room for two words."""
    code.call("clock_gettime", code.value(time.CLOCK_MONOTONIC, INT32), scratch, kind=INT32)
    return code.load(scratch) * 10**9 + code.load(scratch, 1)


def _allocate() -> Code:
    """Code that gives new memory, which `slot` owns, or 0."""
    code = _begin("allocate", 2)
    slot, size = code.params
    code.store(memory := code.call(python("PyMem_RawMalloc"), size), slot)
    code.give(memory)
    return code


def _free() -> Code:
    code = _begin("release", 1)
    [slot] = code.params
    code.call(python("PyMem_RawFree"), code.load(slot), kind=VOID)
    code.store(0, slot)
    code.give(0)
    return code


def _destroy() -> Code:
    code = _begin("destroy", 1)
    memory = code.call(python("PyCapsule_GetPointer"), code.params[0], 0)
    code.call(python("PyMem_RawFree"), memory, kind=VOID)
    code.give(0)
    return code


def new_array(
    code: Code, dtype: Number, rank: Number, sizes: Value, memory: Number = 0, flags: int = 0
) -> Value:
    """An array in row-major order. Without `memory`, it has its own."""
    code.call(python("Py_IncRef"), dtype, kind=VOID)
    rank = code.value(rank, INT32) if type(rank) is int else code.change("trunc", rank, INT32)
    arguments = id(np.ndarray), dtype, rank, sizes, 0, memory, code.value(flags, INT32), 0
    code.require(~code.equal(array := code.call(_numpy(_NEW_FROM_DESCR), *arguments), 0))
    return array


def drop(code: Code, slot: Value) -> None:
    """Give up the reference that `slot` owns."""
    code.call(python("Py_DecRef"), code.load(slot), kind=VOID)
    code.store(0, slot)


def _wrap(destructor: int) -> Code:
    """Code that puts a new array into a tuple, or gives 0. The array takes over the memory of `slot`."""
    code = _begin("wrap", 6)
    results, position, slot, dtype, rank, sizes = code.params
    array = new_array(code, dtype, rank, sizes, memory := code.load(slot), _WRITEABLE)
    code.call(python("PyTuple_SetItem"), results, position, array, kind=INT32)
    owner = code.call(python("PyCapsule_New"), memory, 0, destructor)
    code.require(~code.equal(owner, 0))
    code.store(0, slot)
    code.require_equal(code.call(_numpy(_SET_BASE_OBJECT), array, owner, kind=INT32), 0)
    code.give(1)
    return code


def _finish() -> Code:
    """Code that takes the GIL again, frees what the slots still own, and gives a reference to `result`.

    A result of 0 raises the exception that is set.
    """
    code = _begin("finish", 6)
    thread, memory, memory_count, objects, object_count, result = code.params
    relock(code, thread)
    with code.when(~code.equal(result, 0)):
        code.call(python("PyErr_Clear"), kind=VOID)
    code.call(python("Py_IncRef"), result, kind=VOID)
    for slots, count, release in (
        (memory, memory_count, "PyMem_RawFree"),
        (objects, object_count, "Py_DecRef"),
    ):
        for index in code.count(count):
            with code.when(~code.equal(held := code.load(slots, index), 0)):
                code.call(python(release), held, kind=VOID)
    code.give(result)
    return code


def new_tuple(code: Code, size: int, slot: Number) -> Value:
    made = code.call(python("PyTuple_New"), size, kind=INT64)
    code.store(made, slot)
    code.require(~code.equal(made, 0))
    return made


def as_builtin(address: int, needs: Any, first: Any = None) -> Callable[..., Any]:
    """A Python function for code that takes (self, arguments, their count). It keeps `needs` alive."""
    # A PyMethodDef. The collector of cycles would clear a ctypes structure before the function is gone.
    definition = struct.pack("PPiP", id(_NAME) + _BYTES, address, _FAST_CALL, 0)
    make = _python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p
    )
    return make(definition, (first, definition, needs), None)
