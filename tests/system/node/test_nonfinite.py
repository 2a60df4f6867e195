"""Weights that become NaN or infinite are carried exactly and flagged, or refused on request."""

import pytest

from pulsenet import PulsenetError
from pulsenet._format import control
from system.node.cluster import ask

NAN_WITH_PAYLOAD, MINUS_INFINITY = 0x7FC1, 0xFF80


@pytest.fixture
def cluster(cluster):
    cluster.run.share = 0
    return cluster


def diverge(cluster):
    cluster.run.weights[1][:2] = NAN_WITH_PAYLOAD, MINUS_INFINITY


async def test_only_new_ones_are_flagged_and_all_arrive(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    cluster.run.weights[1][9] = MINUS_INFINITY
    assert (await cluster.publish(trainer)).nonfinite == 1
    diverge(cluster)
    assert (await cluster.publish(trainer)).nonfinite == 2
    await cluster.expect(peer)
    assert peer.status().nonfinite == 2
    cluster.run.weights[1][5] ^= 1
    assert (await cluster.publish(trainer)).nonfinite == 0
    assert (await ask(trainer, control.Recover())).record.nonfinite == 0


@pytest.mark.parametrize("steps", [0, 1], ids=["whole", "patch"])
async def test_a_setting_refuses_them_and_names_the_tensor(cluster, autojump_clock, steps):
    trainer = await cluster.trainer(refuse_nonfinite=True)
    for _ in range(steps):
        await cluster.publish(trainer)
    diverge(cluster)
    with pytest.raises(PulsenetError, match=r"2 weights have become NaN or infinite, in layer\.1,"):
        await cluster.publish(trainer)
    cluster.run.weights[1][:2] = 0
    assert (await cluster.publish(trainer)).version == steps + 1
    await cluster.expect(await cluster.peer())
