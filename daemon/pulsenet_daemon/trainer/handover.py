"""Keep the members and the last version beside a trainer's key file, for whoever takes over."""

import logging
from pathlib import Path

import trio

from pulsenet._store import invitations
from pulsenet_daemon.node import Node
from pulsenet_daemon.trainer import keyfile

log = logging.getLogger("pulsenet.network")

_SAVE_SECONDS = 1
_PATIENCE_SECONDS = 1  # Storage that hangs must not stop the training.


async def keep_members(node: Node, key_file: Path) -> None:
    saved, has_warned = keyfile.Members(), False
    while True:
        highest = node.authority.highest
        try:
            invited = await trio.to_thread.run_sync(
                invitations.invited_names, node.settings.data_dir
            )
            revocations = tuple(node.membership.revocations.signed.values())
            known = node.book.remembered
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
        node.authority.handed_over = highest
        node.authority.handovers.notify()
        with trio.move_on_after(_SAVE_SECONDS):
            while node.authority.highest <= highest:
                await node.changes.upcoming.wait()


async def until_handed_over(node: Node, version: int) -> None:
    """Or a trainer that is restored from a backup could use a number again that no peer has."""
    authority = node.authority
    if node.settings.key_file:
        with trio.move_on_after(_PATIENCE_SECONDS):
            await authority.handovers.until(lambda: authority.handed_over >= version)
