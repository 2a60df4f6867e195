"""An admitted peer that breaks the protocol loses its link, and costs bounded memory."""

import pytest
import trio
from libp2p.crypto import ed25519
from libp2p.peer.id import ID
from libp2p.pubsub.pb.rpc_pb2 import RPC, Message

from daemon.p2p.nodes import (
    GIVE_UP_SECONDS,
    LIMIT,
    TOPIC,
    assert_can_talk,
    assert_gossip_flows,
    connect,
    open_streams,
    until,
)
from pulsenet_daemon.p2p import gossip, multistream, yamux
from pulsenet_daemon.p2p.pipe import ByteQueue, delimit
from pulsenet_daemon.p2p.transport import STATUS_PROTOCOL, LinkError

AUTHOR = ID.from_pubkey(ed25519.create_new_key_pair(bytes(32)).public_key).to_bytes()


def rpc(**fields):
    return delimit(RPC(**fields).SerializeToString())


def forgery(**fields):
    return rpc(publish=[Message(seqno=bytes(8), topicIDs=[TOPIC], signature=bytes(64), **fields)])


async def open_gossip(a, b):
    stream = a.links[b.id].muxer.open()
    await multistream.propose(stream, gossip.PROTOCOL)
    return stream


async def assert_dropped_quietly(a, b, caplog):
    await until(lambda: not a.links and not b.links)
    assert not (b.heard or caplog.records)
    await connect(a, b)
    await assert_gossip_flows(a, b)


async def test_garbage_in_stream_negotiation_ends_the_link(fleet, caplog):
    a, b = await fleet.linked_pair()
    await a.links[b.id].muxer.open().write(delimit(b"/multistream/1.0.0\n"), delimit(b"\xff\n"))
    await assert_dropped_quietly(a, b, caplog)


@pytest.mark.parametrize(
    "garbage",
    [
        delimit(b"\xff\xff\xff"),
        b"\xff\xff\xff\x7f",
        forgery(from_id=AUTHOR, data=b"head"),
        forgery(from_id=b"nobody", key=b"not a key"),
    ],
    ids=["malformed", "oversized", "bad signature", "bad key"],
)
async def test_garbage_in_gossip_ends_the_link(fleet, garbage, caplog):
    a, b = await fleet.linked_pair()
    await (await open_gossip(a, b)).write(garbage)
    await assert_dropped_quietly(a, b, caplog)


@pytest.mark.parametrize(
    "frame",
    [
        (9, 0, 0, 0),
        (yamux.CREDIT, yamux.SYN, 1000, 0),
        (yamux.DATA, yamux.SYN, 1001, yamux.FIRST_WINDOW_BYTES + 1),
    ],
    ids=["unknown type", "the other side's id", "over the window"],
)
async def test_a_bad_frame_ends_the_link(fleet, frame, caplog):
    a, b = await fleet.linked_pair()
    a.links[b.id].muxer.send(*frame)
    await assert_dropped_quietly(a, b, caplog)


async def test_bytes_changed_on_the_wire_end_the_link(fleet, caplog):
    a, b = await fleet.linked_pair()
    await a.links[b.id].muxer._session.wire.write(b"\x00\x20", bytes(32))
    await assert_dropped_quietly(a, b, caplog)


async def test_a_peer_that_asks_for_more_replies_than_can_be_sent_is_dropped(
    fleet, caplog, monkeypatch
):
    monkeypatch.setattr(yamux, "MAX_OUTBOX_BYTES", 1000)
    a, b = await fleet.linked_pair()
    pings = yamux.HEADER.pack(0, yamux.PING, yamux.SYN, 0, 0) * 100
    await a.links[b.id].muxer._session.write(pings)
    await assert_dropped_quietly(a, b, caplog)


@pytest.mark.parametrize("protocol", ["/ipfs/id/1.0.0", "/ipfs/ping/1.0.0", "/pulsenet/next/1"])
async def test_no_other_protocol_is_offered_and_asking_does_no_harm(fleet, protocol):
    a, b = await fleet.linked_pair()
    for _ in range(2 * yamux.MAX_STREAMS):
        with pytest.raises(LinkError, match="does not speak"):
            await a.links[b.id].open(protocol)
    await assert_can_talk(a, b)


async def test_streams_count_against_a_peer_until_the_node_closes_them(fleet):
    a, b = await fleet.linked_pair()
    await assert_gossip_flows(a, b)
    for _ in range(yamux.MAX_STREAMS - 1):
        await (await a.links[b.id].open(STATUS_PROTOCOL)).aclose()
    with pytest.raises(LinkError):
        await a.links[b.id].open(STATUS_PROTOCOL)
    await assert_can_talk(b, a)
    for _ in range(yamux.MAX_STREAMS - 1):
        await (await b.links[a.id].accept())[1].aclose()
    await assert_can_talk(a, b)


async def test_an_oversized_length_is_refused_before_its_body_comes(fleet):
    a, b = await fleet.linked_pair()
    ours, theirs = await open_streams(a, b)
    await ours._muxed.write(b"\xff\xff\xff\xff")
    with pytest.raises(LinkError, match="over the limit"):
        await theirs.receive(1 << 40, GIVE_UP_SECONDS)


async def test_patience_is_for_each_byte_and_not_for_the_message(fleet, nursery):
    a, b = await fleet.linked_pair()
    ours, theirs = await open_streams(a, b)

    async def trickle():
        for byte in (150).to_bytes(4) + bytes(150):
            await ours._muxed.write(bytes([byte]))
            await trio.sleep(0.01)

    nursery.start_soon(trickle)
    assert await theirs.receive(LIMIT, patience=1) == bytes(150)


async def test_cancelling_calls_in_mid_message_does_not_harm_the_link(fleet):
    a, b = await fleet.linked_pair()
    for megabytes in range(1, 6):
        ours, theirs = await open_streams(a, b)
        enough = a.transport.bytes_sent + (megabytes << 20)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ours.send, bytes(LIMIT))
            nursery.start_soon(theirs.receive, LIMIT)
            while a.transport.bytes_sent < enough:
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        with pytest.raises(LinkError, match="closed"):
            await theirs.receive(LIMIT, GIVE_UP_SECONDS)
    await assert_can_talk(a, b)


async def test_gossip_keeps_nothing_about_other_topics(fleet):
    a, b = await fleet.linked_pair()
    other = [{"topicID": "other"}]
    stream = await open_gossip(a, b)
    await stream.write(
        rpc(
            subscriptions=[{"subscribe": True, "topicid": "other"}],
            publish=[{"topicIDs": ["other"]}],
            control={"ihave": other, "graft": other, "prune": other},
        ),
        rpc(control={"prune": [{"topicID": TOPIC, "peers": [{"peerID": AUTHOR}]}]}),
    )
    state = b.transport._gossip
    await until(lambda: TOPIC in state._router.back_off)
    assert "other" not in repr((state.peer_topics, vars(state._router)))
    a.hang_up(b)
    await until(lambda: not state._router.back_off[TOPIC])


async def test_asking_for_a_message_many_times_over_gets_one_copy(fleet):
    a, b = await fleet.linked_pair()
    await b.transport.announce(bytes(10_000))
    await until(lambda: a.heard)
    [message_id] = b.transport._gossip._router.mcache.msgs
    stream = await open_gossip(a, b)
    await stream.write(rpc(control={"iwant": [{"messageIDs": [message_id] * 100}]}))
    await assert_gossip_flows(a, b)
    assert b.transport.bytes_sent < 50_000


async def test_gossip_remembers_a_bounded_number_of_messages(fleet, monkeypatch):
    monkeypatch.setattr(gossip, "MAX_SEEN", 200)
    node = await fleet.start("a")
    for _ in range(500):
        await node.transport.announce(b"head")
    state = node.transport._gossip
    assert len(state.seen_messages._ids) == 200
    assert len(state._router.mcache.msgs) <= gossip.MAX_CACHED
    assert len(state._router.recent_message_deliveries[TOPIC]) <= 1
    assert not state._router.equivocation_detection


def test_tiny_frames_do_not_each_cost_an_object():
    queue = ByteQueue()
    for _ in range(1000):
        queue.put(b"ab")
    assert queue.take_some(2000) == b"ab" * 1000
