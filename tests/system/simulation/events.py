"""What can happen. Each event runs as a task, and undoes its fault before it returns.

To add one, write a function of the world and the promises, and give it a weight in `EVENTS`.
"""

import os
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import trio

from annexes import ANNEX
from checkpoints import flip_byte
from memory_network import Bottleneck
from pulsenet._format import control
from pulsenet._os import lease
from pulsenet._store.copies import version_of
from system.simulation import upsets
from system.simulation.disk import contents
from system.simulation.lies import LIES, forgery


async def publish(world, promises):
    await world.offer()


async def publish_burst(world, promises):
    for _ in range(3):
        await world.offer()


async def publish_dense(world, promises):
    for weights in world.run.weights:
        weights ^= world.run.random.integers(256, size=weights.size, dtype=np.uint16)
    await world.offer()


async def publish_new_layout(world, promises):
    weights = world.run.weights
    weights[2:] = [np.resize(weights[0], world.chance.randint(1, 600)) for _ in weights[1:3]]
    del weights[world.chance.randint(2, 4) :]
    await world.offer()


async def lose_gossip(world, promises):
    world.network.drop_gossip = True
    await world.offer()
    await world.a_while()
    world.network.drop_gossip = False


async def delay_gossip(world, promises):
    """It comes late, out of order, and some of it twice."""
    await lose_gossip(world, promises)
    for signed in world.chance.choices(list(promises.records.values())[-3:], k=4):
        await _announce(world.any_host(), signed.encoded)


async def forge_gossip(world, promises):
    for message in forgery(promises.records), world.chance.randbytes(100):
        await _announce(world.any_peer(), message)


async def drop_links(world, promises):
    host = world.any_host()
    await _in_a_transfer(world, host)
    _hang_up(host)


async def delay(world, promises):
    with _entry(world.delays, world.any_host(), world.chance.uniform(0.01, 0.5)):
        await world.a_while()


async def slow_link(world, promises):
    with _entry(world.bottlenecks, world.any_host(), Bottleneck(world.chance.choice([2e3, 2e4]))):
        await world.a_while()


async def partition(world, promises):
    names = [host.name for host in world.hosts]
    side = world.chance.sample(names, world.chance.randint(1, 2))
    pairs = [(a, b) for a in side for b in names if b not in side]
    for pair in pairs:
        world.network.cut(*pair)
    await world.a_while()
    for pair in pairs:
        world.network.heal(*pair)


async def freeze(world, promises):
    """As others see it: its links stay open, and nothing moves on them."""
    host, stall = world.any_host(), Bottleneck(1e9)
    stall.book(1e9 * (seconds := world.duration()))
    with _entry(world.bottlenecks, host, stall):
        await trio.sleep(seconds)


async def restart(world, promises):
    async with world.any_host().stopped():
        await world.a_while()


async def lose_memory(world, promises):
    async with (host := world.any_host()).stopped():
        if promises.can_wipe(host):
            shutil.rmtree(host.folder / ANNEX, ignore_errors=True)


async def restart_in_a_transfer(world, promises):
    await _in_a_transfer(world, host := world.any_host())
    async with host.stopped():
        pass


async def join_afresh(world, promises):
    async with (host := world.any_peer()).stopped():
        if promises.can_wipe(host):
            host.wipe()


async def damage_copy(world, promises, silently=False):
    host = world.any_host()
    copies = [copy for copy in host.copies[-2:] if copy.exists()]
    if path := _any_file(world, *copies):
        copy = path.parent
        host.damaged[copy] = silently or host.damaged.get(copy, False)
        if silently:
            _flip(world, path)
        elif world.chance.random() < 0.2:
            shutil.rmtree(copy.resolve())
        else:
            world.disk.touches[path] += 1
            _spoil(world, path)


async def damage_stored(world, promises, pattern):
    """Some damage shows only when the node starts."""
    host = world.any_host()
    if path := _any_file(world, *host.folder.glob(pattern)):
        host.damaged[path] = False
        world.disk.touches[path] += 1
        _spoil(world, path)
    if world.chance.random() < 0.3:
        async with host.stopped():
            pass


async def fill_disk(world, promises):
    (host := world.any_host()).was_short_of_disk = True
    folder = host.folder / world.chance.choice(["", "store", "weights"])
    world.disk.writes_left[folder] = world.chance.randrange(12)
    await world.offer()
    await world.a_while()
    world.disk.writes_left.pop(folder, None)


async def limit_disk(world, promises):
    """Files take whole blocks, so this is from too little for two copies to nearly enough."""
    async with (host := world.any_host()).stopped():
        host.settings["max_disk"] = world.chance.randint(50_000, 150_000)
        host.was_short_of_disk = True
        host.unlimited = {version_of(path) for path in host.folder.glob("*/v*")}
    await publish_burst(world, promises)
    await world.a_while()
    async with host.stopped():
        host.settings["max_disk"] = None


async def slow_disk(world, promises):
    world.threads.longest_lag = 0.1
    await world.a_while()
    world.threads.longest_lag = 0


async def lie(world, promises, protocol, twist):
    def tell(spoken, message):
        is_due = spoken == protocol and message
        return twist(message, world.chance, promises.records) if is_due else message

    with _entry(world.lies, host := world.any_peer(), tell):
        await world.offer()
        await world.a_while()
    _hang_up(host)  # An honest node does not know what to take back.


async def hold(world, promises, leased):
    """Without a lease, it only keeps the files open, as an engine that has mapped them does."""
    host = world.any_host()
    version = world.chance.choice([None, world.chance.choice(list(promises.records))])
    if not (located := await host.ask(control.Locate(version, 5, False))):
        return
    path = Path(located.path)
    promises.check_located(host, path, located.record)
    before = contents(path)
    with ExitStack() as held:
        files = {name: held.enter_context((path / name).open("rb")) for name in before}
        if leased:
            held.callback(os.close, lease.hold(path))
        promises.readers[host] += 1
        for _ in range(2):
            await world.offer()
            await trio.sleep(0.2)
        await world.a_while()
        after = contents(path) if leased else {name: file.read() for name, file in files.items()}
        promises.check_held(host, path, after == before)
        promises.readers[host] -= 1


async def verify(world, promises):
    await world.any_host().ask(control.Verify(True))


async def jump_clock(world, promises):
    world.clock.offset += world.chance.choice([-1, 1]) * 10 ** world.chance.uniform(1, 8)


async def _announce(host, message):
    if host.node:
        await host.node.mesh.transport.announce(message)


async def _in_a_transfer(world, host):
    await world.offer()
    with trio.move_on_after(1):
        for _ in range(world.chance.randint(1, 3)):
            await world.fetches[host.name].upcoming.wait()


def _hang_up(host):
    for link in host.node.mesh.transport.links.values() if host.node else ():
        link.close()


@contextmanager
def _entry(table, host, value):
    table[host.name] = value
    yield
    table.pop(host.name, None)


def _any_file(world, *places):
    found = [path for place in places for path in (place, *place.rglob("*")) if path.is_file()]
    # A temporary file is about to be renamed, and then the promises would not know of its damage.
    found = sorted(path for path in found if path.stat().st_size and path.suffix != ".tmp")
    return world.chance.choice(found) if found else None


def _flip(world, path):
    world.trace.note(f"  flips {path}")
    flip_byte(path, world.chance.randrange(path.stat().st_size))


def _spoil(world, path):
    way = world.chance.choice(["flips", "flips", "truncates", "deletes"])
    if way == "flips":
        return _flip(world, path)
    world.trace.note(f"  {way} {path}")
    if way == "deletes":
        return path.unlink()
    return os.truncate(path, world.chance.randrange(path.stat().st_size))


_STORED = ["patches", "anchors", "segments", "manifests", "records"]

EVENTS = {  # Each with its weight.
    "publish": (10, publish),
    "publish a burst": (2, publish_burst),
    "publish dense": (3, publish_dense),
    "publish a new layout": (3, publish_new_layout),
    "publish by mistake": (1.5, upsets.publish_by_mistake),
    "roll back": (2, upsets.roll_back),
    "recover": (1, upsets.recover),
    "lose the trainer's folder": (1, upsets.lose_trainer),
    "restore the trainer from a backup": (1, upsets.restore_trainer),
    "replace the trainer behind a laggard": (1, upsets.replace_behind_a_laggard),
    "lose gossip": (2, lose_gossip),
    "delay gossip": (2, delay_gossip),
    "forge gossip": (2, forge_gossip),
    "drop links": (3, drop_links),
    "delay": (4, delay),
    "slow link": (4, slow_link),
    "partition": (5, partition),
    "freeze": (3, freeze),
    "restart": (5, restart),
    "restart in a transfer": (4, restart_in_a_transfer),
    "lose what is in memory": (2, lose_memory),
    "join afresh": (3, join_afresh),
    "damage a copy": (5, damage_copy),
    "damage a copy silently": (4, partial(damage_copy, silently=True)),
    **{f"damage {kind}": (2, partial(damage_stored, pattern=f"store/{kind}")) for kind in _STORED},
    "damage the position": (2, partial(damage_stored, pattern="position")),
    "fill a disk": (3, fill_disk),
    "limit a disk": (2, limit_disk),
    "slow disks": (2, slow_disk),
    **{name: (0.7, partial(lie, protocol=on, twist=how)) for name, (on, how) in LIES.items()},
    "hold a lease": (2, partial(hold, leased=True)),
    "hold files open": (1, partial(hold, leased=False)),
    "verify": (2, verify),
    "jump the clock": (2, jump_clock),
}
