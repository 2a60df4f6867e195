"""What a release stored opens whole. The folders in `tests/released` never change."""

import shutil
from pathlib import Path

import pytest
from blake3 import blake3

from checkpoints import files_of
from pulsenet._format import control
from system.node.cluster import ask, wait

RELEASED = Path(__file__).parents[2] / "released"


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASED.iterdir()))
async def test_stored_nodes_rebuild_every_version_and_go_on(cluster, autojump_clock, release):
    shutil.copytree(RELEASED / release, cluster.folder, dirs_exist_ok=True)
    expected = [line.split() for line in (cluster.folder / "files.txt").read_text().splitlines()]
    versions = sorted({int(version) for version, _, _ in expected})
    for start in cluster.peer, cluster.trainer:  # The peer has only its own store at first.
        node = await start()
        assert await wait(node) == versions[-1]
        assert await ask(node, control.Verify(False)) == control.Verified([], [])
        found = []
        for version in versions:
            located = await ask(node, control.Locate(version, None, patient=False))
            files = sorted(files_of(located.path).items())
            found += [[str(version), name, blake3(data).hexdigest()] for name, data in files]
        assert found == expected

    assert (await cluster.publish(node)).version == versions[-1] + 1
    assert await wait(node, versions[-1] + 1, min_peers=1, timeout=20)
