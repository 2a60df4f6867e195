"""BLAKE3, the one hash that names and checks everything."""

from typing import Annotated

from blake3 import blake3
from msgspec import Meta

HASH_BYTES = 32
Hash = Annotated[bytes, Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]


def digest(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def nth_hash(hashes: bytes, index: int) -> bytes:
    """One hash from a run of them, laid end to end."""
    return hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]
