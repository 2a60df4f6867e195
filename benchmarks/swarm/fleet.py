"""A trainer and its peers: real daemons, each on a host of the rig."""

import filecmp
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pulsenet
from nodes import PULSENET, TIMEOUT_SECONDS, Node
from swarm.bench import Options, scratch
from swarm.meter import Reading, metered
from system.namespaces.network import Host

STARTUP_SECONDS = 180  # Many nodes start at once, on few cores.


class Fleet:
    def __init__(self, host: Host, folder: Path, logs: Path, cleanup: ExitStack) -> None:
        self._host, self._folder, self._logs, self._cleanup = host, folder, logs, cleanup
        self.peers: dict[Host, Node] = {}
        [self.trainer] = self._start([host], "serve")
        self._ticket = self.trainer.run("invite")["ticket"]
        self.publisher = pulsenet.Publisher(self.trainer.data_dir)

    def join(self, hosts: list[Host]) -> None:
        self.peers.update(zip(hosts, self._start(hosts, "join", self._ticket), strict=True))

    def join_aside(self, host: Host) -> Node:
        """Start a peer that no step waits for."""
        return self._start([host], "join", self._ticket)[0]

    def step(self, checkpoint: Path) -> tuple[Reading, int]:
        """Time from the start of publishing until all have verified it. Also give `patch_bytes`."""
        with self._metered() as reading:
            published = self.publisher.publish(checkpoint)
            self._wait(published.version)
        self._check(checkpoint)
        return reading, published.patch_bytes

    def first_version(self, checkpoint: Path) -> Reading:
        """Time from the end of publishing, which is no part of a join."""
        published = self.publisher.publish(checkpoint)
        with metered(self._host, list(self.peers)) as reading:
            self._wait(published.version)
        self._check(checkpoint)
        return reading

    @contextmanager
    def _metered(self) -> Iterator[Reading]:
        before = self.trainer.run("status")["bytes_sent"]
        with metered(self._host, list(self.peers)) as reading:
            yield reading
        reading.sent = self.trainer.run("status")["bytes_sent"] - before

    def _wait(self, version: int) -> None:
        self.publisher.wait(version, min_peers=len(self.peers), timeout=TIMEOUT_SECONDS)

    def _check(self, checkpoint: Path) -> None:
        for peer in self.peers.values():
            check_files(peer, checkpoint)

    def _start(self, hosts: list[Host], *arguments: str) -> list[Node]:
        started = []
        for host in hosts:
            data_dir, log = self._folder / host.address, self._logs / f"{host.address}.log"
            command = [PULSENET, *arguments, "--data-dir", data_dir, "--name", host.address]
            with host.inside(), log.open("a") as stderr:
                process = self._cleanup.enter_context(subprocess.Popen(command, stderr=stderr))
            self._cleanup.callback(process.kill)
            started.append((process, data_dir, log))
        deadline = time.monotonic() + STARTUP_SECONDS
        for process, data_dir, log in started:
            while not (data_dir / "node.sock").exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The node {data_dir.name} did not start.\n{log.read_text()}")
                time.sleep(0.05)
        return [Node(data_dir, process.pid) for process, data_dir, _ in started]


@contextmanager
def running_fleet(trainer: Host, peers: list[Host], options: Options) -> Iterator[Fleet]:
    with scratch(options) as folder, ExitStack() as cleanup:
        logs = options.logs or folder
        logs.mkdir(parents=True, exist_ok=True)
        fleet = Fleet(trainer, folder, logs, cleanup)
        fleet.join(peers)
        yield fleet


def check_files(peer: Node, checkpoint: Path) -> None:
    current = peer.data_dir / "weights" / "current"
    for file in checkpoint.iterdir():
        if not filecmp.cmp(file, current / file.name, shallow=False):
            raise SystemExit(f"{peer.data_dir.name} does not have the trainer's {file.name}.")
