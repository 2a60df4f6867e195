"""Events in which the trainer goes back, or loses track of its chain."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import trio

from annexes import ANNEX
from pulsenet._format import control
from pulsenet_daemon.trainer import keyfile


async def roll_back(world, promises):
    old = world.chance.choice(list(promises.records.values())[-4:]).record
    if reply := await world.hosts[0].ask(control.Rollback(old.version)):
        is_right = reply.record.step == old.step or promises.may_fork(old.version)
        promises.require(1, is_right, f"the rollback to version {old.version} has other weights")


async def publish_by_mistake(world, promises):
    """A model of half the size, and then others in which every weight differs."""
    trainer, weights, replies = world.hosts[0], world.run.weights, []
    node, first = trainer.node, weights[0]
    for _ in range(3):
        weights[0] = world.run.random.integers(2**15, size=first.size // 2, dtype=first.dtype)
        replies.append(await world.offer())
    weights[0] = first
    if not all(replies) or not (good := promises.records.get(replies[0].record.version - 1)):
        return
    located = await trainer.ask(control.Locate(good.version, 5, False))
    is_jump = good.record.dense_bytes > 1.1 * replies[0].record.dense_bytes
    is_upset = trainer.damaged or trainer.was_short_of_disk or world.is_trainer_replaced
    if is_jump and trainer.node is node and trainer.head <= good.version + 20 and not is_upset:
        promises.require(4, located, f"mistakes have erased version {good.version}")


async def recover(world, promises):
    await world.recover()


async def lose_trainer(world, promises):
    await _replace_trainer(world, promises, lambda folder: None)


async def restore_trainer(world, promises):
    """It forks if it publishes before it hears from a peer."""
    trainer, backup = world.hosts[0], world.folder / f"backup-{world.chance.getrandbits(32)}"
    shutil.copytree(trainer.folder, backup, ignore=shutil.ignore_patterns("weights", ANNEX))
    damaged, head = dict(trainer.damaged), trainer.head

    def restore(folder):
        backup.rename(folder)
        trainer.damaged |= damaged
        promises.forks_after = min(promises.forks_after, head)

    await world.offer()
    await world.a_while()
    await _replace_trainer(world, promises, restore)


async def replace_behind_a_laggard(world, promises):
    """Only a peer that has missed some steps answers the new trainer, until it has recovered."""
    trainer, laggard = world.hosts[0], world.any_peer()
    others = [host for host in world.hosts[1:] if host is not laggard]

    def lose_members(folder):
        # After a recovery, only that file keeps the next one's number above it.
        if world.chance.random() < 0.5 and max(promises.records) == len(promises.records):
            (world.folder / "channel.key.members").unlink(missing_ok=True)

    with _apart(world, [laggard], others):
        with _apart(world, [laggard], [trainer]):
            for _ in range(2):
                await world.offer()
                await trio.sleep(0.2)
        with _apart(world, [trainer], others):
            if await _start_afresh(world, promises, lose_members):
                await trainer.ask(control.Recover())
            await world.a_while()
    await world.a_while()


async def join_late(world, promises):
    """Once all is calm, a new host can have each anchor that an undamaged neighbour offers."""
    late = world.any_peer()
    holders = [host for host in world.hosts if host is not late and not host.damaged]
    if not holders or promises.may_fork(max(promises.records)):
        return
    async with late.stopped():
        late.wipe()
    if await promises.converge(is_scrubbed=False):
        return
    await trio.sleep(1)
    for holder in holders:
        chain = holder.node.replica.store.chain
        *_, oldest = chain.history()
        is_linked = any(each.id == holder.name for each in late.node.mesh.neighbours)
        if is_linked and oldest.version == max(oldest.since, 1):
            for version in filter(chain.get, holder.node.replica.holdings.anchors):
                located = await late.ask(control.Locate(version, 30, False))
                promises.require(4, located, f"{late.name} lacks {holder.name}'s version {version}")
                promises.check_located(late, Path(located.path), located.record)


@contextmanager
def _apart(world, some, others):
    pairs = [(one.name, other.name) for one in some for other in others]
    for pair in pairs:
        world.network.cut(*pair)
    yield
    for pair in pairs:
        world.network.heal(*pair)


async def _replace_trainer(world, promises, refill):
    if await _start_afresh(world, promises, refill):
        await world.offer()
        await world.recover()


async def _start_afresh(world, promises, refill):
    async with (trainer := world.hosts[0]).stopped():
        if can_wipe := promises.can_wipe(trainer):
            trainer.wipe()
            refill(trainer.folder)
            world.is_trainer_replaced = True
            promises.noted = keyfile.read_members(trainer.settings["key_file"]).highest
    return can_wipe
