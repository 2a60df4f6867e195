"""What the node relies on, checked on the libp2p adapter and on its in-memory twin."""

import contextlib
import logging
import math
import random

import pytest
import trio

from daemon.p2p.nodes import (
    LIMIT,
    Libp2pNetwork,
    Node,
    assert_can_talk,
    assert_gossip_flows,
    connect,
    open_streams,
    until,
)
from memory_network import MemoryNetwork
from pulsenet._format import limits
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, STATUS_PROTOCOL, BreachError, LinkError
from pulsenet_daemon.p2p.yamux import UNMEASURED_SECONDS


@pytest.fixture(params=[MemoryNetwork, Libp2pNetwork], ids=["memory", "libp2p"])
def network(request):
    return request.param()


class Refuser(Node):
    async def admit(self, stream, own_id, peer_id, dialled):
        await stream.send(b"expired")
        raise LinkError("the invitation has expired")


async def test_both_sides_admit_then_attend_with_what_admission_gave(fleet):
    a, b = await fleet.linked_pair()
    assert (a.admissions, b.admissions) == ([(a.id, b.id, True)], [(b.id, a.id, False)])
    assert (a.attended, b.attended) == ([b.id.encode()], [a.id.encode()])


async def test_dialling_a_linked_peer_does_nothing(fleet):
    a, b = await fleet.linked_pair()
    await a.transport.dial(b.address)
    await b.transport.dial(a.address)
    assert len(a.admissions) == len(b.admissions) == 1


async def test_a_failed_dial_says_why(fleet):
    a, b, gone = [await fleet.start(name) for name in ("a", "b", "gone")]
    await fleet.stop(gone)
    impostor = f"{b.address.rpartition('/')[0]}/{gone.id}"
    for address, reason in (
        (gone.address, "refused"),
        (impostor, "another peer answered"),
        (a.address, "own address"),
    ):
        with pytest.raises(LinkError, match=reason):
            await a.transport.dial(address)
    assert not b.admissions


async def test_our_own_refusal_is_the_reason_that_dial_gives(fleet):
    a, b = await fleet.start("a", Refuser()), await fleet.start("b")
    with pytest.raises(LinkError, match=r"^the invitation has expired$"):
        await a.transport.dial(b.address)
    assert not a.attended and not b.attended


async def test_the_reason_for_a_refusal_reaches_a_peer_that_is_still_talking(fleet):
    class Talker(Node):
        async def admit(self, stream, own_id, peer_id, dialled):
            for _ in range(5):
                await stream.send(b"never read")
                await trio.sleep(0.01)
            raise LinkError((await stream.receive(100)).decode())

    a, b = await fleet.start("a", Talker()), await fleet.start("b", Refuser())
    with pytest.raises(LinkError, match=r"^expired$"):
        await a.transport.dial(b.address)


async def test_a_refused_peer_gets_no_link_and_no_gossip(fleet):
    class Examiner(Node):
        async def admit(self, *arguments):
            raise LinkError(f"{await super().admit(*arguments)} is no member")

    stranger, member = await fleet.start("a"), await fleet.start("b", Examiner())
    await member.transport.announce(b"secret")
    with pytest.raises(LinkError, match="turned this node away"):
        await stranger.transport.dial(member.address)
    assert not (stranger.attended or stranger.heard or member.attended)


@pytest.mark.parametrize("protocol", [STATUS_PROTOCOL, FETCH_PROTOCOL])
async def test_messages_of_every_size_arrive_whole_and_in_order_both_ways(fleet, protocol):
    a, b = await fleet.linked_pair()
    noise = random.Random(0).randbytes(LIMIT)
    messages = [noise[:size] for size in (0, 1, 65519, 65520, 256 << 10, LIMIT, 3, 0)]

    async def send(stream):
        for message in messages:
            await stream.send(message)

    async def receive(stream):
        for message in messages:
            is_equal = await stream.receive(len(message)) == message
            assert is_equal

    async with trio.open_nursery() as nursery:
        for stream in await open_streams(a, b, protocol):
            nursery.start_soon(send, stream)
            nursery.start_soon(receive, stream)
    for node in (a, b):
        for counted in (node.transport.bytes_sent, node.transport.bytes_received):
            assert 1 <= counted / sum(map(len, messages)) < 1.01


async def test_a_paced_message_goes_in_the_slices_allowed_and_holds_up_no_other(fleet):
    a, b = await fleet.linked_pair()
    ours, theirs = await open_streams(a, b)
    message, asked, may_end = random.Random(0).randbytes(25_000), [], trio.Event()

    async def pace(left):
        asked.append(left)
        if left < 10_000:
            await may_end.wait()
        return min(left, 10_000)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ours.send, message, pace)
        await until(lambda: len(asked) == 3)
        await assert_can_talk(a, b)
        assert b.transport.bytes_received < len(message)
        may_end.set()
        assert await theirs.receive(LIMIT) == message
    assert asked == [25_000, 15_000, 5000]
    await ours.send(b"", pace)
    assert await theirs.receive(LIMIT) == b""


async def test_both_ends_of_an_idle_link_learn_its_round_trip(fleet):
    a, b = await fleet.linked_pair()
    links = a.links[b.id], b.links[a.id]
    await until(lambda: all(link.round_trip != UNMEASURED_SECONDS for link in links))
    assert all(0 <= link.round_trip < math.inf for link in links)


async def test_a_stream_opened_the_moment_the_link_is_up_is_not_lost(fleet):
    class Eager(Node):
        async def attend(self, link, admitted):
            await (await link.open(STATUS_PROTOCOL)).send(b"first")
            _, stream = await link.accept()
            self.heard.append(await stream.receive(100))
            await trio.sleep_forever()

    a, b = await fleet.start("a", Eager()), await fleet.start("b", Eager())
    await a.transport.dial(b.address)
    await until(lambda: a.heard == b.heard == [b"first"])


async def test_an_oversized_message_or_a_silence_fails_only_its_stream(fleet):
    a, b = await fleet.linked_pair()
    ours, theirs = await open_streams(a, b)
    await ours.send(b"12345")
    with pytest.raises(BreachError, match="over the limit"):
        await theirs.receive(4)
    ours, theirs = await open_streams(a, b)
    with pytest.raises(LinkError, match="timed out"):
        await theirs.receive(4, patience=0.02)
    await assert_can_talk(a, b)


async def test_closing_a_stream_fails_the_calls_that_wait_at_both_ends(fleet):
    a, b = await fleet.linked_pair()
    ours, theirs = await open_streams(a, b)

    async def receive(stream):
        with pytest.raises(LinkError, match="closed"):
            await stream.receive(LIMIT)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive, ours)
        nursery.start_soon(receive, theirs)
        await trio.sleep(0.01)
        with trio.CancelScope() as cancelled:
            cancelled.cancel()
            await ours.aclose()
    with pytest.raises(LinkError):
        await theirs.send(b"late")


async def test_an_unread_stream_blocks_its_sender_and_nothing_else(fleet):
    a, b = await fleet.linked_pair()
    ours, _ = await open_streams(a, b)
    with trio.move_on_after(0.2):
        while True:
            await ours.send(bytes(100_000))
    assert b.transport.bytes_received < 400_000
    await assert_can_talk(a, b)


async def test_returning_from_attend_closes_the_link_at_both_ends(fleet):
    a, b = await fleet.linked_pair()
    link, (ours, _) = a.links[b.id], await open_streams(a, b)
    b.hang_up(a)
    await until(lambda: not a.links and not b.links)
    for call in (link.accept, lambda: link.open(STATUS_PROTOCOL), lambda: ours.receive(1)):
        with pytest.raises(LinkError):
            await call()


async def test_crossed_and_repeated_dials_leave_one_working_link(fleet):
    a, b = await fleet.start("a"), await fleet.start("b")
    for _ in range(10):
        async with trio.open_nursery() as nursery:
            for dialer, other in ((a, b), (b, a)) * 2:
                nursery.start_soon(dialer.transport.dial, other.address)
        await trio.sleep(0.02)
        await until(lambda: a.links and b.links)
        await assert_can_talk(a, b)
        a.hang_up(b)
        await until(lambda: not a.links and not b.links)


async def test_a_restarted_peer_links_again_and_its_gossip_is_not_taken_for_old(fleet):
    a, b = await fleet.linked_pair()
    for _ in range(3):
        await assert_gossip_flows(a, b)
        await fleet.stop(b)
        await until(lambda: not a.links)
        b = await fleet.start("b")
        await connect(b, a)


async def test_gossip_reaches_everyone_else_once(fleet):
    nodes = [await fleet.start(name) for name in "abcde"]
    for i, j in ((0, 1), (1, 2), (2, 0), (2, 3), (3, 4)):
        await connect(nodes[i], nodes[j])
        await assert_gossip_flows(nodes[i], nodes[j])
    burst = [bytes([number]) for number in range(30)] + [bytes(limits.MESSAGE_BYTES)]
    for message in burst:
        await nodes[0].transport.announce(message)
    await until(lambda: all(set(burst) <= set(node.heard) for node in nodes[1:]))
    assert all(len(node.heard) == len(set(node.heard)) for node in nodes)
    assert not set(burst) & set(nodes[0].heard)


async def test_gossip_that_a_node_rejects_goes_no_further(fleet):
    class Censor(Node):
        def overhear(self, message):
            return super().overhear(message) and message != b"forged"

    a, b, c = await fleet.start("a"), await fleet.start("b", Censor()), await fleet.start("c")
    await connect(a, b)
    await connect(b, c)
    await a.transport.announce(b"forged")
    await assert_gossip_flows(a, c)
    assert b"forged" in b.heard and b"forged" not in c.heard


@pytest.mark.parametrize("call", ["admit", "attend", "overhear"])
async def test_a_bug_in_the_handler_is_logged_and_ends_only_that_connection(fleet, call, caplog):
    class Buggy(Node):
        is_broken = True

        async def admit(self, *arguments):
            self.trip("admit")
            return await super().admit(*arguments)

        async def attend(self, *arguments):
            self.trip("attend")
            await super().attend(*arguments)

        def overhear(self, message):
            self.trip("overhear")
            return super().overhear(message)

        def trip(self, name):
            if self.is_broken and name == call:
                raise ZeroDivisionError

    a, b = await fleet.start("a"), await fleet.start("b", Buggy())
    with contextlib.suppress(LinkError):
        await a.transport.dial(b.address)
    await a.transport.announce(b"head")
    await until(lambda: "ZeroDivisionError" in caplog.text and not a.links and not b.links)
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    b.is_broken = False
    await connect(await fleet.start("c"), b)
