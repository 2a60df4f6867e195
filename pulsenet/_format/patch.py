"""A patch: one payload for each changed segment, then an index that names both states.

The index comes last so that a patch can be written as a stream. Payloads belong to `_codec`.
"""

import struct
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import msgpack
import numpy as np
import zstandard
from numpy.typing import ArrayLike, NDArray

from pulsenet._errors import BadDataError
from pulsenet._format import limits, messages
from pulsenet._format.hashing import Hash
from pulsenet._format.layout import LAYOUT_BYTES, Layout, files_in
from pulsenet._format.manifest import Manifest, decode_manifest

MAGIC = b"pulsepat"
NO_BASE = -1
CHECK_BYTES = 4  # Only locates local damage. The state hash is what proves a version.
_INDEX_LENGTH = struct.Struct("<I")
_WINDOW_BYTES = 16 << 10
_FIELDS = 64  # In an index, with room for those of later releases.
_BIN_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4}  # Of the length that follows each of these msgpack tags.

ReadAt = Callable[[int, int], bytes]


class _Index(messages.Message, frozen=True):
    base: Hash
    target: Hash
    sizes: bytes
    checks: bytes
    layout: bytes | None = None  # Absent if it is the base's.
    shifts: bytes | None = None  # Absent if every segment's base has its own number.
    manifest: bytes | None = None  # The base's, for a host that has only its files.


class State(Protocol):
    @property
    def state(self) -> bytes: ...

    @property
    def layout(self) -> Layout: ...


def encode_index(
    base: State,
    target: Manifest,
    bases: Sequence[int],
    sizes: Sequence[int],
    enclosed: Manifest | None = None,
) -> bytes:
    """Encode the index that follows the payloads. Size 0 means a segment equals its base."""
    changed = (segment for segment in target.layout.segments if sizes[segment.number])
    shifts = np.asarray(bases, np.int64) - np.arange(len(bases))
    old, new = base.layout.encoded, target.layout.encoded
    index = _Index(
        base=base.state,
        target=target.state,
        sizes=_pack_numbers(sizes),
        checks=b"".join(target.hash_of(segment)[:CHECK_BYTES] for segment in changed),
        layout=None if old == new else _compress(new, like=old),
        shifts=_pack_numbers(shifts) if shifts.any() else None,
        manifest=_compress(enclosed.encode()) if enclosed else None,
    )
    encoded = messages.encode(index)
    return encoded + _INDEX_LENGTH.pack(len(encoded))


class _Window(threading.local):
    """What a thread has read ahead, so that small payloads do not cost a read each."""

    start, data = 0, b""


class Patch:
    """A patch's reader. It holds the index in memory, and reads payloads on demand."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        end = size - _INDEX_LENGTH.size
        _require(end > len(MAGIC) and read_at(0, len(MAGIC)) == MAGIC)
        (length,) = _INDEX_LENGTH.unpack(read_at(end, _INDEX_LENGTH.size))
        _require(length <= min(end, limits.MANIFEST_BYTES))
        if length > limits.SMALL_LAYOUT_BYTES:
            _check_bulk(read_at, end - length, end)
        index = messages.decode(read_at(end - length, length), _Index, "A patch")

        sizes = _unpack_numbers(index.sizes)
        _require(((sizes >= 0) & (sizes <= limits.PAYLOAD_BYTES)).all())
        _require(len(index.checks) == CHECK_BYTES * np.count_nonzero(sizes))
        # Views, since one number takes NumPy several times as long to give.
        self._offsets = np.cumsum(np.append(len(MAGIC), sizes), dtype=np.int64).data
        _require(self._offsets[-1] == end - length)
        checks = np.zeros((sizes.size, CHECK_BYTES), np.uint8)
        checks[sizes > 0] = np.frombuffer(index.checks, np.uint8).reshape(-1, CHECK_BYTES)
        self._checks, self._window = checks.tobytes(), _Window()
        self._shifts = None if index.shifts is None else _unpack_numbers(index.shifts)
        _require(self._shifts is None or self._shifts.size == sizes.size)

        self.base, self.target, self.segments = index.base, index.target, sizes.size
        self._layout, self._manifest, self._read_at = index.layout, index.manifest, read_at

    @property
    def renumbers(self) -> bool:
        return self._shifts is not None

    def base_manifest(self) -> Manifest | None:
        if self._manifest is None:
            return None
        manifest = decode_manifest(_decompress(self._manifest, limits.MANIFEST_BYTES))
        _require(manifest.state == self.base)
        return manifest

    def layout_after(self, base_layout: bytes) -> bytes:
        if self._layout is None:
            return base_layout
        if limits.SMALL_LAYOUT_BYTES < _content_size(self._layout) <= LAYOUT_BYTES:
            _check_files(self._layout, like=base_layout)
        return _decompress(self._layout, LAYOUT_BYTES, like=base_layout)

    def check_bases(self, base_segments: int) -> None:
        """Raise if a segment has no payload and no base. A few bytes can declare millions."""
        bases = np.arange(self.segments) + (0 if self._shifts is None else self._shifts)
        is_unchanged = np.diff(self._offsets) == 0
        _require(not (is_unchanged & ((bases < 0) | (bases >= base_segments))).any())

    def base_of(self, number: int) -> int:
        _require(0 <= number < self.segments)
        return number if self._shifts is None else number + int(self._shifts[number])

    def changes(self, number: int) -> bool:
        return self._offsets[number + 1] > self._offsets[number]

    def payload(self, number: int) -> bytes:
        start, end, window = self._offsets[number], self._offsets[number + 1], self._window
        if end - start > _WINDOW_BYTES // 4:
            return self._read_at(start, end - start)
        if not window.start <= start <= end <= window.start + len(window.data):
            size = min(_WINDOW_BYTES, self._offsets[-1] - start)
            window.start, window.data = start, self._read_at(start, size)
        return window.data[start - window.start : end - window.start]

    def check(self, number: int) -> bytes:
        """The first bytes of a changed segment's hash."""
        return self._checks[number * CHECK_BYTES : (number + 1) * CHECK_BYTES]


def _malformed() -> BadDataError:
    return BadDataError("A patch is malformed.")


def _require(condition: object) -> None:
    if not condition:
        raise _malformed()


def _check_bulk(read_at: ReadAt, at: int, end: int) -> None:
    """Raise unless all of an index's long fields are bytes, without reading those."""
    reader = msgpack.Unpacker()
    try:
        reader.feed(read_at(at, min(_WINDOW_BYTES, end - at)))
        _require((fields := reader.read_map_header()) <= _FIELDS)
        at += reader.tell()
        for _ in range(2 * fields):
            _require(at < end)
            start = read_at(at, min(limits.MESSAGE_BYTES, end - at))
            if width := _BIN_WIDTHS.get(start[0]):
                at += 1 + width + int.from_bytes(start[1 : 1 + width])
            else:
                (reader := msgpack.Unpacker()).feed(start)
                reader.skip()
                at += reader.tell()
    except (ValueError, msgpack.UnpackException) as error:
        raise _malformed() from error
    _require(at == end)


def _check_files(frame: bytes, like: bytes) -> None:
    """Raise unless a compressed layout is a list of files, holding only one at a time."""
    try:
        for _ in files_in(zstandard.ZstdDecompressor(_dictionary(like)).stream_reader(frame).read):
            pass
    except zstandard.ZstdError as error:
        raise _malformed() from error


def _pack_numbers(numbers: ArrayLike) -> bytes:
    planes = np.asarray(numbers, "<i4").view(np.uint8).reshape(-1, 4).T
    return _compress(planes.tobytes())


def _unpack_numbers(packed: bytes) -> NDArray[np.int32]:
    planes = np.frombuffer(_decompress(packed, 4 * limits.SEGMENTS), np.uint8)
    _require(planes.size % 4 == 0)
    return planes.reshape(4, -1).T.flatten().view("<i4")


def _dictionary(content: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT)


def _compress(data: bytes, like: bytes = b"") -> bytes:
    # The window must reach back over all of `like`, where nearly every match lies.
    window_log = min(max((len(like) + len(data)).bit_length(), 10), 27)
    tuning = zstandard.ZstdCompressionParameters.from_level(
        9, source_size=len(data), dict_size=len(like), window_log=window_log
    )
    compressor = zstandard.ZstdCompressor(dict_data=_dictionary(like), compression_params=tuning)
    return compressor.compress(data)


def _content_size(frame: bytes) -> int:
    try:
        return zstandard.frame_content_size(frame)
    except zstandard.ZstdError as error:
        raise _malformed() from error


def _decompress(frame: bytes, limit: int, like: bytes = b"") -> bytes:
    _require(0 <= _content_size(frame) <= limit)
    try:
        return zstandard.ZstdDecompressor(_dictionary(like)).decompress(frame)
    except zstandard.ZstdError as error:
        raise _malformed() from error
