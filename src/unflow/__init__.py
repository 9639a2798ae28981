"""Load, compile, run and serve TensorFlow models without TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from unflow.errors import DeadlineError, Error, FileError, InputError, UnsupportedError

if TYPE_CHECKING:
    from unflow.client import Client
    from unflow.composites import Ragged, Sparse
    from unflow.model import Model, load
    from unflow.ops.custom import op

__all__ = [
    "Client",
    "DeadlineError",
    "Error",
    "FileError",
    "InputError",
    "Model",
    "Ragged",
    "Sparse",
    "UnsupportedError",
    "load",
    "op",
]

# Imported on first use, so that `unflow --help` and a client do not pay for the compiler.
_HOMES = {
    "Client": "client",
    "Model": "model",
    "Ragged": "composites",
    "Sparse": "composites",
    "load": "model",
    "op": "ops.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unflow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"unflow.{_HOMES[name]}"), name)
