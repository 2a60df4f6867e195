"""A ticket: one pasteable string with which a host finds, trusts and enters a channel."""

from typing import Annotated

from msgspec import Meta

from pulsenet._errors import BadDataError, UsageError
from pulsenet._format import limits, messages
from pulsenet._format.base32 import read_spelled, spell, unwrapped
from pulsenet._format.invitation import Credential, verify_invitation

_PREFIX = "pulsenet"

Address = Annotated[str, Meta(max_length=400)]
Addresses = Annotated[tuple[Address, ...], Meta(max_length=limits.ADDRESSES)]


class Ticket(messages.Message, frozen=True, rename={"credential": "membership"}):
    credential: Credential
    addresses: Addresses


def encode_ticket(ticket: Ticket) -> str:
    return spell(_PREFIX, messages.encode(ticket))


def decode_ticket(text: str) -> Ticket:
    if len(text) > limits.TICKET_LENGTH:
        raise _refusal(f"is over the limit of {limits.TICKET_LENGTH:,} characters")
    if not (text := unwrapped(text)):
        raise _refusal("is empty")
    if not text.startswith(_PREFIX):
        raise _refusal(f"does not start with {_PREFIX!r}")
    if (body := read_spelled(_PREFIX, text)) is None:
        raise _refusal("is mistyped or cut short")
    try:
        ticket = messages.decode(body, Ticket, "The ticket")
        verify_invitation(ticket.credential.channel, ticket.credential.invitation)
    except BadDataError as error:
        raise _refusal("does not hold a valid invitation") from error
    return ticket


def is_ticket(text: str) -> bool:
    try:
        decode_ticket(text)
    except UsageError:
        return False
    return True


def _refusal(fault: str) -> UsageError:
    return UsageError(
        f"The ticket {fault}. Copy all of it again, or run `pulsenet invite` on the trainer."
    )
