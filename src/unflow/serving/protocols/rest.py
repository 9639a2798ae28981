"""TensorFlow Serving's REST API."""

import functools
import json
import re
from time import monotonic
from typing import Any
from urllib.parse import unquote_to_bytes

from google.protobuf import json_format
from google.protobuf.message import Message

from unflow.errors import InputError
from unflow.serving.calls import Call
from unflow.serving.core import Core
from unflow.serving.logs import as_error
from unflow.serving.protocols import json_calls, reports, web
from unflow.serving.servable import Servable
from unflow.serving.versions.catalog import Catalog

PREFIXES = ("/v1/", "/V1/")

_ROUTE = re.compile(
    rb"/v1/models(?:/([^/:]+)(?:/versions/([0-9]{1,19})|/labels/([^/:]+))?"
    rb"(?::(predict|classify|regress)|/(metadata))?)?/?",
    re.IGNORECASE,
)


@functools.lru_cache(maxsize=256)
def _route(method: str, path: bytes) -> tuple[str, str, int | str | None]:
    """Parse a path into the API's name, the model's name, and the version or label."""
    found = _ROUTE.fullmatch(path)
    if found is None or method != ("POST" if found[4] else "GET"):
        raise InputError(f"Malformed request: {method} {path.decode(errors='replace')}")
    name, label = (unquote_to_bytes(part or b"").decode(errors="replace") for part in (found[1], found[3]))
    api = found[4].decode().lower() if found[4] else "GetModelMetadata" if found[5] else "GetModelStatus"
    return api if name else "ListModels", name, int(found[2]) if found[2] else label or None


async def handle(core: Core, request: web.Request) -> web.Reply:
    started, scope, settings, catalog = monotonic(), request.scope, core.settings, core.catalog
    if scope["method"] == "OPTIONS":
        return request.preflight()
    api = name = ""
    try:
        if settings.token:
            request.check_token()
        api, name, choice = _route(scope["method"], scope["raw_path"])
        if api in json_calls.METHODS:
            title, method = json_calls.METHODS[api]
            body = await request.read(name, choice)
            servable = catalog.find(name, choice)

            def decode() -> Call[bytes]:
                return method(servable, request.unpacked(body))

            answer = await core.infer(servable, title, decode, monotonic() + settings.http_timeout)
        else:
            answer = _report(catalog, api, name, choice)
    except Exception as exception:
        code, reply = web.json_failure(as_error(exception))
        core.count(name, api, "REST", started, code)
        return request.with_cors(reply)
    core.count(name, api, "REST", started)
    return request.with_cors((200, web.JSON, answer))


def _report(catalog: Catalog, api: str, name: str, choice: int | str | None) -> bytes:
    if api == "GetModelStatus":
        return _text(_as_json(reports.status(catalog.status(name, choice))))
    if api == "GetModelMetadata":
        return _metadata(catalog.find(name, choice))
    listed = [
        {"name": name, **_as_json(reports.status(dict(sorted(statuses.items(), reverse=True))))}
        for name, statuses in sorted(catalog.statuses.items())
    ]
    return _text({"models": listed})


@reports.once_a_version
def _metadata(servable: Servable) -> bytes:
    spec = {"name": servable.name, "signature_name": "", "version": str(servable.version)}
    return _text({"model_spec": spec, "metadata": {"signature_def": _as_json(reports.signatures(servable))}})


def _text(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def _as_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
