"""A blob: a patch or a manifest, cut into chunks that can each be checked on arrival."""

import struct
from typing import Annotated

from msgspec import Meta

from pulsenet._format import limits
from pulsenet._format.hashing import HASH_BYTES, Hash
from pulsenet._format.messages import Count, Message

FOOTER = struct.Struct("<QI")  # In a file, after the data and its hashes: size, chunk size.

_SMALLEST_CHUNK = 4 << 10
_CHUNKS_WANTED = 128  # Enough to spread over many neighbours, and few enough to cost little.


class Blob(Message, frozen=True):
    root: Hash  # The hash of the chunks' hashes, laid end to end.
    size: Count
    chunk_size: Annotated[int, Meta(ge=limits.LEAST_CHUNK_BYTES, le=limits.SEGMENT_BYTES)]

    def __post_init__(self) -> None:
        if self.list_size > limits.CHUNK_LIST_BYTES:
            raise ValueError("a blob has too many chunks")

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_size)

    @property
    def list_size(self) -> int:
        return self.chunks * HASH_BYTES

    @property
    def stored_size(self) -> int:
        return self.size + self.list_size + FOOTER.size

    def extent(self, chunk: int) -> tuple[int, int]:
        """A chunk's offset and size."""
        offset = chunk * self.chunk_size
        return offset, min(self.chunk_size, self.size - offset)


def chunk_size_for(size: int) -> int:
    power_of_two = 1 << (size // _CHUNKS_WANTED).bit_length()
    return min(max(power_of_two, _SMALLEST_CHUNK), limits.SEGMENT_BYTES)
