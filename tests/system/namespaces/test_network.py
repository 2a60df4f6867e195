"""The rig's walls are real, or the tests beside this one would prove nothing."""

import socket

import pytest


def listen(host):
    with host.inside():
        return socket.create_server((host.address, 7857))


def dial(host, address, port=7857, timeout=30):
    with host.inside():
        socket.create_connection((address, port), timeout).close()


def assert_silent(host, address):
    with pytest.raises(TimeoutError):
        dial(host, address, timeout=0.3)


def test_a_nat_lets_in_only_its_mapped_port(network):
    nat, public = network.nat(), network.host()
    hidden = nat.host()
    nat.map_port(17857, hidden, 7857)
    with listen(hidden):
        dial(public, nat.router.address, 17857)
        assert_silent(public, nat.router.address)
        assert_silent(public, hidden.address)


def test_a_partition_parts_the_sides_until_it_heals(network):
    near, far, beside = (network.host() for _ in range(3))
    with listen(far):
        dial(near, far.address)
        with network.partition(far, beside):
            dial(beside, far.address)
            assert_silent(near, far.address)
        dial(near, far.address)


def test_only_what_leaves_a_site_crosses_its_uplink(network):
    site, outsider = network.site(), network.host()
    one, other, size = site.host(), site.host(), 50_000
    with listen(one) as server:
        for sender, copies in (other, 0), (outsider, 1):
            with sender.inside(), socket.create_connection((one.address, 7857), 30) as connection:
                connection.sendall(bytes(size))
            with server.accept()[0] as connection:
                connection.recv(size, socket.MSG_WAITALL)
            assert one.link.bytes_down() // size == copies
