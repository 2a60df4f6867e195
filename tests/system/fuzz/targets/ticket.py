"""Tickets, as pasted and with a right checksum."""

import base64
import textwrap

from library.format import golden
from library.format.samples import TICKET, hash_of
from pulsenet._format import messages
from pulsenet._format.ticket import decode_ticket
from system.fuzz.invariants import check_message


def pasted(data):
    # As Python reads an argument that is not UTF-8.
    assert decode_ticket(data.decode(errors="surrogateescape")) == TICKET, "A typo passed."


def checksummed(body):
    letters = base64.b32encode(body + hash_of(body)[:4]).decode().rstrip("=")
    ticket = decode_ticket(f"pulsenet{letters}")
    check_message(ticket)
    genuine = TICKET.credential.channel, TICKET.credential.invitation
    assert (ticket.credential.channel, ticket.credential.invitation) == genuine


SEEDS = [
    (pasted, golden.TICKET.encode()),
    (pasted, f"\ufeff`{textwrap.fill(golden.TICKET.upper())}`\r\n".encode()),
    (checksummed, messages.encode(TICKET)),
]
