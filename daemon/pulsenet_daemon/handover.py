"""Keep the members and the last version beside a trainer's key file, for whoever takes over."""

import logging
from pathlib import Path

import trio

from pulsenet._store import guests, keyfile
from pulsenet_daemon.node import Node

log = logging.getLogger("pulsenet.network")

_SAVE_SECONDS = 1
_URGENT_VERSIONS = 100  # As at a recovery. The next one jumps well past anything less.


async def keep_members(node: Node, key_file: Path) -> None:
    saved, has_warned = keyfile.Members(), False
    while True:
        highest = node.authority.highest
        try:
            invited = await trio.to_thread.run_sync(guests.invited_names, node.settings.data_dir)
            revocations = tuple(node.standing.revocations.signed.values())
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
        with trio.move_on_after(_SAVE_SECONDS):
            while node.authority.highest < highest + _URGENT_VERSIONS:
                await node.changes.upcoming.wait()
