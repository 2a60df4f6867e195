"""Damage that leaves no trace is found and repaired with no command and no new version."""

import errno
import os
from functools import partial
from pathlib import Path

import pytest
import trio

from checkpoints import flip_byte, write_safetensors
from pulsenet._format import control
from pulsenet_daemon.sync.repair import SCRUB_PAUSE_SECONDS
from system.node.cluster import ask
from system.node.scenes import SHARD, copy_of, following, stored

KINDS = "records", "patches", "manifests", "anchors", "segments"
VICTIMS = pytest.mark.parametrize("victim", [0, 1], ids=["trainer", "peer"])


async def scrubbed():
    await trio.sleep(SCRUB_PAUSE_SECONDS + 15)


def store_of(node):
    return {path: path.read_bytes() for kind in KINDS for path in stored(node, kind)}


@VICTIMS
@pytest.mark.parametrize("offset", [12, None], ids=["header", "weights"])
async def test_silent_damage_to_an_idle_copy_is_repaired_with_no_download(
    cluster, autojump_clock, unnoticed, victim, offset
):
    nodes = await following(cluster)
    await cluster.stop(nodes[1 - victim])
    flip_byte(copy_of(nodes[victim]) / SHARD, offset)
    await scrubbed()
    await cluster.expect(nodes[victim])


@VICTIMS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", [flip_byte, Path.unlink])
async def test_a_damaged_file_of_the_store_comes_back_as_it_was(
    cluster, autojump_clock, victim, kind, damage
):
    node = (await following(cluster))[victim]
    before = store_of(node)
    damage(sorted(stored(node, kind), key=lambda path: path.stat().st_size)[-2:][0])
    await scrubbed()
    assert store_of(node) == before
    assert node.status().repairs > 0


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("patches", "the patch of version 3"),
        ("manifests", "the manifest of version 3"),
        ("anchors", "the anchor of version 1"),
        ("segments", "the anchor of version 1"),
    ],
)
@pytest.mark.parametrize("damage", [flip_byte, Path.unlink])
async def test_verify_names_a_damaged_file_of_the_store(
    cluster, autojump_clock, kind, name, damage
):
    _, peer = await following(cluster)
    damage(stored(peer, kind)[-1])
    assert (await ask(peer, control.Verify(False))).found == [name]


async def test_damage_in_a_segment_that_no_patch_touches_is_caught_at_the_next_version(
    cluster, autojump_clock, unnoticed
):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    for version in range(1, 6):
        folder = cluster.run.step()
        write_safetensors(folder / "frozen.safetensors", {"frozen": ("U8", [999], bytes(999))})
        await cluster.publish(trainer, folder=folder)
        await cluster.expect(peer)
        if version == 2:  # It is the base of the next version, and the draft of the one after.
            flip_byte(copy_of(peer) / "frozen.safetensors")


@pytest.mark.parametrize("kind", ["records", "patches", "segments"])
async def test_a_bad_sector_in_the_store_is_damage_like_any_other(
    cluster, autojump_clock, monkeypatch, kind
):
    trainer, peer = await following(cluster)
    await cluster.stop(trainer)
    with stored(peer, kind)[-1].open() as pinned:  # So that its inode is not used again.
        inode = os.fstat(pinned.fileno()).st_ino

        def fail_in_that_file(read, descriptor, *arguments):
            if os.fstat(descriptor).st_ino == inode:
                raise OSError(errno.EIO, "Input/output error")
            return read(descriptor, *arguments)

        for call in "pread", "preadv":
            monkeypatch.setattr(os, call, partial(fail_in_that_file, getattr(os, call)))
        await scrubbed()
        assert (peer.status().state, peer.status().repairs > 0) == ("current", True)
        assert await ask(peer, control.Verify(False)) == control.Verified([], [])


async def test_a_damaged_position_is_written_again(cluster, autojump_clock):
    _, peer = await following(cluster)
    position = peer.settings.data_dir / "position"
    before = position.read_bytes()
    position.write_bytes(b"?")
    await scrubbed()
    assert position.read_bytes() == before


async def test_the_scrub_of_a_sound_node_changes_nothing_while_versions_come(
    cluster, autojump_clock
):
    nodes = await following(cluster, anchor_every=2)
    await cluster.publish(nodes[0], steps=12, pause=4)
    assert [node.status().repairs for node in nodes] == [0, 0]
