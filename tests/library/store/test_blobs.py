import os
import random
from operator import methodcaller

import pytest

from checkpoints import flip_byte
from pulsenet._store.blobs import Blobs

DATA = random.Random(0).randbytes(3000)


@pytest.fixture
def lost():
    return []


@pytest.fixture
def blobs(tmp_path, lost):
    return Blobs(tmp_path, lost.append)


def test_a_blob_is_found_by_its_version_and_root(blobs, lost):
    blob = blobs.put(7, DATA)
    file = blobs.open(7, blob.root)
    assert (file.path.name, file.read_at(0, blob.size)) == (f"000000000007-{blob.root.hex()}", DATA)
    assert (blobs.open(8, blob.root), blobs.open(7, bytes(32))) == (None, None)
    assert (blobs.roots(), lost) == ({7: blob.root}, [])


def test_a_version_has_one_blob(blobs):
    blobs.put(7, b"never signed")
    other, blob = blobs.put(70, DATA), blobs.put(7, DATA)
    assert blobs.roots() == {7: blob.root, 70: other.root}
    assert len(list(blobs.folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("damage", "bad_chunks"),
    [
        (lambda path: flip_byte(path, 1500), [1]),
        (lambda path: flip_byte(path, 3001), []),
        (lambda path: os.truncate(path, 2500), [2]),
        (lambda path: os.truncate(path, 4000), []),
    ],
    ids=["data", "hashes", "cut", "grown"],
)
def test_a_damaged_blob_is_withdrawn_and_needs_only_its_bad_chunks(blobs, lost, damage, bad_chunks):
    blob = blobs.put(7, DATA, 1024)
    good = blobs.open(7, blob.root)
    damage(good.path)
    assert (blobs.open(7, blob.root), blobs.roots(), lost) == (None, {}, [good.path])

    download = blobs.begin(7, blob, good.hashes)
    assert (download.bad_chunks(), blobs.roots()) == (bad_chunks, {})
    for chunk in bad_chunks:
        download.write_chunk(chunk, DATA[chunk * 1024 :][:1024])
    blobs.add(7, blob, download.path)
    assert blobs.open(7, blob.root).read_at(0, blob.size) == DATA


def chunks_served(blobs, blob):
    read = (blobs.read(7, blob.root, methodcaller("read_chunk", n)) for n in range(blob.chunks))
    return {chunk: data for chunk, data in enumerate(read) if data is not None}


def test_an_unfinished_download_serves_its_chunk_list_and_the_chunks_that_have_come(blobs, lost):
    blob = blobs.put(1, DATA, 1024)
    download = blobs.begin(7, blob, hashes := blobs.open(1, blob.root).hashes)
    download.write_chunk(1, DATA[1024:2048])
    assert blobs.read(7, blob.root, lambda file: file.hashes) == hashes
    assert (chunks_served(blobs, blob), lost) == ({1: DATA[1024:2048]}, [])
    assert download.bad_chunks() == [0, 2]


@pytest.mark.parametrize(
    "damage", [lambda path: flip_byte(path, 3001), lambda path: os.truncate(path, 10), os.unlink]
)
def test_an_unfinished_download_with_no_sound_chunk_list_is_passed_over(blobs, damage):
    blob = blobs.put(7, DATA, 1024)
    whole = blobs.open(7, blob.root)
    damage(blobs.begin(7, blob, whole.hashes).path)
    assert blobs.read(7, blob.root, lambda file: file.hashes) == whole.hashes


def test_a_download_that_ends_while_it_is_read_is_still_served(blobs):
    blob = blobs.put(7, DATA, 1024)
    path = blobs.open(7, blob.root).path
    unfinished = path.rename(path.with_suffix(".part"))

    def finish_and_read(file):
        if unfinished.exists():
            blobs.add(7, blob, unfinished)
        return file.read_chunk(0)

    assert blobs.read(7, blob.root, finish_and_read) == DATA[:1024]


def test_a_damaged_chunk_is_never_served_and_the_others_still_are(blobs, lost):
    blob = blobs.put(7, DATA, 1024)
    flip_byte(path := blobs.open(7, blob.root).path, 1500)
    assert chunks_served(blobs, blob) == {0: DATA[:1024], 2: DATA[2048:]}
    assert (blobs.roots(), lost) == ({}, [path])


def test_a_sound_blob_under_another_name_is_not_believed(blobs):
    first, second = blobs.put(1, DATA), blobs.put(2, b"other")
    blobs.open(2, second.root).path.replace(blobs.open(1, first.root).path)
    assert blobs.open(1, first.root) is None


def test_collection_takes_unfinished_downloads_too_and_spares_strangers(blobs):
    blob = blobs.put(1, DATA)
    blobs.begin(2, blob, blobs.open(1, blob.root).hashes)
    blobs.put(3, DATA)
    (blobs.folder / "notes").touch()
    blobs.keep(lambda version: version == 3)
    assert sorted(path.name[:12] for path in blobs.folder.iterdir()) == ["000000000003", "notes"]


def test_a_restart_removes_what_a_crash_left(blobs, lost):
    with blobs.temporary() as path:
        path.touch()
        Blobs(blobs.folder, lost.append)
        assert not path.exists()


def test_a_blob_is_synced_before_it_is_named_and_its_name_afterwards(blobs, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, blobs.roots())))
    blob = blobs.put(1, DATA)
    file, folder = blobs.open(1, blob.root).path.stat(), blobs.folder.stat()
    assert synced == [(file.st_ino, {}), (folder.st_ino, {1: blob.root})]
