"""The list of changes that the plug-in is given is never made from damaged bytes."""

import pytest

from checkpoints import flip_byte
from pulsenet._errors import BadDataError
from pulsenet._os.pool import unwatched
from pulsenet._patch.delta import NotSparseError, write_changes
from system.node.scenes import SHARD, following


@pytest.mark.parametrize(("damaged", "error"), [(0, NotSparseError), (1, BadDataError)])
async def test_damage_to_either_version_stops_it(cluster, autojump_clock, tmp_path, damaged, error):
    trainer, peer = await following(cluster)
    await cluster.stop(peer)
    await cluster.publish(trainer)
    folders = peer.replica.copy.folder, trainer.replica.copy.folder
    assert write_changes(*folders, tmp_path / "changes", unwatched)
    flip_byte(folders[damaged].path / SHARD)
    with pytest.raises(error, match="damaged"):
        write_changes(*folders, tmp_path / "changes", unwatched)
