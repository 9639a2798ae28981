"""Runs the Numba kernels as Python, so that coverage shows and every offset is checked."""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from unflow.kernels import jit

_LARGEST_ARRAY = 1 << 18


class StrayOffset(BaseException):
    """Not an Exception, which unflow would turn into an error of its own."""


class _Checked(np.ndarray[Any, Any]):
    def _check(self, index: Any) -> None:
        for at, size in zip(index if type(index) is tuple else (index,), self.shape):
            if (
                type(at) is not slice and not 0 <= at < size and (type(at), at) != (int, -1)
            ):  # As in `row[-1]`.
                raise StrayOffset(f"index {index} of an array of shape {self.shape}")

    def __getitem__(self, index: Any) -> Any:
        self._check(index)
        item: Any = super().__getitem__(index)
        return np.int64(item) if type(item) in (np.uint8, np.int32) else item  # As Numba's arithmetic does.

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check(index)
        super().__setitem__(index, np.asarray(value).astype(self.dtype))


def _word_at(data: Any, at: Any) -> Any:
    if not 0 <= at <= len(data) - 8:
        raise StrayOffset(f"eight bytes at {at} of {len(data)}")
    return np.frombuffer(data, np.int64, 1, at)[0]


def _uint64(number: Any) -> Any:
    return np.uint64(int(number) % 2**64)  # NumPy refuses a negative int, which Numba wraps round.


_NUMPY = SimpleNamespace(**vars(np) | {"uint64": _uint64})
_STAND_INS = {"word_at": _word_at, "uint64": _uint64, "np": _NUMPY}


@functools.cache
def _with_stand_ins(function: Callable[..., Any]) -> Callable[..., Any]:
    names = function.__globals__ | _STAND_INS
    for name in function.__code__.co_names:
        if type(names.get(name)) is FunctionType and names[name].__module__.startswith("unflow."):
            names[name] = _with_stand_ins(names[name])
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def _interpreted(kernel: jit.Kernel) -> Callable[..., Any]:
    function = _with_stand_ins(kernel._function)

    def run(*arguments: Any) -> Any:
        if any(np.size(x) > _LARGEST_ARRAY for x in arguments):
            raise MemoryError("as Python, the kernel would take too long")
        try:
            with np.errstate(all="ignore"):
                return function(*[x.view(_Checked) if type(x) is np.ndarray else x for x in arguments])
        except (ArithmeticError, ValueError):  # Python's `math` raises where Numba's gives NaN.
            raise
        except Exception as error:
            raise StrayOffset(f"{function.__name__} cannot run as Python") from error

    return run


def interpret_kernels() -> None:
    jit.Kernel.compiled = property(_interpreted)  # type: ignore[assignment, method-assign]
