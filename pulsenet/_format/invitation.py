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
    generation: messages.Count = 0  # How often its name had been revoked when it was made.


class Revocation(messages.Message, frozen=True):
    """Ends the invitations of a name up to a generation. No clock is involved."""

    name: Name
    generation: messages.Count


class Credential(messages.Message, frozen=True):
    channel: Key
    invitation: bytes  # Signed by the channel's key.
    secret: Key

    def prove(self, own_id: str, peer_id: str) -> bytes:
        """A proof of membership, valid only between these two peers and in this direction."""
        signed = signing.sign(self.secret, Domain.ADMISSION, _claim(self.channel, own_id, peer_id))
        return signed[: signing.SIGNATURE_BYTES]

    def check(self, invitation: bytes, proof: bytes, peer_id: str, own_id: str) -> Invitation:
        """Check the other side's proof. Its invitation may still have expired, or be revoked."""
        invited = verify_invitation(self.channel, invitation)
        signed = proof + _claim(self.channel, peer_id, own_id)
        if len(proof) != signing.SIGNATURE_BYTES:
            raise BadDataError("The proof of membership is malformed.")
        signing.verify(invited.key, Domain.ADMISSION, signed)
        return invited


def invite(
    channel_secret: bytes, name: str, expires: int | None = None, generation: int = 0
) -> Credential:
    check_name(name)
    secret = signing.new_secret()
    body = messages.encode(Invitation(signing.public_key(secret), name, expires, generation))
    signed = signing.sign(channel_secret, Domain.INVITATION, body)
    return Credential(signing.public_key(channel_secret), signed, secret)


def verify_invitation(channel: bytes, signed: bytes) -> Invitation:
    body = signing.verify(channel, Domain.INVITATION, signed)
    return messages.decode(body, Invitation, "An invitation")


def sign_revocation(channel_secret: bytes, revocation: Revocation) -> bytes:
    return signing.sign(channel_secret, Domain.REVOCATION, messages.encode(revocation))


def verify_revocation(channel: bytes, signed: bytes) -> Revocation:
    body = signing.verify(channel, Domain.REVOCATION, signed)
    return messages.decode(body, Revocation, "A revocation")


def check_name(name: str) -> None:
    if not 0 < len(name) <= limits.NAME_LENGTH or not name.isprintable():
        raise UsageError(
            f"A name takes 1 to {limits.NAME_LENGTH} printable characters, "
            f"which {name[:80]!r} does not. Choose another."
        )


def _claim(channel: bytes, prover_id: str, verifier_id: str) -> bytes:
    return channel + f"{prover_id} {verifier_id}".encode()
