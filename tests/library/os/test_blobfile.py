import random
import struct

import pytest

from library.format.samples import hash_of, mutations
from pulsenet._errors import BadDataError
from pulsenet._format.blob import Blob, chunk_size_for
from pulsenet._os.blobfile import BlobFile, seal

DATA = random.Random(0).randbytes(2100)
CHUNKS = DATA[:1024], DATA[1024:2048], DATA[2048:]
HASHES = b"".join(map(hash_of, CHUNKS))
BLOB = Blob(hash_of(HASHES), 2100, 1024)
STORED = DATA + HASHES + struct.pack("<QI", 2100, 1024)


def test_a_blob_file_is_its_data_its_hashes_and_a_footer(tmp_path):
    path = tmp_path / "blob"
    path.write_bytes(DATA)
    assert seal(path, 1024) == BLOB == BlobFile(path).blob
    assert path.read_bytes() == STORED
    assert BLOB.stored_size == len(STORED)
    assert tuple(map(BlobFile(path).read_chunk, range(BLOB.chunks))) == CHUNKS


@pytest.mark.parametrize(
    ("size", "chunk_size"),
    [
        (0, 1 << 12),
        (1 << 20, 1 << 14),
        (1 << 21, 1 << 15),
        (100 << 20, 1 << 20),
        (1 << 40, 4 << 20),
    ],
)
def test_chunks_grow_with_the_blob_up_to_a_segment(size, chunk_size):
    assert chunk_size_for(size) == chunk_size


def test_a_download_takes_chunks_in_any_order_and_keeps_them_over_a_restart(tmp_path):
    path = tmp_path / "blob"
    BlobFile.begin(path, BLOB, HASHES).write_chunk(2, CHUNKS[2])
    file = BlobFile.begin(path, BLOB, HASHES)
    assert file.bad_chunks() == [0, 1]
    file.write_chunk(1, CHUNKS[1])
    file.write_chunk(0, CHUNKS[0])
    assert path.read_bytes() == STORED


@pytest.mark.parametrize("data", [CHUNKS[1], CHUNKS[0][:-1], CHUNKS[0] + b"\0"], ids=len)
def test_a_wrong_chunk_is_never_written(tmp_path, data):
    path = tmp_path / "blob"
    path.write_bytes(STORED)
    with pytest.raises(BadDataError):
        BlobFile(path).write_chunk(0, data)
    assert path.read_bytes() == STORED


def test_a_damaged_chunk_is_named_and_never_read(tmp_path):
    path = tmp_path / "blob"
    path.write_bytes(STORED[:1500] + b"oops" + STORED[1504:])
    assert BlobFile(path).bad_chunks() == [1]
    with pytest.raises(BadDataError, match="damaged"):
        BlobFile(path).read_chunk(1)


def test_a_mutated_blob_file_is_refused_or_has_the_same_data(tmp_path):
    path = tmp_path / "blob"
    path.write_bytes(two_chunks := b"two chunks" * 103)
    seal(path, 1024)
    for number, data in enumerate(mutations(path.read_bytes(), 1000)):
        (path := tmp_path / str(number)).write_bytes(data)
        try:
            (file := BlobFile(path)).verify()
        except BadDataError:
            continue
        assert file.read_at(0, file.blob.size) == two_chunks


def test_a_blob_file_of_tiny_chunks_is_refused_unread(tmp_path):
    (path := tmp_path / "blob").write_bytes(DATA)
    seal(path, 1023)
    with pytest.raises(BadDataError):
        BlobFile(path)
