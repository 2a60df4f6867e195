"""Publish step after step, while faults strike, readers check and a visitor comes and goes."""

import math
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random

import trio

import pulsenet
from checkpoints import Run
from nodes import comes_true, hosting
from soak.faults import Faults
from soak.ledger import Ledger, Reader, fingerprint
from soak.visitor import Visitor

PATIENCE_SECONDS = 120
_SIZES, _RESTLESS, _SHARE = (200_000, 100_000, 5_001), 0.2, 0.2


class Soak:
    def __init__(self, folder: Path, peers: int, seed: int, stack: ExitStack) -> None:
        self._trainer = stack.enter_context(hosting(folder / "trainer", "serve"))
        ticket = self._trainer.run("invite")["ticket"]
        names = "steady", *(f"peer-{number}" for number in range(peers))
        joined = [stack.enter_context(hosting(folder / name, "join", ticket)) for name in names]
        self.hosts, (self.steady, *self.peers) = [self._trainer, *joined], joined

        self.ledger = Ledger()
        self.readers = [Reader(host, self.ledger) for host in self.hosts]
        self.faults = Faults(seed, self._trainer, self.peers, self.readers)
        self._visitor, self._timing = Visitor(ticket, self.steady.address()), Random(seed)
        self._run = Run(folder / "run", _SIZES, seed, _SHARE, _RESTLESS)
        self._publisher = pulsenet.Publisher(self._trainer.data_dir)
        self.version = 0
        self._publishing_seconds = 0.0

    def train_to(self, version: int) -> None:
        stop = threading.Event()
        with ThreadPoolExecutor(len(self.readers) + 2) as pool:
            reading = [pool.submit(reader.read_until, stop) for reader in self.readers]
            try:
                while self.version < version:
                    self._step(pool)
            finally:
                stop.set()
        for each in reading:
            each.result()

    def converge(self) -> None:
        """Only the files are watched, since even a reader's question can prompt a repair."""
        self.faults.revive(math.inf)
        for host in self.hosts:
            if not comes_true(
                lambda host=host: self.ledger.matches(host.current, self.version), PATIENCE_SECONDS
            ):
                status = host.status()
                raise TimeoutError(f"{host.name} is {status.state}: {status.reason}")

    def _step(self, pool: ThreadPoolExecutor) -> None:
        checkpoint, step = self._run.step(), self._run.steps
        self.ledger.published[step] = fingerprint(checkpoint)
        visit = pool.submit(trio.run, self._visitor.visit)
        publishing = pool.submit(self._publish, checkpoint, step)
        # Half fall within the publish, and half while the peers follow.
        time.sleep(self._timing.uniform(0, 2 * self._publishing_seconds))
        self.faults.strike(step)
        self.faults.revive(step)
        publishing.result(PATIENCE_SECONDS)
        visit.result()
        shutil.rmtree(checkpoint)
        pulsenet.Subscriber(self.steady.data_dir).wait(self.version, timeout=PATIENCE_SECONDS)

    def _publish(self, checkpoint: Path, step: int) -> None:
        process = self._trainer.process
        published = self._publisher.publish(checkpoint, step=step)
        if published.version != self.version + 1:
            self.ledger.broken.append(f"Step {step} became version {published.version}.")
        self.ledger.note(published.version, step)
        self.version = published.version
        if process is self._trainer.process:  # Or else the time was that of a restart.
            self._publishing_seconds = published.seconds
