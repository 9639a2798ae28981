"""Calls that gRPC holds go on together, and none waits for one that has not arrived."""

import asyncio
from types import SimpleNamespace

import pytest

from unflow.errors import DeadlineError
from unflow.serving.protocols import grpc_arrivals
from unflow.serving.protocols.grpc_arrivals import Arrivals


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(grpc_arrivals, "monotonic", lambda: now[0])
    return now


def call(arrivals, started=0.0):
    """The future that brings a call's message, and the task that ends when the call may go on."""

    async def handle():
        await arrivals.receive(SimpleNamespace(read=lambda: message), started)
        if backlog := arrivals.backlog():
            await backlog

    message = asyncio.get_running_loop().create_future()
    return message, asyncio.create_task(handle())


async def turns(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_lone_call_goes_on_without_a_timer():
    async def run():
        arrivals = Arrivals(1000)
        for _ in range(20):
            message, task = call(arrivals)
            message.set_result(b"")
            await turns()
            assert task.done()

    asyncio.run(run())


@pytest.mark.parametrize("ending", ["arrives", "is cancelled", "stalls"])
def test_a_call_waits_for_one_that_is_being_read_until_that(ending, clock):
    async def run():
        arrivals = Arrivals(1000)
        (message, first), (later, second) = call(arrivals), call(arrivals)
        message.set_result(b"")
        await turns()
        assert not first.done()
        if ending == "stalls":
            clock[0] = 0.002
        else:
            later.set_result(b"") if ending == "arrives" else second.cancel()
        await first
        await turns()
        assert second.done() == (ending != "stalls") and second.cancelled() == (ending == "is cancelled")

    asyncio.run(run())


def test_an_endless_backlog_is_let_go_in_parts(clock):
    async def run():
        arrivals = Arrivals(1000)
        (message, first), steps = call(arrivals), 0
        while not first.done():
            clock[0], steps = clock[0] + 0.0005, steps + 1
            later, _ = call(arrivals, clock[0])
            message.set_result(b"")
            message = later
            await turns(3)
        assert 10 <= steps <= 13

    asyncio.run(run())


def test_only_the_late_messages_are_given_up(clock):
    async def run():
        arrivals = Arrivals(0.001)
        (_, late), (message, timely) = call(arrivals), call(arrivals, 5.0)
        await turns()
        clock[0] = 5.0
        with pytest.raises(DeadlineError):
            await late
        message.set_result(b"")
        await timely

    asyncio.run(run())
