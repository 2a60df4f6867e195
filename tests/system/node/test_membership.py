"""A revoked or expired ticket gets nothing more from anybody, and its holder is told so."""

import time

import pytest
import trio

from pulsenet import PulsenetError, UsageError, WaitTimeoutError
from pulsenet._format import control, invitation, signing
from system.node.cluster import ask, invite, wait


async def with_members(cluster, seconds=None):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    ticket = await invite(trainer, "guest", seconds)
    members = [await cluster.peer(name, ticket, via=["peer"]) for name in ("one", "two")]
    await cluster.publish(trainer, pause=2)
    return trainer, peer, members


async def assert_shut_out(cluster, trainer, members, why):
    await trio.sleep(3)
    heard = []
    cluster.network.tamper = lambda _, to, protocol, message: (
        heard.append(protocol) or message if to in ("one", "two") else message
    )
    await cluster.publish(trainer, pause=20)
    assert set(heard) <= {"admission"}
    for member in members:
        await cluster.expect(member, 1)
        status = member.status()
        assert (status.state, status.head, why in status.reason) == ("stuck", 1, True)
        assert status.peers == []
        with pytest.raises(WaitTimeoutError, match="cannot see the fleet"):
            await wait(member, fleet=1)


async def test_a_revoked_ticket_is_shut_out_by_every_member(cluster, autojump_clock, caplog):
    cluster.network.cut("trainer", "two")
    trainer, _, members = await with_members(cluster)
    assert await ask(trainer, control.Revoke("guest")) == control.Revoked(["one", "two"])
    await assert_shut_out(cluster, trainer, members, "The ticket 'guest' is revoked.")
    assert caplog.text.count("ERROR    pulsenet.network") == 2
    assert await wait(trainer, fleet=1, timeout=0) == 2


async def test_a_host_that_ignores_its_revocation_gets_nothing_either(cluster, autojump_clock):
    trainer, _, members = await with_members(cluster)
    for member in members:
        member.mesh.membership.learn = lambda _: trio.sleep(0)
    await ask(trainer, control.Revoke("guest"))
    await cluster.publish(trainer, pause=20)
    assert [member.status().version for member in members] == [1, 1]


async def test_an_expiry_closes_live_links(cluster, autojump_clock, monkeypatch):
    trainer, _, members = await with_members(cluster, seconds=3600)
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    await assert_shut_out(cluster, trainer, members, "The ticket 'guest' expired at 20")


async def test_a_member_that_was_away_learns_of_a_revocation_and_keeps_it(cluster, autojump_clock):
    trainer, peer, members = await with_members(cluster)
    for node in peer, *members:
        await cluster.stop(node)
    await ask(trainer, control.Revoke("guest"))
    peer = await cluster.peer()
    await cluster.publish(trainer, pause=1)
    await cluster.stop(trainer)
    await cluster.stop(peer)
    await cluster.peer()
    member = await cluster.peer("one", members[0].identity.ticket)
    await trio.sleep(5)
    assert (member.status().head, "is revoked" in member.status().reason) == (1, True)


async def test_a_name_can_be_invited_again_and_revoked_again(cluster, autojump_clock):
    trainer, _, (member, old) = await with_members(cluster)
    for state in "current", "current":
        await ask(trainer, control.Revoke("guest"))
        await trio.sleep(3)
        assert member.status().state == "stuck"
        await cluster.stop(member)
        member = await cluster.peer("one", await invite(trainer, "guest"))
        await cluster.publish(trainer)
        await cluster.expect(member)
        assert (member.status().state, old.status().state) == (state, "stuck")


async def test_a_revocation_that_the_trainer_did_not_sign_counts_for_nothing(
    cluster, autojump_clock
):
    trainer, peer, members = await with_members(cluster)
    forged = invitation.sign_revocation(signing.new_secret(), invitation.Revocation("guest", 0))
    peer.mesh.membership.revocations.signed = {"guest": forged}
    await cluster.publish(trainer, pause=2)
    for member in members:
        await cluster.expect(member)
    reasons = {each.name: each.reason for each in trainer.status().peers}
    assert "revocation is not signed" in reasons["peer"]


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("geust", PulsenetError, "These were made: guest, guest-"),
        ("one", PulsenetError, "That is a host, which holds guest"),
        ("trainer", UsageError, "trainer's own invitation"),
    ],
)
async def test_a_mistaken_name_revokes_nothing(cluster, autojump_clock, name, error, words):
    trainer, peer, _ = await with_members(cluster)
    with pytest.raises(error, match=words):
        await ask(trainer, control.Revoke(name))
    with pytest.raises(PulsenetError, match="Only the trainer can revoke"):
        await ask(peer, control.Revoke("guest"))
    assert trainer.mesh.membership.revocations.signed == {}


async def test_a_revoked_host_that_can_dial_nobody_is_told_by_those_who_dial_it(
    cluster, autojump_clock
):
    ticket = await invite(trainer := await cluster.trainer(), "relay")
    await cluster.stop(trainer)
    cluster.network.behind_nat = {"trainer"}
    relay = await cluster.peer("relay", ticket, role="relay")
    trainer = await cluster.trainer(via=["relay"])
    await cluster.publish(trainer, pause=1)
    await ask(trainer, control.Revoke("relay"))
    await trio.sleep(10)
    assert "The ticket 'relay' is revoked" in relay.status().reason
    await cluster.stop(relay)
    await cluster.expect(await cluster.peer("relay", await invite(trainer, "relay")))
