"""What these tests do with nodes. Commands reach one from outside, as its socket is a file."""

from checkpoints import files_of

PATIENCE = "--timeout", 60


def start(shell, host, node, *arguments):
    command, *rest = arguments
    with host.inside():
        shell.start(node, command, "--listen", "0.0.0.0:7857", *rest)


def invite(shell):
    return shell.json("trainer", "invite")["ticket"]


def publish_to(shell, *peers):
    folder, published = shell.publish()
    for peer in peers:
        assert_reaches(shell, peer, published["version"], folder)
    return folder


def assert_reaches(shell, peer, version, folder):
    shell.on(peer, "wait", "--version", version, *PATIENCE)
    assert files_of(shell.folder / peer / "weights" / "current") == files_of(folder)


def fleet_versions(shell):
    peers = shell.json("trainer", "status")["peers"]
    return {peer["name"]: peer["version"] for peer in peers if peer["role"] == "inference"}
