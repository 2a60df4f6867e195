"""Merged patches, seeds and joins that outlast their anchors keep the bytes few."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
import trio

from checkpoints import Run, files_of, flip_byte, write_safetensors
from memory_network import Bottleneck
from pulsenet._format import control, wire
from pulsenet._format.hashing import digest
from pulsenet_daemon.mesh.neighbours import Neighbour
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL
from pulsenet_daemon.sync import builder
from pulsenet_daemon.trainer import merges
from pulsenet_daemon.transfer import demand
from system.node.cluster import ask

SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture
def cluster(cluster):
    """As in RL, the same few weights flip again and again."""
    cluster.run = Run(cluster.folder / "run", (600_000, 400_000), share=0.4, restless=0.01)
    return cluster


def fetched(cluster, name):
    """Counts each reply of some size that reaches a node from now on."""
    replies = Counter()

    def note(_, to, protocol, message):
        if (to, protocol) == (name, FETCH_PROTOCOL) and b"records" not in message[:30]:
            replies[digest(message), len(message)] += bool(message)
        return message

    cluster.network.tamper = note
    return replies


def size_of(replies):
    return sum(size * count for (_, size), count in replies.items())


async def away(cluster, since, missed, **settings):
    """A trainer, and the bytes of the patches that `peer` has missed."""
    trainer, peer = await cluster.trainer(**settings), await cluster.peer()
    await cluster.publish(trainer, steps=since)
    await cluster.expect(peer)
    await cluster.stop(peer)
    records = [await cluster.publish(trainer) for _ in range(missed)]
    return trainer, sum(record.patch_bytes for record in records)


@pytest.mark.parametrize("since", [1, 4])
async def test_a_peer_far_behind_takes_one_merged_patch(cluster, autojump_clock, since):
    _, patches = await away(cluster, since, 12)
    replies = fetched(cluster, "peer")
    await cluster.expect(await cluster.peer())
    assert size_of(replies) < 0.25 * patches


async def test_a_merged_patch_comes_through_members_that_do_not_need_it(cluster, autojump_clock):
    _, patches = await away(cluster, 2, 12)
    for pair in ("trainer", "b"), ("trainer", "peer"), ("a", "peer"):
        cluster.network.cut(*pair)
    await cluster.peer("a")
    await cluster.expect(await cluster.peer("b", via=["a"]))
    replies = fetched(cluster, "peer")
    await cluster.expect(await cluster.peer(via=["b"]))
    assert size_of(replies) < 0.25 * patches


async def test_a_merge_request_that_nobody_answers_is_soon_given_up(
    cluster, autojump_clock, monkeypatch
):
    trainer, _ = await away(cluster, 2, 12)
    cluster.network.cut("trainer", "peer")
    await cluster.expect(parent := await cluster.peer("parent"))
    await cluster.publish(trainer)
    hear = parent._conversations._hear

    async def deaf_to_merge_requests(neighbour, news):
        await hear(neighbour, None if isinstance(news, wire.MergeRequests) else news)

    monkeypatch.setattr(parent._conversations, "_hear", deaf_to_merge_requests)
    await cluster.expect(await cluster.peer(via=["parent"]), seconds=4.5)


async def test_a_merge_request_goes_round_a_frozen_parent(cluster, autojump_clock, monkeypatch):
    _, patches = await away(cluster, 2, 12)
    cluster.network.cut("trainer", "peer")
    cluster.network.path = lambda *ends: (0.02 if set(ends) == {"other", "peer"} else 0.005, [])
    parent, other = await cluster.peer("parent"), await cluster.peer("other")
    for node in parent, other:
        await cluster.expect(node)
    hear, requested = parent._conversations._hear, []

    async def freeze_at_a_merge_request(neighbour, news):
        if isinstance(news, wire.MergeRequests):
            requested.append(news)
            await trio.sleep_forever()
        await hear(neighbour, news)

    monkeypatch.setattr(parent._conversations, "_hear", freeze_at_a_merge_request)
    replies = fetched(cluster, "peer")
    await cluster.expect(await cluster.peer(via=["parent", "other"]), seconds=4)
    assert requested and size_of(replies) < 0.25 * patches


@pytest.mark.parametrize("when", [0.06, 0.1, 0.13], ids=["accepted", "offered", "under way"])
async def test_a_parent_that_freezes_later_in_a_catch_up_costs_seconds(
    cluster, autojump_clock, when
):
    await away(cluster, 2, 12)
    cluster.network.cut("trainer", "peer")
    stalls = []
    cluster.network.path = lambda *ends: (
        0.02 if set(ends) == {"other", "peer"} else 0.005,
        stalls if "parent" in ends else [],
    )
    for name in "parent", "other":
        await cluster.expect(await cluster.peer(name))
    peer = await cluster.peer(via=["parent", "other"])
    await trio.sleep(when)
    assert peer.status().version == 2
    stalls.append(Bottleneck(1e9))
    stalls[0].book(1e12)
    await cluster.expect(peer, seconds=5)


async def test_a_merge_request_that_the_trainer_has_accepted_is_waited_for(
    cluster, autojump_clock, monkeypatch
):
    _, patches = await away(cluster, 2, 12)
    merge = merges._merge

    async def slowly(*arguments):
        await trio.sleep(6)
        await merge(*arguments)

    monkeypatch.setattr(merges, "_merge", slowly)
    cluster.network.cut("trainer", "peer")
    await cluster.expect(await cluster.peer("parent"))
    replies = fetched(cluster, "peer")
    await cluster.expect(await cluster.peer(via=["parent"]), seconds=10)
    assert size_of(replies) < 0.25 * patches


async def test_a_merged_patch_whose_holder_does_not_answer_is_passed_over(
    cluster, autojump_clock, monkeypatch
):
    await away(cluster, 2, 12)
    ask_neighbour, unanswered = Neighbour.ask, []

    async def ask_in_vain(neighbour, request, limit):
        if isinstance(request, wire.GetMerge):
            unanswered.append(request)
            await trio.sleep_forever()
        return await ask_neighbour(neighbour, request, limit)

    monkeypatch.setattr(Neighbour, "ask", ask_in_vain)
    await cluster.expect(await cluster.peer(), seconds=4)
    assert unanswered


async def test_with_no_trainer_a_peer_takes_the_patches_at_once(cluster, autojump_clock):
    trainer, _ = await away(cluster, 2, 12)
    await cluster.expect(await cluster.peer("other"))
    await cluster.stop(trainer)
    await cluster.expect(await cluster.peer(via=["other"]), seconds=3)


async def test_a_merge_request_that_the_trainer_cannot_meet_costs_no_wait(cluster, autojump_clock):
    await away(cluster, 6, 12, anchor_every=2)
    await cluster.expect(await cluster.peer(), seconds=3)


async def test_a_damaged_merged_patch_is_not_passed_on(cluster, autojump_clock):
    trainer = await cluster.trainer(anchor_every=3)
    await cluster.publish(trainer, steps=8)
    await trio.sleep(2)
    (merged,) = (trainer.settings.data_dir / "store" / "merged").glob("*-*")
    flip_byte(merged)
    peer = await cluster.peer(seed=cluster.folder / "run" / "step-1")
    await cluster.expect(peer, seconds=30)
    assert [each.reason for each in peer.status().peers] == [None]


async def test_a_seed_is_used_while_a_slow_neighbour_downloads_an_old_anchor(
    cluster, autojump_clock, monkeypatch
):
    """That neighbour is mocked, by the anchor which it would have the peer settle for."""
    await cluster.publish(await cluster.trainer(anchor_every=3), steps=8)
    await trio.sleep(2)
    monkeypatch.setattr(builder, "aim", lambda _, lowest, *rest: 4 if lowest <= 4 else None)
    await cluster.expect(peer := await cluster.peer(seed=cluster.folder / "run" / "step-1"))
    assert peer.mesh.transport.bytes_received < 200_000  # A tenth of the model.


def resharded(cluster, seed):
    shutil.rmtree(seed)
    first = Run(cluster.folder / "again", (600_000, 400_000), share=0.4, restless=0.01)
    first.step()
    tensors = {f"x.{n}": ("BF16", [w.size], w.tobytes()) for n, w in enumerate(first.weights)}
    write_safetensors(seed / "model.safetensors", tensors)


SEEDS = {
    "the base": (lambda cluster, seed: None, 0.03),
    "saved another way": (resharded, 0.03),
    "a shard damaged": (lambda _, seed: flip_byte(seed / "model-00002-of-00002.safetensors"), 0.3),
    "a shard missing": (lambda _, seed: (seed / SHARD).unlink(), 0.45),
}


@pytest.mark.parametrize("anchor_every", [None, 3], ids=["first anchor kept", "collected"])
@pytest.mark.parametrize("case", SEEDS)
async def test_a_seed_spares_what_matches_and_is_left_as_it_was(
    cluster, autojump_clock, case, anchor_every
):
    trainer = await cluster.trainer(anchor_every=anchor_every)
    record = await cluster.publish(trainer, steps=12)
    seed, (alter, most) = cluster.folder / "run" / "step-1", SEEDS[case]
    alter(cluster, seed)
    before, replies = files_of(seed), fetched(cluster, "peer")
    await cluster.expect(await cluster.peer(seed=seed))
    assert size_of(replies) < most * record.dense_bytes
    assert files_of(seed) == before


async def test_a_seed_of_a_later_version_is_known_for_what_it_is(cluster, autojump_clock):
    trainer = await cluster.trainer()
    record = await cluster.publish(trainer, steps=6)
    replies = fetched(cluster, "peer")
    await cluster.expect(await cluster.peer(seed=cluster.folder / "run" / "step-5"))
    assert size_of(replies) <= record.patch_bytes


async def test_a_seed_is_not_handed_out_on_the_way_to_the_head(cluster, autojump_clock, caplog):
    await cluster.publish(await cluster.trainer(), steps=4)
    cluster.shape(1e6)
    with caplog.at_level("INFO"):
        await cluster.expect(await cluster.peer(seed=cluster.folder / "run" / "step-1"))
    assert re.findall(r"Version (\d+) is verified", caplog.text) == ["4"]


async def test_a_seed_of_another_model_only_goes_unused(cluster, autojump_clock, tmp_path):
    trainer = await cluster.trainer()
    await cluster.publish(trainer, steps=2)
    other = {"w": ("BF16", [4], np.arange(4, dtype="u2").tobytes())}
    write_safetensors(tmp_path / "other" / "model.safetensors", other)
    await cluster.expect(await cluster.peer(seed=tmp_path / "other"))


async def test_a_base_is_published_once_and_ahead_of_any_step(cluster, autojump_clock):
    base = cluster.run.step()
    trainer = await cluster.trainer(base=base)
    assert (await cluster.publish(trainer)).version == 2
    await cluster.stop(trainer)
    trainer = await cluster.trainer(base=base)
    await trio.sleep(10)
    assert trainer.status().head == 2


@pytest.mark.parametrize("pause", [2, 0.25], ids=["slow steps", "a segment outlasts its anchor"])
async def test_a_join_that_outlasts_every_anchor_ends_and_fetches_nothing_twice(
    cluster, autojump_clock, pause, monkeypatch
):
    monkeypatch.setattr(demand, "_wanted", lambda _: None)  # As if there were no room for it.
    cluster.run = Run(cluster.folder / "run", [20_000] * 30, share=0.0002)
    trainer = await cluster.trainer(anchor_every=1, max_upload=40_000)
    record = await cluster.publish(trainer)
    replies, peer = fetched(cluster, "peer"), await cluster.peer()
    while not peer.status().version:
        assert (await cluster.publish(trainer, pause=pause)).version < 60 / pause
    assert peer.status().version > 6
    assert sum(size > 20_000 for _, size in replies.elements()) == 30
    await cluster.expect(peer, seconds=20)
    assert size_of(replies) < 0.7 * record.dense_bytes + 3500 * peer.status().version


async def test_a_join_goes_on_where_it_was_after_a_restart(cluster, autojump_clock):
    cluster.run = Run(cluster.folder / "run", [20_000] * 30)
    trainer = await cluster.trainer(anchor_every=2, max_upload=40_000)
    await cluster.publish(trainer)
    replies, peer = fetched(cluster, "peer"), await cluster.peer()
    await trio.sleep(10)
    await cluster.stop(peer)
    assert 10 < sum(size > 20_000 for _, size in replies.elements()) < 20
    await cluster.publish(trainer, steps=2)
    await cluster.expect(await cluster.peer(), seconds=30)
    assert sum(size > 20_000 for _, size in replies.elements()) <= 31


@pytest.mark.parametrize("anchor_every", [2, 10])
async def test_a_peer_whose_link_cannot_carry_the_patches_still_advances(
    cluster, autojump_clock, anchor_every
):
    cluster.run = Run(cluster.folder / "run", [20_000] * 10, share=0.3)
    trainer, peer = await cluster.trainer(anchor_every=anchor_every), await cluster.peer()
    record = await cluster.publish(trainer, steps=2)
    cluster.shape(0.7 * record.patch_bytes)
    await cluster.publish(trainer, steps=80, pause=1)
    assert peer.status().version > 30
    assert len(trainer.replica.store.anchors.roots()) <= 4
    await cluster.expect(peer, seconds=120)
    await cluster.publish(trainer, pause=70)
    await cluster.publish(trainer)
    assert len(trainer.replica.holdings.anchors) == 2


async def test_a_seeded_join_ends_although_the_merged_patch_keeps_being_replaced(
    cluster, autojump_clock
):
    cluster.run = Run(cluster.folder / "run", [20_000] * 10, share=0.01)
    trainer = await cluster.trainer(anchor_every=1, max_upload=5000)
    await cluster.publish(trainer, steps=30)
    peer = await cluster.peer(seed=cluster.folder / "run" / "step-1")
    while not peer.status().version:
        assert (await cluster.publish(trainer, pause=2)).version < 120
        assert len(list((peer.settings.data_dir / "store" / "merged").glob("*.part"))) <= 1


async def test_a_damaged_base_anchor_is_given_up_with_a_warning(cluster, autojump_clock, caplog):
    trainer = await cluster.trainer(anchor_every=2)
    await cluster.publish(trainer, steps=7)
    base = trainer.replica.store.anchor(1)
    flip_byte(
        cluster.folder / "trainer/store/segments" / base.hash_of(base.layout.segments[1]).hex()
    )
    assert await ask(trainer, control.Verify(True)) == control.Verified(
        ["the anchor of version 1"], []
    )
    await cluster.publish(trainer, steps=4)
    assert "--seed saves a new host little" in caplog.text
