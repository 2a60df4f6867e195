"""Whose invitations still hold, this node's included. Revocations spread to every member."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

import trio

from pulsenet._format import wire
from pulsenet._format.invitation import Credential, Invitation, verify_invitation
from pulsenet._store.invitations import Revocations
from pulsenet._wording import moment
from pulsenet_daemon.mesh.feeds import Feed, batches
from pulsenet_daemon.mesh.neighbours import LATELY_SECONDS, Neighbour, Neighbours
from pulsenet_daemon.tasks import Changes

log = logging.getLogger("pulsenet.network")

_REMEDY = "Run `pulsenet invite` on the trainer, and join again with the new ticket."


class Membership:
    def __init__(
        self, data_dir: Path, credential: Credential, neighbours: Neighbours, changes: Changes
    ) -> None:
        self.credential, self._neighbours, self._changes = credential, neighbours, changes
        self.invitation = verify_invitation(credential.channel, credential.invitation)
        self.revocations = Revocations(data_dir, credential.channel)
        self._revoked_at: dict[str, float] = {}
        self._logged: str | None = None

    @property
    def is_revoked(self) -> bool:
        return self.revocations.ending(self.invitation) is not None

    @property
    def fault(self) -> str | None:
        """Why this node is shut out, if it is.

        While any neighbour still admits it, a ticket that looks expired only shows a wrong clock.
        """
        return None if any(self._neighbours) else self.fault_of(self.invitation, time.time())

    def fault_of(self, invitation: Invitation, now: float) -> str | None:
        if self.revocations.ending(invitation):
            return f"The ticket {invitation.name!r} is revoked. {_REMEDY}"
        if invitation.expires is not None and invitation.expires <= now:
            return (
                f"The ticket {invitation.name!r} expired at {moment(invitation.expires)}. {_REMEDY}"
            )
        return None

    def was_just_revoked(self, name: str) -> bool:
        when = self._revoked_at.get(name)
        return when is not None and trio.current_time() < when + 2 * LATELY_SECONDS

    async def learn(self, statements: Iterable[bytes]) -> None:
        try:
            await self.revoke(statements)
        except OSError as error:
            log.warning("Cannot store a revocation, so it holds only until a restart: %s", error)

    async def revoke(self, statements: Iterable[bytes]) -> None:
        if names := self.revocations.add(statements):
            self._revoked_at |= dict.fromkeys(names, trio.current_time())
            self.enforce()
            self._changes.notify()
            with trio.CancelScope(shield=True):  # The link that brought them may just have ended.
                await trio.to_thread.run_sync(self.revocations.save, names)

    def enforce(self) -> None:
        for neighbour in self._neighbours.linked():
            if fault := self.fault_of(neighbour.invitation, time.time()):
                log.info("%s is shut out. %s", neighbour.hello.name, fault.removesuffix(_REMEDY))
                neighbour.drop()
            elif self.is_revoked:
                neighbour.drop()
        if (fault := self.fault) and fault != self._logged:
            log.error("%s", fault)
            self._logged = fault

    def feed(self, neighbour: Neighbour) -> Feed:
        is_level = neighbour.hello.revocations == self.revocations.summary
        told = self.revocations.signed if is_level else {}
        while True:
            before, told = told, self.revocations.signed
            news = [] if told is before else [s for n, s in told.items() if before.get(n) != s]
            yield list(map(wire.RevocationList, batches(news, wire.ENTRIES_PER_MESSAGE)))
