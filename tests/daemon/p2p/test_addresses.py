"""Listening, and the addresses that a node gives out and takes in."""

import socket

import pytest
import trio.testing

from daemon.p2p.nodes import assert_can_talk, assert_gossip_flows, connect, seed_of, until
from pulsenet._errors import PulsenetError, UsageError
from pulsenet_daemon.listener import listen
from pulsenet_daemon.p2p import addresses
from pulsenet_daemon.p2p.addresses import check_address, endpoint_of
from pulsenet_daemon.p2p.host import peer_id_of
from pulsenet_daemon.p2p.transport import LinkError

PEER = "12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def port_of(node):
    return int(node.address.split("/")[4])


@pytest.mark.parametrize("host", ["ip4/127.0.0.1", "ip6/::1", "dns/a.b", "dns4/a_1", "dns6/a.b."])
def test_a_sound_address_gives_its_peer_id(host):
    assert check_address(f"/{host}/tcp/7857/p2p/{PEER}") == PEER


@pytest.mark.parametrize(
    "text",
    [
        "",
        "127.0.0.1:7857",
        "/ip4/127.0.0.1/tcp/7857",
        f"/ip4/127.0.0.1/udp/7857/p2p/{PEER}",
        f"/ip4/::1/tcp/7857/p2p/{PEER}",
        f"/ip4/127.0.0/tcp/7857/p2p/{PEER}",
        f"/dns/a..b/tcp/7857/p2p/{PEER}",
        f"/ip4/127.0.0.1/tcp/0/p2p/{PEER}",
        f"/ip4/127.0.0.1/tcp/65536/p2p/{PEER}",
        f"/ip4/127.0.0.1/tcp/7857/p2p/{PEER[:-1]}",
        f"/ip4/127.0.0.1/tcp/7857/p2p/{PEER}\n",
    ],
)
def test_a_mistyped_address_is_refused_with_an_example(text):
    with pytest.raises(UsageError, match="looks like /ip4/"):
        check_address(text)


async def test_dialling_a_malformed_address_is_a_link_error(fleet):
    with pytest.raises(LinkError, match="looks like"):
        await (await fleet.start("a")).transport.dial("nonsense")


def test_a_taken_port_is_refused_even_if_its_holder_would_share_it():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(PulsenetError, match=f"Port {port} on 127.0.0.1 is in use.*--listen"):
            listen("127.0.0.1", port)


@pytest.mark.parametrize(("host", "port"), [("a" * 64, 0), ("127.0.0.1", 65536)])
def test_an_impossible_place_to_listen_is_refused(host, port):
    with pytest.raises(PulsenetError, match="--listen"):
        listen(host, port)


async def test_stopping_tells_peers_and_frees_the_port_at_once(fleet):
    a, b = await fleet.linked_pair()
    await assert_gossip_flows(a, b)
    await trio.testing.wait_all_tasks_blocked(0.02)  # So that the socket closes into TIME_WAIT.
    await fleet.stop(b)
    b = await fleet.start("b", port=port_of(b))
    await until(lambda: not a.links)
    await connect(a, b)


async def test_a_node_is_reached_by_name(fleet):
    a, b = await fleet.start("a"), await fleet.start("b", host="localhost")
    assert b.transport.addresses == [f"/ip4/127.0.0.1/tcp/{port_of(b)}/p2p/{b.id}"]
    await a.transport.dial(f"/dns/localhost/tcp/{port_of(b)}/p2p/{b.id}")
    await until(lambda: b.links)


@pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6 loopback")
async def test_a_node_is_reached_over_ipv6(fleet):
    a, b = await fleet.start("a"), await fleet.start("b", host="::1")
    assert b.address.startswith("/ip6/::1/")
    await connect(a, b)
    await assert_can_talk(a, b)


@pytest.mark.parametrize(
    ("host", "kind"),
    [("192.0.2.7", "ip4"), ("2001:db8::7", "ip6"), ("gpu-1.example", "dns"), ("1a", "dns")],
)
def test_an_advertised_place_is_an_address_that_others_accept(host, kind):
    assert endpoint_of(host, 65535) == f"/{kind}/{host}/tcp/65535"
    assert check_address(f"{endpoint_of(host, 1)}/p2p/{PEER}") == PEER


@pytest.mark.parametrize(
    "host",
    ["", "0.0.0.0", "::", "192.0.2", "192.0.2.256", "fe80::1%eth0", "http://a", "a b", "a." * 127],
    ids=lambda host: host[:12],
)
def test_a_host_that_nobody_could_dial_is_not_advertised(host):
    with pytest.raises(UsageError, match=r"Others cannot dial.*--advertise"):
        endpoint_of(host, 7857)


@pytest.mark.parametrize("port", [0, 65536])
def test_a_port_that_nobody_could_dial_is_not_advertised(port):
    with pytest.raises(UsageError, match=r"outside 1 to 65535.*--advertise"):
        endpoint_of("127.0.0.1", port)


async def test_advertised_endpoints_replace_the_addresses_that_a_node_listens_on(fleet):
    endpoints = [endpoint_of("localhost", 1), endpoint_of("::1", 2)]
    node, peer_id = await fleet.start("a", advertised=endpoints), peer_id_of(seed_of("a"))
    assert node.transport.addresses == [f"{endpoint}/p2p/{peer_id}" for endpoint in endpoints]


def test_a_wildcard_gives_the_interfaces_that_others_can_dial_with_loopback_last(monkeypatch):
    def hosts(bound):
        return [each.split("/")[2] for each in addresses.own_addresses(bound, 1, PEER)]

    found = ["ip4/127.0.0.1", "ip4/169.254.0.9", "ip4/192.0.2.7", "ip6/fe80::1", "ip6/2001:db8::7"]
    monkeypatch.setattr(addresses, "get_available_interfaces", lambda _: [f"/{f}" for f in found])
    assert hosts("0.0.0.0") == ["192.0.2.7", "127.0.0.1"]
    assert hosts("::") == ["192.0.2.7", "2001:db8::7", "::1"]
    found += [f"ip4/198.51.100.{number}" for number in range(20)]
    assert len(hosts("0.0.0.0")) == 8
