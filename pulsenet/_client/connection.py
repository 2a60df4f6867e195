"""One request to a node, on a connection of its own, so that the node may restart between two."""

import logging
import math
import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

from pulsenet._errors import NoNodeError, PulsenetError, WaitTimeoutError
from pulsenet._format import control, messages
from pulsenet._format.control import Failure, Progress
from pulsenet._os import forks
from pulsenet._os.control_socket import absence, data_folder, is_starting, socket_address

M = TypeVar("M", bound=messages.Tagged)
ShowProgress = Callable[[Progress], None]

log = logging.getLogger("pulsenet")

STARTUP_SECONDS = 30
BRIEF_STARTUP_SECONDS = 5  # A script may start a node, and use it on the next line.
RESTART_SECONDS = 300  # For a node that was there to come back, or one that is starting to listen.
SILENCE_SECONDS = 60  # After this long without a sign of life, a node counts as frozen.
_PING_SECONDS = 5
_TICK_SECONDS = 1
_NOTE_SECONDS = 5
_POLL_SECONDS = 0.05


class Client:
    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None,
        show_progress: ShowProgress = lambda _: None,
        show_note: Callable[[str], None] = log.warning,
    ) -> None:
        self.data_dir: Path = data_folder(data_dir)
        self.show_progress, self.show_note = show_progress, show_note
        self.on_absence: Callable[[], None] = lambda: None  # It may start the node, or raise.
        self.end_frozen: Callable[[], bool] = lambda: False  # Whether it has killed the node.
        self.remedy = "Check its log, or restart it."  # For a node that does not answer.
        self.laggards = b""  # Whom the last wait left behind.

    def call(
        self,
        request: control.Request,
        kind: type[M],
        *,
        startup: float = 0,
        silence: float | None = None,
    ) -> M:
        """The node's reply. Wait `startup` seconds for the node, and `silence` for each message."""
        with self.connect(startup, silence) as connection:
            return self.ask(connection, request, kind, silence)

    @contextmanager
    def connect(self, startup: float, most: float | None = None) -> Iterator[socket.socket]:
        """Wait `startup` seconds for a node, and up to `most` for one that is starting."""
        began, has_said = time.monotonic(), False
        most = RESTART_SECONDS if most is None else most
        with _socket() as connection:
            while not self._try_to_connect(connection):
                self.on_absence()
                waited = time.monotonic() - began
                if waited >= startup and not (waited < most and is_starting(self.data_dir)):
                    if self._try_to_connect(connection):  # It has just finished starting.
                        break
                    raise NoNodeError(absence(self.data_dir))
                if waited >= _NOTE_SECONDS and not has_said:
                    self.show_note(f"Waiting for the node in {self.data_dir} to start.")
                    has_said = True
                time.sleep(_POLL_SECONDS)
            yield connection

    def ask(
        self,
        connection: socket.socket,
        request: control.Request,
        kind: type[M],
        silence: float | None,
        descriptors: Sequence[int] = (),
    ) -> M:
        connection.settimeout(min(silence or math.inf, SILENCE_SECONDS))
        try:
            _send(connection, request, descriptors)
            while isinstance(reply := self._next(connection, kind, silence), Progress):
                if reply.note:
                    self.show_note(control.printable(reply.note))
                else:
                    self.show_progress(reply)
        except TimeoutError:
            raise self._frozen(silence) from None
        except (ConnectionError, EOFError):
            raise NoNodeError(
                f"The node in {self.data_dir} stopped before it answered. "
                "Start it again, and see `pulsenet status` for how far it got."
            ) from None
        if isinstance(reply, Failure):
            raise reply.error()
        if isinstance(reply, control.Publication | control.Reached | control.Recovered):
            for note in reply.notes:
                self.show_note(control.printable(note))
        return reply

    def _next(
        self, connection: socket.socket, kind: type[M], silence: float | None
    ) -> M | Progress | Failure:
        """The next message. Work may be long and quiet, so the node is pinged meanwhile.

        Ticks are counted, and not the clock, so that time in which this process was itself
        suspended is not held against the node.
        """
        quiet = unheard = 0.0
        ping: socket.socket | None = None
        with ExitStack() as pinging:
            while connection not in (ready := _readable(connection, ping)):
                if ready:  # Even a refusal, from a node that knows no pings, is a sign of life.
                    pinging.close()
                    ping, unheard = None, 0
                    continue
                quiet, unheard = quiet + _TICK_SECONDS, unheard + _TICK_SECONDS
                if unheard >= SILENCE_SECONDS or quiet >= (silence or math.inf):
                    raise TimeoutError
                if not ping and unheard >= _PING_SECONDS:
                    ping = self._ping(pinging)
        return _receive(connection, kind)

    def _ping(self, held: ExitStack) -> socket.socket | None:
        held.close()
        with suppress(OSError), socket_address(self.data_dir) as address:
            (connection := held.enter_context(_socket())).connect(address)
            _send(connection, control.Ping(), ())
            return connection
        return None

    def _frozen(self, silence: float | None) -> PulsenetError:
        seconds = min(silence or math.inf, SILENCE_SECONDS)
        fault = f"The node in {self.data_dir} does not answer, and has been silent for "
        fault += f"{seconds:.0f} s."
        if seconds == SILENCE_SECONDS and self.end_frozen():
            return NoNodeError(f"{fault} It was killed, and is started again.")
        return WaitTimeoutError(f"{fault} {self.remedy}")

    def _try_to_connect(self, connection: socket.socket) -> bool:
        try:
            with socket_address(self.data_dir) as address:
                connection.connect(address)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return False
        except BlockingIOError:  # Its queue is full of connections that it has not taken.
            raise WaitTimeoutError(
                f"The node in {self.data_dir} does not answer. {self.remedy}"
            ) from None
        except PermissionError:
            raise PulsenetError(
                f"The node in {self.data_dir} belongs to another user. "
                "Run this as that user, or join the folder's group."
            ) from None
        return True


@contextmanager
def _socket() -> Iterator[socket.socket]:
    """A socket that no forked child gets. While it is open, the node may hold a version for it."""
    descriptor = forks.withhold(lambda: socket.socket(socket.AF_UNIX).detach())
    connection = socket.socket(fileno=descriptor)
    try:
        connection.setblocking(False)
        yield connection
    finally:
        forks.close(connection.detach())


def _readable(*connections: socket.socket | None) -> list[socket.socket]:
    """Those that can be read, after at most a tick."""
    poll, by_number = select.poll(), {each.fileno(): each for each in connections if each}
    for number in by_number:
        poll.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poll.poll(1000 * _TICK_SECONDS)]


def _send(connection: socket.socket, request: control.Request, descriptors: Sequence[int]) -> None:
    try:
        connection.sendall(control.frame(request), socket.MSG_NOSIGNAL)
        for first in range(0, len(descriptors), control.DESCRIPTORS_PER_MESSAGE):
            batch = descriptors[first : first + control.DESCRIPTORS_PER_MESSAGE]
            socket.send_fds(connection, [b"\0"], batch)
    except BrokenPipeError:
        pass  # The node may have said why it stopped reading.


def _receive(replies: socket.socket, kind: type[M]) -> M | Progress | Failure:
    (length,) = control.LENGTH.unpack(_read(replies, control.LENGTH.size))
    kinds = kind | Progress | Failure
    return cast(M, messages.decode_any(_read(replies, length), kinds, "The node's reply"))


def _read(replies: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := replies.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += piece
    return bytes(data)
