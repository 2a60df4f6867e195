"""What the wheel and the sdist hold."""

import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from system.deployment.scratch import CHECKOUT, run

PACKAGES = "pulsenet", "daemon/pulsenet_daemon", "cli/pulsenet_cli"
STRAYS = (
    "ticket.txt",
    "run-7.key",
    "checkpoints/step-1/config.json",
    "pulsenet/__pycache__/a.kernel",
)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """From a checkout that has been worked in. The wheel is built from the sdist."""
    source = tmp_path_factory.mktemp("packaging") / "source"
    shutil.copytree(
        CHECKOUT, source, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "traces")
    )
    for stray in STRAYS:
        (source / stray).parent.mkdir(parents=True, exist_ok=True)
        (source / stray).touch()
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent / "dist", source)
    return source.parent / "dist"


def test_the_wheel_holds_the_three_packages_and_nothing_else(dist):
    (wheel,) = dist.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {
        str(path.relative_to((CHECKOUT / package).parent))
        for package in PACKAGES
        for path in (CHECKOUT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "pulsenet/py.typed" in names


def test_the_sdist_can_install_a_service_and_holds_nothing_stray(dist):
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        modes = {each.name.partition("/")[2]: each.mode for each in archive}
    assert not modes.keys() & set(STRAYS)
    assert {Path(name).parts[0] for name in modes} == {
        *("pulsenet", "daemon", "cli", "deploy", "docs"),
        *(".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"),
    }
    assert modes["deploy/systemd/install.sh"] & modes["deploy/prerequisites.sh"] & 0o100
