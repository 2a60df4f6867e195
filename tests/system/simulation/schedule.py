"""Play the schedule that a seed stands for."""

import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import trio

from pulsenet import _codec
from system.simulation.determinism import determined
from system.simulation.events import EVENTS
from system.simulation.promises import Promises
from system.simulation.tracing import Trace
from system.simulation.upsets import join_late
from system.simulation.world import World

FEWEST_EVENTS, MOST_EVENTS = 10, 16
GAPS_SECONDS = 0, 0.01, 0.1, 0.5
IN_MEMORY = "/dev/shm"


class Outcome(NamedTuple):
    seed: int
    digest: str
    events: Counter
    failure: str | None


def simulate(seed, verbose=False):
    _codec.warm()
    events = Counter()
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as name, determined(seed) as clock:
        folder = Path(name).resolve()
        trace = Trace(folder, clock, verbose)
        with trace.reading_logs():
            trio.run(_run, folder, random.Random(seed), clock, trace, events, clock=clock.steady)
    return Outcome(seed, trace.digest.hexdigest(), events, trace.failure)


async def _run(folder, chance, clock, trace, events):
    world = World(folder, None, chance, clock, trace)
    promises = Promises(world)
    try:
        with trace.scope, world.disk.mounted(), world.threads.running(promises.after_job):
            async with trio.open_nursery() as world.nursery:
                world.nursery.start_soon(promises.watch)
                await _play(world, promises, events)
                world.nursery.cancel_scope.cancel()
    except Exception as error:
        trace.fail_by(error)
    promises.check_nothing_is_left_open()


async def _play(world, promises, events):
    chance = world.chance
    weights = [weight for weight, _ in EVENTS.values()]
    names = chance.choices(list(EVENTS), weights, k=chance.randint(FEWEST_EVENTS, MOST_EVENTS))
    for host in world.hosts:
        await host.start()
    await world.offer()
    async with trio.open_nursery() as faults:
        for name in names:
            await trio.sleep(chance.choice(GAPS_SECONDS))
            world.trace.note(name)
            events[name] += 1
            faults.start_soon(EVENTS[name][1], world, promises)
    world.trace.note("calm")
    if lost := await promises.converge(is_scrubbed=chance.random() < 0.2):
        events[f"(no convergence is due: {lost} destroyed everywhere)"] += 1
    elif max(promises.records) > len(promises.records) or chance.random() < 0.1:
        world.trace.note("join late")  # Always after a recovery, since no hash leads past one.
        events["join late"] += 1
        await join_late(world, promises)
