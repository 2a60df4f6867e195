"""Run hundreds of real nodes on the in-memory network and a mock clock, and print a table.

    python benchmarks/simulation.py [NODES]... [--churn 0.2] [--steps 5] [--seed 0]

It is simulated: each link has a rate and a delay, but there is no TCP, no gossip, and no time for
computing. The model is synthetic. The churning peers stop and start at random throughout, and a
step is timed until all the others have it. In the end every peer must have the last.
"""

import argparse
import logging
import math
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

import trio
from trio.testing import MockClock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # For the network.

from checkpoints import Run
from nodes import print_table
from pulsenet._format.control import GetStatus
from pulsenet._os.files import allow_many_open_files
from pulsenet_daemon.node import Node
from system.node.cluster import Cluster, ask, timeless, wait

BYTES_PER_SECOND, DELAY_SECONDS = 50_000, 0.025
WEIGHTS, SHARE_CHANGED = (600_000, 400_000), 0.5  # A large patch of a small model, to spare disk.
SETTLE_SECONDS, TIMEOUT_SECONDS = 20, 300
UP_SECONDS, DOWN_SECONDS = 10, 5  # A churning peer's means.
HEADING = (
    *("Nodes", "Median step", "Floors", "Floors / log2 N", "Slowest step, floors"),
    *("Trainer's upload, copies", "Most links", "Trainer's download for each member"),
    "A peer's first `status`",
)


async def churn(cluster: Cluster, peers: list[Node], index: int, is_over: trio.Event) -> None:
    while True:
        with trio.move_on_after(random.expovariate(1 / UP_SECONDS)):
            await is_over.wait()
            return
        await cluster.stop(peers[index])
        await trio.sleep(random.expovariate(1 / DOWN_SECONDS))
        peers[index] = await cluster.peer(peers[index].id)


async def simulate(cluster: Cluster, count: int, churning: int, steps: int) -> tuple[str, ...]:
    cluster.shape(math.inf, DELAY_SECONDS)
    trainer, peers = await cluster.trainer(), []
    await cluster.publish(trainer)
    for number in range(count - 1):
        peers.append(await cluster.peer(f"peer-{number}"))
        await trio.sleep(0.02)
    await wait(trainer, min_peers=len(peers), timeout=TIMEOUT_SECONDS)
    await trio.sleep(SETTLE_SECONDS)
    cluster.shape(BYTES_PER_SECOND, DELAY_SECONDS)

    random.shuffle(peers)
    seconds, is_over, wire = [], trio.Event(), trainer.mesh.transport
    sent, received = wire.bytes_sent, wire.bytes_received
    async with trio.open_nursery() as nursery:
        for index in range(churning):
            nursery.start_soon(churn, cluster, peers, index, is_over)
        for _ in range(steps):
            began, record = trio.current_time(), await cluster.publish(trainer, pause=0)
            for peer in peers[churning:]:
                await wait(peer, record.version, timeout=TIMEOUT_SECONDS)
            seconds.append(trio.current_time() - began)
        sent, received = wire.bytes_sent - sent, wire.bytes_received - received
        is_over.set()
    await wait(trainer, fleet=1, min_peers=len(peers), timeout=TIMEOUT_SECONDS)
    for peer in peers:
        await cluster.expect(peer)

    cluster.shape(math.inf, DELAY_SECONDS)
    await trio.sleep(SETTLE_SECONDS / 4)
    asker, began = peers[-1], trio.current_time()
    before, status = asker.mesh.transport.bytes_received, await ask(asker, GetStatus())
    asking = trio.current_time() - began, asker.mesh.transport.bytes_received - before
    if len(status.peers) != len(peers):
        raise SystemExit(f"A peer lists {len(status.peers)} of the {len(peers)} other members.")
    floor = record.patch_bytes / BYTES_PER_SECOND
    return (
        str(count),
        f"{median(seconds):.1f} s",
        f"{median(seconds) / floor:.2f}",
        f"{median(seconds) / floor / math.log2(count):.2f}",
        f"{max(seconds) / floor:.2f}",
        f"{sent / steps / record.patch_bytes:.2f}",
        str(max(len(node.mesh.neighbours.linked()) for node in (trainer, *peers))),
        f"{received / steps / count:.0f} bytes a step",
        f"{asking[0]:.2f} s, {asking[1] / 1000:.0f} kB",
    )


async def measure(count: int, share: float, steps: int) -> tuple[str, ...]:
    with tempfile.TemporaryDirectory() as folder, timeless():
        async with trio.open_nursery() as nursery:
            cluster = Cluster(Path(folder), nursery)
            cluster.run = Run(Path(folder, "run"), WEIGHTS, share=SHARE_CHANGED)
            cluster.network.drop_gossip = True  # In memory it would take no time.
            row = await simulate(cluster, count, round(share * count), steps)
            nursery.cancel_scope.cancel()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nodes", type=int, nargs="*", default=[25, 50, 100, 200, 400])
    parser.add_argument("--churn", type=float, default=0.2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable()
    allow_many_open_files()
    rows = [HEADING]
    for count in arguments.nodes:
        random.seed(arguments.seed)
        clock = MockClock(autojump_threshold=0)
        rows.append(trio.run(measure, count, arguments.churn, arguments.steps, clock=clock))
    print_table(rows)


if __name__ == "__main__":
    main()
