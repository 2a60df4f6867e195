"""Fleets are upgraded host by host, so the release and this code must share a channel."""

import json
import os
import re
import sys

import pytest

from checkpoints import Run, files_of
from system.deployment.scratch import BIN, CHECKOUT, INSTALL_SECONDS, Processes, run

pytestmark = pytest.mark.installs

RELEASE = "eca1951"
ENV = {key: value for key, value in os.environ.items() if not re.match("PULSENET_|PYTHON", key)}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    source, venv = folder / "source.tar", folder / "venv"
    run("git", "archive", "--prefix=source/", "--output", source, RELEASE, cwd=CHECKOUT)
    run(sys.executable, "-m", "venv", venv, env=ENV)
    run(venv / "bin/pip", "install", source, env=ENV, timeout=INSTALL_SECONDS)
    where = run(venv / "bin/python", "-c", "import pulsenet; print(pulsenet)", env=ENV, cwd=folder)
    assert str(venv) in where.stdout
    return {"release": venv / "bin/pulsenet", "checkout": BIN / "pulsenet"}


@pytest.mark.parametrize(("trainer", "peers"), [("release", "checkout"), ("checkout", "release")])
def test_peers_of_one_follow_a_trainer_of_the_other(programs, trainer, peers, tmp_path):
    def command(node, *arguments):
        return programs[trainer if node == "trainer" else peers], *arguments, "--data-dir", node

    def ask(node, *arguments):
        return json.loads(run(*command(node, *arguments), "--json", env=ENV, cwd=tmp_path).stdout)

    def start(node, *arguments):
        own = "--name", node, "--listen", "127.0.0.1:0"
        process = processes.start(node, command(node, *arguments, *own), env=ENV, cwd=tmp_path)
        processes.until((tmp_path / node / "node.sock").exists)
        return process

    def publish():
        return ask("trainer", "publish", training.step())["patch_bytes"]

    def check_current(node):
        ask(node, "wait", "--version", training.steps)
        newest = training.folder / f"step-{training.steps}"
        assert files_of(tmp_path / node / "weights/current") == files_of(newest)

    def received(node):
        return ask(node, "status")["bytes_received"]

    def seen_by(node):
        return {peer["name"]: peer["version"] for peer in ask(node, "status")["peers"]}

    # A few weights flip again and again, so that a merged patch is far smaller than its parts.
    training = Run(tmp_path / "run", sizes=(1_000_000, 600_000), share=0.3, restless=0.05)
    with Processes(tmp_path) as processes:
        start("trainer", "serve")
        ticket = ask("trainer", "invite")["ticket"]
        publish()
        early = start("early", "join", ticket)
        check_current("early")
        anchor = received("early")
        for _ in range(2):
            publish()
            check_current("early")
        assert received("early") - anchor < anchor / 10

        ask("early", "stop")
        early.wait()
        missed = sum(publish() for _ in range(12))
        start("early", "join")
        check_current("early")
        assert "to 15 are merged into one patch" in (tmp_path / "trainer.log").read_text()
        assert 0 < received("early") < missed / 2

        start("late", "join", ticket, "--seed", training.folder / "step-1")
        check_current("late")
        assert 0 < received("late") < missed / 2

        processes.until(lambda: seen_by("trainer") == {"early": 15, "late": 15})
        processes.until(lambda: seen_by("late") == {"trainer": 15, "early": 15})
        assert ask("trainer", "wait", "--fleet", 1, "--min-peers", 2) == {"version": 15}
