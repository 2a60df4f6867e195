from system.namespaces.steps import (
    PATIENCE,
    assert_reaches,
    fleet_versions,
    invite,
    publish_to,
    start,
)


def test_peers_behind_nat_follow_and_the_trainer_sees_them(network, shell):
    start(shell, network.host(), "trainer", "serve")
    for peer in "a", "b":
        start(shell, network.nat().host(), peer, "join", invite(shell))
    publish_to(shell, "a", "b")
    publish_to(shell, "a", "b")

    shell.on("trainer", "wait", "--fleet", 1, "--min-peers", 2, *PATIENCE)
    assert fleet_versions(shell) == {"a": 2, "b": 2}


def test_peers_that_are_cut_off_keep_their_version_and_then_catch_up(network, shell):
    start(shell, network.host(), "trainer", "serve")
    hosts, ticket = {peer: network.host() for peer in ("near", "a", "b")}, invite(shell)
    for peer, host in hosts.items():
        start(shell, host, peer, "join", ticket)
    first = publish_to(shell, *hosts)

    with network.partition(hosts["a"], hosts["b"]):
        publish_to(shell, "near")
        last = publish_to(shell, "near")
        for peer in "a", "b":
            assert_reaches(shell, peer, 1, first)
    for peer in "a", "b":
        assert_reaches(shell, peer, 3, last)


def test_hosts_with_only_ipv6_follow(network, shell):
    listen = "--listen", "[::]:7857"
    start(shell, network.host(ipv6_only=True), "trainer", "serve", *listen)
    start(shell, network.host(ipv6_only=True), "peer", "join", invite(shell), *listen)
    publish_to(shell, "peer")
    publish_to(shell, "peer")
