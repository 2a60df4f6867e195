"""A small read-only HTTP server. Anyone may connect, so all that a client can cost is bounded."""

import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

from pulsenet_daemon.listener import serve_connections

log = logging.getLogger("pulsenet.web")

MOST_CONNECTIONS = 64
REQUEST_BYTES = 16 << 10
CONNECTION_SECONDS = 10

_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
    ("Allow", "GET, HEAD"),
    ("Connection", "close"),
)


class Reply(NamedTuple):
    body: bytes
    kind: str
    status: int = HTTPStatus.OK


Answer = Callable[[str], Awaitable[Reply]]  # Given a path.


def plain(text: str, status: int = HTTPStatus.OK) -> Reply:
    return Reply(f"{text}\n".encode(), "text/plain; charset=utf-8", status)


async def serve(listener: socket.socket, answer: Answer) -> None:
    async def attend(stream: trio.SocketStream) -> None:
        with stream.socket, suppress(OSError, trio.BrokenResourceError):  # The client may go.
            await _attend(stream, answer)

    host, port = listener.getsockname()[:2]
    log.info("The status page is at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
    await serve_connections(listener, attend, MOST_CONNECTIONS, CONNECTION_SECONDS)


async def _attend(stream: trio.SocketStream, answer: Answer) -> None:
    http, method = h11.Connection(h11.SERVER, REQUEST_BYTES), None
    try:
        if not (request := await _receive(stream, http)):
            return
        method, reply = request.method, await _reply(request, answer)
    except h11.RemoteProtocolError as error:
        reply = plain(HTTPStatus(error.error_status_hint).phrase, error.error_status_hint)
    headers = [("Content-Type", reply.kind), ("Content-Length", str(len(reply.body))), *_HEADERS]
    phrase = HTTPStatus(reply.status).phrase
    head = http.send(h11.Response(status_code=reply.status, reason=phrase, headers=headers))
    await stream.send_all(head + (b"" if method == b"HEAD" else reply.body))
    # To close with bytes unread would reset the connection, and the reply could be lost.
    await stream.send_eof()
    await stream.receive_some()


async def _receive(stream: trio.SocketStream, http: h11.Connection) -> h11.Request | None:
    while (event := http.next_event()) is h11.NEED_DATA:
        room = REQUEST_BYTES + 1 - len(http.trailing_data[0])
        http.receive_data(bytes(await stream.receive_some(room)))
    return event if isinstance(event, h11.Request) else None


async def _reply(request: h11.Request, answer: Answer) -> Reply:
    if request.method not in (b"GET", b"HEAD"):
        return plain("This server is read-only.", HTTPStatus.METHOD_NOT_ALLOWED)
    try:
        return await answer(request.target.decode("latin-1").partition("?")[0])
    except Exception:  # A bug in a page must not stop the weights.
        log.exception("An HTTP request failed unexpectedly.")
        return plain("The node failed. See its log.", HTTPStatus.INTERNAL_SERVER_ERROR)
