import pytest

from system.commands.shell import Shell


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A shell with the nodes `trainer` and `peer`, shared by a module because they start slowly."""
    with Shell(tmp_path_factory.mktemp("pair")) as shell:
        shell.start("trainer", "serve", "--role", "trainer")
        shell.ticket = shell.on("trainer", "invite").stdout
        shell.start("peer", "join", "--role", "inference", shell.ticket)
        yield shell
