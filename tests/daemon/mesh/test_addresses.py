import pytest

from pulsenet_daemon.mesh.addresses import closeness, for_others, for_ticket, is_loopback, is_public


def at(*hosts):
    return tuple(f"/{host}/tcp/1/p2p/a" for host in hosts)


@pytest.mark.parametrize(
    ("host", "loopback", "public"),
    [
        ("ip4/127.0.0.2", True, False),
        ("ip6/::1", True, False),
        ("ip4/10.0.0.1", False, False),
        ("ip4/100.64.0.1", False, False),
        ("ip6/fd00::1", False, False),
        ("ip4/11.0.0.1", False, True),
        ("ip6/2a00::1", False, True),
        ("dns/gpu.example", False, True),
    ],
)
def test_an_address_shows_from_where_it_can_be_dialled(host, loopback, public):
    assert (is_loopback(*at(host)), is_public(*at(host))) == (loopback, public)


def test_loopback_is_passed_on_only_if_there_is_nothing_else():
    assert for_others(at("ip4/127.0.0.1", "ip4/10.0.0.1", "ip6/::1")) == at("ip4/10.0.0.1")
    assert for_others(at("ip4/127.0.0.1", "ip6/::1")) == at("ip4/127.0.0.1", "ip6/::1")


def test_a_ticket_names_a_member_by_its_public_address():
    own, member = at("ip4/10.0.0.1"), at("ip4/10.0.0.2", "ip4/11.0.0.1")
    assert for_ticket(own, [member]) == at("ip4/10.0.0.1", "ip4/11.0.0.1")


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (at("ip4/10.1.2.200"), 2),
        (at("ip4/10.1.3.3"), 1),
        (at("ip4/10.2.2.3"), 0),
        (at("ip6/fd00:0:1:2::9"), 2),
        (at("ip6/fd00:0:1:3::3"), 1),
        (at("ip6/fd00:0:2:2::3"), 0),
        (at("ip4/10.2.2.3", "ip4/10.1.2.4", "ip6/fd00:0:1:2::9"), 2),
        (at("ip4/127.0.0.1"), 0),
        (at("dns/gpu.example"), 0),
        (["", "nonsense", "/ip4/10.1.2/tcp/1"], 0),
        ([], 0),
    ],
    ids=str,
)
def test_hosts_are_as_close_as_their_closest_networks(theirs, expected):
    ours = at("ip4/10.1.2.3", "ip6/fd00:0:1:2::3", "ip4/127.0.0.1", "dns/gpu.example")
    assert closeness(ours, theirs) == closeness(theirs, ours) == expected
