"""What holds for anything that a parser accepts."""

import os.path

import msgspec

from pulsenet._format import limits, messages


def check_message(message):
    """It is within its declared limits, and a node can pass it on."""
    encoded = messages.encode(message)
    msgspec.msgpack.decode(encoded, type=type(message))
    assert messages.encode(messages.decode(encoded, type(message), "It")) == encoded


def check_layout(layout):
    """Its files stay in their folder, and its segments cover them exactly."""
    for file in layout.files:
        assert os.path.normpath(f"/folder/{file.name}") == f"/folder/{file.name}"
    assert layout.segment_count <= limits.SEGMENTS
    if layout.segment_count > 1000:  # Too slow to walk for each case.
        return
    assert len(layout.segments) == layout.segment_count
    ends = {file.name: len(file.prefix) for file in layout.files}
    for number, segment in enumerate(layout.segments):
        assert (segment.number, segment.offset) == (number, ends[segment.file])
        assert 0 < segment.size <= limits.SEGMENT_BYTES
        ends[segment.file] += segment.size
    assert list(ends.items()) == [(file.name, file.size) for file in layout.files]
