"""Kills and damage. The seed fixes which come at which step, but not what a node is doing then."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

from checkpoints import flip_byte
from nodes import Host
from soak.ledger import Reader

_KILL_CHANCE, _DAMAGE_CHANCE = 0.03, 0.1  # At each step.
_STEPS_DOWN = 1, 1, 10, 40, 130  # The longest outlasts the patches that the others keep.


class Faults:
    def __init__(self, seed: int, trainer: Host, peers: list[Host], readers: list[Reader]) -> None:
        self._plan, self._detail = Random(seed), Random(-seed)
        self._trainer, self._mortals, self._readers = trainer, [trainer, *peers], readers
        self._down: dict[Host, int] = {}  # Until which step.
        self.kills, self.damages = Counter[str](), Counter[str]()

    def strike(self, step: int) -> None:
        plan = self._plan
        if plan.random() < _DAMAGE_CHANCE:
            self._damage(plan.choice(self._readers), plan.choice(["working copies", "stores"]))
        if plan.random() < _KILL_CHANCE:
            self._kill(plan.choice(self._mortals), step + plan.choice(_STEPS_DOWN))

    def revive(self, step: float) -> None:
        for host in [host for host, until in self._down.items() if until <= step]:
            host.start()
            del self._down[host]

    def _kill(self, host: Host, until: int) -> None:
        if host not in self._down and host.process.poll() is None:  # A crash must stay in sight.
            host.kill()
            self._down[host] = 0 if host is self._trainer else until
            self.kills["the trainer" if host is self._trainer else "peers"] += 1
            _record(host, "killed")

    def _damage(self, reader: Reader, place: str) -> None:
        host, choose = reader.host, self._detail.choice
        # The node may remove a file first, or have none to choose from.
        with reader.lock, suppress(FileNotFoundError, IndexError):
            # A folder first, or nearly all would fall on the records.
            folders = sorted(host.data_dir.glob("store/*/")) if place == "stores" else _copies(host)
            path = choose(sorted(each for each in choose(folders).rglob("*") if each.is_file()))
            if size := path.stat().st_size:
                how = choose(["flipped", "flipped", "truncated", "deleted"])
                _spoil(path, how, self._detail.randrange(size))
                reader.damaged.add(path.parent.resolve())  # A copy may lie behind a link.
                self.damages[place] += 1
                _record(host, f"{how} {path.relative_to(host.data_dir)}")


def _copies(host: Host) -> list[Path]:
    """The one in use and the retired, but not one that the node is still making."""
    current = host.current.parent / host.current.readlink()
    retired = (each for each in current.parent.glob("v*") if _version(each) < _version(current))
    return [current, *sorted(retired)[-1:]]


def _version(copy: Path) -> int:
    return int(copy.name[1:].partition("-")[0])


def _spoil(path: Path, how: str, offset: int) -> None:
    if how == "flipped":
        flip_byte(path, offset)
    elif how == "truncated":
        os.truncate(path, offset)
    else:
        path.unlink()


def _record(host: Host, fault: str) -> None:
    with host.log.open("a") as log:
        print("Soak:", fault, file=log)
