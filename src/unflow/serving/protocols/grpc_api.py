"""TensorFlow Serving's gRPC services and the Open Inference Protocol's, with health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from unflow._process import giving_way
from unflow.errors import Error, InputError
from unflow.proto import serving as pb
from unflow.proto.request_views import ExamplesRequest, ServingRequest, TasksRequest
from unflow.serving import calls, config_files, ports, proto_calls
from unflow.serving.core import Core
from unflow.serving.logs import as_error
from unflow.serving.protocols import access, grpc_services, observed, reports
from unflow.serving.protocols.grpc_arrivals import Arrivals
from unflow.serving.protocols.open_inference import grpc_methods as open_inference
from unflow.serving.protocols.open_inference import streams
from unflow.serving.servable import Servable
from unflow.wire import request_limits

_SERVICES = (pb.PredictionService, pb.ModelService, open_inference.SERVICE)
_MAX_ERROR_BYTES = 1024
_VIEWS = {
    "Predict": ServingRequest,
    "Classify": ExamplesRequest,
    "Regress": ExamplesRequest,
    "MultiInference": TasksRequest,
    **open_inference.VIEWS,
}


def _choice(spec: pb.ModelSpec) -> int | str | None:
    if not spec.name:
        raise InputError("Missing ModelSpec: the request names no model")
    kind = spec.WhichOneof("version_choice")
    return None if kind is None else spec.version.value if kind == "version" else spec.version_label


class _Methods(open_inference.Methods):
    """The gRPC methods. Each takes a request and its deadline, and returns the serialized reply."""

    def _find(self, spec: pb.ModelSpec) -> Servable:
        return self._core.catalog.find(spec.name, _choice(spec))

    async def Predict(self, request: ServingRequest, expiry: float) -> bytes:
        servable = self._find(request.model_spec)
        return await self._core.infer(
            servable, "Predict", partial(proto_calls.predict, servable, request), expiry
        )

    async def Classify(self, request: ExamplesRequest, expiry: float) -> bytes:
        servable = self._find(request.model_spec)
        decode = partial(proto_calls.classify, servable, request)
        return await self._core.infer(servable, "Classify", decode, expiry)

    async def Regress(self, request: ExamplesRequest, expiry: float) -> bytes:
        servable = self._find(request.model_spec)
        decode = partial(proto_calls.regress, servable, request)
        return await self._core.infer(servable, "Regress", decode, expiry)

    async def MultiInference(self, request: TasksRequest, expiry: float) -> bytes:
        if not request.tasks:
            raise InputError("the request has no tasks")
        servable, names = self._find(request.tasks[0].model_spec), set()
        for task in request.tasks:
            if task.model_spec.name != servable.name:
                raise InputError("all tasks must name the same model")
            name = servable.signature(task.model_spec.signature_name).name
            if name in names:
                raise InputError("two tasks name the same signature")
            names.add(name)
        replies: list[bytes] = []
        servable.requests += 1  # It must not be unloaded between two tasks.
        try:
            for task in request.tasks:
                api = "Classify" if task.method_name == calls.CLASSIFY else "Regress"
                decode = partial(proto_calls.task, servable, task, request.input)
                replies.append(await self._core.infer(servable, api, decode, expiry, again=bool(replies)))
        finally:
            servable.requests -= 1
        return b"".join(replies)

    async def GetModelMetadata(self, request: pb.GetModelMetadataRequest, _: float) -> bytes:
        if set(request.metadata_field) != {"signature_def"}:
            raise InputError("metadata_field must hold 'signature_def' and nothing else")
        return reports.metadata(self._find(request.model_spec))

    async def GetModelStatus(self, request: pb.GetModelStatusRequest, _: float) -> bytes:
        spec = request.model_spec
        return reports.status(self._core.catalog.status(spec.name, _choice(spec))).SerializeToString()

    async def HandleReloadConfigRequest(self, request: pb.ReloadConfigRequest, _: float) -> bytes:
        await asyncio.to_thread(lambda: self._core.control.reload(config_files.models_of(request)))
        return pb.ReloadConfigResponse(status=pb.StatusProto()).SerializeToString()


def _check_token(token: str | None, context: Any) -> None:
    if not token:
        return
    given = next((value for key, value in context.invocation_metadata() if key == "authorization"), "")
    access.check_token(token, given.encode(errors="replace"))


def _name_reader(method: MethodDescriptor) -> Callable[[Any], str]:
    """The function that finds the model's name in a method's request."""
    if method.name == "MultiInference":
        return lambda request: request.tasks[0].model_spec.name if request.tasks else ""
    fields = method.input_type.fields_by_name
    path = next(
        (each for each in ("model_spec.name", "model_name", "name") if each.split(".")[0] in fields), ""
    )
    return attrgetter(path) if path else lambda _: ""


def _handler(core: Core, method: MethodDescriptor, run: Callable[[Any, float], Awaitable[bytes]]) -> Any:
    """The gRPC handler of one method.

    It is a streaming handler, so that it reads the message itself. With a unary one, gRPC would take the
    whole message before the token is checked, wait for it without end, and send no status if it never came.
    """
    api, settings = method.name, core.settings
    kind: Any = _VIEWS.get(api) or message_factory.GetMessageClass(method.input_type)
    # Tensors are parsed later, and examples never.
    parsed = method.input_type if api in ("Predict", "ModelInfer") else kind.DESCRIPTOR
    infers, reloads = api in _VIEWS, api == "HandleReloadConfigRequest"
    token, name_in = None if api in open_inference.PROBES else settings.token, _name_reader(method)
    arrivals = Arrivals(max(settings.grpc_timeout, settings.client_timeout))

    async def handle(_: Any, context: Any) -> bytes:
        started, name, data = monotonic(), "", b""
        giving_way.note_arrival()
        try:
            _check_token(token, context)
            if reloads:
                access.check_reload(settings)
            data = await arrivals.receive(context, started)
            core.hold(len(data), len(data))
            if len(data) > request_limits.HARMLESS_BYTES:
                await asyncio.to_thread(request_limits.check_message, data, parsed)
            try:
                request = kind.FromString(data)
            except DecodeError:
                raise InputError(f"the message is not a {method.input_type.name}") from None
            name = name_in(request)
            if infers and core.is_quick(name) and (backlog := arrivals.backlog()):
                await backlog
            remaining = context.time_remaining()
            seconds = settings.grpc_timeout if remaining is None else min(remaining, settings.grpc_timeout)
            reply = await run(request, monotonic() + seconds)
        except asyncio.CancelledError:
            late = context.time_remaining() == 0
            core.count(name, api, "GRPC", started, "DEADLINE_EXCEEDED" if late else "CANCELLED")
            raise
        except Exception as exception:
            code, message = (error := as_error(exception)).code, str(error)
            del error
        else:
            core.count(name if name in core.catalog else "", api, "GRPC", started)
            return reply
        finally:
            core.free_bytes += len(data)
        core.count(name, api, "GRPC", started, code)
        context.set_code(getattr(grpc.StatusCode, code, grpc.StatusCode.UNKNOWN))
        context.set_details(reports.printable(message, _MAX_ERROR_BYTES))
        return b""

    full_name = f"{method.containing_service.full_name}/{api}"
    return grpc.stream_unary_rpc_method_handler(observed.grpc(core.observer, full_name, handle))


class Server:
    """One process's gRPC server."""

    def __init__(self, core: Core, port: int | None, socket_path: str | None) -> None:
        settings, methods = core.settings, _Methods(core)
        options = {
            "grpc.max_receive_message_length": min(settings.max_request_bytes, 2**31 - 1),
            "grpc.enable_channelz": 0,
            "grpc.so_reuseport": int(settings.workers > 1),
            "grpc.server_handshake_timeout_ms": int(settings.client_timeout * 1000),
            # gRPC starts to cancel calls when 1,000 have arrived and not been looked at.
            "grpc.server.max_pending_requests": 10_000,
            "grpc.server.max_pending_requests_hard_limit": 20_000,
            **dict(settings.grpc_options),
        }
        self._server = server = grpc.aio.server(options=list(options.items()))
        self._streams = streams.Streams(core, partial(_check_token, settings.token))
        for service in _SERVICES:
            handlers = {
                each.name: self._streams.handler()
                if each.name == streams.METHOD
                else _handler(core, each, getattr(methods, each.name))
                for each in service.methods
            }
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, handlers)]
            )
        full_names = [service.full_name for service in _SERVICES]
        self._health = grpc_services.Health([*full_names, *(service.name for service in _SERVICES)])
        reflection = grpc_services.reflection_handlers(full_names, partial(_check_token, settings.token))
        server.add_generic_rpc_handlers([self._health.handler(), *reflection])
        addresses = [] if port is None else [ports.address(settings.host, port)]
        for address in addresses + ([f"unix:{socket_path}"] if socket_path else []):
            try:
                if tls := settings.grpc_tls:
                    pair, roots = (tls.key.encode(), tls.certificate.encode()), tls.client_ca
                    credentials = grpc.ssl_server_credentials([pair], roots and roots.encode(), bool(roots))
                    server.add_secure_port(address, credentials)
                else:
                    server.add_insecure_port(address)
            except RuntimeError:
                raise Error(f"cannot listen for gRPC on {address}", code="UNAVAILABLE") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, seconds: float) -> None:
        self._health.stop()
        self._streams.stop()
        await self._server.stop(seconds)
