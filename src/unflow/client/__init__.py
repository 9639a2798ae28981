"""Calls a served model: on PAI-EAS, on TensorFlow Serving, or on unflow."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from time import monotonic
from typing import Any, Self
from urllib.parse import urlsplit

from unflow import dtypes
from unflow.client.transport import Transport
from unflow.composites import Ragged
from unflow.dtypes import Array
from unflow.errors import Error, InputError
from unflow.model.conversion import convert
from unflow.signatures import Signature, TensorSpec

_LONGEST_TIMEOUT = 1_000_000


class Client:
    """A served model, called as a loaded one is. Any number of threads may share it.

    The URL chooses the protocol:

        http://HOST/api/predict/NAME     PAI-EAS, also with https://
        http://HOST/v1/models/NAME       TensorFlow Serving's REST, also with https://
        grpc://HOST:PORT/NAME            TensorFlow Serving's gRPC, or grpcs:// with TLS

    `/versions/N` or `/labels/L` may follow the last two. `timeout` is in seconds. `ca_file` names the
    certificates to trust instead of the system's; `cert_file` holds a client's certificate and key.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout: float = 60,
        ca_file: str | None = None,
        cert_file: str | None = None,
    ) -> None:
        token = token and token.strip()
        if token and not (token.isascii() and token.isprintable()):
            raise Error("the token must be one line of ASCII")
        if timeout is not None and not (
            isinstance(timeout, float | Real) and 0 < timeout <= _LONGEST_TIMEOUT
        ):
            raise Error(f"timeout must be above 0 and at most {_LONGEST_TIMEOUT:,} seconds, not {timeout!r}")
        if re.match("[^/]*//[^/?#]*@", url):  # It would not be sent, and every error would quote it.
            raise Error("the URL cannot hold a user or a password: pass the token on its own")
        transport = _transport_for(url)
        if (ca_file or cert_file) and urlsplit(url).scheme not in ("https", "grpcs"):
            raise Error(
                f"ca_file and cert_file need https:// or grpcs://; {url!r} would be called in the clear"
            )
        self._transport = transport(url, token, timeout, ca_file, cert_file)
        self._signatures: dict[str | None, tuple[Signature, float]] = {}

    def signature(self, name: str | None = None) -> Signature:
        """A signature as the service describes it. It has no inputs or outputs if the service is silent."""
        known, expiry = self._signatures.get(name, (None, 0))
        if known is None or monotonic() > expiry:
            known = self._transport.signature(name)
            self._signatures[name] = known, monotonic() + self._transport.SIGNATURE_SECONDS
        return known

    def predict(
        self, inputs: Mapping[str, Any], signature: str | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Call a signature, or without a name the service's default one. `outputs` names those to return."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs must be a dict of names and values, not {type(inputs).__name__}")
        try:
            known = self.signature(signature)
            specs = known.inputs
            arrays = {
                name: _to_array(name, value, specs.get(name) or specs.get(f"{name}:0"))
                for name, value in inputs.items()
            }
            return self._transport.predict(
                known, arrays, [outputs] if isinstance(outputs, str) else outputs or ()
            )
        except InputError:
            self._signatures.pop(signature, None)  # A new version may have another.
            raise

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _to_array(name: str, value: Any, spec: TensorSpec | None) -> Any:
    """Convert an input. Where the service names no dtype, Python's numbers get TensorFlow's default ones."""
    if isinstance(value, Ragged):
        return _checked_ragged(name, _to_array(name, value.values, spec), value.row_splits)
    array = convert(name, value, spec.dtype if spec else None)
    if (spec and spec.datatype) or hasattr(value, "dtype"):
        return array
    if array.dtype == dtypes.float64:
        return convert(name, array, dtypes.float32)
    if array.dtype == dtypes.int64 and (array == (narrow := array.astype(dtypes.int32))).all():
        return narrow
    return array


def _checked_ragged(name: str, values: Any, row_splits: Any) -> Ragged:
    """Nested lists have no row splits, so the service could not tell that these were wrong."""
    splits = convert(name, row_splits, dtypes.int64)
    count = (len(values.row_splits) - 1,) if isinstance(values, Ragged) else values.shape[:1]
    if (
        splits.ndim != 1
        or not count
        or [*splits[:1], *splits[-1:]] != [0, *count]
        or (splits[1:] < splits[:-1]).any()
    ):
        raise InputError(f"input {name!r}: its row_splits must rise from 0 to the number of its values")
    return Ragged(values, splits)


def _transport_for(url: str) -> type[Transport]:
    try:
        parts = urlsplit(url)
        scheme = parts.scheme if parts.hostname and parts.port != 0 and parts.path.strip("/") else None
    except ValueError:
        scheme = None
    if scheme in ("grpc", "grpcs"):
        from unflow.client.over_grpc import Grpc

        return Grpc
    if scheme in ("http", "https"):
        from unflow.client.over_http import Eas, Rest

        return Rest if "/v1/models/" in parts.path else Eas
    forms = "http://HOST/api/predict/NAME, http://HOST/v1/models/NAME or grpc://HOST:PORT/NAME"
    raise Error(f"{url!r} is not the URL of a model, which looks like {forms}")
