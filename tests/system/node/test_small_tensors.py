"""A model of many small tensors, which travel and are stored in bundles."""

from collections import Counter
from pathlib import Path

import msgspec
import pytest
import trio

from checkpoints import Run, flip_byte
from pulsenet import _codec
from pulsenet._format import control
from pulsenet_daemon.mesh.mesh import Mesh
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL
from system.node.cluster import ask
from system.node.scenes import stored

TENSORS = 800


@pytest.fixture
def replies(cluster):
    """The bytes of each reply, by its sender."""
    cluster.run, seen = Run(cluster.folder / "many", (400,) * TENSORS), []

    def note(sender, receiver, protocol, message):
        if protocol == FETCH_PROTOCOL and sender == "trainer":
            seen.append(len(message))
        return message

    cluster.network.tamper = note
    return seen


async def test_a_join_takes_few_requests_and_files_and_unpacks_once(
    cluster, autojump_clock, replies, monkeypatch
):
    trainer = await cluster.trainer()
    record = await cluster.publish(trainer)
    calls, decode = Counter(), _codec.decode
    monkeypatch.setattr(_codec, "decode", lambda *given: (calls.update("d"), decode(*given)))
    await cluster.expect(peer := await cluster.peer())
    assert len(replies) < TENSORS / 5 and calls["d"] < 1.1 * TENSORS
    assert max(len(stored(node, "segments")) for node in (trainer, peer)) < TENSORS / 5
    assert peer.replica.holdings.anchors == (record.version,)


async def test_the_trainer_uploads_about_one_copy_to_a_swarm(cluster, autojump_clock, replies):
    cluster.shape(200_000)
    trainer, peers = await cluster.trainer(), await cluster.peers(3)
    await trio.sleep(10)
    record = await cluster.publish(trainer)
    for peer in peers:
        await cluster.expect(peer, seconds=30)
    manifests = 3 * record.manifest.size
    assert sum(replies) - manifests < 1.3 * record.patch_bytes and len(replies) < TENSORS / 2


async def test_a_neighbour_without_bundles_is_asked_for_single_segments(
    cluster, autojump_clock, replies, monkeypatch
):
    hello = Mesh._hello
    monkeypatch.setattr(
        Mesh, "_hello", lambda *given: msgspec.structs.replace(hello(*given), has_bundles=False)
    )
    await cluster.publish(await cluster.trainer(), steps=2)
    await cluster.expect(await cluster.peer())
    assert len(replies) > TENSORS


@pytest.mark.parametrize("harm", [flip_byte, Path.unlink])
async def test_a_damaged_pack_is_fetched_again_and_costs_no_history(
    cluster, autojump_clock, replies, harm
):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.publish(trainer, steps=2, pause=2)
    harm(next(path for path in stored(peer, "segments") if path.suffix == ".pack"))
    verified = await ask(peer, control.Verify(repair=True))
    assert verified.found and not verified.remaining
    assert peer.replica.holdings.anchors == (1,)
