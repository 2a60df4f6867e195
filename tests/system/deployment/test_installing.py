"""Real installs outside the checkout and without torch, for `make packaging`."""

import os
import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from checkpoints import Run, files_of
from system.deployment.containers import instructions
from system.deployment.scratch import CHECKOUT, INSTALL_SECONDS, Processes, moved, needs, run
from system.deployment.units import Root

pytestmark = pytest.mark.installs

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
ENV = {key: value for key, value in os.environ.items() if not re.match("PULSENET_|PYTHON", key)}
PUBLISH = "import pulsenet, sys\nwith pulsenet.Publisher('trainer') as p: p.publish(sys.argv[1])"
NODE, TRAINING, ENGINE = 60001, 60002, 60003  # Users and groups that need not exist.


def install(*command, **options):
    return run(*command, env=ENV, timeout=INSTALL_SECONDS, **options)


def check_it_publishes_and_syncs(venv, folder):
    def pulsenet(*arguments):
        return run(venv / "bin/pulsenet", *arguments, env=ENV, cwd=folder).stdout

    def python(*arguments, status=0):
        return run(venv / "bin/python", "-c", *arguments, status=status, env=ENV, cwd=folder)

    def start(name, *arguments):
        command = venv / "bin/pulsenet", *arguments, "--data-dir", name, "--listen", "127.0.0.1:0"
        processes.start(name, command, env=ENV, cwd=folder)
        processes.until((folder / name / "node.sock").exists)

    assert pulsenet("--version") == f"pulsenet {PROJECT['version']}\n"
    assert python("import pulsenet; print(pulsenet.__file__)").stdout.startswith(str(venv))
    assert "No module named 'torch'" in python("import torch", status=1).stderr
    training = Run(folder / "run")
    with Processes(folder) as processes:
        start("trainer", "serve", "--role", "trainer")
        start("peer", "join", "--role", "inference", pulsenet("invite", "--data-dir", "trainer"))
        pulsenet("publish", training.step(), "--data-dir", "trainer")
        pulsenet("wait", "--version", 1, "--data-dir", "peer")
        python(PUBLISH, last := training.step())
        pulsenet("wait", "--version", 2, "--data-dir", "peer")
        assert files_of(folder / "peer/weights/current") == files_of(last)


@pytest.mark.parametrize("release", [OLDEST, NEWEST])
def test_the_wheel_works_on_each_end_of_the_pythons_that_it_claims(release, tmp_path):
    install(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT)
    install(f"python{release}", "-m", "venv", tmp_path / "venv")
    install(tmp_path / "venv/bin/pip", "install", *tmp_path.glob("*.whl"))
    check_it_publishes_and_syncs(tmp_path / "venv", tmp_path)


def test_the_last_commit_works_from_a_git_url(tmp_path):
    install(sys.executable, "-m", "venv", tmp_path / "venv")
    install(tmp_path / "venv/bin/pip", "install", f"git+{CHECKOUT.as_uri()}")
    check_it_publishes_and_syncs(tmp_path / "venv", tmp_path)


def test_the_images_steps_make_an_environment_that_works(tmp_path):
    """All but the making of its user, on the Python of its base image."""
    folders = {"/src": tmp_path / "src", "/opt/pulsenet": tmp_path / "venv"}
    for kind, text in instructions():
        if kind == "FROM":
            release = re.match(r"python:([\d.]+)-", text)[1]
        elif kind == "COPY" and "--from" not in text:
            *sources, target = moved(text, folders).split()
            (Path(target) if target.endswith("/") else Path(target).parent).mkdir(
                parents=True, exist_ok=True
            )
            run("cp", "-r", *sources, target, cwd=CHECKOUT)
        elif kind == "RUN" and "useradd" not in text:
            command = moved(text, folders).replace("python3", f"python{release}")
            install("sh", "-c", command, cwd=tmp_path)
    check_it_publishes_and_syncs(tmp_path / "venv", tmp_path)


@pytest.fixture
def public():
    """Other users cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def user(number, *groups):
    others = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return "setpriv", f"--reuid={number}", f"--regid={number}", others, "--no-new-privs"


@needs("systemd-sysusers", "setpriv")
@pytest.mark.skipif(os.geteuid() != 0, reason="the installer needs root")
def test_the_installed_service_gives_each_user_what_it_needs_and_no_more(public):
    def start(role, name):
        root.localize(name)
        # As on another CPU than the install's, for which the kernels must be compiled again.
        env = {"PATH": os.defpath, "NUMBA_CPU_NAME": "generic"}
        root.start(processes, role, name, user(NODE), env, owner=NODE)

    def pulsenet(who, name, *arguments, status=0):
        command = root.path / "opt/pulsenet/bin/pulsenet", *arguments
        env = {"PULSENET_CONFIG": str(root.settings(name)), "PATH": os.defpath}
        return run(*who, *command, status=status, env=env, cwd=public)

    root, trainer, engine = Root(public / "root"), user(TRAINING, NODE), user(ENGINE)
    options = {"env": ENV | {"PYTHON": "/usr/bin/python3"}, "timeout": INSTALL_SECONDS}
    root.install("trainer", "a", umask=0o077, **options)
    root.install("upgrade", **options)
    folder = Run(public / "run").step()
    for file in folder.iterdir():  # As transformers saves them, so the node cannot open them.
        shutil.chown(file, TRAINING)
        file.chmod(0o600)
    with Processes(public) as processes:
        start("trainer", "a")
        ticket = pulsenet(trainer, "a", "invite").stdout
        root.install("peer", "b", "/dev/stdin", input=ticket, **options)
        start("peer", "b")
        pulsenet(trainer, "a", "publish", folder)
        pulsenet(trainer, "b", "wait", "--version", 1)
        assert "another user" in pulsenet(engine, "b", "status", status=1).stderr

    def readable(who):
        tops = (root.path / top for top in ("etc/pulsenet", "var/lib", "run"))
        command = *who, "find", *tops, "-type", "f", "-readable"
        return set(map(Path, run(*command, status=None, cwd=public).stdout.splitlines()))

    weights = root.path.glob("var/lib/pulsenet/*/weights/*/*")
    assert readable(engine) == {root.settings("a"), root.settings("b")}
    assert {*map(Path.resolve, weights)} < readable(user(ENGINE, NODE))
    assert files_of(root.path / "var/lib/pulsenet/b/weights/current") == files_of(folder)
    assert not [file for file in readable(trainer) if file.name.endswith(("identity", "ticket"))]
    assert list(root.path.glob("var/cache/pulsenet/*.kernel"))
