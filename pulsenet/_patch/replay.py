"""Carry segments from one state through any number of patches.

Each segment moves alone: all of its patches are applied while it is in cache, and it is hashed
once.
"""

from collections.abc import Callable, Sequence

from pulsenet import _codec
from pulsenet._checkpoint.draft import Made
from pulsenet._errors import BadDataError
from pulsenet._format.delta import merged
from pulsenet._format.hashing import digest
from pulsenet._format.layout import Segment, decode_layout
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import NO_BASE, Patch
from pulsenet._patch.delta import DeltaWriter, trace

Read = Callable[[Segment, memoryview], object]


class Replay:
    def __init__(self, start: Manifest, read_start: Read, patches: Sequence[Patch]) -> None:
        self.start, self._read_start, self._patches = start, read_start, patches
        self._renumbering = [patch for patch in patches if patch.renumbers]
        state, layout = start.state, start.layout.encoded
        for patch in patches:
            if patch.base != state:
                raise BadDataError("A patch does not start from the state before it.")
            state, layout = patch.target, patch.layout_after(layout)
        self.state, self.layout = state, decode_layout(layout)
        if patches and patches[-1].segments != self.layout.segment_count:
            raise BadDataError("A patch does not have one entry for each segment.")

    def origin(self, segment: Segment) -> Segment | None:
        """The segment of the start that this one derives from, or None if it is new."""
        return self._trace(segment, self._renumbering)[0]

    def is_patched(self, segment: Segment) -> bool:
        return bool(self._trace(segment, self._patches)[1])

    def make(self, segment: Segment, buffer: memoryview, deltas: DeltaWriter | None = None) -> Made:
        origin, changes = self._trace(segment, self._patches)
        if origin:
            self._read_start(origin, buffer)
        return self._patch(segment, buffer, origin, changes, deltas)

    def advance(self, segment: Segment, buffer: memoryview) -> bytes:
        """As `make`, in a buffer that holds the origin, just checked. Return the new hash."""
        origin, changes = self._trace(segment, self._patches)
        if origin and not changes:
            return self.start.hash_of(origin)
        return self._patch(segment, buffer, origin, changes, None).hash

    def _patch(
        self,
        segment: Segment,
        buffer: memoryview,
        origin: Segment | None,
        changes: list[tuple[Patch, int]],
        deltas: DeltaWriter | None,
    ) -> Made:
        expected, delta = self.start.hash_of(origin) if origin else b"", None
        if deltas and segment.tensor and not (origin and _is_same_place(origin, segment)):
            deltas.abandon()
        for patch, number in changes:
            payload = patch.payload(number)
            if deltas and deltas.is_open and segment.tensor:
                # Such a payload gives the right bytes even from damaged ones, but a wrong delta.
                if _codec.stands_alone(payload) and not digest(buffer).startswith(expected):
                    deltas.abandon()
                step = trace(segment, payload, buffer)
                delta = merged([delta, step]) if delta else step
            else:
                _codec.decode(payload, buffer)
            expected = patch.check(number)
        found = digest(buffer)
        if not expected or not found.startswith(expected):
            raise BadDataError(f"A segment of {segment.file} does not match its hash.")
        if deltas:
            deltas.add_hashed(segment, buffer, delta)
        return Made(found, bool(changes))

    def _trace(
        self, segment: Segment, patches: Sequence[Patch]
    ) -> tuple[Segment | None, list[tuple[Patch, int]]]:
        number, changes = segment.number, []
        for patch in reversed(patches):
            base = patch.base_of(number)
            if patch.changes(number):
                changes.append((patch, number))
            if base == NO_BASE:
                return None, changes[::-1]
            number = base
        origins = self.start.layout.segments
        if not 0 <= number < len(origins) or origins[number].size != segment.size:
            raise BadDataError("A patch names a segment that its base does not have.")
        return origins[number], changes[::-1]


def _is_same_place(old: Segment, new: Segment) -> bool:
    names = {each.tensor and each.tensor.name for each in (old, new)}
    return len(names) == 1 and old.part == new.part
