"""Turns written functions into machine code for this processor, with the LLVM that Numba uses."""

from __future__ import annotations

import functools
from typing import Any

from unflow.compiler.native.ir import Code


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.check_jit_execution()  # Some systems forbid it, and then it raises.
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


class Library:
    """The code lives as long as this does."""

    def __init__(self, *functions: Code) -> None:
        llvm = _llvm()
        bodies = [function.text() for function in functions]
        declarations = sorted({line for function in functions for line in function.declarations})
        self._context = llvm.create_context()
        module = llvm.parse_assembly("\n".join(declarations + bodies), self._context)
        module.verify()  # On a faulty module, the code generator would end the process.
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
        )
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)

    def __del__(self) -> None:
        for name in ("_engine", "_context"):  # The engine's module needs its context to the last.
            if hasattr(self, name):
                getattr(self, name).close()
