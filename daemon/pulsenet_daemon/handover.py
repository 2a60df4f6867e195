"""Keep the list of members beside a trainer's key file, for the host that takes over."""

import logging
from pathlib import Path

import trio

from pulsenet._store import guests, keyfile
from pulsenet_daemon.mesh.book import Book
from pulsenet_daemon.mesh.standing import Standing

log = logging.getLogger("pulsenet.network")

_SAVE_SECONDS = 1


async def keep_members(key_file: Path, data_dir: Path, book: Book, standing: Standing) -> None:
    saved, has_warned = keyfile.Members(), False
    while True:
        await trio.sleep(_SAVE_SECONDS)
        try:
            invited = await trio.to_thread.run_sync(guests.invited_names, data_dir)
            revocations = tuple(standing.revocations.signed.values())
            members = keyfile.Members(book.remembered, tuple(sorted(invited)), revocations)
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
