"""A ticket: one pasteable string with which a host finds, trusts and enters a channel."""

import base64
from typing import Annotated

from msgspec import Meta

from pulsenet._errors import BadDataError, UsageError
from pulsenet._format import limits, messages
from pulsenet._format.hashing import digest
from pulsenet._format.invitation import Membership, verify_invitation

_PREFIX = "pulsenet"
_CHECKSUM_BYTES = 4
# What chat windows, editors and shells put around and inside a long string.
_WRAPPING = "\"'`\u2018\u2019\u201c\u201d\ufeff\u200b"

Address = Annotated[str, Meta(max_length=400)]
Addresses = Annotated[tuple[Address, ...], Meta(max_length=limits.ADDRESSES)]


class Ticket(messages.Message, frozen=True):
    membership: Membership
    addresses: Addresses


def encode_ticket(ticket: Ticket) -> str:
    return _spell(messages.encode(ticket))


def decode_ticket(text: str) -> Ticket:
    if len(text) > limits.TICKET_LENGTH:
        raise _refusal(f"is over the limit of {limits.TICKET_LENGTH:,} characters")
    text = "".join(c for c in text.lower() if not c.isspace() and c not in _WRAPPING)
    if not text.startswith(_PREFIX):
        raise _refusal(f"does not start with {_PREFIX!r}")
    letters = text.removeprefix(_PREFIX).upper()
    try:
        body = base64.b32decode(letters + "=" * (-len(letters) % 8))[:-_CHECKSUM_BYTES]
    except ValueError:
        body = b""
    if _spell(body) != text:
        raise _refusal("is mistyped or cut short")
    try:
        ticket = messages.decode(body, Ticket, "The ticket")
        verify_invitation(ticket.membership.channel, ticket.membership.invitation)
    except BadDataError as error:
        raise _refusal("does not hold a valid invitation") from error
    return ticket


def _spell(body: bytes) -> str:
    """Letters and digits alone, so that a double click selects it all."""
    checked = body + digest(body)[:_CHECKSUM_BYTES]
    return _PREFIX + base64.b32encode(checked).decode().rstrip("=").lower()


def _refusal(fault: str) -> UsageError:
    return UsageError(
        f"The ticket {fault}. Copy all of it again, or run `pulsenet invite` on the trainer."
    )
