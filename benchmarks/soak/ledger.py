"""What was published, by SHA-256 of its files, and whether the nodes hand out just that."""

import hashlib
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from checkpoints import files_of
from nodes import Host
from pulsenet import NoNodeError, PulsenetError, WaitTimeoutError
from pulsenet._client.versions import Held, hold
from pulsenet._client.waits import Deadline
from pulsenet._os.lease import release

_PAUSE_SECONDS = 0.05


def fingerprint(folder: Path) -> dict[str, bytes] | None:
    try:
        return {name: hashlib.sha256(data).digest() for name, data in files_of(folder).items()}
    except FileNotFoundError:
        return None


class Ledger:
    """It goes by step, since a reader may have a version before its publish has returned."""

    def __init__(self) -> None:
        self.published: dict[int | None, object] = {}
        self.broken: list[str] = []
        self._steps: dict[int, int | None] = {}

    def note(self, version: int, step: int | None) -> None:
        if self._steps.setdefault(version, step) != step:
            self.broken.append(f"Version {version} is both step {self._steps[version]} and {step}.")

    def matches(self, folder: Path, version: int) -> bool:
        return fingerprint(folder) == self.published[self._steps[version]]


class Reader:
    """An engine on one host, which holds each version until it has the next."""

    def __init__(self, host: Host, ledger: Ledger) -> None:
        self.host, self._ledger = host, ledger
        self.checked, self.wrong = Counter[int](), 0
        # The soak does damage only under this lock. So a node answers for all that was done
        # before it was asked, and for none that is done afterwards.
        self.lock, self.damaged = threading.Lock(), set[Path]()

    def read_until(self, stop: threading.Event) -> None:
        with ExitStack() as lease:
            held = None
            while not stop.wait(_PAUSE_SECONDS):
                with self.lock:
                    if not (newer := self._hold()):
                        continue
                    self._check_new(newer)
                    if held and held.folder.path not in {newer.folder.path, *self.damaged}:
                        self._check(held, "changed while it was held")
                    self.damaged.clear()
                lease.close()
                lease.callback(release, (held := newer).lease)

    def _hold(self) -> Held | None:
        try:
            return hold(self.host.client, None, Deadline(0), patient=True)
        except (NoNodeError, WaitTimeoutError):
            return None
        except PulsenetError as error:
            self._ledger.broken.append(f"{self.host.name} failed a reader: {error}")
            return None

    def _check_new(self, held: Held) -> None:
        version, newest = held.record.version, max(self.checked, default=0)
        if version < newest:
            self._ledger.broken.append(f"{self.host.name} went back from {newest} to {version}.")
        self._ledger.note(version, held.record.step)
        self.checked[version] += 1
        self._check(held, "was handed out with wrong bytes")

    def _check(self, held: Held, fault: str) -> None:
        if not self._ledger.matches(held.folder.path, held.record.version):
            self.wrong += 1
            self._ledger.broken.append(f"{held.folder.path} {fault}.")
