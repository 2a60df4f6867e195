"""Damage on disk is found, never handed out or passed on, and repaired."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import trio

from checkpoints import files_of, flip_byte
from pulsenet import PulsenetError, _codec
from pulsenet._format import control
from pulsenet._os import lease
from pulsenet._os.mapping import Mapping
from pulsenet._store import home
from pulsenet._store.replica import Replica
from system.node.cluster import ask, wait
from system.node.scenes import SHARD, copy_of, following, stored

DAMAGE = {
    "flipped": lambda copy: flip_byte(copy / SHARD),
    "header flipped": lambda copy: flip_byte(copy / SHARD, 12),
    "truncated": lambda copy: os.truncate(copy / SHARD, 1000),
    "file deleted": lambda copy: (copy / "config.json").unlink(),
    "file added": lambda copy: (copy / "adapter.safetensors").write_text("?"),
    "deleted": shutil.rmtree,
    "weights folder deleted": lambda copy: shutil.rmtree(copy.parent),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_copy_is_rebuilt_with_no_neighbour(cluster, autojump_clock, damage):
    trainer, peer = await following(cluster)
    await cluster.stop(trainer)
    damaged = copy_of(peer)
    damage(damaged)
    await trio.sleep(2)
    await cluster.expect(peer)
    assert (peer.status().repairs, copy_of(peer) != damaged) == (1, True)


async def test_damage_done_while_stopped_is_found_at_the_start(cluster, autojump_clock):
    _, peer = await following(cluster)
    await cluster.stop(peer)
    flip_byte(copy_of(peer) / SHARD)
    peer = await cluster.peer()
    await cluster.expect(peer)
    assert peer.status().repairs == 1


@pytest.mark.parametrize("victim", [0, 1], ids=["trainer", "peer"])
async def test_silent_damage_is_found_at_the_next_version(
    cluster, autojump_clock, unnoticed, victim
):
    nodes = await following(cluster)
    flip_byte(copy_of(nodes[victim]) / SHARD)
    record = await cluster.publish(nodes[0])
    for node in nodes:
        await cluster.expect(node)
    assert record.patch_bytes < record.dense_bytes / 20
    assert [node.status().repairs for node in nodes] == [1 - victim, victim]


async def test_verify_finds_silent_damage_and_repairs_it(cluster, autojump_clock, unnoticed):
    _, peer = await following(cluster)
    assert await ask(peer, control.Verify(False)) == control.Verified([], [])
    flip_byte(copy_of(peer) / SHARD)
    assert await ask(peer, control.Verify(True)) == control.Verified([f"{SHARD} of version 3"], [])
    await cluster.expect(peer)


@pytest.mark.parametrize("kind", ["records", "patches", "manifests", "anchors", "segments"])
@pytest.mark.parametrize("damage", [flip_byte, Path.unlink])
async def test_verify_leaves_a_damaged_store_able_to_rebuild_alone(
    cluster, autojump_clock, kind, damage
):
    trainer, peer = await following(cluster)
    await cluster.stop(trainer)
    damage(stored(peer, kind)[-1])
    checked = await ask(peer, control.Verify(True))
    assert (len(checked.found), checked.remaining) == (1, [])
    await cluster.stop(peer)
    shutil.rmtree(peer.settings.weights_dir)
    await cluster.expect(await cluster.peer())


@pytest.mark.parametrize("kind", ["patches", "segments"])
async def test_a_damaged_store_is_not_passed_on_and_a_join_still_ends(
    cluster, autojump_clock, kind
):
    trainer = await cluster.trainer()
    await cluster.publish(trainer, steps=3)
    flip_byte(max(stored(trainer, kind), key=lambda path: path.stat().st_size))
    peer = await cluster.peer()
    await cluster.expect(peer)
    assert [other.reason for other in peer.status().peers] == [None]


async def test_only_the_bad_segments_are_fetched_when_the_anchor_is_gone_too(
    cluster, autojump_clock
):
    _, peer = await following(cluster)
    for segment in stored(peer, "segments"):
        segment.unlink()
    before = peer.mesh.transport.bytes_received
    (copy_of(peer) / "model-00002-of-00002.safetensors").unlink()
    await trio.sleep(3)
    await cluster.expect(peer)
    assert 50_000 < peer.mesh.transport.bytes_received - before < 75_000  # Of 140,000 for all.


async def test_damage_that_cannot_be_repaired_is_withdrawn_and_explained(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    await cluster.stop(trainer)
    for path in [*stored(peer, "segments"), copy_of(peer) / SHARD]:
        flip_byte(path)
    await trio.sleep(15)
    status = peer.status()
    assert (status.state, status.path) == ("stuck", None)
    assert "Version 3 is damaged here. No other node is in touch" in status.reason
    assert not (peer.settings.weights_dir / "current").is_symlink()
    remaining = (await ask(peer, control.Verify(True))).remaining
    assert remaining == ["the anchor of version 1", f"{SHARD} of version 3"]
    await cluster.trainer()
    await cluster.expect(peer, seconds=10)


async def test_a_trainer_that_has_lost_its_base_publishes_the_next_version_whole(
    cluster, autojump_clock
):
    trainer = await cluster.trainer()
    await cluster.publish(trainer, steps=2)
    for path in [*stored(trainer, "segments"), copy_of(trainer) / SHARD]:
        flip_byte(path)
    record = await cluster.publish(trainer)
    assert (record.version, record.patch, record.anchor) == (3, None, True)
    await cluster.expect(await cluster.peer())


async def test_a_number_whose_record_is_damaged_is_not_signed_again(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    await cluster.stop(peer)
    await cluster.stop(trainer)
    flip_byte(stored(trainer, "records")[-1])
    trainer = await cluster.trainer()
    with pytest.raises(PulsenetError, match="record of version 3 is damaged"):
        await cluster.publish(trainer)
    peer = await cluster.peer()
    await wait(trainer, 3)
    assert (await cluster.publish(trainer)).version == 4
    await cluster.expect(peer)


async def test_a_held_version_stays_whole_and_is_collected_afterwards(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    held = copy_of(peer)
    descriptor = lease.hold(held)
    await cluster.publish(trainer, steps=4)
    await cluster.expect(peer)
    assert files_of(held) == cluster.published[3]
    os.close(descriptor)
    await cluster.publish(trainer)
    assert not held.exists()


async def test_a_full_disk_keeps_the_last_version_and_says_so(cluster, autojump_clock, monkeypatch):
    trainer, peer = await following(cluster)
    pwrite = os.pwrite

    def full_for_the_peer(descriptor, *arguments):
        if "/peer/weights" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(os, "pwrite", full_for_the_peer)
        patched.setattr(Mapping, "is_cached", lambda *_: False)  # Or the copy would need no room.
        await cluster.publish(trainer)
        await trio.sleep(5)
        await cluster.expect(peer, 3)
        assert peer.status().state == "stuck"
        assert f"No space left on device: {peer.settings.weights_dir}" in peer.status().reason
        assert "No space left" in trainer.status().peers[0].reason
    await cluster.expect(peer, seconds=40)
    assert peer.status().reason is None


async def test_a_copy_touched_a_moment_ago_is_not_handed_out(cluster, autojump_clock):
    _, peer = await following(cluster)
    flip_byte(copy_of(peer) / SHARD)
    located = await ask(peer, control.Locate(None, None, patient=False))
    assert files_of(located.path) == cluster.published[3]


async def test_a_copy_that_a_client_found_damaged_is_replaced(cluster, autojump_clock, unnoticed):
    _, peer = await following(cluster)
    flip_byte(copy_of(peer) / SHARD)
    located = await ask(peer, control.Locate(None, None, False, damaged=peer.status().path))
    assert files_of(located.path) == cluster.published[3]


async def test_a_lost_position_does_not_send_a_node_backwards(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    await cluster.stop(trainer)
    await cluster.stop(peer)
    flip_byte(stored(peer, "patches")[-1])
    (peer.settings.data_dir / "position").write_bytes(b"?")
    peer = await cluster.peer()
    await trio.sleep(5)
    await cluster.expect(peer, 3)


async def test_nor_does_it_when_the_record_is_damaged_and_the_link_has_gone(
    cluster, autojump_clock
):
    trainer, peer = await following(cluster)
    await cluster.stop(trainer)
    await cluster.stop(peer)
    flip_byte(stored(peer, "records")[-1])
    for name in "position", "weights/current":
        (peer.settings.data_dir / name).unlink()
    peer = await cluster.peer()
    await trio.sleep(5)
    assert peer.status().version is None
    await cluster.trainer()
    await cluster.expect(peer, 3, seconds=20)


def lose_the_last_record_and_the_position(node):
    stored(node, "records")[-1].unlink()
    flip_byte(node.settings.data_dir / "position")


async def test_nor_when_the_record_has_gone_too(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    for node in trainer, peer:
        await cluster.stop(node)
    lose_the_last_record_and_the_position(peer)
    peer = await cluster.peer()
    await trio.sleep(5)
    assert peer.status().version is None
    await cluster.trainer()
    await cluster.expect(peer, 3, seconds=20)


@pytest.mark.parametrize("steps", [1, 3])
async def test_a_trainer_that_lost_its_last_record_and_its_position_needs_no_recovery(
    cluster, autojump_clock, steps
):
    trainer, peer = await following(cluster, steps=steps)
    for node in trainer, peer:
        await cluster.stop(node)
    lose_the_last_record_and_the_position(trainer)
    with pytest.raises(PulsenetError, match=f"record of version {steps} is damaged"):
        await cluster.publish(trainer := await cluster.trainer())
    await cluster.stop(trainer)
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.expect(trainer, seconds=20)
    assert (await cluster.publish(trainer)).version == steps + 1
    await cluster.expect(peer)


async def test_the_weights_folder_of_another_channel_gives_no_position(cluster, autojump_clock):
    trainer, _ = await following(cluster)
    await cluster.stop(trainer)
    shutil.copytree(trainer.settings.weights_dir, cluster.folder / "new/weights", symlinks=True)
    await cluster.stop(await cluster.trainer("new"))
    assert (await cluster.publish(await cluster.trainer("new"))).version == 1


async def test_a_damaged_patch_is_fetched_again_rather_than_the_weights(cluster, autojump_clock):
    _, peer = await following(cluster)
    before = peer.mesh.transport.bytes_received
    flip_byte(stored(peer, "patches")[-1])
    shutil.rmtree(copy_of(peer))
    await trio.sleep(3)
    await cluster.expect(peer)
    assert 500 < peer.mesh.transport.bytes_received - before < 5000


async def test_a_trainer_with_room_for_two_anchors_goes_on(cluster, autojump_clock, monkeypatch):
    trainer = await cluster.trainer(anchor_every=2)
    put = trainer.replica.store.segments.put

    def put_within_quota(*arguments):
        if len(stored(trainer, "segments")) >= 8:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        put(*arguments)

    monkeypatch.setattr(trainer.replica.store.segments, "put", put_within_quota)
    await cluster.publish(trainer, steps=7)
    await trio.sleep(5)
    assert (trainer.status().state, trainer.replica.holdings.anchors[-1]) == ("current", 7)


async def test_joins_that_never_finish_do_not_fill_the_disk(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(anchor_every=1), await cluster.peer()
    cluster.network.tamper = lambda *route: b"" if len(route[-1]) > 70_000 else route[-1]
    cluster.run.share = 0.3
    record = await cluster.publish(trainer, steps=40)
    assert peer.status().version is None
    assert len(stored(peer, "segments")) <= 2 * 2 + 1
    assert sum(path.stat().st_size for path in stored(peer, "patches")) < 1.2 * record.dense_bytes


async def test_a_copy_that_cannot_be_read_is_replaced(cluster, autojump_clock, monkeypatch):
    trainer, peer = await following(cluster)
    failing, preadv = peer.status().path, os.preadv

    def fail_in_that_copy(descriptor, *arguments):
        if failing in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", fail_in_that_copy)
    await cluster.publish(trainer)
    await cluster.expect(peer)


async def test_a_deleted_store_and_link_come_back_with_no_restart(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    shutil.rmtree(peer.settings.data_dir / "store")
    (peer.settings.weights_dir / "current").unlink()
    await trio.sleep(2)
    await cluster.expect(peer)
    await cluster.publish(trainer)
    await cluster.expect(peer)
    await cluster.stop(trainer)
    shutil.rmtree(copy_of(peer))
    await trio.sleep(2)
    await cluster.expect(peer)


async def test_verify_repairs_a_store_that_was_deleted_a_moment_ago(cluster, autojump_clock):
    _, peer = await following(cluster)
    shutil.rmtree(peer.settings.data_dir / "store")
    checked = await ask(peer, control.Verify(True))
    assert ("the anchor of version 1" in checked.found, checked.remaining) == (True, [])


@pytest.mark.parametrize("has_rebooted", [True, False])
async def test_after_a_reboot_the_link_is_gone_until_the_copy_is_hashed(
    cluster, autojump_clock, monkeypatch, has_rebooted
):
    _, peer = await following(cluster)
    await cluster.stop(peer)
    if has_rebooted:
        monkeypatch.setattr(home, "boot_id", lambda: "another")
    Replica(peer.settings.data_dir, peer.settings.weights_dir, peer.replica.store.chain.channel)
    assert (peer.settings.weights_dir / "current").is_symlink() != has_rebooted
    await cluster.expect(await cluster.peer())


async def test_a_damaged_old_record_is_dropped_and_fetched_again(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(anchor_every=2), await cluster.peer()
    await cluster.publish(trainer, steps=7)
    await cluster.expect(peer)
    await cluster.stop(peer)
    flip_byte(stored(peer, "records")[0])
    await cluster.expect(peer := await cluster.peer())
    assert await ask(peer, control.Verify(True)) == control.Verified(
        ["the record of version 1"], []
    )
    await trio.sleep(15)
    assert len((await ask(peer, control.GetLog(None, 100))).records) == 7


async def test_a_patch_that_does_not_decode_to_the_checkpoint_is_never_signed(
    cluster, autojump_clock, monkeypatch
):
    trainer, peer = await following(cluster)
    head = trainer.status().head
    with monkeypatch.context() as broken:
        broken.setattr(_codec, "encode", lambda old, new, dtype: (b"\x01", 1))
        with pytest.raises(PulsenetError, match="does not give the bytes"):
            await cluster.publish(trainer)
    assert (await cluster.publish(trainer)).version == head + 1
    await cluster.expect(peer)
