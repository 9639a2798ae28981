"""HTTP/1.1 as RFC 9112 has it, on a transport that the test drives."""

import asyncio
import re

import pytest
import uvloop

from unflow._process import giving_way
from unflow.serving.protocols import asgi, connections
from unflow.serving.settings import Settings

GET = b"GET /%s HTTP/1.1\r\n\r\n"
POST = b"POST /echo HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
SMUGGLED = GET % b"smuggled"


def post(body, *headers, path=b"echo"):
    lines = [b"POST /%s HTTP/1.1" % path, b"Content-Length: %d" % len(body), *headers, b""]
    return b"\r\n".join([*lines, body])


class Wire:
    """A transport and its client. /echo answers with the body, and any other path with itself."""

    def __init__(self, loop):
        self._loop, self.written, self.paths = loop, b"", []
        self.is_closed = self.is_aborted = self.is_paused = False
        self.unread, self.gate = 0, asyncio.Event()

        async def connect():
            self.connection = connections.Server(self._application, Settings(), None)._connect()
            self.connection.connection_made(self)

        loop.run_until_complete(connect())

    async def _application(self, scope, receive, send):
        self.paths.append(path := scope["path"])
        body, more = path.encode() * (path != "/echo"), path == "/echo"
        if path == "/held":
            await self.gate.wait()
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        headers = [(b"content-length", b"%d" % len(body)), *[(b"bad", b"a\r\nb: c")] * (path == "/split")]
        await send({"status": 200, "headers": headers})
        await send({"body": body})

    def do(self, action, *arguments):
        async def run():
            action(*arguments)
            while True:
                before = self.written
                for _ in range(4):
                    await asyncio.sleep(0)
                if self.written == before:
                    return

        self._loop.run_until_complete(run())
        return self.replies

    def send(self, data):
        assert not (self.is_paused or self.is_closed)
        return self.do(self.connection.data_received, data)

    @property
    def replies(self):
        """The body of each reply with status 200, and the status of any other."""
        found, rest = [], self.written
        while rest:
            head, _, rest = rest.partition(b"\r\n\r\n")
            status, length = int(head[9:12]), int((re.findall(rb"content-length: (\d+)", head) or [0])[0])
            found.append(rest[:length] if status == 200 else status)
            rest = rest[length:]
        return found

    def write(self, data):
        assert not self.is_closed
        self.written += data

    def writelines(self, parts):
        self.write(b"".join(parts))

    def close(self):
        self.is_closed = True

    def abort(self):
        self.is_closed = self.is_aborted = True

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def get_extra_info(self, name):
        return None

    def get_write_buffer_size(self):
        return self.unread


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(giving_way, "note_arrival", lambda: None)
    loop, wires = uvloop.new_event_loop(), []
    yield lambda: wires.append(Wire(loop)) or wires[-1]
    for each in wires:
        each.do(each.connection.connection_lost, None)
    loop.close()


@pytest.fixture
def wire(connect):
    return connect()


class TestFraming:
    def test_requests_get_the_same_replies_wherever_the_stream_is_cut(self, connect):
        stream = post(b"one") + CHUNKED + b"2;x=y\r\ntw\r\n1\r\no\r\n0\r\nTrailer: 1\r\n\r\n" + GET % b"three"
        stream += post(SMUGGLED, b"Connection: Upgrade", b"Upgrade: h2c") + b"\r\n" + GET % b"a%20b?c"
        for cut in range(1, len(stream)):
            (wire := connect()).send(stream[:cut])
            assert wire.send(stream[cut:]) == [b"one", b"two", b"/three", SMUGGLED, b"/a b"]
            assert not wire.is_closed

    @pytest.mark.parametrize(
        "start",
        [
            POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            POST + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
            POST + b"Content-Length: 0\r\nContent-Length: 26\r\n\r\n",
            POST + b"Content-Length: 0, 26\r\n\r\n",
            POST + b"Content-Length: +0\r\n\r\n",
            POST + b"Content-Length : 26\r\n\r\n",
            POST + b"Transfer-Encoding: xchunked\r\n\r\n",
            POST + b"Transfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n",
            POST + b"Transfer-Encoding: chunked\r\nTransfer-Encoding: identity\r\n\r\n0\r\n\r\n",
            POST + b"A: b\r\n Content-Length: 26\r\n\r\n",
            POST + b"A: b\nContent-Length: 0\r\n\r\n",
            POST + b"A: b\rContent-Length: 0\r\n\r\n",
            POST + b"Connection: upgrade\r\nUpgrade: a\r\nTransfer-Encoding: identity\r\n\r\n",
            CHUNKED + b"1\nx\r\n0\r\n\r\n",
            CHUNKED + b"1;a\nb\r\nx\r\n0\r\n\r\n",
            CHUNKED + b"1\r\nxyz0\r\n\r\n",
            CHUNKED + b"0x0\r\n\r\n",
            b"CONNECT a:1 HTTP/1.1\r\n\r\n",
        ],
    )
    def test_a_request_that_a_proxy_could_frame_otherwise_ends_the_connection(self, wire, start):
        assert wire.send(start + SMUGGLED) == [400]
        assert wire.is_closed and "/smuggled" not in wire.paths

    def test_a_body_that_is_not_read_is_not_taken_for_a_request(self, wire):
        request = post(SMUGGLED, path=b"early")
        assert wire.send(request[: -len(SMUGGLED)]) == [b"/early"]
        assert wire.send(SMUGGLED + GET % b"next") == [b"/early", b"/next"]

    def test_a_request_gets_one_reply_though_its_body_turns_out_bad(self, wire):
        wire.send(CHUNKED.replace(b"echo", b"early"))
        assert wire.send(b"no size\r\n") == [b"/early"] and wire.is_closed

    @pytest.mark.parametrize(("size", "reply"), [(60_000, b"a"), (70_000, 431)])
    def test_the_limit_on_headers_holds_though_they_come_in_one_piece(self, wire, size, reply):
        assert wire.send(post(b"a", b"Cookie: " + b"x" * size)) == [reply]

    def test_head_gets_the_length_and_no_body(self, wire):
        wire.send(b"HEAD /abc HTTP/1.1\r\n\r\n")
        assert wire.written.endswith(b"content-length: 4\r\n\r\n") and not wire.is_closed

    def test_a_header_of_a_reply_cannot_hold_a_line_break(self, wire):
        assert wire.send(GET % b"split") == [500]
        for value in (b"a\rb", b"a\nb"):
            with pytest.raises(ValueError, match="line break"):
                asgi.head(200, [(b"name", value)])


class TestPipelining:
    def test_replies_keep_their_order_and_nothing_is_read_meanwhile(self, wire):
        assert wire.send(GET % b"held" + GET % b"b") == [] and wire.is_paused and wire.paths == ["/held"]
        assert wire.do(wire.gate.set) == [b"/held", b"/b"] and not wire.is_paused

    @pytest.mark.parametrize("faulty", [b"no HTTP\r\n", CHUNKED + b"no size\r\n"])
    def test_the_refusal_of_one_request_follows_the_replies_to_earlier_ones(self, wire, faulty):
        assert wire.send(GET % b"a" + post(b"b") + faulty) == [b"/a", b"b", 400] and wire.is_closed

    def test_a_half_close_that_waited_behind_a_slow_request_loses_no_reply(self, wire, monkeypatch):
        monkeypatch.setattr(connections, "_PROMPT_END_SECONDS", 1000)
        monkeypatch.setattr(connections, "_HALF_CLOSED_SECONDS", 1000)
        wire.send(GET % b"held" + GET % b"b")
        wire.connection.received_at -= 2000
        wire.connection.pause_writing()
        assert wire.do(wire.gate.set) == [b"/held"] and not wire.is_paused
        wire.do(wire.connection.eof_received)
        assert wire.do(wire.connection.resume_writing) == [b"/held", b"/b"] and wire.is_closed

    def test_there_is_a_limit(self, wire):
        assert wire.send(GET % b"a" * 1000) == [b"/a"] * 256 + [429] and wire.is_closed

    @pytest.mark.parametrize(
        "last",
        [
            b"GET /a HTTP/1.1\r\nConnection: close\r\n\r\n",
            b"GET /a HTTP/1.0\r\n\r\n",
            b"GET /a HTTP/1.0\r\nConnection: keep-alive, upgrade\r\nUpgrade: a\r\n\r\n",
        ],
    )
    def test_nothing_runs_after_a_last_request(self, wire, last):
        assert wire.send(last + SMUGGLED) == [b"/a"] and wire.paths == ["/a"]
        assert wire.is_closed and b"connection: close" in wire.written

    def test_nothing_runs_while_the_client_does_not_read(self, wire):
        wire.connection.pause_writing()
        assert wire.send(GET % b"a" + GET % b"b") == [] and wire.is_paused
        assert wire.do(wire.connection.resume_writing) == [b"/a", b"/b"]

    def test_a_body_is_read_no_faster_than_it_is_taken(self, wire):
        request = post(bytes(600_000), path=b"held")
        wire.send(request[:300_000])
        assert wire.is_paused
        wire.do(wire.gate.set)
        assert wire.send(request[300_000:] + GET % b"b") == [b"/held", b"/b"]


class TestContinue:
    EXPECT = b"Expect: 100-Continue"

    def test_the_body_is_asked_for_when_it_is_wanted(self, wire):
        assert wire.send(GET % b"held" + post(b"a", self.EXPECT)[:-1]) == []
        assert wire.do(wire.gate.set) == [b"/held", 100]
        assert wire.send(b"a") == [b"/held", 100, b"a"] and not wire.is_closed

    def test_spaces_after_a_headers_value_are_no_part_of_it(self, wire):
        assert wire.send(post(b"a", self.EXPECT + b" \t")[:-1]) == [100]

    def test_a_reply_without_asking_ends_the_connection(self, wire):
        assert wire.send(post(b"a", self.EXPECT, path=b"early")[:-1]) == [b"/early"] and wire.is_closed

    def test_it_is_not_asked_for_if_it_has_come(self, wire):
        assert wire.send(post(b"a", self.EXPECT)) == [b"a"] and not wire.is_closed

    def test_an_old_client_is_not_asked(self, wire):
        assert wire.send(post(b"a", self.EXPECT).replace(b"1.1", b"1.0")[:-1]) == []


class TestEnding:
    def test_the_rest_of_a_refused_body_is_read_before_closing(self, wire):
        request = post(b"abc", path=b"early")
        wire.connection.is_retiring = True
        assert wire.send(request[:-2]) == [b"/early"] and not wire.is_closed
        assert wire.send(request[-2:] + SMUGGLED) == [b"/early"] and wire.is_closed
        assert wire.paths == ["/early"]

    def test_reading_goes_on_after_a_large_body_is_refused(self, wire):
        request = post(b"x" * 900_000, path=b"held")
        assert wire.send(request[:300_000]) == [] and wire.is_paused
        assert wire.do(wire.gate.set) == [b"/held"] and not wire.is_paused
        wire.send(request[300_000:600_000])
        assert not wire.is_paused
        assert wire.send(request[600_000:] + GET % b"next") == [b"/held", b"/next"]

    def test_a_request_that_is_under_way_is_answered_when_the_server_stops(self, wire):
        wire.send(GET % b"held")
        wire.connection.is_retiring = True
        wire.connection.close_if_silent(float("inf"))
        assert (
            wire.do(wire.gate.set) == [b"/held"] and wire.is_closed and b"connection: close" in wire.written
        )

    @pytest.mark.parametrize(("bytes_a_second", "replies"), [(20_000, []), (1000, [408])])
    def test_a_sender_must_keep_the_pace(self, wire, bytes_a_second, replies):
        wire.send(POST + b"Content-Length: 9999999\r\n\r\n")
        for _ in range(30):
            if not wire.is_closed:
                wire.send(bytes(bytes_a_second))
                wire.connection.check_pace(1, 20)
        assert wire.replies == replies

    @pytest.mark.parametrize(("bytes_a_second", "is_dropped"), [(20_000, False), (1000, True)])
    def test_a_reader_must_keep_the_pace(self, wire, bytes_a_second, is_dropped):
        wire.send(GET % b"a")
        for second in range(30):
            wire.unread = 10**7 - second * bytes_a_second
            wire.connection.check_pace(1, 20)
        assert wire.is_aborted == is_dropped

    def test_a_slow_model_is_not_the_clients_fault_and_an_idle_connection_stays_for_15_minutes(self, wire):
        wire.send(GET % b"held")
        wire.connection.check_pace(1000, 20)
        assert wire.do(wire.gate.set) == [b"/held"]
        wire.connection.check_pace(899, 20)
        assert not wire.is_closed
        wire.connection.check_pace(2, 20)
        assert wire.is_closed and wire.replies == [b"/held"]
