"""The record of one request and its reply, which the access log and the traces are made from."""

import dataclasses
import random
import re
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from unflow.dtypes import Tensors
from unflow.serving.calls import Call

T = TypeVar("T")

_REQUEST_ID = re.compile(r"[!-~](?:[ -~]{0,126}[!-~])?")
_random = random.Random()  # A plugin may seed the module's own, and all workers would make the same ids.


def is_request_id(text: str) -> bool:
    """Whether a client's id is up to 128 printable ASCII characters, and so safe in a header or a log."""
    return _REQUEST_ID.fullmatch(text) is not None


def request_id(given: str) -> str:
    """The client's id if it is usable, or else a new one."""
    return given if is_request_id(given) else f"{_random.getrandbits(128):032x}"


@dataclass(slots=True)
class Run:
    """The moments at which a call of a model passed each stage. Those that it did not reach are 0."""

    queued: float
    decoding: float = 0
    running: float = 0
    encoding: float = 0
    done: float = 0


@dataclass(slots=True)
class Exchange:
    """One request and its reply. Of what the client sent, it holds only the id and the trace's context."""

    request_id: str
    method: str
    """HTTP's method, or gRPC's with its service."""
    client: str
    trace_context: Mapping[str, str]
    arrival: float = field(default_factory=time.time)
    started: float = field(default_factory=monotonic)
    ended: float = 0
    entrypoint: str = ""
    api: str = ""
    model: str = ""
    version: int | None = None
    code: str = ""
    http_status: int | None = None
    path: str = ""
    """The path of a request that is for no API, such as a health check, if it is one of the server's."""
    request_bytes: int = 0
    response_bytes: int = 0
    runs: list[Run] = field(default_factory=list)
    trace_id: str = ""

    def timed(self, decode: Callable[[], Call[T]]) -> Callable[[], Call[T]]:
        """As `decode`, but it notes when the call passes each stage."""
        self.runs.append(run := Run(monotonic()))

        def decode_timed() -> Call[T]:
            run.decoding = monotonic()
            call = decode()
            run.running = monotonic()

            def reply(outputs: Tensors) -> T:
                run.encoding = monotonic()
                answer = call.reply(outputs)
                run.done = monotonic()
                return answer

            return dataclasses.replace(call, reply=reply)

        return decode_timed

    def stages(self) -> list[tuple[str, float, float]]:
        """The name, start and end of each stage that was reached. The last may end with the request."""
        stages = []
        for run in self.runs:
            moments = (run.queued, run.decoding, run.running, run.encoding, run.done)
            for name, start, end in zip(("queue", "decode", "run", "encode"), moments, moments[1:]):
                if 0 < start <= self.ended:  # A run may go on after its request has failed.
                    stages.append((name, start, min(end or self.ended, self.ended)))
        return stages


current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
"""The exchange of the request that is being answered, while an `Observer` is on."""
