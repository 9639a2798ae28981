"""SageMaker's /invocations, as its TensorFlow Serving container answers it."""

import functools
import re
from time import monotonic

from unflow.errors import Error, InputError
from unflow.serving.calls import Call
from unflow.serving.core import Core
from unflow.serving.logs import as_error
from unflow.serving.protocols import json_calls, web
from unflow.serving.servable import Servable
from unflow.wire import invocations

_JSON_TYPES = (b"application/json", b"application/jsonlines", b"application/jsons")
_CSV = b"text/csv"
_ATTRIBUTE = re.compile(r"tfs-([a-z-]+)=([^,]+)")


class _UnknownType(Error):
    """The body's Content-Type is not one that can be read."""

    http_status = 415


async def invoke(core: Core, request: web.Request) -> web.Reply:
    started, settings, name, api = monotonic(), core.settings, "", ""
    if request.scope["method"] == "OPTIONS":
        return request.preflight()
    try:
        request.check_token()
        if request.scope["method"] != "POST":
            raise web.WrongMethod("POST")
        named, choice, method = _attributes(request.header(b"x-amzn-sagemaker-custom-attributes"))
        name, api = named or _default_model(core), json_calls.METHODS[method][0]
        kind = request.header(b"content-type").partition(b";")[0].strip().lower()
        if kind != _CSV and kind not in _JSON_TYPES:
            raise _UnknownType(f"Unsupported Media Type: {kind.decode('latin-1') or 'Unknown'}")
        body = await request.read(name, choice)
        servable = core.catalog.find(name, choice)
        answer = await core.infer(
            servable,
            api,
            lambda: _decode(servable, method, kind, request.unpacked(body)),
            monotonic() + settings.http_timeout,
        )
    except Exception as exception:
        code, reply = web.json_failure(as_error(exception))
        core.count(name, api, "SageMaker", started, code)
        return request.with_cors(reply)
    core.count(name, api, "SageMaker", started)
    # Without a line break, since a batch transform puts one between the replies itself.
    return request.with_cors((200, _reply_headers(request.header(b"accept")), answer.rstrip()))


@functools.lru_cache(maxsize=64)
def _attributes(header: bytes) -> tuple[str, int | None, str]:
    """The model's name, its version and the method that a request's custom attributes choose."""
    given = {key: value.strip() for key, value in _ATTRIBUTE.findall(header.decode(errors="replace"))}
    version, method = given.get("model-version"), given.get("method", "predict")
    if version is not None and not re.fullmatch("[0-9]{1,19}", version):
        raise InputError(f"tfs-model-version must be a number, not {version!r}")
    if method not in json_calls.METHODS:
        raise InputError(f"tfs-method must be one of {', '.join(json_calls.METHODS)}, not {method!r}")
    return given.get("model-name", ""), None if version is None else int(version), method


def _default_model(core: Core) -> str:
    names = [core.settings.default_model] if core.settings.default_model else core.catalog.names
    if not names:
        raise Error("the server has no model yet", code="UNAVAILABLE")
    if len(names) > 1:
        raise InputError(
            f"the server has the models {sorted(names)}, so the header X-Amzn-SageMaker-Custom-Attributes"
            " must choose one with tfs-model-name=NAME"
        )
    return names[0]


def _decode(servable: Servable, method: str, kind: bytes, body: bytes) -> Call[bytes]:
    if method != "predict":
        if kind == _CSV:
            raise InputError(f"to {method}, send JSON with 'examples'")
        return json_calls.METHODS[method][1](servable, body)
    if kind == _CSV:
        return json_calls.predict_csv(servable, body)
    return json_calls.predict_parsed(servable, invocations.as_request(body))


@functools.lru_cache(maxsize=64)
def _reply_headers(accept: bytes) -> web.Headers:
    """The reply is always one line of JSON, and has the first of the accepted types that says so."""
    accepted = (each.partition(b";")[0].strip().lower() for each in accept.split(b","))
    return ((b"content-type", next((each for each in accepted if each in _JSON_TYPES), _JSON_TYPES[0])),)
