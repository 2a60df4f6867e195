"""A file that a client makes up as the node asks for it, through a socket.

The node sends an offset and a length. The client answers with the file's size, and then the bytes
of that range, as far as the file goes.
"""

import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._os.pool import WORKERS

RANGE_BYTES = 1 << 20
_REQUEST, _SIZE = struct.Struct("!QI"), struct.Struct("!Q")
_RANGES_KEPT = 2 * WORKERS * limits.SEGMENT_BYTES // RANGE_BYTES
_SILENCE_SECONDS = 60  # A frozen client must not keep the node from its other work.


def answer_pulls(
    connection: socket.socket, size: int, read: Callable[[int, memoryview], None]
) -> None:
    """Answer the node's reads, on the client's side, until the socket is shut."""
    room = memoryview(bytearray(RANGE_BYTES))
    connection.settimeout(None)
    with suppress(ConnectionError):
        while len(request := connection.recv(_REQUEST.size, socket.MSG_WAITALL)) == _REQUEST.size:
            offset, length = _REQUEST.unpack(request)
            read(offset, buffer := room[: max(min(length, size - offset), 0)])
            connection.sendall(_SIZE.pack(size), socket.MSG_NOSIGNAL)
            connection.sendall(buffer, socket.MSG_NOSIGNAL)


class PulledFile:
    """The file as the node reads it. It reads ahead, to spare small tensors a round trip each."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self._descriptor = name, descriptor
        self._lock, self._ranges = threading.Lock(), dict[int, memoryview]()
        self._is_in_step = True
        self.size = self._pull(0, 0)[0]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            number, start = divmod(offset, RANGE_BYTES)
            if not (piece := self._range(number)[start : start + len(buffer)]):
                raise self._stopped()
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)

    def read_only(self, offset: int, size: int) -> bytes:
        """Read nothing ahead. After the header, the node may need no more of the file."""
        with self._lock:
            starts = range(offset, offset + size, RANGE_BYTES)
            pulls = (self._pull(at, min(RANGE_BYTES, offset + size - at)) for at in starts)
            data = b"".join(piece for _, piece in pulls)
        if len(data) < size:
            raise self._stopped()
        return data

    def _range(self, number: int) -> memoryview:
        with self._lock:
            if number not in self._ranges:
                if len(self._ranges) == _RANGES_KEPT:
                    del self._ranges[next(iter(self._ranges))]
                self._ranges[number] = self._pull(number * RANGE_BYTES, RANGE_BYTES)[1]
            return self._ranges[number]

    def _pull(self, offset: int, length: int) -> tuple[int, memoryview]:
        if not self._is_in_step:  # A late answer would be taken for this one.
            raise self._stopped()
        self._is_in_step = False
        try:
            self._await(select.POLLOUT)
            os.write(self._descriptor, _REQUEST.pack(offset, length))
            (size,) = _SIZE.unpack(self._receive(_SIZE.size))
            data = self._receive(max(min(length, size - offset), 0))
        except OSError as error:
            raise self._stopped() from error
        self._is_in_step = True
        return size, data

    def _receive(self, size: int) -> memoryview:
        data = rest = memoryview(bytearray(size))
        while rest:
            self._await(select.POLLIN)
            if not (count := os.readv(self._descriptor, [rest])):
                raise self._stopped()
            rest = rest[count:]
        return data

    def _await(self, event: int) -> None:
        poll = select.poll()
        poll.register(self._descriptor, event)
        if not poll.poll(1000 * _SILENCE_SECONDS):
            raise self._stopped()

    def _stopped(self) -> PulsenetError:
        return PulsenetError(
            f"The trainer stopped sending {self._name}, so nothing was made of it. "
            "Check that all its ranks are running, and publish again."
        )
