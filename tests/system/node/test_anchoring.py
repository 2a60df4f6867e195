"""An anchor is cut between steps, and is never put off for good."""

from collections import Counter

import pytest
import trio

from checkpoints import flip_byte
from pulsenet._format import control
from pulsenet._os import pool
from pulsenet._store.store import Store
from system.node.cluster import ask
from system.node.scenes import SHARD, copy_of, stored


def anchors(node):
    return sorted(node.replica.store.whole_anchors())


@pytest.fixture
async def nodes(cluster):
    """Two nodes whose steps come 4 s apart, and whose next version is flagged."""
    both = await cluster.trainer(anchor_every=4), await cluster.peer()
    await cluster.publish(both[0], steps=4, pause=4)
    return both


async def test_an_anchor_waits_for_its_version_to_spread(cluster, autojump_clock, nodes):
    assert (await cluster.publish(nodes[0], pause=1.9)).anchor
    for node in nodes:
        await cluster.expect(node)
        assert (anchors(node), node.status().reason) == ([1], None)
    await trio.sleep(0.2)
    assert [anchors(node) for node in nodes] == [[1, 5], [1, 5]]


async def test_one_step_overtakes_an_anchor_and_the_second_waits_for_it(
    cluster, autojump_clock, nodes
):
    await cluster.publish(nodes[0], pause=1)
    await cluster.publish(nodes[0], pause=0.25)
    for node in nodes:
        await cluster.expect(node, 6)
        assert anchors(node) == [1]
    await cluster.publish(nodes[0], pause=0.01)
    assert [anchors(node) for node in nodes] == [[1, 5], [1, 5]]


async def test_a_cut_gives_way_and_later_packs_only_the_rest(
    cluster, autojump_clock, nodes, monkeypatch
):
    def pack(store, read, bundle):
        packed.update(segment.number for segment in bundle.segments)
        return real(store, read, bundle)

    trainer, packed, real = nodes[0], Counter(), Store.pack
    await cluster.stop(nodes[1])
    monkeypatch.setattr(Store, "pack", pack)
    monkeypatch.setattr(pool, "_batches", lambda segments: ((s.size, [s]) for s in segments))
    monkeypatch.setattr(pool, "WORKERS", -2)  # No batch is ahead of the one that is reported.
    monkeypatch.setattr(
        trainer.reconciler, "_is_wanted_for_a_step", lambda: lambda: len(packed) == 1
    )
    await cluster.publish(trainer, pause=0.1)
    await cluster.publish(trainer, pause=0.1)
    assert (anchors(trainer), len(packed)) == ([1], 1)
    await cluster.publish(trainer)
    assert (anchors(trainer), set(packed.values())) == ([1, 5], {1})
    assert (await ask(trainer, control.Verify(False))).found == []


async def test_a_later_version_stands_in_for_a_retired_copy_that_is_damaged(
    cluster, autojump_clock, nodes
):
    await cluster.publish(nodes[0], pause=1)
    retired = copy_of(peer := nodes[1])
    await cluster.publish(nodes[0], pause=0.25)
    flip_byte(retired / SHARD)
    await trio.sleep(2)
    assert (anchors(peer), peer.status().repairs) == ([1, 6], 0)
    assert len(stored(peer, "segments")) == 7  # Three tensors in each, and the one config.


async def test_an_anchor_does_not_wait_if_nothing_else_holds_the_version(
    cluster, autojump_clock, nodes
):
    await cluster.stop(nodes[1])
    nodes[0].replica.store.anchors.keep(lambda _: False)
    await cluster.publish(nodes[0], pause=0.1)
    assert anchors(nodes[0]) == [5]
