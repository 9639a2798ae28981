"""Kernels that were compiled ahead of time, into the folder that UNFLOW_KERNELS names.

Numba's own cache does not suit an image. Numba ignores a cache that it cannot write to, and uses its code
only on the very model of processor that compiled it. These files are only read, and each serves a whole class
of processors.
"""

import hashlib
import pickle
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

VARIABLE = "UNFLOW_KERNELS"

_AVX2 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2"
_AVX512 = f"{_AVX2},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_X86_64 = {"x86-64-v4": _AVX512, "x86-64-v3": _AVX2}


def targets() -> dict[str, str]:
    """LLVM's name for each class of this machine's architecture, with the features that it needs.

    The fastest comes first.
    """
    return _X86_64 if platform.machine().lower() in ("x86_64", "amd64") else {"generic": ""}


def file_name(function: Callable[..., Any], sources: str) -> str:
    """A kernel's file, whose name changes with all that its code depends on.

    `sources` is a digest of the subroutines that it may call.
    """
    import numba

    digest = hashlib.sha256(Path(function.__code__.co_filename).read_bytes())
    for part in (sources, numba.__version__, sys.implementation.cache_tag, sys.platform, platform.machine()):
        digest.update(f"{part}\n".encode())
    qualified = function.__qualname__.replace("<locals>.", "")
    return f"{function.__module__}.{qualified}.{digest.hexdigest()[:24]}"


def serialize(compiled: Any) -> bytes:
    """The contents of the file, for what Numba has just compiled."""
    from numba.core.serialize import dumps

    return dumps(compiled._reduce())


def load(folder: Path, name: str, context: Any) -> Any:
    """The fastest code in the folder that this processor can run, or None. `context` is Numba's target."""
    from numba.core.compiler import CompileResult

    present = set(context.codegen().magic_tuple()[2].split(","))
    for target, features in targets().items():
        file = folder / target / name
        if present.issuperset(filter(None, features.split(","))) and file.exists():
            return CompileResult._rebuild(context, *pickle.loads(file.read_bytes()))
    return None
