"""A second reader, made of what `docs/internals/format.md` says and the codec's `decode`."""

import base64
import json
import struct

import msgpack
import pytest
import zstandard
from blake3 import blake3
from nacl.signing import SigningKey, VerifyKey
from xxhash import xxh3_64_intdigest

from checkpoints import Run, files_of, write_safetensors
from library.format import golden
from library.format.samples import CHANNEL, SECRET, revocation
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._codec import decode
from pulsenet._os.pool import unwatched
from pulsenet._store.invitations import Revocations, note_invited
from pulsenet._store.publication import Offer, publish
from pulsenet._store.replica import Replica
from pulsenet_daemon.trainer.merges import merge

SEGMENT = 4 << 20


def hash_of(data):
    return blake3(data).digest()


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def read_signed(key, prefix, signed):
    VerifyKey(key).verify(prefix + b"\0" + signed[64:], signed[:64])
    return msgpack.unpackb(signed[64:])


def read_blob(folder, version, blob):
    stored = (folder / f"{version:012}-{blob['root'].hex()}").read_bytes()
    data = stored[: blob["size"]]
    chunk_list = b"".join(map(hash_of, pieces(data, blob["chunk_size"])))
    assert stored == data + chunk_list + struct.pack("<QI", blob["size"], blob["chunk_size"])
    assert hash_of(chunk_list) == blob["root"]
    return data


def read_layout(layout):
    """Each file's name, the bytes ahead of its segments, and their sizes."""
    while layout:
        name_length, size, header_length = struct.unpack_from("<HQI", layout)
        name, header = struct.unpack_from(f"{name_length}s{header_length}s", layout, 14)
        layout = layout[14 + name_length + header_length :]
        start, extents = b"", [(0, size)]
        if header:
            start = struct.pack("<Q", header_length) + header
            entries = json.loads(header)
            extents = sorted(entries[n]["data_offsets"] for n in entries if n != "__metadata__")
        sizes = [
            min(SEGMENT, end - at) for begin, end in extents for at in range(begin, end, SEGMENT)
        ]
        yield name.decode(), start, sizes


def manifest_of(layout, segments):
    return (
        b"pulseman" + struct.pack("<II", 1, len(layout)) + layout + b"".join(map(hash_of, segments))
    )


def stored_segments(folder):
    """Each segment's plain size and payload, by its hash."""
    found = {}
    for path in folder.iterdir():
        data = path.read_bytes()
        if path.suffix != ".pack":
            found[bytes.fromhex(path.name)] = struct.unpack_from("<I", data)[0], data[4:]
            continue
        index = data[: 4 + 52 * struct.unpack_from("<I", data)[0]]
        assert hash_of(index).hex() == path.stem
        for key, size, offset, length, checksum in struct.iter_unpack("<32sIIIQ", index[4:]):
            found[key] = size, data[offset : offset + length]
            assert xxh3_64_intdigest(found[key][1]) == checksum
    return found


def read_anchor(folder, manifest):
    end = 16 + struct.unpack_from("<I", manifest, 12)[0]
    segments, stored = [], stored_segments(folder)
    for segment_hash in pieces(manifest[end:], 32):
        size, payload = stored[segment_hash]
        segments.append(bytearray(size))
        decode(payload, memoryview(segments[-1]))
    return manifest[16:end], segments


def numbers(frame):
    planes = zstandard.decompress(frame)
    count = len(planes) // 4
    return [int.from_bytes(planes[at::count], "little", signed=True) for at in range(count)]


def read_index(patch):
    (length,) = struct.unpack("<I", patch[-4:])
    return msgpack.unpackb(patch[-4 - length : -4])


def apply_patch(patch, layout, old):
    index = read_index(patch)
    assert (patch[:8], index["base"]) == (b"pulsepat", hash_of(manifest_of(layout, old)))
    if "layout" in index:
        dictionary = zstandard.ZstdCompressionDict(layout, zstandard.DICT_TYPE_RAWCONTENT)
        layout = zstandard.ZstdDecompressor(dictionary).decompress(index["layout"])
    sizes = [size for _, _, sizes in read_layout(layout) for size in sizes]
    shifts = numbers(index["shifts"]) if "shifts" in index else [0] * len(sizes)
    new, checks, at = [], b"", 8
    for number, length in enumerate(numbers(index["sizes"])):
        origin = number + shifts[number]
        new.append(bytearray(sizes[number] if origin == -1 else old[origin]))
        if length:
            decode(patch[at : at + length], memoryview(new[-1]))
            checks, at = checks + hash_of(new[-1])[:4], at + length
    assert (checks, hash_of(manifest_of(layout, new))) == (index["checks"], index["target"])
    return layout, new


def assemble(layout, segments):
    rest = iter(segments)
    return {
        name: start + b"".join(next(rest) for _ in sizes)
        for name, start, sizes in read_layout(layout)
    }


@pytest.fixture
def published(tmp_path):
    """An anchor, an ordinary step, a step with a new layout, and the two steps merged."""
    run = Run(tmp_path, sizes=(SEGMENT // 2 + 5, 300, 0))
    folders = [run.step() for _ in range(3)]
    write_safetensors(folders[2] / "head.safetensors", {"bias": ("F32", [], b"1234")})
    (tmp_path / "weights").mkdir()
    replica = Replica(tmp_path, tmp_path / "weights", CHANNEL)
    for folder in folders:
        with open_all(select(folder).files) as descriptors:
            publish(replica, SECRET, Offer(Source(descriptors), None, {}), None, unwatched)
    merge(replica, SECRET, 1, replica.current, unwatched)
    return folders


def test_the_format_page_is_enough_to_rebuild_every_version_from_a_store(tmp_path, published):
    store, parent = tmp_path / "store", None
    for version, folder in enumerate(published, start=1):
        signed = (store / f"records/{version // 1000:09}/{version:012}").read_bytes()
        record = read_signed(CHANNEL, b"pulsenet record", signed)
        assert (record["format"], record["version"], record["parent"]) == (1, version, parent)
        if version == 1:
            manifest = read_blob(store / "anchors", version, record["manifest"])
            layout, segments = read_anchor(store / "segments", manifest)
        else:
            patch = read_blob(store / "patches", version, record["patch"])
            layout, segments = apply_patch(patch, layout, segments)
        assert hash_of(manifest_of(layout, segments)) == record["state"]
        assert assemble(layout, segments) == files_of(folder)
        parent = hash_of(signed[64:])


def test_the_format_page_is_enough_to_apply_a_merged_patch_with_no_record(tmp_path, published):
    folder = tmp_path / "store/merged"
    merged = read_signed(CHANNEL, b"pulsenet merge", (folder / f"{1:012}.signed").read_bytes())
    patch = read_blob(folder, merged["base"], merged["patch"])
    manifest = zstandard.decompress(read_index(patch)["manifest"])
    layout, segments = apply_patch(patch, *read_anchor(tmp_path / "store/segments", manifest))
    assert (merged["base"], merged["base_state"]) == (1, hash_of(manifest))
    assert (merged["version"], merged["state"]) == (3, hash_of(manifest_of(layout, segments)))
    assert assemble(layout, segments) == files_of(published[2])


def test_the_pages_are_enough_to_find_who_is_invited_and_revoked(tmp_path):
    revocations, stored = Revocations(tmp_path, CHANNEL), []
    for name in "lab", "café":
        note_invited(tmp_path, name)
        revocations.save(revocations.add([revocation(name, 2)]))
        stored.append((tmp_path / "revocations" / hash_of(name.encode()).hex()).read_bytes())
        statement = read_signed(CHANNEL, b"pulsenet revocation", stored[-1])
        assert statement == {"format": 1, "name": name, "generation": 2}
    assert revocations.summary == hash_of(b"".join(sorted(stored)))
    assert (tmp_path / "invited").read_bytes() == "\nlab\n\ncafé\n".encode()


def test_the_pages_are_enough_to_read_a_ticket_and_prove_membership():
    letters = golden.TICKET.removeprefix("pulsenet").upper()
    checked = base64.b32decode(letters + "=" * (-len(letters) % 8))
    assert checked[-4:] == hash_of(checked[:-4])[:4]
    member = msgpack.unpackb(checked[:-4])["membership"]
    invitation = read_signed(member["channel"], b"pulsenet invitation", member["invitation"])
    key = SigningKey(member["secret"])
    assert invitation == {"format": 1, "key": bytes(key.verify_key), "name": "guest"}
    claim = b"pulsenet admission\0" + member["channel"] + b"alice bob"
    assert key.sign(claim).signature == golden.PROOF
