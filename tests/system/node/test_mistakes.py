"""A mistaken publish costs no history."""

import pytest
import trio

from checkpoints import Run, files_of
from pulsenet._format import control
from system.node.cluster import ask

DENSE = 600_000
SIZES = [DENSE // 2 // 3] * 3


@pytest.fixture
def cluster(cluster, monkeypatch):
    monkeypatch.setattr("pulsenet._store.retention.policy._LEAST_DEFAULT", 0)
    cluster.run = Run(cluster.folder / "run", SIZES, share=0.005)
    return cluster


async def publish_each(cluster, trainer, kinds):
    """Publish a small model, a large one, or a different one of the same size. A dot is a step."""
    sizes = {"s": [10_000] * 3, "l": SIZES * 2, "d": SIZES}
    for kind in kinds:
        if kind in sizes:
            seed = len(cluster.published) + 1
            cluster.run = Run(cluster.folder / f"other-{seed}", sizes[kind], seed)
        await cluster.publish(trainer, pause=0.3)


async def expect_rollback(cluster, trainer, version):
    restored = (await ask(trainer, control.Rollback(version))).record
    cluster.published[restored.version] = cluster.published[version]
    await cluster.expect(trainer)


@pytest.mark.parametrize(
    ("good", "mistakes"),
    [
        *(("......", kinds) for kinds in ("s", "ssss", "s...", "lsl", "dd", "d.d.d.d", "sdsdd")),
        ("...", "d" * 20),
        ("dddd", "sss"),
        ("dddd", "lsl"),
        (".", "sss"),
        (".", "dddd"),
    ],
)
async def test_the_last_good_model_can_be_rolled_back_to(cluster, autojump_clock, good, mistakes):
    await publish_each(cluster, trainer := await cluster.trainer(), good + mistakes)
    await expect_rollback(cluster, trainer, len(good))


@pytest.mark.parametrize("mistakes", ["sss", "ddd"])
async def test_a_peer_keeps_the_last_good_model_too(cluster, autojump_clock, mistakes):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await publish_each(cluster, trainer, "..." + mistakes)
    await cluster.expect(peer)
    for node in trainer, peer:
        await cluster.stop(node)
    located = await ask(await cluster.peer(), control.Locate(3, None, patient=False))
    assert files_of(located.path) == cluster.published[3]


async def test_a_model_that_was_left_on_purpose_goes_in_the_end(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(anchor_every=5), await cluster.peer()
    await publish_each(cluster, trainer, "..s" + "." * 20)
    await trio.sleep(2)
    assert peer.replica.store.size() < DENSE / 3
