"""A real trainer's node and a real peer, and the time that a version takes between them."""

import filecmp
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from trace import WEIGHTS_FILE
from typing import NamedTuple

import pulsenet
from nodes import TIMEOUT_SECONDS, Node, running
from pulsenet._client.connection import STARTUP_SECONDS, Client
from pulsenet._format.control import GetStatus, Status
from speed.limits import seconds
from speed.models import Model
from speed.section import Options, scratch

IDLE_SECONDS = 0.1


class Step(NamedTuple):
    seconds: float  # From the call to `publish` until the peer has verified the version.
    phases: dict[str, float]
    cpu: list[float]  # The trainer's and the peer's, with the tidying that follows.
    writeback: float
    patch_bytes: int
    received: int  # By the peer, on all protocols.
    share_changed: float


class Pair:
    def __init__(self, model: Model, checkpoint: Path, trainer: Node, peer: Node) -> None:
        self.model, self._checkpoint = model, checkpoint
        self.nodes = {"Trainer": trainer, "Peer": peer}
        self._publisher = pulsenet.Publisher(trainer.data_dir)
        self._subscriber = pulsenet.Subscriber(peer.data_dir)

    def step(self) -> Step:
        self.model.advance()
        return self.publish()

    def publish(self) -> Step:
        self.model.save(self._checkpoint)
        os.sync()  # In a real run, the kernel has had a step's computing to write back in.
        cpu, received = self._cpu_once_idle(), _status(self.nodes["Peer"]).bytes_received
        began = time.perf_counter()
        published = self._publisher.publish(self._checkpoint)
        self._subscriber.wait(published.version, timeout=TIMEOUT_SECONDS)
        verified, writeback = time.perf_counter(), seconds(os.sync)
        cpu = [now - then for then, now in zip(cpu, self._cpu_once_idle(), strict=True)]
        statuses = {name: _status(node) for name, node in self.nodes.items()}
        return Step(
            seconds=verified - began,
            phases={
                f"{name}: {phase}": spent
                for name, status in statuses.items()
                for phase, spent in status.phases.items()
            },
            cpu=cpu,
            writeback=writeback,
            patch_bytes=published.patch_bytes,
            received=statuses["Peer"].bytes_received - received,
            share_changed=published.changed / published.total,
        )

    def check(self) -> None:
        copy = Path(_status(self.nodes["Peer"]).path, WEIGHTS_FILE)
        if not filecmp.cmp(self._checkpoint, copy, shallow=False):
            raise SystemExit("The peer does not have the trainer's weights.")

    def _cpu_once_idle(self) -> list[float]:
        now = [node.cpu_seconds() for node in self.nodes.values()]
        for _ in range(int(60 / IDLE_SECONDS)):
            time.sleep(IDLE_SECONDS)
            before, now = now, [node.cpu_seconds() for node in self.nodes.values()]
            if sum(now) - sum(before) < IDLE_SECONDS / 4:
                break
        return now


@contextmanager
def on_loopback(
    model: Model, place: str, options: Options, saved_in: Path | None = None
) -> Iterator[Pair]:
    """`place` is that of the working copies. The stores must be durable, so they are on disk."""
    with ExitStack() as stack:
        stores, copies, saved = (
            stack.enter_context(scratch(parent))
            for parent in (options.disk, getattr(options, place), saved_in or options.tmpfs)
        )

        def start(name: str, *arguments: str) -> Node:
            weights = f"--weights-dir={copies / name}"
            return stack.enter_context(running(stores / name, *arguments, weights))

        trainer = start("trainer", "serve")
        peer = start("peer", "join", trainer.run("invite")["ticket"])
        yield (pair := Pair(model, saved / WEIGHTS_FILE, trainer, peer))
        pair.check()


def _status(node: Node) -> Status:
    return Client(node.data_dir).call(GetStatus(), Status, startup=STARTUP_SECONDS, silence=60)
