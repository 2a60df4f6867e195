"""Keep the members and the last version beside a trainer's key file, for whoever takes over."""

import logging
from pathlib import Path

import trio

from pulsenet._store import invitations
from pulsenet_daemon.mesh.mesh import Mesh
from pulsenet_daemon.tasks import Changes
from pulsenet_daemon.trainer import keyfile
from pulsenet_daemon.trainer.authority import Authority

log = logging.getLogger("pulsenet.network")

_SAVE_SECONDS = 1
_PATIENCE_SECONDS = 1  # Storage that hangs must not stop the training.


class Handover:
    def __init__(self, data_dir: Path, authority: Authority, mesh: Mesh, changes: Changes) -> None:
        self._data_dir, self._authority, self._mesh = data_dir, authority, mesh
        self._changes, self._saves = changes, Changes()
        self._tried = 0  # The last version that it tried to save.

    async def run(self, key_file: Path) -> None:
        saved, has_warned = keyfile.Members(), False
        while True:
            # Another trainer may have written a higher version, which must count and must stay.
            found = await trio.to_thread.run_sync(keyfile.read_members, key_file)
            self._authority.note_used(found.highest)
            highest = self._authority.highest
            try:
                invited = await trio.to_thread.run_sync(invitations.invited_names, self._data_dir)
                revocations = tuple(self._mesh.membership.revocations.signed.values())
                known = self._mesh.book.remembered
                members = keyfile.Members(known, tuple(sorted(invited)), revocations, highest)
                if members != saved:
                    await trio.to_thread.run_sync(keyfile.save_members, key_file, members)
                    saved = members
            except OSError as error:
                if not has_warned:
                    log.warning(
                        "Cannot keep the members' addresses beside the key file (%s). A host that "
                        "takes over will need the same address, or --peer.",
                        error,
                    )
                has_warned = True
            self._tried = highest
            self._saves.notify()
            with trio.move_on_after(_SAVE_SECONDS):
                await self._changes.until(lambda: self._authority.highest > self._tried)

    async def until_saved(self, version: int) -> None:
        """Wait until a version is noted, so that a restored backup does not use its number."""
        with trio.move_on_after(_PATIENCE_SECONDS):
            await self._saves.until(lambda: self._tried >= version)
