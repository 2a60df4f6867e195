"""What the layers of a connection share: an interface, a buffer and two ways to frame bytes."""

import math
from collections import deque
from typing import Protocol

import trio
from libp2p.utils.varint import encode_uvarint

from pulsenet_daemon.p2p.transport import BreachError, LinkError, Pace

MAX_MESSAGE_BYTES = 16 << 20
LENGTH_BYTES = 4
SMALL_PART_BYTES = 32 << 10  # Half of the largest Noise message.

Bytes = bytes | bytearray | memoryview


class Pipe(Protocol):
    """Bytes in order, in both directions. Every failure is a `LinkError`."""

    async def read_exactly(self, size: int, patience: float = math.inf) -> bytes: ...

    async def write(self, *parts: Bytes) -> None: ...


class ByteQueue:
    """A queue of bytes in the pieces that they came in, so that a large read copies them once."""

    def __init__(self) -> None:
        self._parts: deque[Bytes] = deque()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def put(self, part: bytes | memoryview) -> None:
        self._size += len(part)
        # Small parts are merged: each costs an object, and a view pins all that it was cut from.
        if len(part) >= SMALL_PART_BYTES:
            self._parts.append(part)
        elif self._parts and isinstance(last := self._parts[-1], bytearray):
            last += part
        else:
            self._parts.append(bytearray(part))

    def take_some(self, at_most: int) -> memoryview:
        part = memoryview(self._parts.popleft())
        if len(part) > at_most:
            self._parts.appendleft(part[at_most:])
            part = part[:at_most]
        self._size -= len(part)
        return part

    def take(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self.take_some(size))
            size -= len(parts[-1])
        return b"".join(parts)


class MessageStream:
    """A `Stream` over a pipe: each message follows its length, in four big-endian bytes."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    async def send(self, message: bytes, pace: Pace | None = None) -> None:
        if len(message) > MAX_MESSAGE_BYTES:
            raise LinkError(f"a message of {len(message)} bytes is too long to send")
        await trio.lowlevel.checkpoint()
        length, unsent = len(message).to_bytes(LENGTH_BYTES), memoryview(message)
        while length or unsent:
            size = await pace(len(unsent)) if pace and unsent else len(unsent)
            await self._pipe.write(length, unsent[:size])
            length, unsent = b"", unsent[size:]

    async def receive(self, limit: int, patience: float = math.inf) -> bytes:
        await trio.lowlevel.checkpoint()
        size = int.from_bytes(await self._pipe.read_exactly(LENGTH_BYTES, patience))
        _check_size(size, min(limit, MAX_MESSAGE_BYTES))
        return await self._pipe.read_exactly(size, patience)

    async def aclose(self) -> None:
        """Leave the pipe to its owner: after admission, the connection goes on over it."""


def delimit(message: bytes) -> bytes:
    """Frame a message as libp2p's own protocols do: after its length as a varint."""
    return encode_uvarint(len(message)) + message


async def read_delimited(pipe: Pipe, limit: int) -> bytes:
    await trio.lowlevel.checkpoint()
    size = 0
    for shift in range(0, 32, 7):
        (byte,) = await pipe.read_exactly(1)
        size |= (byte & 0x7F) << shift
        _check_size(size, limit)
        if byte < 0x80:
            return await pipe.read_exactly(size)
    raise BreachError("the peer sent a malformed length")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BreachError(f"the peer sent a message of {size} bytes, over the limit of {limit}")
