"""Patches: the blob file, the index, replay onto a base, and payloads."""

import msgpack
import zstandard

from library.format import golden
from library.format.samples import CONFIG, WEIGHTS, hash_of, manifest_of
from pulsenet._format.blob import FOOTER
from pulsenet._format.layout import File
from pulsenet._format.manifest import decode_manifest
from pulsenet._format.patch import MAGIC, Patch, encode_index
from pulsenet._os.blobfile import BlobFile
from pulsenet._patch.replay import Replay
from system.fuzz import payloads
from system.fuzz.files import file_of
from system.fuzz.invariants import check_layout

BASE, OLD = decode_manifest(golden.MANIFEST), [b"{}", b"old bits"]
TARGET = manifest_of([File("a.txt", 2, b""), CONFIG, WEIGHTS], [b"hi", b"{}", b"new bits"])
INDEX = {"format": 1, "base": BASE.state, "target": TARGET.state}
STILL = MAGIC + encode_index(BASE, BASE, [0, 1], [0, 0], enclosed=BASE)
LIKE_BASE = zstandard.ZstdCompressionDict(BASE.layout.encoded, zstandard.DICT_TYPE_RAWCONTENT)


def raw(data):
    _replay([_read(data)])


def chained(first, second):
    _replay([_read(first), _read(second)])


def indexed(body, index):
    raw(MAGIC + body + index + len(index).to_bytes(4, "little"))


def built(body, sizes, checks, shifts, layout, manifest):
    """Takes what the zstd frames hold."""
    plain = {"sizes": sizes, "shifts": shifts, "manifest": manifest}
    fields = {key: zstandard.compress(content) for key, content in plain.items()}
    fields["layout"] = zstandard.ZstdCompressor(dict_data=LIKE_BASE).compress(layout)
    indexed(body, msgpack.packb(INDEX | fields | {"checks": checks}))


def blob_file(data):
    with file_of(data) as path:
        file = BlobFile(path)
        assert file.blob.stored_size == len(data)
        assert b"".join(map(file.read_chunk, range(file.blob.chunks))) == data[: file.blob.size]
        file.verify()
        _replay([Patch(file.read_at, file.blob.size)])


def sealed(data, chunk_size):
    chunks = (data[at : at + chunk_size] for at in range(0, len(data), chunk_size or len(data) + 1))
    blob_file(data + b"".join(map(hash_of, chunks)) + FOOTER.pack(len(data), chunk_size))


def _read(data):
    def read_at(offset, size):
        assert 0 <= offset <= offset + size <= len(data)
        return data[offset : offset + size]

    return Patch(read_at, len(data))


def _replay(patches):
    def read_old(segment, buffer):
        buffer[:] = OLD[segment.number]

    if enclosed := patches[0].base_manifest():
        assert enclosed.state == patches[0].base
    replay = Replay(BASE, read_old, patches)
    check_layout(replay.layout)
    for segment in replay.layout.segments:
        origin, buffer = replay.origin(segment), memoryview(bytearray(segment.size))
        made = replay.make(segment, buffer)
        assert made.hash == hash_of(buffer)
        assert made.patched or buffer == OLD[origin.number]


_BODY = b"\0hi\0new bits"
_CHECKS = hash_of(b"hi")[:4] + hash_of(b"new bits")[:4]
SEEDS = [
    (raw, golden.PATCH),
    (raw, STILL),
    (chained, STILL, golden.PATCH),
    (indexed, _BODY, golden.PATCH[len(MAGIC + _BODY) : -4]),
    (
        built,
        _BODY,
        b"\3\0\x09" + bytes(9),
        _CHECKS,
        b"\xff" * 12,
        TARGET.layout.encoded,
        golden.MANIFEST,
    ),
    (blob_file, golden.PATCH + hash_of(golden.PATCH) + FOOTER.pack(len(golden.PATCH), 4096)),
    (sealed, golden.PATCH, 1024),
    *payloads.SEEDS,
]
