"""Apart from admission, the wire is plain libp2p: the library's own host can take part."""

from contextlib import asynccontextmanager

import pytest
import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.io.utils import read_exactly
from libp2p.network.exceptions import SwarmException
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11, GossipSub
from libp2p.pubsub.pubsub import Pubsub
from libp2p.security.noise.transport import Transport as Noise
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

from daemon.p2p.nodes import GIVE_UP_SECONDS, LIMIT, TOPIC, seed_of, until
from pulsenet_daemon.p2p.transport import STATUS_PROTOCOL


def framed(message):
    return len(message).to_bytes(4) + message


async def read_framed(stream):
    return await read_exactly(stream, int.from_bytes(await read_exactly(stream, 4)))


class NoiseThenAdmission(Noise):
    async def secure_outbound(self, conn, peer_id):
        session = await super().secure_outbound(conn, peer_id)
        await session.write(framed(b"stock"))
        await read_framed(session)
        return session


@asynccontextmanager
async def open_stock_host(noise):
    identity = ed25519.create_new_key_pair(seed_of("stock"))
    security = noise(identity, x25519.create_new_key_pair().private_key)
    host = new_host(identity, sec_opt={"/noise": security})
    router = GossipSub([PROTOCOL_ID_V11], 8, 6, 12, heartbeat_interval=1)
    pubsub = Pubsub(host, router)
    with trio.fail_after(GIVE_UP_SECONDS):
        async with host.run([]), background_trio_service(pubsub), background_trio_service(router):
            await pubsub.wait_until_ready()
            yield host, pubsub
            await host.close()


async def test_a_stock_host_that_passes_admission_exchanges_streams_and_gossip(fleet):
    node = await fleet.start("a")
    info = info_from_p2p_addr(Multiaddr(node.address))
    async with open_stock_host(NoiseThenAdmission) as (host, pubsub):
        subscription = await pubsub.subscribe(TOPIC)
        await host.connect(info)
        await pubsub.wait_for_mesh(info.peer_id, TOPIC, GIVE_UP_SECONDS)
        await node.transport.announce(b"from pulsenet")
        assert (await subscription.get()).data == b"from pulsenet"
        await pubsub.publish(TOPIC, b"from stock")
        await until(lambda: node.heard == [b"from stock"])

        theirs = await host.new_stream(info.peer_id, [STATUS_PROTOCOL])
        _, ours = await node.links[str(host.get_id())].accept()
        bulk = bytes(range(256)) * 4096

        async def echo():
            await ours.send(await ours.receive(LIMIT))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(echo)
            await theirs.write(framed(bulk))
            is_equal = await read_framed(theirs) == bulk
            assert is_equal


async def test_a_stock_host_that_skips_admission_gets_nothing(fleet):
    node = await fleet.start("a")
    info = info_from_p2p_addr(Multiaddr(node.address))
    async with open_stock_host(Noise) as (host, _):
        host.get_network().retry_config.max_retries = 0
        with pytest.raises(SwarmException):
            await host.connect(info)
    assert node.admissions and not node.attended
