import pytest

from system.commands.shell import Shell
from system.namespaces.namespace import obstacle
from system.namespaces.network import Network


@pytest.fixture
def network():
    if reason := obstacle():
        pytest.skip(reason)
    with Network() as network:
        yield network


@pytest.fixture
def shell(network, tmp_path):
    with Shell(tmp_path) as shell:
        yield shell
