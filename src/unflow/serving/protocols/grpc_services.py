"""gRPC's own services: health checks and reflection.

gRPC publishes these as packages, but their generated code accepts one major version of protobuf. Installing
them beside an older TensorFlow or KServe would replace the protobuf that those need.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc

from unflow.errors import Error
from unflow.proto import grpc_services as pb
from unflow.proto.schemas import POOL

_Status = pb.HealthCheckResponse


class Health:
    """Reports the server and the named services as serving, until the server begins to stop."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {"", *names}
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    def handler(self) -> Any:
        codec = pb.HealthCheckRequest.FromString, _Status.SerializeToString
        methods = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
        }
        return grpc.method_handlers_generic_handler(pb.Health.full_name, methods)

    def _status(self, name: str) -> _Status:
        if name not in self._names:
            return _Status(status=_Status.SERVICE_UNKNOWN)
        return _Status(status=_Status.NOT_SERVING if self._stopping.is_set() else _Status.SERVING)

    async def _check(self, request: pb.HealthCheckRequest, context: Any) -> _Status:
        if request.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return self._status(request.service)

    async def _watch(self, request: pb.HealthCheckRequest, _: Any) -> AsyncIterator[_Status]:
        """Send the status and its one change. The stream then ends, so that it does not delay the stop."""
        yield (first := self._status(request.service))
        await self._stopping.wait()
        if (last := self._status(request.service)) != first:
            yield last


def reflection_handlers(names: Iterable[str], check_access: Callable[[Any], None]) -> list[Any]:
    """Handlers that describe the named services, and gRPC's own, to the calls that `check_access` admits."""
    listed = sorted([*names, pb.Health.full_name, pb.ServerReflection.full_name])

    async def describe(requests: Any, context: Any) -> AsyncIterator[pb.ServerReflectionResponse]:
        try:
            check_access(context)
        except Error as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        async for request in requests:
            yield pb.ServerReflectionResponse(
                valid_host=request.host, original_request=request, **_answer(request, listed)
            )

    method = grpc.stream_stream_rpc_method_handler(
        describe, pb.ServerReflectionRequest.FromString, pb.ServerReflectionResponse.SerializeToString
    )
    return [
        grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": method})
        for name in (pb.ServerReflection.full_name, "grpc.reflection.v1.ServerReflection")
    ]


def _answer(request: pb.ServerReflectionRequest, services: list[str]) -> dict[str, Any]:
    """The field of the response that answers a request. None of unflow's messages has extensions."""
    try:
        match request.WhichOneof("message_request"):
            case "list_services":
                return {"list_services_response": {"service": [{"name": name} for name in services]}}
            case "file_by_filename":
                return _with_imports(POOL.FindFileByName(request.file_by_filename))
            case "file_containing_symbol":
                return _with_imports(_file_of(request.file_containing_symbol))
            case "all_extension_numbers_of_type":
                message = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
                return {"all_extension_numbers_response": {"base_type_name": message.full_name}}
            case None:
                return _failure(grpc.StatusCode.INVALID_ARGUMENT)
    except KeyError:
        pass
    return _failure(grpc.StatusCode.NOT_FOUND)


def _file_of(symbol: str) -> Any:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:  # The pool does not count methods as symbols, and the protocol does.
        service, _, method = symbol.rpartition(".")
        return POOL.FindServiceByName(service).methods_by_name[method].containing_service.file


def _with_imports(first: Any) -> dict[str, Any]:
    files = [first]
    for file in files:
        files += [each for each in file.dependencies if each not in files]
    return {"file_descriptor_response": {"file_descriptor_proto": [file.serialized_pb for file in files]}}


def _failure(status: Any) -> dict[str, Any]:
    code, message = status.value
    return {"error_response": {"error_code": code, "error_message": message}}
