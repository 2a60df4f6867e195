"""`status`, `--http` and the log, of real processes."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from pulsenet._format.ticket import decode_ticket
from pulsenet_daemon.trainer import keyfile
from system.commands.shell import PATIENCE_SECONDS, PULSENET, Shell

NAME = '<i>"gpu"</i>'
HTTP = "--http", "127.0.0.1:0"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("fleet")) as shell:
        shell.start("trainer", "serve", "--role", "trainer", *HTTP, "--log-format", "json")
        shell.ticket = shell.on("trainer", "invite").stdout.strip()
        shell.start("peer", "join", "--role", "inference", shell.ticket, "--name", NAME, *HTTP)
        shell.publish("--step", 40, "--label", "run=<i>\x1b[2J")
        shell.on("trainer", "wait", "--fleet", 1)
        yield shell


def get(shell, node, path):
    url = re.findall(r"http://127\.0\.0\.1:\d+", shell.log(node))[-1]
    return httpx.get(url + path, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)


@contextmanager
def watching(shell, *arguments, ends=os.pipe):
    """Give the process, and a function that reads its output up to some words."""
    ours, theirs = ends()
    command = PULSENET, "status", "--data-dir", "peer", "--watch", *arguments
    env = shell.env | {"TERM": "xterm", "NO_COLOR": ""}
    # A suite that runs in the background ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stdout=theirs, cwd=shell.folder, env=env)
    signal.signal(signal.SIGINT, before)

    def read_until(words):
        seen, deadline = b"", time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if select.select([ours], [], [], 0.5)[0]:
                seen += os.read(ours, 1 << 16)
            if words.encode() in seen:
                return seen.decode()
        raise AssertionError(seen)

    try:
        yield process, read_until
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_status_leads_with_the_verdict_and_is_plain_in_a_pipe(fleet):
    lines = fleet.on("trainer", "status").stdout.split("\n")
    assert lines[0] == "The one inference host has version 1, the newest."
    assert lines[2].startswith("Version  1, step 40, published ")
    assert lines[3] == r"Labels   run=<i>\x1b[2J"
    assert lines[-2].split()[:4] == [NAME, "inference", "current", "1"]
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert "/ip4/127.0.0.1/tcp/" in fleet.on("peer", "status", NAME).stdout


def test_status_loads_nothing_slow(fleet):
    command = [sys.executable, "-X", "importtime", PULSENET, "status", "--data-dir", "peer"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=fleet.folder, check=True)
    loaded = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "msgspec" in loaded
    assert not loaded & {"numba", "libp2p", "trio", "torch", "prometheus_client"}


def test_http_gives_the_object_that_the_command_prints(fleet):
    served, printed = get(fleet, "peer", "/status").json(), fleet.json("peer", "status")
    assert served.keys() == printed.keys() and served["ready"] is True
    moving = "bytes_sent", "bytes_received", "peers", "trainer_seen", "progress", "seconds_left"
    assert all(served[key] == printed[key] for key in served if key not in moving)
    assert served["peers"][0].keys() == printed["peers"][0].keys()
    assert get(fleet, "peer", "/identity").status_code == 404


def test_no_answer_and_no_log_holds_a_secret(fleet):
    folder = fleet.folder
    ticket, identity = (
        decode_ticket(fleet.ticket),
        keyfile.trainer_identity(folder / "trainer", None),
    )
    keys = ticket.credential.secret, identity.channel_secret, identity.peer_secret
    secrets = [fleet.ticket[-40:], *(form for key in keys for form in (key.hex(), repr(key)[2:-1]))]
    for node in "trainer", "peer":
        replies = [get(fleet, node, path) for path in ("/", "/status", "/metrics", "/readyz")]
        assert [reply.status_code for reply in replies] == [200] * 4
        assert "<i>" not in replies[0].text and '&lt;i&gt;"gpu"' in replies[0].text
        said = fleet.log(node) + "".join(reply.text for reply in replies)
        assert not any(secret in said for secret in secrets)


def test_a_json_log_has_a_versions_figures_as_fields(fleet):
    entries = [json.loads(line) for line in fleet.log("trainer").splitlines()]
    (entry,) = (each for each in entries if "version" in each)
    phases = [entry[f"{phase}_seconds"] for phase in ("wait", "diff", "switch")]
    assert (entry["version"], entry["step"]) == (1, 40)
    assert entry["seconds"] == pytest.approx(sum(phases), abs=0.001) and all(phases[1:])


def test_watch_outlasts_a_restart_of_the_node_and_gives_the_terminal_back(fleet):
    with (
        watching(fleet, ends=pty.openpty) as (process, screen),
        watching(fleet, "--json") as (_, stream),
    ):
        assert "\x1b[32mThe one inference host has version 1" in screen("INVITATION")
        assert json.loads(stream("\n").splitlines()[0])["verdict"]["level"] == "ok"
        fleet.stop("peer")
        screen("No node is running")
        fleet.start("peer", "join", "--role", "inference", "--name", "back", *HTTP)
        screen("back (inference) is current")
        stream('"name": "back"')
        process.send_signal(signal.SIGINT)
        screen("\x1b[?25h\x1b[?1049l")
        assert process.wait(PATIENCE_SECONDS) == 130
