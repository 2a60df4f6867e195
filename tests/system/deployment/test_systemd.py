"""The installer on a scratch root, and its units. No systemd runs them here."""

import json
import os
import re
import sys
import tomllib

import pytest

from checkpoints import Run, files_of
from pulsenet._format import invitation, signing
from pulsenet._format.ticket import Ticket, encode_ticket
from pulsenet._store import home
from system.deployment.scratch import BIN, CHECKOUT, DEPLOY, Processes, needs, run
from system.deployment.units import UNITS, Root, hear

pytestmark = [
    needs("systemd-analyze", "systemd-sysusers", "systemctl"),
    pytest.mark.skipif(os.geteuid() != 0, reason="the installer needs root"),
]

WANTS = "etc/systemd/system/multi-user.target.wants"


@pytest.fixture
def root(tmp_path):
    """This environment stands in for the package, which test_installing.py really installs."""
    root = Root(tmp_path / "root")
    programs = root.path / "opt/pulsenet/bin"
    programs.mkdir(parents=True)
    for name, command in ("pulsenet", f'"{BIN}/pulsenet"'), ("python", f'"{sys.executable}"'):
        (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (programs / name).chmod(0o755)
    return root


@pytest.fixture
def ticket(tmp_path):
    (tmp_path / "ticket.txt").write_text(new_ticket())
    return tmp_path / "ticket.txt"


def new_ticket():
    return encode_ticket(Ticket(invitation.invite(signing.new_secret(), "fleet"), ()))


def test_one_host_follows_several_channels(root, ticket):
    root.install("trainer", "a", umask=0o077)
    root.install("peer", "b", ticket)
    root.install("peer", "c", "/dev/stdin", input=new_ticket())

    settings = [tomllib.loads(root.settings(name).read_text()) for name in "abc"]
    for key in "listen", "data-dir", "weights-dir":
        assert len({each[key] for each in settings}) == 3
    assert sorted(link.name for link in (root.path / WANTS).iterdir()) == [
        "pulsenet-peer@b.service",
        "pulsenet-peer@c.service",
        "pulsenet-trainer@a.service",
    ]
    (user,) = root.unit("peer", "b")["User"]
    assert re.search(rf"^{user}:.*nologin$", (root.path / "etc/passwd").read_text(), re.MULTILINE)
    assert root.settings("a").stat().st_mode & 0o777 == 0o644
    assert (root.path / "etc/pulsenet/b.ticket").stat().st_mode & 0o777 == 0o600


def test_a_new_ticket_leaves_the_settings_alone(root, ticket):
    root.install("peer", "a", ticket)
    root.settings("a").write_text('max-disk = "60GB"\n')
    text = new_ticket()
    ticket.write_text(f"{text}\r\n", encoding="utf-16")  # As PowerShell saves it.
    root.install("peer", "a", ticket)
    assert root.settings("a").read_text() == 'max-disk = "60GB"\n'
    assert (root.path / "etc/pulsenet/a.ticket").read_text() == f"{text}\n"


def test_a_refused_install_changes_nothing(root, ticket, tmp_path):
    root.install("peer", "a", ticket)
    data = root.path / "var/lib/pulsenet/a/data"
    data.mkdir(parents=True)
    member = Ticket(invitation.invite(signing.new_secret(), "fleet"), ())
    home.save_identity(data, home.peer_identity(data, member))
    (tmp_path / "cut").write_text(ticket.read_text()[:-9])
    before = files_of(root.path)
    for arguments, status, said in [
        (("peer", "a", tmp_path / "cut"), 1, "cut short"),
        (("peer", "a", ticket), 1, "another channel"),
        (("peer", "b", tmp_path), 1, "directory"),
        (("peer", "b", ticket.read_text()), 1, "cannot be read"),
        (("trainer", "a"), 1, "already a peer"),
        (("peer", "b"), 2, "Usage"),
        *((("trainer", name), 2, "Usage") for name in ("", "../b", "b c", "-h", "é", "b" * 65)),
    ]:
        error = root.install(*arguments, status=status).stderr
        assert said in error and "Traceback" not in error and ticket.read_text() not in error
        assert files_of(root.path) == before


@pytest.mark.parametrize("role", ["trainer", "peer"])
def test_systemd_accepts_the_unit_and_finds_it_well_confined(root, role):
    root.install("trainer", "a")
    for target in "sysinit", "multi-user":
        (root.path / UNITS / f"{target}.target").write_text("[Unit]\n")
    where, unit = f"--root={root.path}", f"pulsenet-{role}@a.service"
    assert not run("systemd-analyze", "verify", where, unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", where, unit)


def calls_in(name):
    if not name.startswith("@"):
        return {name}
    lines = run("systemd-analyze", "syscall-filter", name).stdout.splitlines()[1:]
    members = (line.strip() for line in lines if line.strip() and "#" not in line)
    return set().union(*map(calls_in, members))


@needs("strace")
def test_the_units_commands_sync_within_their_sandbox(root, tmp_path):
    def start(role, name):
        root.localize(name)
        trace = "strace", "-DDfqq", "--seccomp-bpf", "-e", "signal=none", "-o", tmp_path / name
        return root.start(processes, role, name, [*trace, "-e", f"trace=!{unwatched}"])

    def on(name, *arguments):
        return run("pulsenet", *arguments, "--config", root.settings(name)).stdout

    root.install("trainer", "a")
    unit, allowed = root.unit("trainer", "a"), set()
    for groups in unit["SystemCallFilter"]:
        calls = set().union(*map(calls_in, groups.lstrip("~").split()))
        allowed = allowed - calls if groups.startswith("~") else allowed | calls
    unwatched = ",".join(f"?{call}" for call in allowed - {"socket", "openat", "mkdir"})

    with Processes(tmp_path) as processes:
        nodes = [start("trainer", "a")]
        root.install("peer", "b", "/dev/stdin", input=on("a", "invite"))
        nodes.append(start("peer", "b"))
        training = Run(tmp_path / "run")
        for _ in range(3):  # The third is written over a retired copy.
            folder = training.step()
            version = json.loads(on("a", "publish", folder, "--json"))["version"]
            on("b", "wait", "--version", version)
        assert files_of(root.path / "var/lib/pulsenet/b/weights/current") == files_of(folder)
        for process, manager in nodes:
            hear(manager, "WATCHDOG=1")
            process.terminate()
            assert process.wait() == 0

    for name in "ab":
        trace = (tmp_path / name).read_text()
        assert set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE)) <= allowed
        families = set(re.findall(r"socket\((\w+)", trace))
        assert families and families <= set(unit["RestrictAddressFamilies"][0].split())
        written = re.findall(r'openat\(AT_FDCWD, "(.*?)", O_(?:WRONLY|RDWR)', trace)
        written += re.findall(r'mkdir\("(.*?)"', trace)
        own = f"{root.path}/var/lib/pulsenet/{name}/", f"{root.path}/var/cache/pulsenet", "/dev/"
        # Python and the codec do without __pycache__ if they cannot write it.
        assert written and not [
            p for p in written if not p.startswith(own) and "__pycache__" not in p
        ]


@needs("shellcheck")
def test_the_scripts_pass_shellcheck():
    run("shellcheck", CHECKOUT / ".ci/run", *DEPLOY.rglob("*.sh"))
