"""Real nodes on loopback, driven through the `pulsenet` command."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

PULSENET = Path(sys.executable).with_name("pulsenet")
TIMEOUT_SECONDS = 900


class Node(NamedTuple):
    data_dir: Path
    pid: int

    def run(self, command: str, *arguments: object) -> Any:
        words = [PULSENET, command, "--json", "--data-dir", self.data_dir, *map(str, arguments)]
        return json.loads(subprocess.check_output(words, timeout=TIMEOUT_SECONDS))

    def peak_bytes(self) -> int:
        """The most that was ever resident. It includes libraries, and a node maps no weights."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


@contextmanager
def running(data_dir: Path, *arguments: str) -> Iterator[Node]:
    command = [PULSENET, *arguments, "--data-dir", data_dir, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while not (data_dir / "node.sock").exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The node in {data_dir} did not start.")
                time.sleep(0.05)
            yield Node(data_dir, process.pid)
        finally:
            process.terminate()


def print_table(rows: list[tuple[str, ...]]) -> None:
    for row in rows[0], ("---",) * len(rows[0]), *rows[1:]:
        print("|", " | ".join(row), "|")
