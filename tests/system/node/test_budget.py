"""Under a budget, peers still hold the signed bytes, through all of a trainer's life."""

import shutil

import numpy as np
import pytest
import trio

from checkpoints import files_of
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import open_all
from pulsenet._format import control
from pulsenet._format.budget import NO_BUDGET, Budget
from system.node.cluster import ask, wait

LIMIT = 3000
BUDGET = Budget(max_patch_bytes=LIMIT)


@pytest.fixture
def cluster(cluster):
    cluster.run.share = 0.3
    return cluster


async def publish(trainer, folder, budget=NO_BUDGET):
    with open_all(select(folder).files) as files:
        return await ask(trainer, control.Publish(list(files), None, {}, None, budget), files)


async def expect(peer, record, checkpoint):
    """The residual is what the peer's files lack of the trainer's checkpoint."""
    await wait(peer, record.version, timeout=30)
    status = peer.status()
    ours, theirs = files_of(status.path), files_of(checkpoint)
    shards = [
        [np.frombuffer(f[n][::-1][: len(f[n]) & ~1], "u2") for f in (ours, theirs)] for n in ours
    ]
    assert status.hash == record.state.hex()
    assert status.residual == record.residual == sum((a != b).sum() for a, b in shards)
    assert (status.exact, status.residual_max) == (ours == theirs, record.residual_max)


async def test_a_restart_changes_nothing_that_is_sent(cluster, autojump_clock):
    steady = await cluster.trainer("steady", budget=BUDGET)
    for checkpoint in [cluster.run.step() for _ in range(4)]:
        restarted = await cluster.trainer("restarted", budget=BUDGET)
        one, other = [(await publish(node, checkpoint)).record for node in (steady, restarted)]
        assert (one.state, one.sweep, one.residual) == (other.state, other.sweep, other.residual)
        await cluster.stop(restarted)
    assert one.sweep


async def test_a_rollback_and_a_resume_tell_what_is_held_back(cluster, autojump_clock):
    trainer, peer = await cluster.trainer(budget=BUDGET), await cluster.peer()
    steps = [cluster.run.step() for _ in range(4)]
    records = [(await publish(trainer, each)).record for each in steps]
    assert [each.exact for each in records] == [True, False, False, False]
    for version in 2, 1, 4:
        record = (await ask(trainer, control.Rollback(version))).record
        assert record.state == records[version - 1].state
        await expect(peer, record, steps[version - 1])
    resumed = (await publish(trainer, steps[1])).record
    assert resumed.patch_bytes <= LIMIT
    await expect(peer, resumed, steps[1])
    exact = (await publish(trainer, steps[1], Budget(exact=True))).record
    assert exact.exact
    for node in peer, await cluster.peer("late"):
        await expect(node, exact, steps[1])


async def test_a_job_that_lost_its_folder_keeps_its_residual(cluster, autojump_clock, tmp_path):
    settings = {"budget": BUDGET, "key_file": tmp_path / "key"}
    trainer, peer = await cluster.trainer(**settings), await cluster.peer()
    for checkpoint in [cluster.run.step() for _ in range(3)]:
        await expect(peer, (await publish(trainer, checkpoint)).record, checkpoint)
    await cluster.stop(trainer)
    shutil.rmtree(trainer.settings.data_dir)
    moved = await cluster.trainer("moved", via=["peer"], **settings)
    await trio.sleep(10)
    recovered = (await ask(moved, control.Recover())).record
    assert (recovered.restores, recovered.exact) == (3, False)
    await expect(peer, recovered, checkpoint)
    record = (await publish(moved, checkpoint := cluster.run.step())).record
    assert record.patch_bytes <= LIMIT
    await expect(peer, record, checkpoint)


async def test_a_publish_overrides_only_the_options_that_it_gives(cluster, autojump_clock):
    trainer = await cluster.trainer(budget=Budget(max_patch_bytes=LIMIT, keep_exact=("norm",)))
    await cluster.publish(trainer)
    done = await publish(trainer, cluster.run.step(), Budget(max_patch_bytes=2 * LIMIT))
    assert LIMIT < done.record.patch_bytes <= 2 * LIMIT
    assert "'norm' names no tensor" in done.notes[-1]


async def test_watched_checkpoints_keep_to_the_nodes_budget(cluster, autojump_clock):
    trainer = await cluster.trainer(budget=BUDGET, watch=cluster.run.folder)
    for version in 1, 2:
        checkpoint = cluster.run.step()
        await wait(trainer, version, timeout=600)
    record = trainer.replica.current.record
    assert record.patch_bytes <= LIMIT
    await expect(trainer, record, checkpoint)
