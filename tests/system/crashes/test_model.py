"""The sweep is only as good as its model of the disk."""

import os
import random
from os import pwrite as unwatched_pwrite

import pytest

from pulsenet._os import files
from pulsenet._os.mapping import map_file
from system.crashes.disk import SECTOR, Disk
from system.crashes.watching import watching


@pytest.fixture
def disk():
    return Disk()


@pytest.fixture
def folder(tmp_path, disk):
    with watching(tmp_path / "node", disk, lambda mutation: None):
        (tmp_path / "node").mkdir()
        files.sync(tmp_path)
        yield tmp_path / "node"


def left(disk, seed=0, **odds):
    image = disk.after_power_loss(random.Random(seed), **odds)
    return {entry.path.name: entry.content for entry in image[1:]}


def test_a_name_and_its_data_each_need_a_sync(folder, disk):
    (folder / "a").write_text("one")
    assert left(disk) == {}
    files.sync(folder)
    assert left(disk) == {"a": b""}
    files.sync(folder / "a")
    assert left(disk) == {"a": b"one"}


def test_unsynced_renames_and_unlinks_survive_in_any_subset(folder, disk):
    for name in "ab":
        files.write_file(folder / name, b"")
    (folder / "a").rename(folder / "c")
    (folder / "b").unlink()
    assert {"".join(left(disk, seed, names=0.5)) for seed in range(40)} == {"ab", "a", "bc", "c"}


def test_unsynced_data_tears_between_sectors(folder, disk):
    files.write_file(folder / "a", b"-" * 2 * SECTOR)
    with (folder / "a").open("r+b") as file:
        file.write(b"x" * 2 * SECTOR)
    found = {left(disk, seed, data=0.5)["a"][::SECTOR] for seed in range(40)}
    assert found == {b"--", b"-x", b"x-", b"xx"}


def test_a_write_through_a_mapping_needs_a_sync_too(folder, disk):
    files.write_file(folder / "a", b"one")
    with map_file(folder / "a", 3).window(1, 2) as view:
        view[:] = b"ak"
    assert (left(disk), left(disk, data=1)) == ({"a": b"one"}, {"a": b"oak"})


def test_links_and_appends_are_followed(folder, disk):
    (folder / "a").write_text("one")
    os.link(folder / "a", folder / "b")
    (folder / "c").symlink_to("a")
    with (folder / "b").open("a") as file:
        file.write(" two")
    assert left(disk, names=1, data=1) == {"a": b"one two", "b": b"one two", "c": "a"}


def test_a_write_that_the_model_misses_is_an_error(tmp_path, disk):
    with (
        pytest.raises(AssertionError, match="missed a write"),
        watching(tmp_path / "node", disk, lambda mutation: None),
        files.opened(tmp_path / "node", os.O_WRONLY | os.O_CREAT) as descriptor,
    ):
        unwatched_pwrite(descriptor, b"x", 0)
