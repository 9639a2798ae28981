"""How several workers serve a model without a copy of its weights or its state in each.

Embeddings are read in place, so every worker maps the same file. A version that `placement` gives to the
supervisor is called there.
"""

import fcntl
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unflow import deadlines, proto
from unflow.dtypes import Array
from unflow.errors import Error
from unflow.serving.servable import Source
from unflow.serving.settings import Batching
from unflow.serving.workers import rpc
from unflow.signatures import Signature, Signatures, TensorSpec

_MIN_MAPPED_BYTES = 256 << 10


def weights_folder(folder: str, source: Source) -> Path:
    return Path(folder, f"weights-{source.serial}")


def mapped(folder: Path, name: str, array: Array) -> Array:
    """A large weight as a memory map of a file that all workers share. The first to load it writes it."""
    if array.nbytes < _MIN_MAPPED_BYTES or array.dtype.hasobject:
        return array
    file = folder / hashlib.sha256(f"{name!r} {array.dtype} {array.shape}".encode()).hexdigest()
    try:
        folder.mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                array.tofile(partly := file.with_suffix(".partly"))
                partly.replace(file)
    except OSError as error:
        raise Error(f"cannot write the shared weights; set TMPDIR: {error}", code="UNKNOWN") from None
    return np.asarray(np.memmap(file, array.dtype, "r", shape=array.shape))


@dataclass(frozen=True)
class Description:
    """What a worker must know of a version that the supervisor runs."""

    signatures: Signatures
    signature_defs: Mapping[str, proto.SignatureDef]
    batching: Batching | None
    guessed_signature: Signature
    path: Path
    stateful: bool


class RemoteModel:
    """A proxy for a model that the supervisor runs, with the parts of `Model` that a worker needs."""

    def __init__(self, supervisor: rpc.Remote, source: Source, description: Description) -> None:
        self._supervisor, self._source = supervisor, source
        self.signatures, self.signature_defs = description.signatures, description.signature_defs
        self.path, self.stateful = description.path, description.stateful

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._supervisor.call("call_model", self._source, deadlines.expiry.get(), method, arguments)

    def predict(self, inputs: Mapping[str, Array], signature: str, outputs: Sequence[str] | None) -> Any:
        return self._call("predict", inputs, signature, outputs)

    def run(self, fetches: Sequence[str], feeds: Mapping[str, Array]) -> Any:
        return self._call("run", fetches, feeds)

    def served_function(self, name: str) -> Signature | None:
        return self._call("served_function", name)

    def spec(self, tensor: str) -> TensorSpec:
        return self._call("spec", tensor)
