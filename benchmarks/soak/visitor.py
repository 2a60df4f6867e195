"""A member so light that it can link to a node, and leave again, thousands of times."""

import secrets
from contextlib import suppress

import trio

from pulsenet._format import limits, messages
from pulsenet._format.holdings import Holdings
from pulsenet._format.ticket import decode_ticket
from pulsenet._format.wire import GREETING_BYTES, GetRecords, Hello, Report
from pulsenet_daemon.listener import listen
from pulsenet_daemon.p2p.host import open_transport
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, STATUS_PROTOCOL, Link, LinkError, Stream

_STAY_SECONDS = 10


class Visitor:
    def __init__(self, ticket: str, address: str) -> None:
        self._membership, self._address = decode_ticket(ticket).credential, address
        self._secret = secrets.token_bytes(32)

    async def visit(self) -> None:
        """Nothing is counted here: the node's own log says who got in."""
        topic = f"pulsenet/{self._membership.channel.hex()}"
        with trio.move_on_after(_STAY_SECONDS) as self._stay, listen("127.0.0.1", 0) as port:
            async with open_transport(self._secret, port, topic, self) as transport:
                with suppress(LinkError):
                    await transport.dial(self._address)
                    await trio.sleep_forever()

    async def admit(self, stream: Stream, own_id: str, peer_id: str, dialled: bool) -> None:
        invitation, proof = self._membership.invitation, self._membership.prove(own_id, peer_id)
        await stream.send(messages.encode(Hello(invitation, proof, "visitor", "relay", ())))
        await stream.receive(GREETING_BYTES)

    async def attend(self, link: Link, admitted: None) -> None:
        """Have the node set up all that it keeps for a neighbour, then go without a word."""
        news, requests = await link.open(STATUS_PROTOCOL), await link.open(FETCH_PROTOCOL)
        await news.send(messages.encode(Report(state="waiting", holdings=Holdings())))
        await requests.send(messages.encode(GetRecords(1, 1)))
        await requests.receive(limits.MESSAGE_BYTES)
        self._stay.cancel()

    def overhear(self, message: bytes) -> bool:
        return False
