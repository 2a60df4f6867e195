"""Measure what damage costs a node in bytes, and a frozen neighbour in time, and print the tables.

    python benchmarks/healing.py [repair | frozen] [--rounds 3] [--folder DIR]

Real nodes on loopback share a synthetic BF16 model of 16 full segments. The measured peer cannot
reach the trainer, so it depends on its two neighbours. The one that freezes is its way to the
trainer, and the only one that it has heard from. The other is held back until that moment, in the
run without a freeze too.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from blake3 import blake3

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # For the checkpoints.

import pulsenet
from checkpoints import Run, files_of, flip_byte
from nodes import Host, comes_true, hosting, print_table, reserved_port
from pulsenet._format.limits import SEGMENT_BYTES

SEGMENTS, STEPS_BEHIND = 16, 30
FIRST_SHARD = "model-00001-of-00002.safetensors"  # It holds just the first segment.
WINDOW_SECONDS = 10  # One heartbeat.
PATIENCE_SECONDS = 120

Rows = list[tuple[str, ...]]


def until(condition: Callable[[], object], what: str) -> None:
    if not comes_true(condition, PATIENCE_SECONDS):
        raise SystemExit(f"Gave up waiting for {what}.")


def hears(host: Host, other: Host) -> bool:
    return any(p.name == other.name and p.is_neighbour and p.version for p in host.status().peers)


class Fleet:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._hidden = f"--advertise=127.0.0.1:{stack.enter_context(reserved_port())}"
        self.trainer = self._start("trainer", "serve", self._hidden, "--anchor-every=1000")
        self._ticket = self.trainer.run("invite")["ticket"]
        joining = "join", self._ticket, f"--peer={self.trainer.address()}"
        self.first, self.second = (self._start(name, *joining) for name in ("first", "second"))
        self._links = [f"--peer={each.address()}" for each in (self.first, self.second)]

        # As in real runs, about 1% of the weights change, and mostly the same ones.
        self._run = Run(folder / "run", [SEGMENT_BYTES // 2] * SEGMENTS, share=0.2, restless=0.05)
        self.publish()
        self.first_segment = blake3(self._run.weights[0].tobytes()).hexdigest()
        self.peer = self._start("peer", "join", self._ticket, self._hidden, *self._links)
        self.await_head(self.peer)

    def publish(self) -> None:
        shutil.rmtree(self._run.folder, ignore_errors=True)
        self._checkpoint = self._run.step()
        pulsenet.Publisher(self.trainer.data_dir).publish(self._checkpoint)

    def await_head(self, *hosts: Host) -> None:
        for host in hosts:
            pulsenet.Subscriber(host.data_dir).wait(self._run.steps, timeout=PATIENCE_SECONDS)

    def has_head(self, host: Host) -> bool:
        return host.current.resolve().name.startswith(f"v{self._run.steps}-")

    def check_peer(self) -> None:
        if files_of(self.peer.current) != files_of(self._checkpoint):
            raise SystemExit("The peer does not have the trainer's weights.")

    def _start(self, name: str, *arguments: str) -> Host:
        return self._stack.enter_context(hosting(self._folder / name, *arguments))


def repairs(fleet: Fleet) -> Rows:
    peer, store = fleet.peer, fleet.peer.data_dir / "store"

    def damage_copy() -> None:
        folder = peer.current.resolve()
        flip_byte(folder / FIRST_SHARD)
        until(lambda: peer.status().path not in (None, str(folder)), "the repair")

    def damage_anchor_too() -> None:
        (segment,) = store.rglob(fleet.first_segment)
        flip_byte(segment)
        damage_copy()

    def remove_segments_too() -> None:
        for segment in [path for path in (store / "segments").rglob("*") if path.is_file()]:
            segment.unlink()
        damage_copy()

    def row(case: str, act: Callable[[], None], target: str) -> tuple[str, ...]:
        before, began = peer.status().bytes_received, time.perf_counter()
        act()
        seconds = time.perf_counter() - began
        time.sleep(max(WINDOW_SECONDS - seconds, 1))
        received = peer.status().bytes_received - before
        fleet.check_peer()
        return case, f"{seconds:.1f}", f"{received:,}", f"{received / SEGMENT_BYTES:.3f}", target

    for _ in range(3):  # So that a repair has patches to replay.
        fleet.publish()
        fleet.await_head(fleet.first, fleet.second, peer)
    time.sleep(WINDOW_SECONDS)  # Until the news of them has died down.
    return [
        ("Flipped byte", "Seconds", f"Bytes in {WINDOW_SECONDS} s", "Segments' worth", "Target"),
        row("None: idle chatter", lambda: None, ""),
        row("In the working copy", damage_copy, "As when idle"),
        row("And in the anchor's same segment", damage_anchor_too, "At most 2"),
        row("And all stored segments are gone", remove_segments_too, "At most 2"),
    ]


def meet_first(fleet: Fleet) -> None:
    """A node keeps its way to the trainer until that fails, so the first link is that way."""
    fleet.second.freeze()
    fleet.peer.start()
    until(lambda: hears(fleet.peer, fleet.first), "the first link")


@contextmanager
def step(fleet: Fleet, is_offered: bool) -> Iterator[None]:
    meet_first(fleet)
    fleet.second.thaw()
    until(lambda: hears(fleet.peer, fleet.second), "the second link")
    fleet.await_head(fleet.peer)
    fleet.peer.freeze()
    fleet.second.freeze()
    if is_offered:
        fleet.publish()
        fleet.await_head(fleet.first)
        time.sleep(0.2)  # For its report to leave.
    yield
    if not is_offered:
        fleet.publish()


@contextmanager
def join(fleet: Fleet) -> Iterator[None]:
    for name in "store", "weights":
        shutil.rmtree(fleet.peer.data_dir / name)
    (fleet.peer.data_dir / "position").unlink()
    meet_first(fleet)
    yield


@contextmanager
def catch_up(fleet: Fleet) -> Iterator[None]:
    for _ in range(STEPS_BEHIND):
        fleet.publish()
        fleet.await_head(fleet.first, fleet.second)  # Or they skip patches, and cannot offer them.
    meet_first(fleet)
    yield


# Each yields at the moment for the freeze.
SYNCS = {
    "A join": join,
    "A step that the frozen one offers": partial(step, is_offered=True),
    "A step published after the freeze": partial(step, is_offered=False),
    f"{STEPS_BEHIND} steps behind": catch_up,
}


def sync_seconds(fleet: Fleet, sync: str, freezes: bool) -> float:
    fleet.peer.kill()
    with SYNCS[sync](fleet):
        if freezes:
            fleet.first.freeze()
    if fleet.has_head(fleet.peer):
        raise SystemExit(f"{sync}: it was over before the moment for the freeze. Run it again.")
    began = time.perf_counter()
    fleet.second.thaw()
    fleet.peer.thaw()
    fleet.await_head(fleet.peer)
    seconds = time.perf_counter() - began
    fleet.first.thaw()
    fleet.check_peer()
    fleet.await_head(fleet.first, fleet.second)
    return seconds


def freezes(fleet: Fleet, rounds: int) -> Rows:
    rows: Rows = [("Sync", "Seconds, median", "With one frozen", "Most added (target: under 5)")]
    for sync in SYNCS:
        pairs = [[sync_seconds(fleet, sync, each) for each in (False, True)] for _ in range(rounds)]
        usual, frozen = median(pair[0] for pair in pairs), sorted(pair[1] for pair in pairs)
        each = ", ".join(f"{seconds:.1f}" for seconds in frozen)
        rows.append((sync, f"{usual:.1f}", each, f"{frozen[-1] - usual:.1f}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("only", nargs="?", choices=["repair", "frozen"])
    parser.add_argument("--rounds", type=int, default=3, help="of each sync")
    parser.add_argument("--folder", type=Path, help="where the nodes keep their data")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ExitStack() as stack:
        fleet = Fleet(Path(folder).resolve(), stack)
        if arguments.only != "frozen":
            print_table(repairs(fleet))
            print(flush=True)
        if arguments.only != "repair":
            print_table(freezes(fleet, arguments.rounds))


if __name__ == "__main__":
    main()
