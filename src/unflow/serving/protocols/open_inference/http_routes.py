"""The Open Inference Protocol by HTTP."""

import functools
import re
import zlib
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import orjson

from unflow.errors import Error, InputError
from unflow.serving.calls import Call
from unflow.serving.core import Core
from unflow.serving.logs import as_error
from unflow.serving.protocols import web
from unflow.serving.protocols.open_inference import calls, descriptions
from unflow.serving.servable import Servable
from unflow.wire import json_tensors
from unflow.wire.open_inference import json_messages
from unflow.wire.open_inference.tensors import no_shared_memory

_MODEL = "models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_MEMORY = "(?:system|cuda)sharedmemory(?:/region/[^/]+)?"
# Each route has the name of its gRPC method. The first that matches is taken.
_ROUTES = [
    (api, methods, re.compile(f"/v2{'/' if path else ''}{path}/?".encode()))
    for api, methods, path in [
        ("ModelInfer", "POST", f"{_MODEL}/infer"),
        ("ServerLive", "GET", "health/live"),
        ("ServerReady", "GET", "health/ready"),
        ("ServerMetadata", "GET", ""),
        ("ModelStatistics", "GET", f"(?:{_MODEL}|models)/stats"),
        ("ModelReady", "GET", f"{_MODEL}/ready"),
        ("ModelConfig", "GET", f"{_MODEL}/config"),
        ("ModelMetadata", "GET", _MODEL),
        ("ListModels", "GET", "models"),
        ("RepositoryIndex", "POST", "repository/index"),
        ("RepositoryModelLoad", "POST", "repository/models/(?P<name>[^/]+)/load"),
        ("RepositoryModelUnload", "POST", "repository/models/[^/]+/unload"),
        ("SharedMemoryStatus", "GET", f"{_MEMORY}/status"),
        ("SharedMemoryRegister", "POST", f"{_MEMORY}/register"),
        ("SharedMemoryUnregister", "POST", f"{_MEMORY}/unregister"),
        ("Settings", "GET, POST", "(?:(?:models/[^/]+/)?trace/setting|logging)"),
    ]
]
_JSON_SIZE = b"inference-header-content-length"
_BINARY: web.Headers = ((b"content-type", b"application/octet-stream"),)
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_LARGEST_CONTROL_BODY = 64 << 10
_NOT_READY = 400  # The protocol's "false" is a 4xx.


class _Route(NamedTuple):
    api: str
    methods: str = ""
    name: str = ""
    version: str = ""


@functools.lru_cache(maxsize=256)
def _route(path: bytes) -> _Route:
    for api, methods, pattern in _ROUTES:
        if found := pattern.fullmatch(path):
            parts = {
                key: unquote_to_bytes(part or b"").decode(errors="replace")
                for key, part in found.groupdict().items()
            }
            return _Route(api, methods, **parts)
    return _Route("")


async def handle(core: Core, request: web.Request) -> web.Reply:
    started, scope = monotonic(), request.scope
    api, methods, name, version = route = _route(scope["raw_path"])
    if scope["method"] == "OPTIONS":
        return request.preflight()
    # Like /healthz and /readyz, these are for probes, which have no token.
    if api == "ServerLive":
        return _state("live", True)
    if api == "ServerReady":
        return _state("ready", descriptions.is_ready(core))
    try:
        if core.settings.token:
            request.check_token()
        if not api:
            raise Error(f"the protocol has no path {scope['path']!r}", code="NOT_FOUND")
        if scope["method"] not in methods.split(", "):
            raise web.WrongMethod(methods)
        if api == "ModelInfer":
            choice = descriptions.choice_of(version)
            body = await request.read(name, choice)
            servable = core.catalog.find(name, choice)
            decode = functools.partial(_decode, servable, request, body)
            reply = await core.infer(servable, "Predict", decode, monotonic() + core.settings.http_timeout)
        elif api == "ModelReady":
            reply = _state("ready", descriptions.is_model_ready(core, name, version), name=name)
        else:
            reply = 200, web.JSON, orjson.dumps(await _describe(core, request, route))
    except Exception as exception:
        code, reply = web.json_failure(as_error(exception))
        core.count(name, api, "REST", started, code)
    else:
        core.count(name if name in core.catalog else "", api, "REST", started)
    return request.with_cors(reply)


def _state(key: str, holds: bool, **more: str) -> web.Reply:
    return 200 if holds else _NOT_READY, web.JSON, orjson.dumps({**more, key: holds})


def _decode(servable: Servable, request: web.Request, body: bytes) -> Call[web.Reply]:
    body, stated = request.unpacked(body), request.header(_JSON_SIZE)
    if stated and not (stated.isdigit() and len(stated) < 20):
        raise InputError("Inference-Header-Content-Length must be a number of bytes")
    if stated and int(stated) == 0:
        parsed = json_messages.read_bare(body, calls.usual_signature(servable))
    else:
        parsed = json_messages.read(body, int(stated) if stated else None)
    reply = functools.partial(_reply, request.header(b"accept-encoding"))
    return calls.infer(servable, parsed, json_messages.write).then(reply)


def _reply(accepted: bytes, written: tuple[bytes, int | None]) -> web.Reply:
    body, json_size = written
    headers = web.JSON if json_size is None else (*_BINARY, (_JSON_SIZE, b"%d" % json_size))
    # A client that names one encoding wants it. One that lists several only sends its library's default.
    if accepted in _WINDOW_BITS:
        return (
            200,
            (*headers, (b"content-encoding", accepted)),
            zlib.compress(body, 1, _WINDOW_BITS[accepted]),
        )
    return 200, headers, body


async def _describe(core: Core, request: web.Request, route: _Route) -> Any:
    """The answer to any request but an inference or a health check."""
    catalog, (api, _, name, version) = core.catalog, route
    match api:
        case "ServerMetadata":
            return descriptions.server()
        case "ModelMetadata":
            return descriptions.metadata(catalog, name, version)
        case "ModelConfig":
            return descriptions.config(catalog, name, version)
        case "ModelStatistics":
            return await descriptions.statistics(core, name, version)
        case "ListModels":
            return {"models": sorted(catalog.statuses)}
        case "RepositoryIndex":
            return descriptions.index(catalog, (await _options(request)).get("ready") is True)
        case "RepositoryModelLoad":
            descriptions.check_load(catalog, name, bool((await _options(request)).get("parameters")))
            return {}
        case "SharedMemoryStatus":
            return []
        case "SharedMemoryUnregister":
            return {}
        case "SharedMemoryRegister":
            raise no_shared_memory()
        case "RepositoryModelUnload":
            raise descriptions.no_model_control()
    raise descriptions.no_settings()


async def _options(request: web.Request) -> dict[str, Any]:
    """The small JSON object that a request to the repository may have."""
    options = json_tensors.parse((await request.read_up_to(_LARGEST_CONTROL_BODY)).strip() or b"{}")
    if type(options) is not dict:
        raise InputError("the body must be empty or a JSON object")
    return options
