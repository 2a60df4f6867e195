import os
import random

import pytest

from checkpoints import files_of, flip_byte, write_safetensors
from library.format.samples import hash_of
from pulsenet._checkpoint.seed import Seed
from pulsenet._errors import PulsenetError
from pulsenet._os.pool import unwatched

TENSORS = {name: random.Random(name).randbytes(1000) for name in "abc"}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def saved(folder, shards=None):
    for file, names in (shards or {FIRST: "ab", SECOND: "c"}).items():
        write_safetensors(folder / file, {name: ("BF16", [500], TENSORS[name]) for name in names})
    return folder


def supplied(seed):
    """The tensors that it gives, each checked."""
    found = ""
    for name, data in TENSORS.items():
        if seed.supply(hash_of(data), memoryview(buffer := bytearray(len(data)))):
            assert buffer == data
            found += name
    return found


@pytest.mark.parametrize(
    "shards",
    [None, {"model.safetensors": "cba"}, {"x/y/1.safetensors": "b", "z.safetensors": "ca"}],
)
def test_a_seed_gives_its_tensors_however_they_are_split_into_shards(tmp_path, shards):
    assert supplied(Seed(saved(tmp_path, shards), unwatched)) == "abc"


def test_a_lone_file_is_a_seed(tmp_path):
    assert supplied(Seed(saved(tmp_path) / FIRST, unwatched)) == "ab"


def test_a_model_in_the_hub_cache_means_its_main_snapshot_and_is_read_through_links(tmp_path):
    saved(tmp_path / "blobs", {"11": "a", "22": "bc"})
    for revision, blob in ("0ld", "11"), ("4ead", "22"):
        (tmp_path / "snapshots" / revision).mkdir(parents=True)
        (tmp_path / "snapshots" / revision / "model.safetensors").symlink_to(f"../../blobs/{blob}")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("4ead\n")
    assert supplied(Seed(tmp_path, unwatched)) == "bc"
    assert supplied(Seed(tmp_path / "snapshots/0ld", unwatched)) == "a"


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: os.truncate(path, 1500),
        lambda path: path.write_text("version https"),
        lambda path: (path.unlink(), path.symlink_to("../blobs/gone")),
    ],
    ids=["missing", "truncated", "pointer", "dangling"],
)
def test_a_bad_shard_costs_only_its_own_tensors(tmp_path, damage):
    damage(saved(tmp_path) / FIRST)
    assert supplied(Seed(tmp_path, unwatched)) == "c"


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda path: flip_byte(path, 500), "bc"),
        (lambda path: os.truncate(path, 1500), "ac"),
        (os.unlink, "c"),
    ],
    ids=["edited", "truncated", "deleted"],
)
def test_what_has_changed_since_it_was_hashed_is_neither_given_nor_counted(tmp_path, change, left):
    seed = Seed(saved(tmp_path), unwatched)
    change(tmp_path / FIRST)
    assert supplied(seed) == left
    assert seed.hashes == {hash_of(TENSORS[name]) for name in left}


def test_a_seed_is_never_written_to_even_where_it_is_damaged(tmp_path, monkeypatch):
    os.truncate(saved(tmp_path) / SECOND, 500)
    before, modes, real_open = files_of(tmp_path), set(), os.open

    def watched_open(path, flags, *rest):
        modes.add(flags & os.O_ACCMODE)
        return real_open(path, flags, *rest)

    monkeypatch.setattr(os, "open", watched_open)
    assert supplied(Seed(tmp_path, unwatched)) == "ab"
    assert (files_of(tmp_path), modes) == (before, {os.O_RDONLY})


@pytest.mark.parametrize(
    ("name", "fault"),
    [("gone", "does not exist"), ("empty", "has no .safetensors"), ("junk", "No file of")],
)
def test_a_folder_with_nothing_to_give_is_refused(tmp_path, name, fault):
    for folder in "empty", "junk":
        (tmp_path / folder).mkdir()
    (tmp_path / "junk" / FIRST).touch()
    with pytest.raises(PulsenetError, match=fault):
        Seed(tmp_path / name, unwatched)
