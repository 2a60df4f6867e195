"""An invitation: a key that the publisher certified. Holding its secret makes a host a member."""

from typing import Annotated

from msgspec import Meta

from pulsenet._errors import BadDataError, UsageError
from pulsenet._format import limits, messages, signing
from pulsenet._format.signing import Domain, Key

TRAINER = "trainer"  # The name of the publisher's own invitation.

Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH)]


class Invitation(messages.Message, frozen=True):
    key: Key
    name: Name
    expires: messages.Count | None = None  # Unix seconds.
    issued: messages.Count | None = None  # Likewise. It tells apart invitations of one name.


class Membership(messages.Message, frozen=True):
    channel: Key
    invitation: bytes  # Signed by the channel's key.
    secret: Key

    def prove(self, own_id: str, peer_id: str) -> bytes:
        """A proof that serves only between these two peers, and only in this direction."""
        signed = signing.sign(self.secret, Domain.ADMISSION, _claim(self.channel, own_id, peer_id))
        return signed[: signing.SIGNATURE_BYTES]

    def admit(
        self, invitation: bytes, proof: bytes, peer_id: str, own_id: str, now: float
    ) -> Invitation:
        """Check the other side's proof."""
        invited = verify_invitation(self.channel, invitation)
        signed = proof + _claim(self.channel, peer_id, own_id)
        if len(proof) != signing.SIGNATURE_BYTES:
            raise BadDataError("The proof of membership is malformed.")
        signing.verify(invited.key, Domain.ADMISSION, signed)
        if invited.expires is not None and invited.expires <= now:
            raise BadDataError(f"The invitation {invited.name!r} has expired.")
        return invited


def invite(channel_secret: bytes, name: str, now: float | None = None) -> Membership:
    check_name(name)
    secret = signing.new_secret()
    issued = None if now is None else max(int(now), 0)
    body = messages.encode(Invitation(signing.public_key(secret), name, issued=issued))
    signed = signing.sign(channel_secret, Domain.INVITATION, body)
    return Membership(signing.public_key(channel_secret), signed, secret)


def verify_invitation(channel: bytes, signed: bytes) -> Invitation:
    body = signing.verify(channel, Domain.INVITATION, signed)
    return messages.decode(body, Invitation, "An invitation")


def check_name(name: str) -> None:
    if not 0 < len(name) <= limits.NAME_LENGTH or not name.isprintable():
        raise UsageError(
            f"A name takes 1 to {limits.NAME_LENGTH} printable characters, "
            f"which {name[:80]!r} does not. Choose another."
        )


def _claim(channel: bytes, prover_id: str, verifier_id: str) -> bytes:
    return channel + f"{prover_id} {verifier_id}".encode()
