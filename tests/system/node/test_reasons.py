"""A node that is slow, or whose neighbour is, gives no reason that is not so."""

import pytest
import trio

from checkpoints import Run
from pulsenet_daemon.p2p.transport import STATUS_PROTOCOL
from system.node.scenes import following


async def reasons_during(node, seconds):
    found = set()
    for _ in range(seconds):
        await trio.sleep(1)
        found.add(node.status().reason)
    return " ".join(filter(None, found))


def hold_up(monkeypatch, owner, name, seconds=25):
    """Make a part of one node start late, as on a host that is short of CPU."""
    work, until = getattr(owner, name), trio.current_time() + seconds

    async def late(*arguments):
        await trio.sleep_until(until)
        return await work(*arguments)

    monkeypatch.setattr(owner, name, late)


@pytest.mark.parametrize(
    ("slow", "reason"), [("building", "trainer offers version 2"), ("records", "trainer is linked")]
)
async def test_a_slow_peer_does_not_say_that_the_trainer_lacks_the_version(
    cluster, autojump_clock, monkeypatch, slow, reason
):
    trainer, peer = await following(cluster, steps=1)
    if slow == "building":
        hold_up(monkeypatch, peer.reconciler._builder, "newest")
    else:
        hold_up(monkeypatch, peer.heads, "_extend")
    await cluster.publish(trainer)
    said = await reasons_during(peer, 20)
    assert reason in said and "No node" not in said and "recover" not in said
    await cluster.expect(peer, seconds=10)


async def test_a_peer_whose_link_is_up_is_not_told_to_open_a_port(cluster, autojump_clock):
    await cluster.publish(await cluster.trainer())
    cluster.network.tamper = lambda sender, _, protocol, message: (
        None if (sender, protocol) == ("trainer", STATUS_PROTOCOL) else message
    )
    said = await reasons_during(await cluster.peer(), 5)
    assert "trainer is linked" in said and "port is open" not in said


async def test_a_peer_cut_off_from_the_trainer_does_not_say_that_nothing_is_published(
    cluster, autojump_clock
):
    trainer = await cluster.trainer()
    for name in "peer-0", "peer-1":
        cluster.network.cut("trainer", name)
    await cluster.publish(trainer)
    await cluster.peer("peer-0")
    said = await reasons_during(await cluster.peer("peer-1", via=["peer-0"]), 3)
    assert "knows of a version" in said and "Nothing is published" not in said


async def test_a_peer_says_so_when_a_version_goes_before_it_is_downloaded(cluster, autojump_clock):
    cluster.run = Run(cluster.folder / "run", [25_000] * 10, share=1)
    trainer = await cluster.trainer()
    await cluster.publish(trainer)
    cluster.shape(20_000)
    peer = await cluster.peer()
    await trio.sleep(8)
    await cluster.stop(trainer)
    for path in (trainer.settings.data_dir / "store/anchors").iterdir():
        path.unlink()
    cluster.run = Run(cluster.folder / "another", [25_000] * 10, seed=1)
    await cluster.publish(await cluster.trainer())
    assert "Version 1 stopped being offered" in await reasons_during(peer, 5)
    await cluster.expect(peer, seconds=90)
    assert peer.status().reason is None
