"""Peers follow, catch up and join, by the cheapest way."""

import random

import pytest
import trio

from checkpoints import files_of, write_safetensors
from pulsenet import PulsenetError
from pulsenet._format import control
from system.node.cluster import ask


async def test_a_current_peer_receives_little_more_than_each_patch(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(anchor_every=3), await cluster.peer()
    await cluster.publish(trainer)
    await cluster.expect(peer)
    for _ in range(7):
        before = peer.mesh.transport.bytes_received
        record = await cluster.publish(trainer)
        await cluster.expect(peer)
        assert 0 <= peer.mesh.transport.bytes_received - before - record.patch.size < 2000
    assert (peer.status().state, peer.status().repairs) == ("current", 0)


async def test_a_join_takes_the_anchor_and_the_patches_since(cluster, autojump_clock):
    trainer = await cluster.trainer()
    record = await cluster.publish(trainer, steps=4)
    peer = await cluster.peer()
    await cluster.expect(peer)
    assert (
        peer.mesh.transport.bytes_received
        < 0.7 * record.dense_bytes + 3 * record.patch_bytes + 5000
    )
    assert peer.replica.holdings.anchors == (1,)


@pytest.mark.parametrize(("missed", "share_of_dense"), [(2, (0, 0.1)), (12, (0.6, 0.8))])
async def test_a_returning_peer_takes_patches_unless_they_are_gone(
    cluster, autojump_clock, missed, share_of_dense
):
    trainer, peer = await cluster.trainer(anchor_every=4), await cluster.peer()
    await cluster.publish(trainer, steps=10)
    await cluster.expect(peer)
    await cluster.stop(peer)
    record = await cluster.publish(trainer, steps=missed)
    peer = await cluster.peer()
    await cluster.expect(peer)
    least, most = share_of_dense
    assert least < peer.mesh.transport.bytes_received / record.dense_bytes < most


async def test_a_line_of_peers_converges_with_no_gossip(cluster, autojump_clock):
    cluster.network.drop_gossip = True
    trainer = await cluster.trainer()
    for pair in ("trainer", "b"), ("trainer", "c"), ("a", "c"):
        cluster.network.cut(*pair)
    await cluster.peer("a")
    await cluster.peer("b", via=["a"])
    last = await cluster.peer("c", via=["b"])
    await cluster.publish(trainer, steps=3)
    await cluster.expect(last)
    assert [each.id for each in last.mesh.neighbours] == ["b"]


async def test_gossip_alone_tells_of_the_head(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await trio.sleep(1)
    cluster.network.tamper = lambda sender, _, protocol, message: (
        b"\x82\xa6format\x01\xa4type\xa5later" if "status" in protocol else message
    )
    await cluster.publish(trainer)
    assert (peer.status().head, peer.replica.store.chain.head.version) == (1, 1)


async def test_a_peer_joins_from_another_after_the_trainer_has_gone(cluster, autojump_clock):
    trainer, first = await cluster.trainer(), await cluster.peer("first")
    await cluster.publish(trainer, steps=3)
    await cluster.expect(first)
    await cluster.stop(trainer)
    await cluster.expect(await cluster.peer("late", via=["first"]))


async def test_a_changed_set_of_files_and_tensors_is_an_ordinary_version(
    cluster, autojump_clock, tmp_path
):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.publish(trainer, steps=2)
    kept = cluster.run.weights[0]
    tensors = {"layer.0": ("BF16", [kept.size], kept.tobytes()), "new": ("I8", [3], b"abc")}
    write_safetensors(tmp_path / "other" / "sub" / "model.safetensors", tensors)
    record = await cluster.publish(trainer, folder=tmp_path / "other")
    await cluster.expect(peer)
    assert (record.changed, record.patch_bytes < 1000) == (3, True)
    await cluster.publish(trainer)
    await cluster.expect(peer)
    await cluster.expect(await cluster.peer("late"))


async def test_a_long_run_keeps_two_anchors_and_two_copies(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(anchor_every=4), await cluster.peer()
    await cluster.publish(trainer, steps=18)
    await cluster.expect(peer)
    await trio.sleep(2)
    for node, kept in (trainer, 3), (peer, 2):  # The trainer keeps the base too.
        assert node.replica.holdings.anchors == (13, 17)
        assert node.replica.holdings.patches == ((13, 18),)
        assert len(node.replica.store.segments.hashes()) == kept * 3 + 1
        names = sorted(path.name[:3] for path in node.settings.weights_dir.iterdir())
        assert names == ["cur", "v17", "v18"]


async def test_an_older_version_is_rebuilt_while_it_is_kept(cluster, autojump_clock):
    trainer = await cluster.trainer(anchor_every=3)
    await cluster.publish(trainer, steps=8)
    located = await ask(trainer, control.Locate(5, None, patient=False))
    assert files_of(located.path) == cluster.published[5]
    with pytest.raises(PulsenetError, match=r"Version 2 is not kept.*versions 4 to 8"):
        await ask(trainer, control.Locate(2, None, patient=False))
    with pytest.raises(PulsenetError, match="has version 8, not 9"):
        await ask(trainer, control.Locate(9, None, patient=False))
    await cluster.expect(trainer, 8)


async def test_a_late_peer_learns_the_whole_history(cluster, autojump_clock):
    trainer = await cluster.trainer(anchor_every=2)
    await cluster.publish(trainer, steps=9)
    peer = await cluster.peer()
    await trio.sleep(15)
    records = (await ask(peer, control.GetLog(None, 100))).records
    assert [record.version for record in records] == list(range(9, 0, -1))


@pytest.mark.parametrize("seed", range(3))
async def test_restarts_and_partitions_never_show_a_wrong_or_older_version(
    cluster, autojump_clock, seed
):
    chance, names = random.Random(seed), ["a", "b", "c"]
    trainer = await cluster.trainer(anchor_every=5)
    peers = {name: await cluster.peer(name, via=set(names) - {name}) for name in names}
    seen = dict.fromkeys(names, 0)
    for _ in range(25):
        name, other = chance.sample([*names, "trainer"], 2)
        chance.choice([cluster.network.cut, cluster.network.heal])(name, other)
        if chance.random() < 0.3 and name == "trainer":
            await cluster.stop(trainer)
            trainer = await cluster.trainer(anchor_every=5)
        elif chance.random() < 0.3 and name != "trainer":
            await cluster.stop(peers[name])
            peers[name] = await cluster.peer(name, via=set(names) - {name})
        await cluster.publish(trainer)
        await trio.sleep(chance.random())
        for name, peer in peers.items():
            if (status := peer.status()).path:
                assert status.version >= seen[name]
                assert files_of(status.path) == cluster.published[status.version]
                seen[name] = status.version
    cluster.network.cuts.clear()
    for peer in peers.values():
        await cluster.expect(peer, seconds=30)
