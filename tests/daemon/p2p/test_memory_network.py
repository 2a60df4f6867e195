"""The faults that tests inject through the in-memory network."""

import pytest
import trio

from daemon.p2p.nodes import Fleet, assert_can_talk, connect, open_streams, until
from memory_network import GOSSIP, MemoryNetwork
from pulsenet_daemon.p2p.transport import STATUS_PROTOCOL, LinkError


@pytest.fixture
async def fleet(nursery):
    return Fleet(MemoryNetwork(), nursery)


async def test_a_cut_closes_the_link_and_lasts_until_it_is_healed(fleet, autojump_clock):
    a, b = await fleet.linked_pair()
    fleet.network.cut("b", "a")
    await until(lambda: not a.links and not b.links)
    await trio.sleep(3600)
    with pytest.raises(LinkError):
        await a.transport.dial("/memory/b/p2p/b")
    fleet.network.heal("a", "b")
    await connect(a, b)
    await assert_can_talk(a, b)


async def test_messages_can_be_changed_and_gossip_dropped(fleet):
    a, b = await fleet.linked_pair()
    fleet.network.tamper = lambda *arguments: repr(arguments).encode()
    ours, theirs = await open_streams(a, b)
    await ours.send(b"x")
    assert await theirs.receive(100) == repr(("a", "b", STATUS_PROTOCOL, b"x")).encode()
    await a.transport.announce(b"y")
    fleet.network.drop_gossip = True
    await a.transport.announce(b"z")
    assert b.heard == [repr(("a", "b", GOSSIP, b"y")).encode()]
