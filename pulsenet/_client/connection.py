"""One request to a node, on a connection of its own, so that the node may restart between two."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from pulsenet._errors import NoNodeError, PulsenetError, WaitTimeoutError
from pulsenet._format import control, messages
from pulsenet._format.control import Failure, Progress
from pulsenet._os.control_socket import absence, data_folder, socket_address

M = TypeVar("M", bound=messages.Tagged)
ShowProgress = Callable[[Progress], None]

log = logging.getLogger("pulsenet")

STARTUP_SECONDS = 30
BRIEF_STARTUP_SECONDS = 5  # A script may start a node, and use it on the next line.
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

    def call(
        self,
        request: control.Request,
        kind: type[M],
        *,
        startup: float = 0,
        silence: float | None = None,
    ) -> M:
        """The node's reply. Wait `startup` seconds for the node, and `silence` for each message."""
        with self.connect(startup) as connection:
            return self.ask(connection, request, kind, silence)

    @contextmanager
    def connect(self, startup: float) -> Iterator[socket.socket]:
        deadline = time.monotonic() + startup
        with socket.socket(socket.AF_UNIX) as connection:
            while not self._try_to_connect(connection):
                if time.monotonic() >= deadline:
                    raise NoNodeError(absence(self.data_dir))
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
        connection.settimeout(silence)
        try:
            _send(connection, request, descriptors)
            with connection.makefile("rb") as replies:
                while isinstance(reply := _receive(replies, kind), Progress):
                    self.show_progress(reply)
        except TimeoutError:
            raise WaitTimeoutError(
                f"The node in {self.data_dir} does not answer. Check its log, or restart it."
            ) from None
        except (ConnectionError, EOFError):
            raise NoNodeError(
                f"The node in {self.data_dir} stopped before it answered. "
                "Start it again, and see `pulsenet status` for how far it got."
            ) from None
        if isinstance(reply, Failure):
            raise reply.error()
        if isinstance(reply, control.Publication | control.Reached | control.Recovered):
            for note in reply.notes:
                self.show_note(note)
        return reply

    def _try_to_connect(self, connection: socket.socket) -> bool:
        try:
            with socket_address(self.data_dir) as address:
                connection.connect(address)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return False
        except PermissionError:
            raise PulsenetError(
                f"The node in {self.data_dir} belongs to another user. "
                "Run this as that user, or join the folder's group."
            ) from None
        return True


def _send(connection: socket.socket, request: control.Request, descriptors: Sequence[int]) -> None:
    try:
        connection.sendall(control.frame(request), socket.MSG_NOSIGNAL)
        for first in range(0, len(descriptors), control.DESCRIPTORS_PER_MESSAGE):
            batch = descriptors[first : first + control.DESCRIPTORS_PER_MESSAGE]
            socket.send_fds(connection, [b"\0"], batch)
    except BrokenPipeError:
        pass  # The node may have said why it stopped reading.


def _receive(replies: BinaryIO, kind: type[M]) -> M | Progress | Failure:
    (length,) = control.LENGTH.unpack(_read(replies, control.LENGTH.size))
    kinds = kind | Progress | Failure
    return cast(M, messages.decode_any(_read(replies, length), kinds, "The node's reply"))


def _read(replies: BinaryIO, size: int) -> bytes:
    if len(data := replies.read(size)) < size:
        raise EOFError
    return data
