"""Run the shell examples of docs/guide/engines.md as they stand."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from system.commands.shell import PULSENET

GUIDE = Path(__file__).parents[3] / "docs/guide/engines.md"


@contextmanager
def following(shell, heading, port, programs):
    """Start the example under a heading, as the node `peer`. `programs` are shell scripts."""
    script = re.search(rf"## {heading}\n+```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    (shell.folder / "ticket.txt").write_text(shell.on("trainer", "invite").stdout)
    for name, text in programs.items():
        (shell.folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (shell.folder / name).chmod(0o755)
    environment = shell.env | {
        "PATH": f"{shell.folder}:{PULSENET.parent}:{os.environ['PATH']}",
        "PULSENET_DATA_DIR": "peer",
        "PULSENET_LISTEN": "127.0.0.1:0",
        "WEIGHTS": str(shell.folder / "weights"),
        "PORT": str(port),
    }
    with subprocess.Popen(
        ["sh", "-ec", script], cwd=shell.folder, env=environment, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
