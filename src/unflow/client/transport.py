"""What the client's protocols have in common."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from unflow import proto
from unflow.composites import Ragged
from unflow.dtypes import Array
from unflow.errors import DeadlineError, Error, InputError, UnsupportedError
from unflow.graph.signature_defs import read_spec
from unflow.signatures import DEFAULT_SIGNATURE, Signature, TensorSpec

_ERRORS = {
    "INVALID_ARGUMENT": InputError,
    "DEADLINE_EXCEEDED": DeadlineError,
    "UNIMPLEMENTED": UnsupportedError,
}


class Transport(ABC):
    """One protocol's way to ask for a signature and for a prediction."""

    SIGNATURE_SECONDS = math.inf
    """For how long a signature is trusted, unless the service objects to a request."""

    @abstractmethod
    def __init__(
        self, url: str, token: str | None, timeout: float, ca_file: str | None, cert_file: str | None
    ) -> None: ...

    @abstractmethod
    def signature(self, name: str | None) -> Signature: ...

    @abstractmethod
    def predict(
        self, signature: Signature, inputs: Mapping[str, Array], outputs: Sequence[str]
    ) -> dict[str, Array]: ...

    @abstractmethod
    def close(self) -> None: ...


def error_for(code: str, message: str) -> Error:
    return _ERRORS.get(code, Error)(message, code=code)


def choose(signature_defs: Mapping[str, proto.SignatureDef], name: str | None) -> Signature:
    """One signature out of a model's metadata. An unknown name is left for the server to refuse."""
    name = name or DEFAULT_SIGNATURE
    if name not in signature_defs:
        return Signature(name, {}, {})

    def specs(infos: Mapping[str, proto.TensorInfo]) -> dict[str, TensorSpec]:
        return {key: read_spec(info) for key, info in infos.items()}

    found = signature_defs[name]
    return Signature(name, specs(found.inputs), specs(found.outputs), found.method_name)


def fill(request: Any, signature: Signature, inputs: Mapping[str, Array], outputs: Sequence[str]) -> bytes:
    """Serialize a PredictRequest of either kind."""
    for name, array in inputs.items():
        if isinstance(array, Ragged):
            raise InputError(f"input {name!r} is ragged, which only the REST API, under /v1/models, carries")
        spec = signature.inputs.get(name)
        proto.from_array(array, request.inputs[name], datatype=spec.datatype or None if spec else None)
    request.output_filter.extend(outputs)
    return request.SerializeToString()


@contextlib.contextmanager
def reading_reply(url: str) -> Iterator[None]:
    try:
        yield
    except (DecodeError, json_format.ParseError, ValueError, TypeError, KeyError):
        raise Error(f"the reply from {url} is not that of a model server", code="UNKNOWN") from None


def arrays_of(response: Any) -> dict[str, Array]:
    arrays = {name: proto.to_array(response.outputs[name]) for name in sorted(response.outputs)}
    return {name: array if array.flags.writeable else array.copy() for name, array in arrays.items()}
