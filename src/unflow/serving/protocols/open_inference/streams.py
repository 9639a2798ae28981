"""Triton's streaming inference: many requests in one gRPC call, each with one response or error."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from unflow.errors import Error, InputError
from unflow.proto import open_inference as pb
from unflow.serving.core import Core
from unflow.serving.logs import as_error
from unflow.serving.protocols import observed, reports
from unflow.serving.protocols.open_inference import descriptions
from unflow.serving.protocols.open_inference.grpc_methods import Methods
from unflow.wire import request_limits
from unflow.wire.open_inference import proto_messages

METHOD = "ModelStreamInfer"

_FULL_NAME = f"{pb.GRPCInferenceService.full_name}/{METHOD}"
_MOST_AT_ONCE = 16
_HELD_BYTES = 4 << 20


class Streams:
    """Answers each stream's requests in their order. Several of them run at once, so they can be joined."""

    def __init__(self, core: Core, check_access: Callable[[Any], None]) -> None:
        self._core, self._methods, self._check_access = core, Methods(core), check_access
        self._wakers: set[asyncio.Event] = set()

    def stop(self) -> None:
        """End each stream once it has nothing left to answer, so that an idle one does not delay the stop."""
        for waker in self._wakers:
            waker.set()

    def handler(self) -> Any:
        return grpc.stream_stream_rpc_method_handler(self._serve)

    async def _serve(self, _: Any, context: Any) -> None:
        try:
            self._check_access(context)
        except Error as error:
            await observed.grpc(self._core.observer, _FULL_NAME, self._refuse)(error, context)
        answer = observed.grpc_messages(self._core.observer, _FULL_NAME, context, self._answer)
        waker = asyncio.Event()
        answers: deque[tuple[asyncio.Task[bytes], int]] = deque()

        def begin(work: Any) -> asyncio.Task[Any]:
            task = asyncio.ensure_future(work)
            task.add_done_callback(lambda _: waker.set())
            return task

        reading, has_ended = None, False
        self._wakers.add(waker)
        try:
            while answers or not has_ended:
                waker.clear()
                if answers and answers[0][0].done():
                    await context.write(answers.popleft()[0].result())
                elif reading and reading.done():
                    data, reading = reading.result(), None
                    if not (has_ended := data is grpc.aio.EOF):
                        earlier = [task for task, _ in answers]
                        answers.append((begin(answer(data, context, earlier)), len(data)))
                    data, earlier = None, []
                elif self._core.draining and not answers:
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
                elif reading or has_ended or self._core.draining or _is_full(answers):
                    await waker.wait()
                else:
                    reading = begin(context.read())
        finally:
            self._wakers.discard(waker)
            for task in filter(None, [reading, *(task for task, _ in answers)]):
                task.cancel()

    async def _refuse(self, error: Error, context: Any) -> Any:
        self._core.count("", METHOD, "GRPC", monotonic(), error.code)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))

    async def _answer(self, data: bytes, context: Any, earlier: list[asyncio.Task[bytes]]) -> bytes:
        core, started, name, identifier = self._core, monotonic(), "", ""
        remaining, seconds = context.time_remaining(), core.settings.grpc_timeout
        try:
            core.hold(len(data), len(data))
            if len(data) > request_limits.HARMLESS_BYTES:
                await asyncio.to_thread(request_limits.check_message, data, pb.ModelInferRequest.DESCRIPTOR)
            try:
                request = pb.ModelInferView.FromString(data)
            except DecodeError:
                raise InputError("the message is not a ModelInferRequest") from None
            name, identifier = request.model_name, request.id
            choice = descriptions.choice_of(request.model_version)
            if earlier and core.catalog.find(name, choice).may_have_state:
                await asyncio.wait(earlier)  # Updates must be made in the order in which they were sent.
            expiry = started + (seconds if remaining is None else min(remaining, seconds))
            reply = proto_messages.in_stream(await self._methods.ModelInfer(request, expiry))
        except asyncio.CancelledError:
            core.count(name, METHOD, "GRPC", started, "CANCELLED")
            raise
        except Exception as exception:
            code, message = (error := as_error(exception)).code, str(error)
            del error
            core.count(name, METHOD, "GRPC", started, code)
            return proto_messages.stream_error(identifier, reports.printable(message))
        finally:
            core.free_bytes += len(data)
        core.count(name, METHOD, "GRPC", started)
        return reply


def _is_full(answers: deque[tuple[Any, int]]) -> bool:
    """Whether a stream must wait before it reads more. gRPC's flow control then slows its client."""
    return len(answers) >= _MOST_AT_ONCE or sum(size for _, size in answers) >= _HELD_BYTES
