"""Scenarios that time a training step, from the start of publishing until all have verified it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swarm import race, star
from swarm.bench import Options, Tables, bench, shape
from swarm.fleet import Fleet, running_fleet
from swarm.meter import Reading, median
from swarm.model import LABEL, PATCHES, Model
from system.namespaces.network import Host

LOSS = 0.01
UNDER_WAY_BYTES = 200_000  # More than a joiner gets before it starts on the anchor.


class Training:
    """Steps of one size, on links that suit it."""

    def __init__(self, patch: str, folder: Path, options: Options) -> None:
        self._model, self._share, self._options = Model(folder), PATCHES[patch].share, options
        self.mbit, self.patch_bytes, self._seconds = options.mbit or PATCHES[patch].mbit, 0, ""

    @contextmanager
    def fleet(self, trainer: Host, peers: list[Host]) -> Iterator[Fleet]:
        """Current peers, whose links were shaped only after they had the model."""
        with running_fleet(trainer, peers, self._options) as fleet:
            settled = time.monotonic() + self._options.settle
            fleet.first_version(self._model.step(0))
            fleet.step(self._model.step(0.001))  # So that no timed step loads the codec.
            shape([trainer, *peers], self.mbit)
            time.sleep(max(0, settled - time.monotonic()))
            yield fleet

    def time_steps(self, fleet: Fleet) -> Reading:
        steps = [fleet.step(self._model.step(self._share)) for _ in range(self._options.steps)]
        self.patch_bytes = sum(size for _, size in steps) // len(steps)
        self._seconds += "; " * bool(self._seconds)
        self._seconds += ", ".join(f"{reading.seconds:.2f}" for reading, _ in steps)
        return median([reading for reading, _ in steps])

    def floor(self, trainer: Host, peer: Host) -> Reading:
        tries = range(self._options.steps)
        return median([star.download(trainer, [peer], self.patch_bytes) for _ in tries])

    def race(self, trainer: Host, peers: list[Host], ours: Reading) -> dict[str, Reading]:
        floor = self.floor(trainer, peers[0])
        rivals = race.rivals(trainer, peers, self.patch_bytes, self._options)
        return {"Floor": floor, "pulsenet": ours, **dict(rivals)}

    def __str__(self) -> str:
        return (
            f"a patch of {self.patch_bytes:,} bytes to {LABEL}, on {self.mbit:g} Mbit/s links "
            f"with {self._options.congestion}. pulsenet's steps took {self._seconds} s."
        )


def step(options: Options) -> Tables:
    for patch in options.patches:
        with bench(options) as (network, folder):
            training = Training(patch, folder, options)
            trainer, *peers = (network.host() for _ in range(1 + (options.peers or 16)))
            with training.fleet(trainer, peers) as fleet:
                ours = training.time_steps(fleet)
            readings = training.race(trainer, peers, ours)
        yield (
            f"{len(peers)} peers, {training} "
            "Targets: at most 1.6 floors, ahead of libtorrent, and at most 1.3 copies up.",
            race.table(readings, training.patch_bytes, {"Floors": readings["Floor"].seconds}),
        )


def lossy(options: Options) -> Tables:
    for patch in options.patches:
        with bench(options) as (network, folder):
            training = Training(patch, folder, options)
            trainer, *peers = (network.host(0.05) for _ in range(1 + (options.peers or 16)))
            with training.fleet(trainer, peers) as fleet:
                for host in trainer, *peers:
                    host.lose(LOSS)
                ours = training.time_steps(fleet)
            readings = training.race(trainer, peers, ours)
            near, by = network.host(), network.host()
            shape([near, by], training.mbit)
            clean = star.download(near, [by], training.patch_bytes)
        floors = {"Floors": readings["Floor"].seconds, "Clean floors": clean.seconds}
        yield (
            f"{len(peers)} peers, 100 ms round trips and {LOSS:.0%} loss each way, {training}",
            race.table({"Clean floor": clean} | readings, training.patch_bytes, floors),
        )


def sites(options: Options) -> Tables:
    for patch in options.patches:
        with bench(options) as (network, folder):
            training, each = Training(patch, folder, options), options.peers or 6
            trainer, both = network.host(0.06), [network.site(0.04), network.site(0.04)]
            peers = [site.host() for site in both for _ in range(each)]
            with training.fleet(trainer, peers) as fleet:
                ours = training.time_steps(fleet)
            readings = training.race(trainer, peers, ours)
        rows = race.table(readings, training.patch_bytes, {"Floors": readings["Floor"].seconds})
        yield (
            f"two sites of {each} peers, 80 ms from each other and 100 ms from the trainer, "
            f"{training} Target: about 1 copy down each site's link.",
            rows,
        )


def priority(options: Options) -> Tables:
    # The large patch's link would carry the whole anchor before the steps were over.
    with bench(options) as (network, folder):
        training = Training("small", folder, options)
        trainer, late, *peers = (network.host() for _ in range(2 + (options.peers or 4)))
        with training.fleet(trainer, peers) as fleet:
            alone = training.time_steps(fleet)
            shape([late], training.mbit)
            late.hear_only(trainer)
            joiner, deadline = fleet.join_aside(late), time.monotonic() + 60
            while late.link.bytes_down() < UNDER_WAY_BYTES:
                if time.monotonic() > deadline:
                    raise SystemExit("The joiner did not start to download.")
                time.sleep(0.1)
            beside = training.time_steps(fleet)
            if joiner.run("status")["version"]:
                raise SystemExit("The joiner finished before the steps did. Lower --mbit.")
    readings = {"No joiner": alone, "Beside a joiner": beside}
    yield (
        f"{len(peers)} current peers and a joiner that can reach only the trainer, {training}",
        race.table(readings, training.patch_bytes, {"Against no joiner": alone.seconds}),
    )
