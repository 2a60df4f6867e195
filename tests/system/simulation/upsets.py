"""Events in which the trainer goes back, or loses track of its chain."""

import shutil

from pulsenet._format import control


async def roll_back(world, promises):
    old = world.chance.choice(list(promises.records.values())[-4:]).record
    if reply := await world.hosts[0].ask(control.Rollback(old.version)):
        is_right = reply.record.step == old.step or promises.may_fork(old.version)
        promises.require(1, is_right, f"the rollback to version {old.version} has other weights")


async def recover(world, promises):
    await world.recover()


async def lose_trainer(world, promises):
    await _replace_trainer(world, promises, lambda folder: None)


async def restore_trainer(world, promises):
    """It forks if it publishes before it hears from a peer."""
    trainer, backup = world.hosts[0], world.folder / f"backup-{world.chance.getrandbits(32)}"
    shutil.copytree(trainer.folder, backup, ignore=shutil.ignore_patterns("weights"))
    damaged, head = dict(trainer.damaged), trainer.head

    def restore(folder):
        backup.rename(folder)
        trainer.damaged |= damaged
        promises.forks_after = min(promises.forks_after, head)

    await world.offer()
    await world.a_while()
    await _replace_trainer(world, promises, restore)


async def _replace_trainer(world, promises, refill):
    async with (trainer := world.hosts[0]).stopped():
        if not promises.can_wipe(trainer):
            return
        trainer.wipe()
        refill(trainer.folder)
        world.is_trainer_replaced = True
    await world.offer()
    await world.recover()
