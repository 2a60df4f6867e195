"""Whether the node's ticket still lets it in."""

import time
from collections.abc import Iterator

from pulsenet._format.invitation import verify_invitation
from pulsenet._store import invitations
from pulsenet._wording import moment
from pulsenet_cli.commands.doctor.examination import Examination, Finding

_EXPIRY_WARNING_SECONDS = 7 * 86_400


def check_ticket(exam: Examination) -> Iterator[Finding]:
    try:
        identity = exam.identity()
    except PermissionError:
        if not exam.node:
            raise
        yield Finding("skipped", "Only the node's own user can read its ticket.")
        return
    if identity is None:
        remedy = "A peer needs one from `pulsenet invite`. A trainer makes its own."
        yield Finding("warning", "This folder has no channel yet, and no ticket is given.", remedy)
        return
    if identity.channel_secret:
        yield Finding("ok", "A trainer needs no ticket.")
        return
    channel = identity.ticket.credential.channel
    invited = verify_invitation(channel, identity.ticket.credential.invitation)
    about = f"The invitation {invited.name} to channel {channel.hex()[:8]}"
    remedy = "Run `pulsenet invite` on the trainer, and join with the new ticket."
    has_revocations = not exam.node and (exam.data / "revocations").is_dir()
    if has_revocations and invitations.Revocations(exam.data, channel).ending(invited):
        yield Finding("failed", f"{about} is revoked.", remedy)
    elif invited.expires is None:
        yield Finding("ok", f"{about} never expires.")
    elif (left := invited.expires - time.time()) <= 0:
        yield Finding("failed", f"{about} expired at {moment(invited.expires)}.", remedy)
    elif left < _EXPIRY_WARNING_SECONDS:
        yield Finding("warning", f"{about} expires at {moment(invited.expires)}.", remedy)
    else:
        yield Finding("ok", f"{about} lasts until {moment(invited.expires)}.")
