"""Run every check. A running node is asked, and otherwise its settings are tried."""

from collections.abc import Callable, Iterator

from pulsenet._errors import PulsenetError
from pulsenet._os import files
from pulsenet_cli.commands.doctor import folders, membership, network, programs
from pulsenet_cli.commands.doctor.host import Finding, Host, failure
from pulsenet_cli.commands.node import chosen_folders
from pulsenet_cli.config.sources import Chosen

# The first fills in what the others know of a running node.
_CHECKS: dict[str, Callable[[Host], Iterator[Finding]]] = {
    "node": programs.check_node,
    "disk": folders.check_disk,
    "permissions": folders.check_permissions,
    "port": network.check_port,
    "ticket": membership.check_ticket,
    "peers": network.check_peers,
    "engine": programs.check_engine,
    "kernels": programs.check_kernels,
}


def examine(chosen: Chosen) -> Iterator[tuple[str, Finding]]:
    host = Host(chosen, *chosen_folders(chosen))
    for name, check in _CHECKS.items():
        try:
            with files.explained():
                for finding in check(host):
                    yield name, finding
        except PulsenetError as error:
            yield name, failure(str(error))
