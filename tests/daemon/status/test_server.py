"""The HTTP server on a loopback socket, with a stand-in for the node."""

import socket
from functools import partial

import pytest
import trio

from pulsenet._errors import PulsenetError
from pulsenet_daemon.listener import listen
from pulsenet_daemon.status.web import server


@pytest.fixture
async def connect(nursery):
    async def answer(path):
        return server.plain(path if path != "/bug" else 1 / 0)

    with socket.create_server(("127.0.0.1", 0)) as listener, trio.fail_after(60):
        nursery.start_soon(server.serve, listener, answer)
        yield partial(trio.open_tcp_stream, *listener.getsockname())


async def exchange(connect, request):
    async with await connect() as stream:
        await stream.send_all(request)
        return b"".join([piece async for piece in stream])


def request(method="GET", path="/a", more=""):
    return f"{method} {path} HTTP/1.1\r\nHost: node\r\n{more}\r\n".encode()


@pytest.mark.parametrize(
    ("sent", "code", "ending"),
    [
        (request(path="/a?b=c"), 200, b"\r\n\r\n/a\n"),
        (b"GET /a HTTP/1.0\r\n\r\n", 200, b"\r\n\r\n/a\n"),
        (request("HEAD"), 200, b"\r\n\r\n"),
        (request(more=f"Cookie: {'a' * 16_000}\r\n"), 200, b"/a\n"),
        (request(more=f"Cookie: {'a' * 17_000}\r\n"), 431, b"Too Large\n"),
        (request("POST", more="Content-Length: 1000000000\r\n"), 405, b"read-only.\n"),
        (b"\x16\x03\x01 a browser that speaks TLS", 400, b"Bad Request\n"),
        (request(path="/bug"), 500, b"See its log.\n"),
    ],
    ids=["get", "old", "head", "large", "too large", "post", "tls", "bug"],
)
async def test_every_request_is_answered_and_the_server_goes_on(connect, sent, code, ending):
    reply = await exchange(connect, sent)
    assert reply.startswith(b"HTTP/1.1 %d " % code) and reply.endswith(ending)
    assert b"Content-Security-Policy: default-src 'none';" in reply and b"unsafe" not in reply
    assert (await exchange(connect, request())).startswith(b"HTTP/1.1 200 ")


async def test_idle_connections_make_room_for_a_probe(connect, monkeypatch):
    monkeypatch.setattr(server, "CONNECTION_SECONDS", 1000)
    oldest, *idle = [await connect() for _ in range(server.MOST_CONNECTIONS)]
    assert (await exchange(connect, request())).endswith(b"/a\n")
    assert await oldest.receive_some() == b""
    await idle[0].send_all(request())
    assert (await idle[0].receive_some()).endswith(b"/a\n")
    for stream in oldest, *idle:
        await stream.aclose()


async def test_a_request_that_never_ends_is_dropped(mock_clock, connect):
    async with await connect() as stream:
        await stream.send_all(b"GET / HTTP/1.1\r\n")
        await exchange(connect, request())  # By when the first has been accepted.
        mock_clock.jump(server.CONNECTION_SECONDS + 1)
        mock_clock.rate = 1
        assert await stream.receive_some() == b""


def test_a_port_that_is_taken_is_refused_with_the_option_to_change():
    with (
        listen("127.0.0.1", 0) as first,
        pytest.raises(PulsenetError, match=r"is in use.* --http HOST:PORT"),
        listen(*first.getsockname(), option="--http"),
    ):
        pass
