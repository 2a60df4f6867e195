"""Connections that pile up, freeze or never finish, on real sockets."""

import contextlib

import pytest
import trio

from daemon.p2p.nodes import (
    GIVE_UP_SECONDS,
    LIMIT,
    assert_can_talk,
    assert_gossip_flows,
    connect,
    open_streams,
    until,
)
from pulsenet_daemon.p2p import host, multistream, yamux
from pulsenet_daemon.p2p.pipe import delimit
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, LinkError

GREETING = delimit(f"{multistream.HEADER}\n".encode())


class Relay:
    """Carries TCP to a node until it is frozen, and then keeps both ends open in silence."""

    def __init__(self, node):
        self._node = node
        self._carrying = trio.CancelScope()

    async def start(self, nursery):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.address = f"/ip4/127.0.0.1/tcp/{listener.socket.getsockname()[1]}/p2p/{self._node.id}"
        nursery.start_soon(self._serve, listener)
        return self

    def freeze(self):
        self._carrying.cancel()

    async def _serve(self, listener):
        async def carry(source, sink):
            async for data in source:
                await sink.send_all(data)

        async with listener, await listener.accept() as near, await open_socket(self._node) as far:
            with self._carrying:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(carry, near, far)
                    nursery.start_soon(carry, far, near)
            await trio.sleep_forever()


async def open_socket(node):
    return await trio.open_tcp_stream("127.0.0.1", int(node.address.split("/")[4]))


async def read_until_closed(stream):
    received = b""
    with trio.fail_after(GIVE_UP_SECONDS), contextlib.suppress(trio.BrokenResourceError):
        async with stream:
            async for data in stream:
                received += data
    return received


async def link_then_freeze(a, b, nursery):
    relay = await Relay(b).start(nursery)
    await a.transport.dial(relay.address)
    await assert_gossip_flows(a, b)
    relay.freeze()


def accepted(task):
    """The connections that an accept loop at or below the task still attends to."""
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return (
        len(children) if task.name.endswith("serve_connections") else sum(map(accepted, children))
    )


async def test_a_node_takes_any_number_of_connections_in_its_life_and_forgets_them(fleet):
    hub = await fleet.start("hub")
    for number in range(260):
        peer = await fleet.start(f"guest {number}")
        await connect(peer, hub)
        await fleet.stop(peer)
    await until(lambda: not hub.transport._links)
    gossip = hub.transport._gossip
    assert not (gossip.peers or gossip._router.peer_protocol)
    await until(lambda: not accepted(trio.lowlevel.current_root_task()))


@pytest.mark.parametrize(
    "garbage",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        GREETING + delimit(b"\xff\xfe\n"),
        GREETING + b"\xff\xff\xff\x7f",
        GREETING + delimit(b"/plaintext/2.0.0\n") * multistream.MAX_PROPOSALS,
        GREETING + delimit(b"/noise\n") + b"\x00\x03abc",
    ],
    ids=["http", "not text", "endless line", "plaintext", "bad handshake"],
)
async def test_garbage_from_a_stranger_quietly_ends_its_connection(
    fleet, garbage, caplog, monkeypatch
):
    monkeypatch.setattr(host, "ADMISSION_SECONDS", 3600)
    a, b = await fleet.linked_pair()
    stranger = await open_socket(b)
    await stranger.send_all(garbage)
    assert b"plaintext" not in await read_until_closed(stranger)
    await assert_can_talk(a, b)
    assert not caplog.records


async def test_idle_strangers_are_evicted_oldest_first_and_do_not_keep_a_member_out(
    fleet, monkeypatch
):
    monkeypatch.setattr(host, "MAX_NEWCOMERS", 4)
    monkeypatch.setattr(host, "ADMISSION_SECONDS", 3600)
    a, b = await fleet.start("a"), await fleet.start("b")
    strangers = [await open_socket(b) for _ in range(10)]
    await connect(a, b)
    for stranger in strangers[:7]:
        await read_until_closed(stranger)
    for stranger in strangers[7:]:
        await stranger.aclose()


async def test_a_silent_stranger_is_dropped(fleet, monkeypatch):
    monkeypatch.setattr(host, "ADMISSION_SECONDS", 0.05)
    await read_until_closed(await open_socket(await fleet.start("a")))


async def test_a_dial_to_a_silent_listener_times_out_and_does_not_bar_the_peer(fleet, monkeypatch):
    a, b = await fleet.start("a"), await fleet.start("b")
    [silent] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with silent:
        with monkeypatch.context() as patch, pytest.raises(LinkError, match="timed out"):
            patch.setattr(host, "DIAL_SECONDS", 0.05)
            await a.transport.dial(
                f"/ip4/127.0.0.1/tcp/{silent.socket.getsockname()[1]}/p2p/{b.id}"
            )
    await connect(a, b)


async def test_a_full_node_turns_peers_away_until_there_is_room(fleet, monkeypatch):
    monkeypatch.setattr(host, "MAX_LINKS", 1)
    a, b = await fleet.linked_pair()
    c = await fleet.start("c")
    with pytest.raises(LinkError, match="turned this node away"):
        await c.transport.dial(b.address)
    with pytest.raises(LinkError, match="too many links"):
        await b.transport.dial(c.address)
    await fleet.stop(a)
    await until(lambda: not b.links)
    await connect(c, b)


async def test_a_frozen_peer_is_dropped_and_a_quiet_one_is_kept(fleet, nursery, monkeypatch):
    monkeypatch.setattr(yamux, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(yamux, "PING_SECONDS", 2)
    a, quiet = await fleet.linked_pair()
    frozen = await fleet.start("frozen")
    await link_then_freeze(a, frozen, nursery)
    await until(lambda: frozen.id not in a.links)
    await assert_can_talk(a, quiet)


async def test_a_ping_is_answered(fleet, monkeypatch):
    monkeypatch.setattr(yamux, "QUIET_SECONDS", 3600)
    a, b = await fleet.linked_pair()
    for _ in range(10):
        assert await a.links[b.id].muxer.answers(GIVE_UP_SECONDS)


async def test_a_frozen_neighbour_does_not_hold_up_gossip(fleet, nursery):
    a, b = await fleet.linked_pair()
    await link_then_freeze(a, await fleet.start("frozen"), nursery)
    for number in range(60):
        await a.transport.announce(bytes([number]) * 100_000)
        await until(lambda: b.heard[-1][0] == number)  # noqa: B023


@pytest.mark.parametrize("survivor_dialled", [True, False])
@pytest.mark.parametrize("names", ["ab", "ba"])
async def test_a_restarted_peer_replaces_its_half_open_link(
    fleet, nursery, monkeypatch, names, survivor_dialled
):
    monkeypatch.setattr(host, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(yamux, "QUIET_SECONDS", 3600)
    survivor, old = await fleet.start(names[0]), await fleet.start(names[1])
    await link_then_freeze(*((survivor, old) if survivor_dialled else (old, survivor)), nursery)
    await fleet.stop(old)
    restarted = await fleet.start(names[1])
    await restarted.transport.dial(survivor.address)
    await until(lambda: len(survivor.attended) == 2)
    await assert_can_talk(survivor, restarted)
    await assert_gossip_flows(survivor, restarted)


async def test_a_small_message_overtakes_bulk_on_another_stream(fleet, nursery):
    a, b = await fleet.linked_pair()
    fetching, serving = await open_streams(a, b, FETCH_PROTOCOL)
    hearing, telling = await open_streams(a, b)
    nursery.start_soon(fetching.receive, LIMIT)
    nursery.start_soon(serving.send, bytes(LIMIT))
    while b.transport.bytes_sent < 1 << 20:
        await trio.lowlevel.checkpoint()
    await telling.send(b"urgent")
    await hearing.receive(100)
    assert a.transport.bytes_received < LIMIT // 2
