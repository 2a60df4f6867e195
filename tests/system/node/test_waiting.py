"""A wait returns when it should, and on a timeout says who lags and why."""

import pytest
import trio

from pulsenet import WaitTimeoutError
from pulsenet._format import control
from system.node.cluster import ask, wait


async def test_an_empty_fleet_satisfies_no_wait(cluster, autojump_clock):
    trainer = await cluster.trainer()
    await cluster.publish(trainer)
    with pytest.raises(WaitTimeoutError, match="No inference peer"):
        await wait(trainer, fleet=0.1)


async def test_a_lost_peer_is_named_and_then_stops_counting(cluster, autojump_clock):
    trainer, _, lost = await cluster.trainer(), await cluster.peer(), await cluster.peer("lost")
    await cluster.publish(trainer)
    assert await wait(trainer, fleet=1, min_peers=2) == 1
    await cluster.stop(lost)
    await cluster.publish(trainer)
    assert await wait(trainer, fleet=0.5) == 2
    with pytest.raises(WaitTimeoutError, match=r"1 of the 2.*lost has version 1\. It is out of"):
        await wait(trainer, fleet=1)
    assert await wait(trainer, fleet=1, timeout=40) == 2


async def test_a_restarted_peer_asks_for_the_head_before_it_claims_to_have_it(
    cluster, autojump_clock
):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.publish(trainer)
    await cluster.stop(peer)
    await cluster.publish(trainer, steps=2)
    assert await wait(await cluster.peer()) == 3


async def test_a_cut_off_peer_has_its_version_but_is_not_ready(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.publish(trainer)
    assert await wait(peer, ready=True) == 1
    await cluster.stop(trainer)
    await trio.sleep(1)
    reached = await ask(peer, control.Wait(None, None, None, False, 5))
    assert (reached.version, "may not be the newest" in reached.notes[0]) == (1, True)
    with pytest.raises(WaitTimeoutError, match="No neighbour has confirmed the head"):
        await wait(peer, ready=True)


async def test_a_version_is_superseded_once_training_goes_back_to_its_step(cluster, autojump_clock):
    trainer = await cluster.trainer()
    for step in 10, 20, 30, 20, None:
        await cluster.publish(trainer, step=step)
    found = [await ask(trainer, control.Lookup(version)) for version in range(1, 6)]
    assert [each.superseded for each in found] == [False, True, True, False, False]
