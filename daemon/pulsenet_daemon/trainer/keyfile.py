"""A trainer's key file, and the file beside it, with which another host can take over."""

import logging
import os
from pathlib import Path

from pulsenet._errors import BadDataError, PulsenetError, UsageError
from pulsenet._format import limits, messages
from pulsenet._format.base32 import read_spelled, spell, unwrapped
from pulsenet._os import files
from pulsenet._store import home, invitations
from pulsenet._store.home import Identity, Known

log = logging.getLogger("pulsenet.store")

_PREFIX = "pulsekey"


class Members(messages.Message, frozen=True):
    known: tuple[Known, ...] = ()
    invited: tuple[str, ...] = ()
    revocations: tuple[bytes, ...] = ()
    highest: messages.Count = 0  # The last version, which needs neither a peer nor a clock.


def trainer_identity(data_dir: Path, key_file: Path | None) -> Identity:
    """The stored identity, or the key file's, or a new channel. It writes nothing."""
    return home.trainer_identity(data_dir, _read_key(key_file) if key_file else None)


def save_identity(data_dir: Path, key_file: Path | None, identity: Identity) -> None:
    """Store the keys. A used key is marked first, so that no crash lets it sign unrecovered."""
    if key_file and key_file.exists():
        if not home.has_identity(data_dir):
            home.mark_unrecovered(data_dir)
        try:
            _learn_members(data_dir, key_file, identity.ticket.credential.channel)
        except (OSError, BadDataError) as error:
            log.warning("The members beside the key file are not taken in: %s", error)
    home.save_identity(data_dir, identity)
    if key_file and not key_file.exists():
        _beside(key_file).unlink(missing_ok=True)  # It was another key's.
        word = spell(_PREFIX, messages.encode(identity))
        files.write_file(key_file, f"{word}\n".encode(), mode=0o600)
        log.info("There was no key file, so this channel's keys are written to %s.", key_file)


def _read_key(path: Path) -> Identity | None:
    """The identity in a key file, or None if the file is yet to be written."""
    if not path.exists():
        if path.is_symlink():
            raise PulsenetError(f"{path} links to nothing. Check that its storage is mounted.")
        if not os.access(path.parent, os.W_OK):
            raise UsageError(f"{path} does not exist, and cannot be made. Check --key-file.")
        return None
    word = unwrapped(files.read_text(path, 4 * limits.TICKET_LENGTH))
    try:
        identity = messages.decode(read_spelled(_PREFIX, word) or b"", Identity, str(path))
        if identity.channel_secret and home.keys_agree(identity):
            return identity
    except BadDataError:
        pass
    fault = "is damaged or cut short" if word.startswith(_PREFIX) else "is not a key file"
    raise PulsenetError(
        f"{path} {fault}. Give --key-file the file that `pulsenet serve` wrote. "
        "A path that does not exist yet starts a new channel, unless the data folder has one."
    )


def read_members(key_file: Path) -> Members:
    return files.read_hint(_beside(key_file), Members) or Members()


def save_members(key_file: Path, members: Members) -> None:
    files.write_file(_beside(key_file), messages.encode(members), mode=0o600)


def _learn_members(data_dir: Path, key_file: Path, channel: bytes) -> None:
    """Take in the members file at every start, since a folder from a backup knows less."""
    members = read_members(key_file)
    revocations = invitations.Revocations(data_dir, channel)
    revocations.save(revocations.add(members.revocations))
    own = home.read_contacts(data_dir)
    ids = {known.contact.id for known in own}
    if others := tuple(known for known in members.known if known.contact.id not in ids):
        home.save_contacts(data_dir, own + others)
    for name in sorted(set(members.invited) - invitations.invited_names(data_dir)):
        invitations.note_invited(data_dir, name)


def _beside(key_file: Path) -> Path:
    return key_file.with_name(f"{key_file.name}.members")
