"""Check bytes that this process has had before, at many times the speed of a hash.

A checksum shows decay, and is no proof against forgery. So none is ever sent.
"""

from xxhash import xxh3_64_intdigest

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import BadDataError
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Segment

checksum = xxh3_64_intdigest


def check(folder: Folder, segment: Segment, data: memoryview) -> None:
    """Raise unless the data has the folder's checksum for the segment, or else its hash."""
    if folder.checksums:
        is_sound = checksum(data) == folder.checksums[segment.number]
    else:
        is_sound = digest(data) == folder.manifest.hash_of(segment)
    if not is_sound:
        raise BadDataError(f"{folder.path / segment.file} is damaged.")
