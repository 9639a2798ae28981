"""The client's transports for PAI-EAS and for TensorFlow Serving's REST."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import urllib3
from google.protobuf import json_format

from unflow import dtypes, proto
from unflow.client import transport
from unflow.client.transport import Transport
from unflow.dtypes import Array
from unflow.errors import Error, InputError
from unflow.formats.json_strings import is_b64
from unflow.signatures import DEFAULT_SIGNATURE, Signature, TensorSpec
from unflow.wire import json_ragged, json_tensors

_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    450: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_MAX_QUOTE = 4000


class _Http(Transport):
    _SCHEME_WORD = ""
    _CONTENT_TYPE = ""

    def __init__(
        self, url: str, token: str | None, timeout: float, ca_file: str | None, cert_file: str | None
    ) -> None:
        self._url = url
        headers = {"Content-Type": self._CONTENT_TYPE}
        if token:
            headers["Authorization"] = self._SCHEME_WORD + token
        # No retries, since a model may have state; and no redirects, which would take the token along.
        self._pool = urllib3.PoolManager(
            headers=headers, timeout=timeout, retries=False, maxsize=64, ca_certs=ca_file, cert_file=cert_file
        )

    def _request(self, url: str, body: bytes | None = None) -> bytes:
        try:
            response = self._pool.request("GET" if body is None else "POST", url, body=body)
        except urllib3.exceptions.ReadTimeoutError:
            raise transport.error_for("DEADLINE_EXCEEDED", f"{self._url} did not answer in time") from None
        except urllib3.exceptions.HTTPError as error:
            raise Error(f"cannot reach {self._url}: {error}", code="UNAVAILABLE") from None
        if response.status == 200:
            return response.data
        text = response.data.decode(errors="replace").strip()
        with contextlib.suppress(ValueError, TypeError, KeyError):
            text = str(json.loads(text)["error"])
        message = f"{text[:_MAX_QUOTE]} (HTTP {response.status} from {self._url})"
        raise transport.error_for(_CODES.get(response.status, "UNKNOWN"), message.lstrip())

    def close(self) -> None:
        self._pool.clear()


class Eas(_Http):
    _CONTENT_TYPE = "application/octet-stream"

    def signature(self, name: str | None) -> Signature:
        """Ask for a signature. Alibaba's processor describes only one, and its older releases none."""
        query = f"{'&' if '?' in self._url else '?'}{urlencode({'signature_name': name})}" if name else ""
        try:
            described = json.loads(self._request(self._url + query))
            if name in (None, described["signature_name"]):
                specs = (_specs(described[side]) for side in ("inputs", "outputs"))
                return Signature(described["signature_name"], next(specs), next(specs))
        except Error as error:
            if error.code not in ("INVALID_ARGUMENT", "INTERNAL", "UNIMPLEMENTED", "UNKNOWN"):
                raise
        except (ValueError, TypeError, KeyError):
            pass
        return Signature(name or DEFAULT_SIGNATURE, {}, {})

    def predict(
        self, signature: Signature, inputs: Mapping[str, Array], outputs: Sequence[str]
    ) -> dict[str, Array]:
        request = proto.PredictRequest(signature_name=signature.name)
        if not outputs and not signature.name:  # A frozen graph has to be told.
            outputs = list(signature.outputs)
        reply = self._request(self._url, transport.fill(request, signature, inputs, outputs))
        with transport.reading_reply(self._url):
            return transport.arrays_of(proto.PredictResponse.FromString(reply))


def _specs(listed: list[dict[str, Any]]) -> dict[str, TensorSpec]:
    return {
        each["name"]: TensorSpec(
            "",
            proto.DataType.Value(each["type"]),
            tuple(None if size < 0 else size for size in each["shape"]),
        )
        for each in listed
    }


class Rest(_Http):
    SIGNATURE_SECONDS = 2  # A reply has no dtypes, and no name for an only output.
    _SCHEME_WORD = "Bearer "
    _CONTENT_TYPE = "application/json"

    @property
    def _model(self) -> str:
        return self._url.removesuffix(":predict").rstrip("/")

    def signature(self, name: str | None) -> Signature:
        reply = self._request(f"{self._model}/metadata")
        with transport.reading_reply(self._url):
            described = json.loads(reply)["metadata"]["signature_def"]
            parsed = {
                key: json_format.ParseDict(value, proto.SignatureDef(), ignore_unknown_fields=True)
                for key, value in described["signature_def"].items()
            }
        return transport.choose(parsed, name)

    def predict(
        self, signature: Signature, inputs: Mapping[str, Array], outputs: Sequence[str]
    ) -> dict[str, Array]:
        # The server would ignore an unknown input, and REST has no output filter.
        for role, given, specs in (
            ("input", inputs, signature.inputs),
            ("output", outputs, signature.outputs),
        ):
            if specs and (unknown := [name for name in given if name not in specs]):
                raise InputError(f"unknown {role} {unknown[0]!r}; the {role}s are {sorted(specs)}")
        pairs = (b"%s:%s" % (_quoted(name), json_ragged.dump(array)) for name, array in inputs.items())
        body = b'{"signature_name":%s,"inputs":{%s}}' % (_quoted(signature.name), b",".join(pairs))
        reply = self._request(f"{self._model}:predict", body)
        try:
            values = json_tensors.parse(reply)["outputs"]
            specs = signature.outputs
            is_named = len(specs) > 1 if specs else type(values) is dict and not is_b64(values)
            if not is_named:  # A lone output comes without its name, and no metadata has a function's.
                values = dict.fromkeys(specs or outputs or ["output_0"], values)
            return {
                name: _output(values[name], specs.get(name)) for name in outputs or sorted(specs or values)
            }
        except (InputError, TypeError, KeyError) as error:
            raise InputError(f"the reply from {self._url} does not fit the signature: {error}") from None


def _quoted(text: str) -> bytes:
    return json.dumps(text).encode()


def _output(value: Any, spec: TensorSpec | None) -> Any:
    if spec and spec.layout == "ragged":
        return json_ragged.read(value, spec, _dtype(spec, value))
    return json_tensors.to_array(value, _dtype(spec, value))


def _dtype(spec: TensorSpec | None, value: Any) -> dtypes.DType:
    if spec and spec.dtype is not None:
        return spec.dtype
    while type(value) is list and value:
        value = value[0]
    kinds = {bool: dtypes.bool_, int: dtypes.int64, str: dtypes.string, dict: dtypes.string}
    return kinds.get(type(value), dtypes.float32)
