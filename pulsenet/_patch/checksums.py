"""Check bytes that this process has had before, at many times the speed of a hash.

A checksum shows decay, and is no proof against forgery. So none is ever stored or sent.
"""

from xxhash import xxh3_64_intdigest

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import BadDataError
from pulsenet._format.layout import Segment
from pulsenet._patch.replay import Read

checksum = xxh3_64_intdigest


def checked_reader(folder: Folder) -> Read:
    """A reader that checks the folder's checksums if it has them, or else its hashes."""

    def read(segment: Segment, buffer: memoryview) -> None:
        folder.read(segment, buffer)
        if checksum(buffer) != folder.checksums[segment.number]:
            raise BadDataError(f"{folder.path / segment.file} is damaged.")

    return read if folder.checksums else folder.read_checked
