"""Compiles a kernel on its first call, for the one signature that its annotations give."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_origin

import numpy as np

from unflow._process.gc_tuning import infrequent_gc
from unflow.dtypes import DType
from unflow.kernels import intrinsics, precompiled

F = TypeVar("F", bound=Callable[..., Any])


class Parameter(NamedTuple):
    """The type of a kernel's parameter. An array is C-contiguous."""

    element: Any
    rank: int = 1
    is_written: bool = False


Bools: TypeAlias = Annotated[Any, Parameter(np.bool_)]
Bytes: TypeAlias = Annotated[Any, Parameter(np.uint8)]
Bytes2: TypeAlias = Annotated[Any, Parameter(np.uint8, rank=2)]
Float32s: TypeAlias = Annotated[Any, Parameter(np.float32)]
Float32s2: TypeAlias = Annotated[Any, Parameter(np.float32, rank=2)]
Float64s: TypeAlias = Annotated[Any, Parameter(np.float64)]
Float64s2: TypeAlias = Annotated[Any, Parameter(np.float64, rank=2)]
Int16s: TypeAlias = Annotated[Any, Parameter(np.int16)]
Int32s: TypeAlias = Annotated[Any, Parameter(np.int32)]
Int32s2: TypeAlias = Annotated[Any, Parameter(np.int32, rank=2)]
Int64s: TypeAlias = Annotated[Any, Parameter(np.int64)]
Int64s2: TypeAlias = Annotated[Any, Parameter(np.int64, rank=2)]
UInt64s: TypeAlias = Annotated[Any, Parameter(np.uint64)]
OutBools: TypeAlias = Annotated[Any, Parameter(np.bool_, is_written=True)]
OutBytes: TypeAlias = Annotated[Any, Parameter(np.uint8, is_written=True)]
OutComplex128s3: TypeAlias = Annotated[Any, Parameter(np.complex128, rank=3, is_written=True)]
OutFloat32s: TypeAlias = Annotated[Any, Parameter(np.float32, is_written=True)]
OutFloat32s2: TypeAlias = Annotated[Any, Parameter(np.float32, rank=2, is_written=True)]
OutFloat32s3: TypeAlias = Annotated[Any, Parameter(np.float32, rank=3, is_written=True)]
OutFloat64s: TypeAlias = Annotated[Any, Parameter(np.float64, is_written=True)]
OutFloat64s2: TypeAlias = Annotated[Any, Parameter(np.float64, rank=2, is_written=True)]
OutFloat64s3: TypeAlias = Annotated[Any, Parameter(np.float64, rank=3, is_written=True)]
OutInt16s: TypeAlias = Annotated[Any, Parameter(np.int16, is_written=True)]
OutInt32s: TypeAlias = Annotated[Any, Parameter(np.int32, is_written=True)]
OutInt32s2: TypeAlias = Annotated[Any, Parameter(np.int32, rank=2, is_written=True)]
OutInt64s: TypeAlias = Annotated[Any, Parameter(np.int64, is_written=True)]
OutInt64s2: TypeAlias = Annotated[Any, Parameter(np.int64, rank=2, is_written=True)]
OutUInt64s: TypeAlias = Annotated[Any, Parameter(np.uint64, is_written=True)]
UInt64: TypeAlias = Annotated[Any, Parameter(np.uint64, rank=0)]

_SCALARS = {int: Parameter(np.int64, 0), float: Parameter(np.float64, 0), bool: Parameter(np.bool_, 0)}
_ARRAY_FIELDS = ("meminfo", "parent", "nitems", "itemsize", "data", "shape", "strides")
_unregistered: list[Callable[..., Any]] = []
_lock = threading.Lock()
KERNELS: list[Kernel] = []
"""Every kernel of the modules imported so far."""


def subroutine(function: F) -> F:
    """Mark a function as one that kernels call."""
    _unregistered.append(function)
    return function


class Kernel:
    """A function that Numba compiles, and that runs without the GIL and without bounds checks."""

    def __init__(self, function: Callable[..., Any], allocates: bool) -> None:
        self._function, self._allocates = function, allocates
        KERNELS.append(self)

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    @property
    def file_name(self) -> str:
        """Its name among the precompiled kernels."""
        return precompiled.file_name(self._function, _digest_of_kernels())

    @functools.cached_property
    @infrequent_gc()
    def compiled(self) -> Any:
        import numba

        annotations = inspect.get_annotations(self._function, eval_str=True)
        signature = tuple(_numba_type(numba, kind) for name, kind in annotations.items() if name != "return")
        with _lock:
            dispatcher = numba.njit(
                self._function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=self._allocates
            )
            with contextlib.suppress(RuntimeError, AttributeError):  # No folder can be written to.
                dispatcher.enable_caching()
                # Numba would watch the kernel's own file alone, and not those of its subroutines.
                index = dispatcher._cache._cache_file
                index._source_stamp = index._source_stamp, _digest_of_kernels()
            if not self._load_stored(dispatcher, signature):
                intrinsics.register()
                while intrinsics.extensions:
                    intrinsics.extensions.pop()()
                while _unregistered:
                    numba.extending.register_jitable(
                        error_model="numpy", forceinline=True, no_cfunc_wrapper=True
                    )(_unregistered.pop())
                _compile(dispatcher, signature)
        dispatcher.disable_compile()
        return dispatcher

    def _load_stored(self, dispatcher: Any, signature: Any) -> bool:
        """Load precompiled or cached machine code, and nothing else.

        Numba's own way first imports its whole compiler and SciPy's BLAS, which takes 0.4 s and 50 MB.
        This way uses its internals, so on any surprise the caller takes that way.
        """
        try:
            from numba.core.compiler_lock import global_compiler_lock
            from numba.core.runtime import rtsys

            context, folder = dispatcher.targetctx, os.environ.get(precompiled.VARIABLE)
            with global_compiler_lock:
                rtsys.initialize(context)
                found = folder and precompiled.load(Path(folder), self.file_name, context)
                dispatcher.add_overload(found or dispatcher._cache._load_overload(signature, context))
        except Exception:
            return False
        return True

    @functools.cached_property
    def entry_point(self) -> tuple[int, list[tuple[DType, int]], int]:
        """The kernel's address, each parameter's dtype and rank, and how many integers it returns."""
        [compiled] = self.compiled.overloads.values()
        returned = compiled.signature.return_type
        parameters = [
            (np.dtype(str(getattr(kind, "dtype", kind))), getattr(kind, "ndim", 0))
            for kind in compiled.signature.args
        ]
        if not _has_known_convention(compiled, parameters):
            raise TypeError("this version of Numba calls its functions in another way")
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return address, parameters, 0 if str(returned) == "none" else getattr(returned, "count", 1)


def _has_known_convention(compiled: Any, parameters: list[tuple[DType, int]]) -> bool:
    """Whether Numba calls a function as our machine code does. Nothing is run to find out.

    That is with a pointer to the result, a pointer to an exception, and then each scalar as it is and each
    array as its fields. The function returns a status, which is positive after an exception.
    """
    from numba.core import callconv

    context, signature = compiled.target_context, compiled.signature
    function = context.call_conv.get_function_type(signature.return_type, signature.args)
    expected = ["ptr", "ptr"]
    for (dtype, rank), kind in zip(parameters, signature.args):
        if rank and tuple(context.data_model_manager[kind]._fields) != _ARRAY_FIELDS:
            return False
        scalar = "double" if dtype.kind == "f" else f"i{8 * dtype.itemsize}"
        expected += ["ptr", "ptr", "i64", "i64", "ptr", *["i64"] * (2 * rank)] if rank else [scalar]
    found = ["ptr" if text.endswith("*") else text for text in map(str, function.args)]
    fine = max(callconv.RETCODE_OK.constant, callconv.RETCODE_NONE.constant)
    return found == expected and str(function.return_type) == "i32" and fine <= 0 < callconv.FIRST_USEREXC


@functools.cache
def _digest_of_kernels() -> str:
    import hashlib

    return hashlib.sha256(
        b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
    ).hexdigest()


def _compile(dispatcher: Any, signature: Any) -> None:
    try:
        dispatcher.compile(signature)
    except Exception:  # The cache is damaged, or its disk is full.
        if not dispatcher.overloads:
            try:
                dispatcher._cache.flush()
            except OSError:
                dispatcher._cache.disable()
            dispatcher.compile(signature)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Make a kernel that creates no arrays."""
    return Kernel(function, allocates=False)


def allocating_kernel(function: Callable[..., Any]) -> Kernel:
    """Make a kernel that may create arrays.

    It counts references to them, so each call of a subroutine may cost it several atomic operations.
    """
    return Kernel(function, allocates=True)


def _numba_type(numba: Any, annotation: Any) -> Any:
    element, rank, is_written = annotation.__metadata__[0] if get_origin(annotation) else _SCALARS[annotation]
    dtype = numba.from_dtype(np.dtype(element))
    return numba.types.Array(dtype, rank, "C", readonly=not is_written) if rank else dtype


def for_vectors_of(dtype: DType, name: str, function: F) -> F:
    """Annotate a generic function's `x` and `out` as vectors of `dtype`.

    `name` names its file in the cache.
    """
    x, out = (Annotated[Any, Parameter(dtype, is_written=is_written)] for is_written in (False, True))
    function.__annotations__.update(x=x, out=out)
    function.__qualname__ = f"{name}_{dtype}"
    return function
