"""multistream-select 1.0, in one round trip. libp2p's own reads lines of any length."""

from collections.abc import Collection

from pulsenet_daemon.p2p.pipe import Pipe, delimit, read_delimited
from pulsenet_daemon.p2p.transport import BreachError, LinkError

HEADER = "/multistream/1.0.0"
REFUSAL = "na"
MAX_LINE_BYTES = 1024
MAX_PROPOSALS = 8


async def propose(pipe: Pipe, protocol: str) -> None:
    await pipe.write(_line(HEADER) + _line(protocol))
    await _read_header(pipe)
    if await _read_line(pipe) != protocol:
        raise LinkError(f"the peer does not speak {protocol}")


async def choose(pipe: Pipe, protocols: Collection[str]) -> str:
    await pipe.write(_line(HEADER))
    await _read_header(pipe)
    for _ in range(MAX_PROPOSALS):
        proposal = await _read_line(pipe)
        if proposal in protocols:
            await pipe.write(_line(proposal))
            return proposal
        await pipe.write(_line(REFUSAL))
    raise LinkError("the peer proposed no known protocol")


async def agree(pipe: Pipe, protocol: str, dialled: bool) -> None:
    await (propose(pipe, protocol) if dialled else choose(pipe, [protocol]))


def _line(text: str) -> bytes:
    return delimit(f"{text}\n".encode())


async def _read_line(pipe: Pipe) -> str:
    line = await read_delimited(pipe, MAX_LINE_BYTES)
    if not (line.isascii() and line.endswith(b"\n")):
        raise BreachError("the peer does not speak libp2p")
    return line[:-1].decode()


async def _read_header(pipe: Pipe) -> None:
    expected = _line(HEADER)
    if await pipe.read_exactly(len(expected)) != expected:
        raise BreachError("the peer does not speak libp2p")
