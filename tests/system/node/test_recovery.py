"""A recovery never takes the fleet back, and hides no history from a host that joins after it."""

import shutil

import pytest
import trio

from checkpoints import files_of, flip_byte
from pulsenet import PulsenetError
from pulsenet._format import control, wire
from pulsenet._store.chain import Chain
from pulsenet_daemon.sync import heads, history
from pulsenet_daemon.trainer import keyfile
from pulsenet_daemon.transfer.answers import Answers
from system.node.cluster import ask, wait
from system.node.scenes import following, stored

JUMP = 1000


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "channel.key"


async def all_stopped(cluster, key_file, members=True):
    """The trainer's folder is lost at version 6, which `ahead` has. `peer` has version 3."""
    trainer, peer = await following(cluster, key_file=key_file)
    await cluster.stop(peer)
    ahead = await cluster.peer("ahead")
    await cluster.publish(trainer, steps=3)
    await cluster.expect(ahead)
    for node in ahead, trainer:
        await cluster.stop(node)
    shutil.rmtree(trainer.settings.data_dir)
    if not members:
        key_file.with_name("channel.key.members").unlink()


async def expect_restored(cluster, nodes, version):
    await trio.sleep(20)
    recovery = nodes[0].status().version
    assert recovery > JUMP
    cluster.published[recovery] = cluster.published[version]
    for node in nodes:
        await cluster.expect(node, recovery)
        assert (node.status().state, node.status().reason) == ("current", None)


async def exported(node, version):
    return files_of((await ask(node, control.Locate(version, None, patient=False))).path)


async def logged(node):
    return [record.version for record in (await ask(node, control.GetLog(None, 99))).records]


async def test_with_recover_it_waits_for_the_weights_that_the_members_file_knows_of(
    cluster, autojump_clock, key_file
):
    await all_stopped(cluster, key_file)
    peer, trainer = await cluster.peer(), await cluster.trainer(key_file=key_file, recover=True)
    await trio.sleep(50)
    assert (trainer.status().head, peer.status().head) == (3, 3)
    assert peer.status().trainer == "lost"
    assert "of version 6 or later" in trainer.status().reason
    await expect_restored(cluster, [trainer, peer, await cluster.peer("ahead")], 6)


async def test_by_hand_the_next_publish_is_then_the_recovery(cluster, autojump_clock, key_file):
    await all_stopped(cluster, key_file)
    peer, trainer = await cluster.peer(), await cluster.trainer(key_file=key_file)
    for _ in range(2):
        assert (await ask(trainer, control.Recover())).record is None
    assert (await cluster.publish(trainer)).is_recovery
    for node in peer, await cluster.peer("ahead"):
        await cluster.expect(node, seconds=10)


async def test_a_rollback_goes_back_although_it_is_the_recovery(cluster, autojump_clock, key_file):
    await all_stopped(cluster, key_file)
    peer, trainer = await cluster.peer(), await cluster.trainer(key_file=key_file)
    await ask(trainer, control.Recover())
    await cluster.expect(trainer, 3)
    await ask(trainer, control.Rollback(2))
    await expect_restored(cluster, [trainer, peer, await cluster.peer("ahead")], 2)


@pytest.mark.parametrize("sign", ["gossip", "a neighbour that has gone", "roster", "a later file"])
async def test_any_sign_of_newer_weights_keeps_older_ones_from_being_restored(
    cluster, autojump_clock, key_file, sign
):
    await all_stopped(cluster, key_file, members=False)
    peer, trainer = await cluster.peer(), await cluster.trainer(key_file=key_file)
    await cluster.expect(trainer, 3, seconds=10)
    newest = Chain(cluster.folder / "ahead/store/records", trainer.replica.store.chain.channel)
    if sign == "gossip":
        trainer.overhear(newest.head.encoded)
        await trio.sleep(40)
    elif sign == "a neighbour that has gone":
        newest.files.remove(4)  # So its head cannot be linked up.
        ahead = await cluster.peer("ahead")
        await trio.sleep(5)
        await cluster.stop(ahead)
        await trio.sleep(40)
    elif sign == "roster":
        newest.files.remove(4)
        cluster.network.cut("ahead", "trainer")
        await cluster.peer("ahead", via=["peer"])
        await trio.sleep(15)
    else:
        keyfile.save_members(key_file, keyfile.Members(highest=6))
        await trio.sleep(2)
    assert (await ask(trainer, control.Recover())).record is None
    assert peer.status().version == 3


async def test_so_does_news_that_comes_just_before_the_signing(
    cluster, autojump_clock, key_file, monkeypatch
):
    await all_stopped(cluster, key_file, members=False)
    await cluster.peer()
    trainer = await cluster.trainer(key_file=key_file)
    newest = Chain(cluster.folder / "ahead/store/records", trainer.replica.store.chain.channel)
    publish = trainer.reconciler.publish

    async def overtaken(prepare):
        trainer.overhear(newest.head.encoded)
        return await publish(prepare)

    monkeypatch.setattr(trainer.reconciler, "publish", overtaken)
    assert (await ask(trainer, control.Recover())).record is None


async def test_and_so_does_a_shorter_branch_that_was_signed_later(cluster, autojump_clock):
    trainer = await cluster.trainer()
    await cluster.publish(trainer)
    shutil.copytree(cluster.folder / "trainer", cluster.folder / "backup", symlinks=True)
    await cluster.publish(trainer, steps=2)
    await cluster.stop(trainer)
    backup, peer = await cluster.trainer("backup"), await cluster.peer(via=["backup"])
    await cluster.expect(peer, (await cluster.publish(backup)).version)
    await cluster.stop(backup)
    trainer = await cluster.trainer()
    await trio.sleep(10)
    assert "forked" in trainer.status().reason
    assert (await ask(trainer, control.Recover())).record is None


async def test_a_damaged_record_keeps_older_weights_from_being_restored(cluster, autojump_clock):
    trainer, peer = await following(cluster)
    await cluster.stop(peer)
    await cluster.publish(trainer)
    await cluster.stop(trainer)
    flip_byte(stored(trainer, "records")[-1])
    shutil.rmtree(trainer.settings.weights_dir)
    (trainer.settings.data_dir / "position").unlink()
    await cluster.expect(trainer := await cluster.trainer(), 3)
    assert (await ask(trainer, control.Recover())).record is None


async def test_a_replaced_trainer_does_not_lower_the_version_beside_the_key(
    cluster, autojump_clock, key_file
):
    await following(cluster, key_file=key_file)
    keyfile.save_members(key_file, keyfile.Members(highest=JUMP))
    await cluster.peer("new")
    await trio.sleep(5)
    assert keyfile.read_members(key_file).highest == JUMP


@pytest.mark.parametrize("automatic", [False, True])
async def test_a_peer_that_nobody_knew_of_keeps_its_newer_weights_and_the_fleet_gets_them(
    cluster, autojump_clock, key_file, automatic
):
    await all_stopped(cluster, key_file, members=False)
    peer = await cluster.peer()
    trainer = await cluster.trainer(key_file=key_file, recover=automatic)
    if not automatic:
        await ask(trainer, control.Recover())
    await wait(peer, JUMP, timeout=30)
    ahead = await cluster.peer("ahead")
    if not automatic:
        await trio.sleep(20)
        await cluster.expect(ahead, 6)
        assert "weights of version 3, although version 6 was" in ahead.status().reason
        assert "did not know of version 6" in trainer.status().reason
        assert (await ask(trainer, control.Recover())).record.restores == 6
    await expect_restored(cluster, [trainer, peer, ahead], 6)


async def test_it_keeps_them_through_a_second_recovery_too(cluster, autojump_clock, key_file):
    await all_stopped(cluster, key_file, members=False)
    await cluster.peer()
    trainer = await cluster.trainer(key_file=key_file)
    for _ in range(2):
        assert (await ask(trainer, control.Recover())).record.restores == 3
    ahead = await cluster.peer("ahead")
    await trio.sleep(3)
    assert (ahead.status().state, ahead.status().version) == ("stuck", 6)


async def test_that_peer_moves_to_the_next_publish_and_not_by_way_of_the_older_weights(
    cluster, autojump_clock, key_file
):
    await all_stopped(cluster, key_file, members=False)
    peer, trainer = await cluster.peer(), await cluster.trainer(key_file=key_file)
    await ask(trainer, control.Recover())
    await wait(peer, JUMP)
    cluster.network.cut("peer", "trainer")
    record = await cluster.publish(trainer)
    head = trainer.replica.store.chain.head
    await cluster.stop(trainer)
    peer.overhear(head.encoded)  # It has the record, and only the recovery's weights.
    await trio.sleep(1)
    ahead = await cluster.peer("ahead", via=["peer"])
    await trio.sleep(20)
    assert (ahead.status().head, ahead.status().version) == (record.version, 6)
    await cluster.trainer()
    await cluster.expect(ahead, seconds=30)


@pytest.fixture(params=["this release", "0.1.0"])
def neighbours(request, monkeypatch):
    """With batches of two. A node of 0.1.0 ignores the key `newest`."""
    for module in wire, heads, history:
        monkeypatch.setattr(module, "RECORDS_PER_REPLY", 2)
    named = Answers.named

    def as_released(answers, asked):
        is_new = isinstance(asked, wire.GetRecords)
        return named(answers, wire.GetRecords(asked.first, asked.last) if is_new else asked)

    if request.param == "0.1.0":
        monkeypatch.setattr(Answers, "named", as_released)


async def test_a_host_that_joins_after_recoveries_has_the_history_of_any_late_joiner(
    cluster, autojump_clock, neighbours
):
    trainer, _ = await following(cluster, steps=5)
    for name in "late", "later":
        record = (await ask(trainer, control.Recover())).record
        cluster.published[record.version] = cluster.published[record.restores]
        await cluster.publish(trainer, steps=3)
        await cluster.expect(late := await cluster.peer(name))
        assert await exported(late, record.restores - 1) == cluster.published[record.restores - 1]
        await trio.sleep(40)
        assert (await ask(late, control.Lookup(2))).record.version == 2
        assert await logged(late) == sorted(cluster.published, reverse=True)


async def test_also_when_the_recovery_names_no_earlier_version(cluster, autojump_clock, key_file):
    await all_stopped(cluster, key_file)
    trainer = await cluster.trainer(key_file=key_file, recover=True)
    await cluster.publish(trainer)
    await cluster.expect(ahead := await cluster.peer("ahead"), seconds=10)
    await cluster.expect(late := await cluster.peer("late", via=["ahead"]))
    await trio.sleep(1)
    assert await exported(late, 2) == cluster.published[2]
    assert await logged(late) == await logged(ahead)


async def test_a_late_joiner_takes_nothing_of_an_abandoned_branch(cluster, autojump_clock):
    trainer, peer = await following(cluster, steps=1)
    shutil.copytree(cluster.folder / "trainer", cluster.folder / "backup", symlinks=True)
    await cluster.publish(trainer, steps=2)
    await cluster.expect(peer)
    for node in trainer, peer:
        await cluster.stop(node)
    shutil.rmtree(cluster.folder / "trainer")
    (cluster.folder / "backup").rename(cluster.folder / "trainer")
    await cluster.publish(trainer := await cluster.trainer(recover=True))
    await wait(peer := await cluster.peer(), JUMP, timeout=90)
    cluster.network.cut("late", "trainer")
    await wait(late := await cluster.peer("late", via=["peer"]), JUMP, timeout=20)
    with pytest.raises(PulsenetError, match="not kept"):
        await exported(late, 2)
    cluster.network.heal("late", "trainer")
    await trio.sleep(90)
    assert await exported(late, 2) == cluster.published[2]
    assert await logged(late) == await logged(trainer) == [trainer.status().head, 2, 1]


async def test_recoveries_in_a_row_leave_the_versions_before_them(
    cluster, autojump_clock, key_file
):
    trainer, peer = await cluster.trainer(key_file=key_file), await cluster.peer()
    await cluster.publish(trainer, steps=4)
    for _ in range(3):
        await ask(trainer, control.Recover())
        await trio.sleep(2)
    await cluster.stop(trainer)
    assert await exported(peer, 2) == cluster.published[2]


async def test_a_new_host_looks_an_old_version_up_at_once(cluster, autojump_clock, monkeypatch):
    monkeypatch.setattr("pulsenet_daemon.sync.heads.RECORDS_PER_REPLY", 2)
    await cluster.publish(await cluster.trainer(anchor_every=2), steps=12)
    await cluster.expect(peer := await cluster.peer())
    assert (await ask(peer, control.Lookup(2))).record.version == 2
