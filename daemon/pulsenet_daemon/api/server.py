"""The local socket, which only its owner and group can use."""

import array
import logging
import os
import signal
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trio

from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import control, messages
from pulsenet._os.control_socket import SOCKET, socket_address
from pulsenet_daemon.api.handlers import Handlers
from pulsenet_daemon.listener import serve_connections
from pulsenet_daemon.tasks import Activity, explained

log = logging.getLogger("pulsenet.node")

_MOST_CLIENTS = 1024
_PROGRESS_SECONDS = 0.1


@contextmanager
def listening(data_dir: Path) -> Iterator[socket.socket]:
    path = data_dir / SOCKET
    path.unlink(missing_ok=True)  # The caller has the folder to itself, so any socket is stale.
    with socket.socket(socket.AF_UNIX) as listener:
        with socket_address(data_dir) as address:
            listener.bind(address)
        try:
            path.chmod(0o660)  # Nobody can connect before `listen`.
            listener.listen(_MOST_CLIENTS)
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def serve(local: socket.socket, handlers: Handlers, activity: Activity) -> None:
    async def attend(stream: trio.SocketStream) -> None:
        try:
            with stream.socket, ExitStack() as held:
                await _attend(stream, held, handlers, activity)
        except* (OSError, EOFError, trio.BrokenResourceError):
            pass  # The client has gone.
        except* Exception:  # A bug in one command must not stop the weights.
            log.exception("A command failed unexpectedly.")

    await serve_connections(local, attend, _MOST_CLIENTS)


async def _attend(
    stream: trio.SocketStream, held: ExitStack, handlers: Handlers, activity: Activity
) -> None:
    client = stream.socket
    try:
        request = await _read_request(client)
        names = request.descriptors if isinstance(request, control.Publish) else []
        descriptors = dict(
            zip(names, await _read_descriptors(client, len(names), held), strict=True)
        )
    except PulsenetError as error:
        await stream.send_all(control.frame(control.Failure.of(error)))
        return

    result: messages.Message | None = None
    answered, notes = trio.Event(), deque[str]()

    async def send_replies() -> None:
        shown = None
        while result is None or notes:
            with trio.move_on_after(_PROGRESS_SECONDS):
                await answered.wait()
            if notes:
                note = control.sendable(notes.popleft())
                await stream.send_all(control.frame(control.Progress("Waiting", 0, 0, note)))
            elif result is None and (progress := activity.progress) and progress != shown:
                await stream.send_all(control.frame(shown := progress))
        await stream.send_all(control.frame(result))
        if isinstance(result, control.Stopping):
            os.dup(client.fileno())  # Never closed, so the client sees its end when the node exits.
            signal.raise_signal(signal.SIGTERM)

    async def answer() -> None:
        nonlocal result
        try:
            with explained():
                result = await handlers.respond(request, descriptors, held, notes.append)
        except PulsenetError as error:
            result = control.Failure.of(error)
        except Exception as error:
            log.exception("A command failed unexpectedly.")
            result = control.Failure.of(PulsenetError(f"The node failed: {error!r}. See its log."))
        answered.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        nursery.start_soon(send_replies)
        with suppress(OSError):
            await client.recv(1)  # A client that hangs up takes its request back.
        nursery.cancel_scope.cancel()


async def _read_request(client: trio.socket.SocketType) -> control.Request:
    (length,) = control.LENGTH.unpack(await _read(client, control.LENGTH.size))
    if length > control.REQUEST_BYTES:
        raise PulsenetError(f"The request is over the limit of {control.REQUEST_BYTES:,} bytes.")
    try:
        request: control.Request = messages.decode_any(
            await _read(client, length), control.Request, "The request"
        )
    except BadDataError as error:
        raise PulsenetError(f"{error} If the node is older than its client, restart it.") from error
    return request


async def _read(client: trio.socket.SocketType, size: int) -> bytes:
    """Read exactly `size` bytes. Reading further would discard the descriptors that follow."""
    data = bytearray()
    while len(data) < size:
        if not (piece := await client.recv(size - len(data))):
            raise EOFError
        data += piece
    return bytes(data)


async def _read_descriptors(
    client: trio.socket.SocketType, count: int, held: ExitStack
) -> list[int]:
    descriptors = array.array("i")
    room = socket.CMSG_SPACE(control.DESCRIPTORS_PER_MESSAGE * descriptors.itemsize)
    while len(descriptors) < count:
        data, attached, flags, _ = await client.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
        if not data:
            raise EOFError
        for _, _, numbers in attached:
            for descriptor in array.array("i", numbers):
                held.callback(os.close, descriptor)
                descriptors.append(descriptor)
        if flags & socket.MSG_CTRUNC:
            raise PulsenetError("The node cannot open that many files. Raise its `ulimit -n`.")
    return descriptors[:count].tolist()
