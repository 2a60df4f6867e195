from system.namespaces.steps import PATIENCE, fleet_versions, invite, publish_to, start


def test_a_relay_joins_a_trainer_and_a_peer_that_are_both_behind_nat(network, shell):
    hidden, public = network.nat().host(), network.host()
    start(shell, hidden, "trainer", "serve")
    ticket = invite(shell)
    shell.stop("trainer")
    start(shell, public, "relay", "join", "--role", "relay", ticket)
    relay = "--peer", f"/ip4/{public.address}/tcp/7857/p2p/{shell.json('relay', 'status')['id']}"
    start(shell, hidden, "trainer", "serve", *relay)
    start(shell, network.nat().host(), "peer", "join", ticket, *relay)
    publish_to(shell, "peer")
    publish_to(shell, "peer")

    shell.on("trainer", "wait", "--fleet", 1, "--min-peers", 1, *PATIENCE)
    assert fleet_versions(shell) == {"peer": 2}


def test_a_ticket_leads_to_the_advertised_side_of_a_port_mapping(network, shell):
    nat = network.nat()
    hidden = nat.host()
    nat.map_port(17857, hidden, 7857)
    start(shell, hidden, "trainer", "serve", "--advertise", f"{nat.router.address}:17857")
    # Behind NAT too, so that only the peer's own dial can link the two.
    start(shell, network.nat().host(), "peer", "join", invite(shell))
    publish_to(shell, "peer")
