"""Admission: both ends of a link prove membership before anything else.

The dialer goes first, so a stranger who connects learns only that it was refused.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import messages
from pulsenet._format.invitation import Invitation
from pulsenet._format.wire import GREETING_BYTES, Hello, Refusal
from pulsenet_daemon.mesh import degree
from pulsenet_daemon.mesh.address_book import AddressBook
from pulsenet_daemon.mesh.membership import Membership
from pulsenet_daemon.mesh.neighbours import Admitted, Neighbours
from pulsenet_daemon.p2p.transport import LinkError, Stream


class RefusedError(LinkError):
    """The other end refused the link, and said why."""


class Admission:
    def __init__(
        self,
        membership: Membership,
        neighbours: Neighbours,
        book: AddressBook,
        hello: Callable[[bytes, bytes | None], Hello],  # Given the proof and a revocation.
    ) -> None:
        self._membership, self._neighbours, self._book = membership, neighbours, book
        self._credential, self._hello = membership.credential, hello

    async def admit(self, stream: Stream, own_id: str, peer_id: str, dialled: bool) -> Admitted:
        entry, proof = self._book.get(peer_id), self._credential.prove(own_id, peer_id)
        own = messages.encode(self._hello(proof, entry.revocation if entry else None))
        if dialled:
            await stream.send(own)
        try:
            hello = await self._hear(stream, dialled)
            invited = self._credential.check(hello.invitation, hello.proof, peer_id, own_id)
        except NewerFormatError as error:
            await _send(stream, Refusal("It runs an older pulsenet, and must be upgraded."))
            raise LinkError(str(error)) from error
        except BadDataError as error:
            await _send(
                stream, Refusal("The ticket is for another channel. Check it, and any --peer.")
            )
            raise LinkError(f"it is no member of this channel: {error}") from error
        await self._learn(hello.revocation)
        if entry:  # A host that this node dials never reads a refusal, so the next hello tells it.
            entry.revocation = self._membership.revocations.ending(invited)
        if refusal := self._objection(peer_id, hello, invited):
            await _send(stream, refusal)
            raise LinkError(f"this node refused it: {refusal.reason}")
        if not dialled:
            await stream.send(own)
        return Admitted(hello, invited, dialled)

    async def _hear(self, stream: Stream, dialled: bool) -> Hello:
        encoded = await stream.receive(GREETING_BYTES)
        greeting: Hello | Refusal = messages.decode_any(encoded, Hello | Refusal, "The greeting")
        if isinstance(greeting, Hello):
            return greeting
        if dialled:  # An incoming refusal could be from anybody.
            self._book.hear(each for each in greeting.contacts if not self._book.get(each.id))
            await self._learn(greeting.revocation)
        raise RefusedError(f"it refused this node: {greeting.reason}")

    async def _learn(self, revocation: bytes | None) -> None:
        with suppress(BadDataError, NewerFormatError):
            await self._membership.learn([revocation] if revocation else [])

    def _objection(self, peer_id: str, hello: Hello, invited: Invitation) -> Refusal | None:
        if fault := self._membership.fault_of(invited, time.time()):
            return Refusal(fault, revocation=self._membership.revocations.ending(invited))
        if self._membership.is_revoked:
            return Refusal("It is no longer a member.")
        if self._neighbours.offence_of(peer_id):
            return Refusal("It was sent bad data lately. Run `pulsenet verify`.")
        others = [each for each in self._neighbours.linked() if each.id != peer_id]
        alike = sum(each.invitation.key == invited.key for each in others)
        if len(others) >= degree.MOST or alike >= degree.MOST_FOR_ONE_INVITATION:
            return Refusal(
                "It has no room for another link. Add a host with `join --role relay`.",
                contacts=self._book.recommend(peer_id, hello.addresses),
            )
        return None


async def _send(stream: Stream, refusal: Refusal) -> None:
    await stream.send(messages.encode(refusal))
