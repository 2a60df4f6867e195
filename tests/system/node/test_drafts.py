"""A version is made in the pages of a retired copy, and nothing that befalls those is passed on."""

import os
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from checkpoints import flip_byte
from pulsenet import _codec
from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.source import manifest_of
from pulsenet._format.holdings import PATCH, Part
from pulsenet._os import open_files
from pulsenet._os.mapping import Mapping
from pulsenet._os.pool import unwatched
from pulsenet._patch.replay import Replay
from system.node.scenes import SHARD, copy_of, following


@pytest.fixture(autouse=True)
def _where_files_are_reused(tmp_path):
    if not open_files.sees_all_readers(tmp_path):
        pytest.skip("Files are never reused on this file system.")


@pytest.mark.parametrize("is_cached", [True, False])
async def test_weights_are_written_only_to_pages_that_are_not_in_memory(
    cluster, autojump_clock, monkeypatch, is_cached
):
    def count(descriptor, data, offset):
        written[Path(f"/proc/self/fd/{descriptor}").readlink().name] += len(data)
        return pwrite(descriptor, data, offset)

    (trainer, peer), written, pwrite = await following(cluster), Counter(), os.pwrite
    monkeypatch.setattr(os, "pwrite", count)
    if not is_cached:
        monkeypatch.setattr(Mapping, "is_cached", lambda *_: False)
    await cluster.publish(trainer)
    for node in trainer, peer:
        await cluster.expect(node)
    size = (copy_of(peer) / SHARD).stat().st_size
    assert written[SHARD] < 1000 if is_cached else written[SHARD] == 2 * size
    assert str(cluster.folder) not in Path("/proc/self/maps").read_text()


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "a byte short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "flipped": flip_byte,
}


@pytest.mark.parametrize(
    ("victim", "moment", "damage"),
    [
        *product(["trainer", "peer"], ["placed"], ["emptied"]),
        *product(["trainer"], ["encode", "decode"], DAMAGE),
        *product(["peer"], ["decode"], DAMAGE),
    ],
)
async def test_damage_to_a_draft_is_neither_fatal_nor_signed_nor_served(
    cluster, autojump_clock, monkeypatch, victim, damage, moment
):
    def place(draft, segment):
        view = real_place(draft, segment)
        if view and segment.file == SHARD and victim in draft.path.parts and not files:
            files.append(draft.path / SHARD)
            views.append(view)
            strike("placed", view)
        return view

    def strike(now, view):
        if now == moment and views and view is views[0]:
            views.clear()
            DAMAGE[damage](files[0])

    def encode(old, *rest):
        strike("encode", old)
        return real_encode(old, *rest)

    def decode(payload, view):
        strike("decode", view)
        real_decode(payload, view)

    (trainer, peer), files, views = await following(cluster), [], []
    base = (peer if victim == "trainer" else trainer).replica.copy.folder
    real_place, real_encode, real_decode = Draft.place, _codec.encode, _codec.decode
    monkeypatch.setattr(Draft, "place", place)
    monkeypatch.setattr(_codec, "encode", encode)
    monkeypatch.setattr(_codec, "decode", decode)
    await cluster.publish(trainer)
    for node in trainer, peer:
        await cluster.expect(node, seconds=10)
    assert files
    assert not views
    assert trainer.status().repairs == peer.status().repairs == 0
    # A peer would get round a wrong patch by fetching segments, so try the patch itself.
    replay = Replay(base.manifest, base.read, [trainer.replica.store.patch(Part(PATCH, 4))])
    assert (
        manifest_of(replay.layout, lambda *at: replay.make(*at).hash, unwatched).state
        == replay.state
    )
