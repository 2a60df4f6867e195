"""Run the commands in deploy/ as plain processes, with their paths and ports moved aside."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]
DEPLOY = CHECKOUT / "deploy"
BIN = Path(sys.executable).parent
PATIENCE_SECONDS = 120
INSTALL_SECONDS = 900


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def environment(**more):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("PULSENET_")}
    return kept | {"PATH": f"{BIN}:{os.environ['PATH']}"} | more


def run(*command, status=0, timeout=PATIENCE_SECONDS, **options):
    options.setdefault("env", environment())
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def moved(text, folders):
    """`folders` maps absolute paths to their stand-ins."""
    paths = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    return re.sub(rf"(?<![\w/])({paths})(?![\w.-])", lambda hit: str(folders[hit[0]]), text)


class Processes(ExitStack):
    """Kills what it has started, and prints their logs for a test that fails."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._started = folder, []

    def start(self, name, command, **options):
        log = self._folder / f"{name}.log"
        options.setdefault("env", environment())
        with log.open("a") as file:
            process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
        self.callback(lambda: print(f"{name}:\n{log.read_text()}"))
        self.callback(process.wait)
        self.callback(process.kill)
        self._started.append(process)
        return process

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert not any(process.poll() for process in self._started)
            assert time.monotonic() < deadline
            time.sleep(0.1)
