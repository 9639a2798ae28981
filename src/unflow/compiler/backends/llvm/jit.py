"""Turns written functions into machine code for this processor, with the LLVM that Numba uses."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from unflow._process import paging
from unflow.compiler.backends.llvm.ir import Code, Outlined

_ARM_CAPABILITIES = {"+dotprod": (16, 20), "+bf16": (26, 14)}
"""Where Linux states each: the entry of the auxiliary vector, AT_HWCAP or AT_HWCAP2, and its bit."""
_spares_memory = contextvars.ContextVar("spares_memory", default=False)


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.check_jit_execution()  # Some systems forbid it, and then it raises.
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _is_arm() -> bool:
    return _llvm().get_process_triple().startswith(("aarch64", "arm64"))


def _arm_extensions() -> list[str]:
    """The products of narrow numbers that this ARM processor has, which LLVM does not look for."""
    if sys.platform != "linux":
        return ["+dotprod"] * (sys.platform == "darwin")
    capabilities = ctypes.CDLL(None).getauxval
    return [name for name, (entry, bit) in _ARM_CAPABILITIES.items() if capabilities(entry) >> bit & 1]


@functools.cache
def _processor() -> tuple[str, str]:
    """The processor's name and features. Numba's variables for these hold here too."""
    name, features = _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()
    features = ",".join(filter(None, [features, *(_arm_extensions() if _is_arm() else ())]))
    return os.environ.get("NUMBA_CPU_NAME", name), os.environ.get("NUMBA_CPU_FEATURES", features)


class VectorUnit(NamedTuple):
    lanes: int
    """The number of floats in a register."""
    registers: int
    has_spare_adders: bool = False
    """Whether it can add two registers of floats, beside two multiply-adds, in each cycle."""
    dot_product: str = ""
    """The intrinsic, if any, that adds four products of bytes to each word of a register."""
    pair_product: str = ""
    """The intrinsic, if any, that sums two products of bytes in each 16 bits, and saturates."""
    bfloat16_product: str = ""
    """The intrinsic, if any, that adds two products of bfloat16 to each float of a register."""

    @property
    def has_signed_dot_product(self) -> bool:
        """Otherwise its left bytes are unsigned."""
        return "sdot" in self.dot_product


@functools.cache
def vector_unit() -> VectorUnit:
    features = _processor()[1].split(",")

    def given(feature: str, intrinsic: str) -> str:
        return f"llvm.{intrinsic}" * (f"+{feature}" in features)

    if _is_arm():
        dot_product = given("dotprod", "aarch64.neon.sdot.v4i32.v16i8")
        return VectorUnit(4, 32, False, dot_product, "", given("bf16", "aarch64.neon.bfdot.v4f32.v8bf16"))
    if "+avx512f" in features:
        return VectorUnit(
            16,
            32,
            _processor()[0] in ("znver4", "znver5"),
            given("avx512vnni", "x86.avx512.vpdpbusd.512"),
            given("avx512bw", "x86.avx512.pmaddubs.w.512"),
            given("avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
        )
    dot_product = given("avxvnni", "x86.avx512.vpdpbusd.256")
    return VectorUnit(
        8 if "+avx" in features else 4, 16, False, dot_product, given("avx2", "x86.avx2.pmadd.ub.sw")
    )


@contextlib.contextmanager
def sparing_memory() -> Iterator[None]:
    """Meanwhile, LLVM's own code, some 50 MB, leaves the process after each use. That costs page faults."""
    token = _spares_memory.set(True)
    try:
        yield
    finally:
        _spares_memory.reset(token)


class Library:
    """Functions compiled to machine code, which lives as long as this object does."""

    def __init__(self, *functions: Code | Outlined) -> None:
        llvm = _llvm()
        bodies = [function.text() for function in functions]
        declarations = sorted({line for function in functions for line in function.declarations})
        owned = [llvm.create_context()]
        # At exit, LLVM's bindings may be gone already.
        weakref.finalize(self, _close_in_reverse, owned).atexit = False
        module = llvm.parse_assembly("\n".join(declarations + bodies), owned[0])
        owned.append(module)
        module.verify()  # On a faulty module, the code generator would end the process.
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            *_processor(), opt=1, jit=True
        )
        self._engine = llvm.create_mcjit_compiler(module, machine)
        owned[-1] = self._engine  # It has taken the module.
        self._engine.finalize_object()
        if _spares_memory.get():
            paging.drop_code(b"libllvmlite.so")

    def forever(self) -> Library:
        """Keep the code until the process ends. Arrays and threads can outlive Python's modules."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return self

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def _close_in_reverse(owned: list[Any]) -> None:
    """Close LLVM's objects, the last first, since a module needs its context until it is closed."""
    for each in reversed(owned):
        each.close()
