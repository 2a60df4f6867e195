"""Keep a link to every address that the node was given."""

import logging
from collections.abc import Iterable

import trio

from pulsenet_daemon.transport import LinkError, Transport
from pulsenet_daemon.work import Backoff, Changes

log = logging.getLogger("pulsenet.network")

_STAGGER_SECONDS = 0.25  # Between the addresses of one peer, so that the first usually does.


class Dialler:
    def __init__(self, addresses: Iterable[str], changes: Changes) -> None:
        self._errors: dict[str, str | None] = dict.fromkeys(addresses)
        self._changes = changes

    @property
    def all_failed(self) -> bool:
        return all(self._errors.values())

    @property
    def error(self) -> str | None:
        failed = [f"{_place(address)}: {error}" for address, error in self._errors.items() if error]
        return "; ".join(failed[:3]) or None

    async def run(self, transport: Transport) -> None:
        peers: list[str] = []
        async with trio.open_nursery() as nursery:
            for address in self._errors:
                peer = address.rpartition("/")[2]
                delay = peers.count(peer) * _STAGGER_SECONDS
                nursery.start_soon(self._keep_linked, transport, address, delay)
                peers.append(peer)

    async def _keep_linked(self, transport: Transport, address: str, delay: float) -> None:
        backoff = Backoff(first=0.5, longest=5)
        await trio.sleep(delay)
        while True:
            try:
                await transport.dial(address)
            except LinkError as error:
                if str(error) != self._errors[address]:
                    log.warning("Cannot reach %s: %s", _place(address), error)
                    self._errors[address] = str(error)
                    self._changes.notify()
            else:
                self._errors[address] = None
                backoff.reset()
            await trio.sleep(backoff.next_pause())


def _place(address: str) -> str:
    return address.partition("/p2p/")[0]
