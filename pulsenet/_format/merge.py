"""A merge: the publisher's signed statement of one patch that spans many versions."""

from dataclasses import dataclass

from pulsenet._errors import BadDataError
from pulsenet._format import messages, signing
from pulsenet._format.blob import Blob
from pulsenet._format.hashing import Hash
from pulsenet._format.holdings import Span
from pulsenet._format.record import Version

BASE_VERSION = 1  # The model that a run starts from, which a new host may have already.


class Merge(messages.Message, frozen=True, kw_only=True):
    base: Version
    base_state: Hash
    version: Version
    state: Hash
    patch: Blob

    @property
    def span(self) -> Span:
        return Span(self.base, self.version, self.patch.stored_size)


@dataclass(frozen=True)
class SignedMerge:
    merge: Merge
    encoded: bytes


def sign_merge(secret: bytes, merge: Merge) -> SignedMerge:
    encoded = signing.sign(secret, signing.Domain.MERGE, messages.encode(merge))
    return verify_merge(signing.public_key(secret), encoded)


def verify_merge(channel: bytes, encoded: bytes) -> SignedMerge:
    body = signing.verify(channel, signing.Domain.MERGE, encoded)
    merge = messages.decode(body, Merge, "A merge")
    if merge.base >= merge.version:
        raise BadDataError("A merge leads backwards.")
    return SignedMerge(merge, encoded)
