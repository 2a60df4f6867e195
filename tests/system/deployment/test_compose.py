"""The compose file, and its commands outside any container."""

import re
import shutil

import yaml

from checkpoints import Run, files_of
from system.deployment.containers import ENTRYPOINT, IMAGE_ENV, Container, Network
from system.deployment.scratch import DEPLOY, Processes, needs, run

FILE = DEPLOY / "compose.yaml"
SERVICES = yaml.safe_load(FILE.read_text())["services"]
PEERS = [name for name, service in SERVICES.items() if service["command"][0] == "join"]


def volumes(name):
    """By path. A folder of the host is named after its variable."""
    parts = (re.sub(r"\$\{(\w+).*\}", r"\1", each).split(":") for each in SERVICES[name]["volumes"])
    return {path: volume for volume, path, *_ in parts}


@needs("docker-compose")
def test_compose_accepts_the_file():
    run(shutil.which("docker-compose"), "--file", FILE, "config", "--quiet")


def test_peers_share_nothing_but_the_ticket():
    for peer in PEERS:
        others = {volume for name in SERVICES.keys() - {peer} for volume in volumes(name).values()}
        assert others & set(volumes(peer).values()) == {"ticket"}


def test_the_peers_follow_the_trainer(tmp_path):
    def container(name):
        mounts = {path: tmp_path / volume for path, volume in volumes(name).items()}
        is_node = "entrypoint" not in SERVICES[name]
        env = {k: v for k, v in IMAGE_ENV.items() if is_node or k == "PULSENET_DATA_DIR"}
        return Container(network, name, mounts, env)

    def start(name):
        service, inside = SERVICES[name], container(name)
        command = inside.command(*service.get("entrypoint", ENTRYPOINT), *service["command"])
        return processes.start(name, command, env=inside.env)

    def execute(name, *words):
        run(*container(name).command(*words), env=container(name).env)

    network = Network()
    with Processes(tmp_path) as processes:
        start("trainer")
        assert SERVICES["invite"]["restart"] == "on-failure"  # The trainer may be slow to start.
        assert any(start("invite").wait() == 0 for _ in range(20))
        ticket = files_of(tmp_path / "ticket")
        assert start("invite").wait() == 0  # As at each `up`.
        assert files_of(tmp_path / "ticket") == ticket
        for peer in PEERS:
            start(peer)
        folder = Run(tmp_path / "CHECKPOINTS").step()
        execute("trainer", "pulsenet", "publish", f"/checkpoints/{folder.name}")
        execute("trainer", "pulsenet", "wait", "--fleet=1", f"--min-peers={len(PEERS)}")
        for peer in PEERS:
            assert files_of(tmp_path / volumes(peer)["/weights"] / "current") == files_of(folder)
            execute(peer, *SERVICES[peer]["healthcheck"]["test"][1:])
