"""A node keeps deltas only for a taker, within bounds, and never makes one from damaged bytes."""

import errno
import stat
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import xxhash

from checkpoints import Run, flip_byte, write_safetensors
from pulsenet import _codec
from pulsenet._format import control, fingerprint
from pulsenet._format.delta import decode_deltas
from pulsenet._os import files
from pulsenet._store import deltas
from system.node.cluster import ask
from system.node.scenes import SHARD, copy_of, following

KINDS = fingerprint.HOST, "of a later release"


class Taker:
    """It keeps a run's weights on a node's version by deltas alone."""

    def __init__(self, cluster, node, name="taker"):
        self.run, self.node, self.name, self.state = cluster.run, node, name, None

    def request(self):
        return control.Locate(None, None, False, taker=control.Taker(self.name, self.state, KINDS))

    async def take(self):
        """Returns how many files brought it to the run's weights, or None if none did."""
        with ExitStack() as held:
            located = await self.node.handlers.respond(self.request(), {}, held)
            for index in located.deltas:
                for name, start, indices, old, new in listed(index):
                    weights = self.weights[int(name[-1])][start:]
                    assert (weights[indices] == old).all() and (old != new).all()
                    weights[indices] = new
        if located.deltas:
            assert all(map(np.array_equal, self.weights, self.run.weights))
            table = np.frombuffer(located.fingerprints[fingerprint.HOST], np.uint64).tolist()
            assert xxhash.xxh3_64_intdigest(self.weights[0]) in table
        self.state, self.weights = located.record.state, [each.copy() for each in self.run.weights]
        return len(located.deltas) or None


def listed(index):
    return decode_deltas(memoryview(Path(index.path).read_bytes()))


def kept(node):
    return sorted(node.settings.weights_dir.glob("*.delta"))


async def step(cluster, trainer, node, steps=1, **options):
    await cluster.publish(trainer, steps, **options)
    await cluster.expect(node)


@pytest.fixture
async def scene(cluster, autojump_clock):
    trainer, peer = await following(cluster, steps=1)
    taker = Taker(cluster, peer)
    assert await taker.take() is None
    return trainer, peer, taker


@pytest.mark.parametrize("where", [0, 1], ids=["trainer", "peer"])
async def test_deltas_lead_each_taker_on_from_its_own_version(
    cluster, autojump_clock, scene, where
):
    trainer, node = scene[0], scene[where]
    quick, slow = Taker(cluster, node), Taker(cluster, node, "slow")
    await quick.take(), await slow.take()
    for _ in range(3):
        await step(cluster, trainer, node)
        assert await quick.take() == 1
    assert await slow.take() == 3
    await step(cluster, trainer, node)
    (file,) = kept(node)
    assert not file.stat().st_mode & (stat.S_IRWXO | stat.S_IWGRP)


async def test_patches_that_are_applied_in_one_pass_yield_their_net_change(
    cluster, autojump_clock, scene
):
    trainer, peer, taker = scene
    cluster.run.share = 0.3  # So that weights change twice, and change back.
    async with peer.reconciler._turn():
        await cluster.publish(trainer, 3)
    await cluster.expect(peer)
    assert await taker.take() == 1


async def test_a_node_pays_only_while_it_has_a_taker(cluster, autojump_clock, scene, monkeypatch):
    trainer, peer, _ = scene
    monkeypatch.setattr(deltas, "_VERSIONS", 2)
    await ask(trainer, control.Locate(None, None, False))
    await step(cluster, trainer, peer, 2)
    assert (len(kept(trainer)), len(kept(peer))) == (0, 2)
    monkeypatch.delattr(_codec, "trace")
    await step(cluster, trainer, peer)
    assert not kept(peer)


async def test_they_are_bounded_and_a_dense_step_has_none(
    cluster, autojump_clock, scene, monkeypatch
):
    trainer, peer, taker = scene
    monkeypatch.setattr(deltas, "most_bytes", lambda _: 20_000)  # Room for two.
    await step(cluster, trainer, peer, 3)
    assert len(kept(peer)) == 2 and await taker.take() is None
    for share, count in (0.03, None), (0.01, 1), (1, None), (0.01, 1):
        cluster.run.share = share
        await step(cluster, trainer, peer)
        assert await taker.take() == count and len(kept(peer)) == bool(count)


@pytest.mark.parametrize(("models", "count"), [(2.12, None), (2.6, 1)])
async def test_they_stay_within_the_disk_limit(cluster, autojump_clock, models, count):
    cluster.run = Run(cluster.folder / "run", [125_000] * 4, share=0.03)
    limit = round(models * 1e6)
    trainer, peer = await cluster.trainer(), await cluster.peer(max_disk=limit)
    await step(cluster, trainer, peer)
    takers = [Taker(cluster, peer, name) for name in ("quick", "absent")]
    await takers[0].take(), await takers[1].take()
    counts = []
    for _ in range(8):
        await step(cluster, trainer, peer)
        counts.append(await takers[0].take())
        used = files.disk_use(peer.settings.weights_dir) + peer.replica.store.size()
        assert (
            used <= limit + peer.replica.store.block_bytes
        )  # A patch's last block is not foreseen.
    assert counts[:2] == [count] * 2


async def test_they_give_way_to_a_version(cluster, autojump_clock):
    cluster.run = Run(cluster.folder / "run", [125_000] * 4, share=0.03)
    trainer, peer = await cluster.trainer(), await cluster.peer(max_disk=2_500_000)
    await step(cluster, trainer, peer)
    await Taker(cluster, peer).take()
    await step(cluster, trainer, peer, 3)
    assert len(kept(peer)) == 3
    cluster.run.weights[0][:] = cluster.run.weights[0][::-1]
    await step(cluster, trainer, peer)
    assert 5 in peer.replica.store.patches.roots() and not kept(peer)


async def test_a_disk_that_refuses_them_does_not_hold_the_version_up(
    cluster, autojump_clock, scene, monkeypatch
):
    def create(path, create=files.create):
        if path.suffix == ".delta":
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return create(path)

    trainer, peer, taker = scene
    monkeypatch.setattr(files, "create", create)
    await step(cluster, trainer, peer)
    assert await taker.take() is None


async def test_none_outlasts_a_restart(cluster, autojump_clock, scene):
    trainer, peer, _ = scene
    await step(cluster, trainer, peer)
    await cluster.stop(peer)
    assert kept(peer)
    assert not kept(await cluster.peer())


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_none_is_made_from_a_damaged_copy(
    cluster, autojump_clock, unnoticed, scene, is_replaced
):
    """A segment that is replaced comes out right, and so only the delta could show the damage."""
    trainer, peer, taker = scene
    flip_byte(copy_of(peer) / SHARD)
    if is_replaced:
        cluster.run.weights[0][:] = 0
    await step(cluster, trainer, peer)
    assert await taker.take() is None


async def test_other_files_may_change_but_not_the_tensors(cluster, autojump_clock, scene):
    trainer, peer, taker = scene
    for name, count in ("chat_template.jinja", 1), ("more.safetensors", None):
        write_safetensors((folder := cluster.run.step()) / name, {"more": ("U8", [1], b"1")})
        await step(cluster, trainer, peer, folder=folder)
        assert await taker.take() == count
