"""Compiles every kernel ahead of time, for each class of processor."""

import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from unflow.errors import Error
from unflow.kernels import jit, precompiled

_PACKAGE = Path(__file__).parents[1]


def modules_with_kernels() -> list[str]:
    """The modules that may make kernels. Importing all others too would need every extra."""
    files = (
        file for file in _PACKAGE.rglob("[!_]*.py") if f"from {jit.__name__} " in file.read_text("utf-8")
    )
    return sorted(".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts) for file in files)


def precompile(folder: Path, modules: Sequence[str]) -> None:
    """Write the kernels of these modules into a subfolder for each class of processor."""

    def compile_for(target: str, features: str) -> None:
        (folder / target).mkdir(parents=True, exist_ok=True)
        # Numba has one target in a process, and cannot write out code that it has loaded from a cache.
        with tempfile.TemporaryDirectory(prefix="unflow-") as empty:
            settings = {"NUMBA_CPU_NAME": target, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": empty}
            command = [sys.executable, "-P", "-m", __name__, str(folder / target), *modules]
            if subprocess.run(command, env=os.environ | settings | {precompiled.VARIABLE: ""}).returncode:
                raise Error(f"the kernels for {target} could not be compiled", code="INTERNAL")

    targets = precompiled.targets()
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_for, targets, targets.values()))


def _write_kernels(folder: str, *modules: str) -> None:
    for name in modules:
        importlib.import_module(name)
    for kernel in jit.KERNELS:
        [compiled] = kernel.compiled.overloads.values()
        if not compiled.library.has_dynamic_globals:  # Such code holds addresses of this process.
            Path(folder, kernel.file_name).write_bytes(precompiled.serialize(compiled))


if __name__ == "__main__":
    _write_kernels(*sys.argv[1:])
