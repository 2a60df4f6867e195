"""Child processes in a temporary folder, none of which outlives the demo."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

TIMEOUT_SECONDS = 120
LOG_TAIL_LINES = 15
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Process = subprocess.Popen[str]


class DemoError(Exception):
    """A step of the demo failed, or took too long."""


class Processes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.running: dict[str, Process] = {}

    def start(self, name: str, *command: object) -> Process:
        # A ticket in the user's environment would send the demo's peers to a real channel.
        env = {key: value for key, value in os.environ.items() if not key.startswith("PULSENET_")}
        with self._log(name).open("a") as log:
            self.running[name] = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=env,
            )
        return self.running[name]

    def run(self, name: str, *command: object) -> str:
        """Run a command that prints little to its end, and return what it printed."""
        process = self.start(name, *command)
        self.wait_until(lambda: process.poll() == 0, name)
        return self.running.pop(name).communicate()[0]

    def stop(self, name: str, how: signal.Signals) -> None:
        self.running[name].send_signal(how)
        self.running[name].communicate(timeout=TIMEOUT_SECONDS)
        del self.running[name]

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """Poll a condition, and give up at once if any process fails meanwhile."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if failed := self._failed():
                raise DemoError(f"{failed[0]} exited with status {self.running[failed[0]].poll()}.")
            if time.monotonic() > deadline:
                raise DemoError(f"Waited {TIMEOUT_SECONDS} s in vain for {what}.")
            time.sleep(0.02)

    def show_logs(self) -> None:
        """Print the end of each failed process's log, or of every log if none has failed."""
        for name in self._failed() or self.running:
            if lines := self._log(name).read_text(errors="replace").splitlines():
                print(f"\nThe log of {name}:", *lines[-LOG_TAIL_LINES:], sep="\n", file=sys.stderr)

    def _failed(self) -> list[str]:
        return [name for name, process in self.running.items() if process.poll()]

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.log"


@contextmanager
def supervised() -> Iterator[Processes]:
    """However the block ends, kill its processes and then remove their folder."""
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="pulsenet-demo-") as folder:
        processes = Processes(Path(folder))
        try:
            yield processes
        except Exception:
            processes.show_logs()
            raise
        finally:
            for stop_signal in STOP_SIGNALS:  # A second Ctrl-C must not cut the clean-up short.
                signal.signal(stop_signal, signal.SIG_IGN)
            for name in list(processes.running):
                processes.stop(name, signal.SIGKILL)
