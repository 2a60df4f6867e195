"""Strangers, liars and forks get nowhere, and `status` says what happened."""

import shutil

import msgspec
import pytest
import trio

from pulsenet import PulsenetError, WaitTimeoutError
from pulsenet._format import invitation, signing
from pulsenet._format.record import sign_record
from pulsenet._format.ticket import Ticket
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, STATUS_PROTOCOL
from system.node.cluster import wait

LIES = {
    "flipped": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "short": lambda data: data[:-1],
}


def reasons(node):
    return {peer.name: peer.reason for peer in node.status().peers}


async def test_a_stranger_learns_nothing_but_that_it_was_refused(cluster, autojump_clock):
    trainer = await cluster.trainer()
    await cluster.publish(trainer)
    heard = []
    cluster.network.tamper = lambda _, to, protocol, message: (
        heard.append(message) or message if to == "stranger" else message
    )
    ticket = Ticket(invitation.invite(signing.new_secret(), "x"), cluster.ticket.addresses)
    stranger = await cluster.peer("stranger", ticket)
    await trio.sleep(3)
    assert heard
    assert all(b"refusal" in message and b"trainer" not in message for message in heard)
    assert (stranger.status().head, trainer.status().peers) == (None, [])
    assert "for another channel" in stranger.status().reason


@pytest.mark.parametrize("lie", LIES.values(), ids=LIES)
@pytest.mark.parametrize("joining", [True, False], ids=["segments", "chunks"])
async def test_a_liar_is_named_and_the_data_comes_from_another(
    cluster, autojump_clock, lie, joining
):
    trainer, liar = await cluster.trainer(), await cluster.peer("liar")
    await cluster.publish(trainer)
    cluster.network.cut("trainer", "peer")
    peer = None if joining else await cluster.peer(via=["liar"])
    await trio.sleep(1)
    cluster.network.tamper = lambda sender, _, protocol, message: (
        lie(message)
        if (sender, protocol) == ("liar", FETCH_PROTOCOL) and message[900:]
        else message
    )
    await cluster.publish(trainer)
    await cluster.expect(liar)
    peer = peer or await cluster.peer(via=["liar"])
    await trio.sleep(3)
    assert peer.status().version == (None if joining else 1)
    assert "sending bad data" in reasons(peer)["liar"]
    cluster.network.heal("trainer", "peer")
    await cluster.expect(peer, seconds=10)


async def test_a_peer_that_withholds_what_it_offers_is_routed_around(
    cluster, autojump_clock, monkeypatch
):
    trainer, mute = await cluster.trainer(), await cluster.peer("mute")
    await cluster.publish(trainer)
    await cluster.expect(mute)
    monkeypatch.setattr(mute._conversations.uploader, "serve", lambda *_: trio.sleep_forever())
    cluster.network.cut("trainer", "peer")
    peer = await cluster.peer(via=["mute"])
    await trio.sleep(2)
    assert peer.status().version is None
    cluster.network.heal("trainer", "peer")
    await cluster.expect(peer, seconds=25)


async def test_a_forged_head_is_refused_and_not_passed_on(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await trio.sleep(1)
    record = await cluster.publish(trainer)
    secret = signing.new_secret()
    forged = msgspec.structs.replace(record, version=2, channel=signing.public_key(secret))
    assert not peer.overhear(sign_record(secret, forged).encoded)
    assert not peer.overhear(trainer.replica.store.chain.head.encoded)  # A replay.
    assert peer.status().head == 1


async def test_a_malformed_report_ends_only_that_link(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.peer("noisy")
    cluster.network.tamper = lambda sender, _, protocol, message: (
        b"\xc1" if (sender, protocol) == ("noisy", STATUS_PROTOCOL) else message
    )
    await cluster.publish(trainer, steps=2)
    await cluster.expect(peer)
    assert "A report is malformed" in reasons(trainer)["noisy"]


@pytest.mark.parametrize("steps_on_the_fork", [1, 3])
async def test_a_fork_is_reported_and_never_followed(cluster, autojump_clock, steps_on_the_fork):
    trainer, peer = await cluster.trainer(), await cluster.peer()
    await cluster.publish(trainer)
    shutil.copytree(cluster.folder / "trainer", cluster.folder / "twin", symlinks=True)
    await cluster.publish(trainer)
    await cluster.expect(peer)
    original = cluster.published[2]
    twin = await cluster.trainer("twin")
    await cluster.publish(twin, steps=steps_on_the_fork)
    await cluster.stop(peer)
    peer = await cluster.peer(via=["twin"])
    await trio.sleep(15)
    cluster.published[2] = original
    await cluster.expect(peer, 2)
    for node in peer, twin:
        assert (node.status().state, "forked" in node.status().reason) == ("stuck", True)
    with pytest.raises(WaitTimeoutError, match=r"peer has no version\. The chain has forked"):
        await wait(twin, 2, fleet=1)
    with pytest.raises(WaitTimeoutError, match="forked"):
        await wait(peer, ready=True)

    await cluster.stop(twin)
    await trio.sleep(40)
    assert (peer.status().state, peer.status().head) == ("current", 2)


async def test_a_peer_cannot_publish(cluster, autojump_clock):
    await cluster.trainer()
    with pytest.raises(PulsenetError, match="Only the trainer can publish"):
        await cluster.publish(await cluster.peer())
