"""Load, compile, run and serve TensorFlow models without TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from unflow._process import gate as _gate
from unflow._process.gc_tuning import making_no_garbage as _making_no_garbage
from unflow.errors import (
    DeadlineError,
    Error,
    FileError,
    InputError,
    MissingWeightsWarning,
    PrecisionWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from unflow._process.memory import limit_memory
    from unflow.client import Client
    from unflow.composites import Ragged, Sparse
    from unflow.formats.weights import read_checkpoint
    from unflow.model import Model, load
    from unflow.ops.framework.custom import op
    from unflow.tools.checkpoints import write_checkpoint
    from unflow.tools.export import export_onnx
    from unflow.tools.inspection import inspect
    from unflow.tools.profiling import profile
    from unflow.tools.verification import verify

__all__ = [
    "Client",
    "DeadlineError",
    "Error",
    "FileError",
    "InputError",
    "MissingWeightsWarning",
    "Model",
    "PrecisionWarning",
    "Ragged",
    "Sparse",
    "UnsupportedError",
    "export_onnx",
    "inspect",
    "limit_memory",
    "load",
    "op",
    "profile",
    "read_checkpoint",
    "verify",
    "write_checkpoint",
]

# Imported on first use, so that `unflow --help` and a client do not pay for the compiler.
_HOMES = {
    "Client": "client",
    "Model": "model",
    "Ragged": "composites",
    "Sparse": "composites",
    "export_onnx": "tools.export",
    "inspect": "tools.inspection",
    "limit_memory": "_process.memory",
    "load": "model",
    "op": "ops.framework.custom",
    "profile": "tools.profiling",
    "read_checkpoint": "formats.weights",
    "verify": "tools.verification",
    "write_checkpoint": "tools.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unflow' has no attribute {name!r}")
    with _gate.entered(), _making_no_garbage():
        globals()[name] = getattr(importlib.import_module(f"unflow.{_HOMES[name]}"), name)
    return globals()[name]
