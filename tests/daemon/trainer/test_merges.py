import os

import pytest

from checkpoints import Run, files_of, flip_byte, write_safetensors
from library.format.samples import CHANNEL, SECRET
from pulsenet import _codec
from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.seed import Seed
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import BadDataError
from pulsenet._format.holdings import MERGED, Part
from pulsenet._os.pool import unwatched
from pulsenet._patch.replay import Replay
from pulsenet._store.publication import Offer, publish
from pulsenet._store.replica import Replica
from pulsenet._store.retention.collector import collect_garbage
from pulsenet._store.scrub import verify
from pulsenet_daemon.trainer.merges import merge

HEAD, SHARD = 8, "model-00001-of-00002.safetensors"


class Trainer:
    """Its last two anchors are 4 and 7. A file comes at version 3, and another at version 6."""

    def __init__(self, folder):
        (folder / "weights").mkdir()
        self.replica = Replica(folder, folder / "weights", CHANNEL, keeps_base=True)
        self.store, self.folders, run = self.replica.store, {}, Run(folder)
        for version in range(1, HEAD + 1):
            path = self.folders[version] = run.step()
            for since in (each for each in (3, 6) if each <= version):
                tensors = {f"bias.{since}": ("F32", [], bytes([version]) * 4)}
                write_safetensors(path / f"added-{since}.safetensors", tensors)
            with open_all(select(path).files) as descriptors:
                publish(self.replica, SECRET, Offer(Source(descriptors), None, {}), 3, unwatched)
            collect_garbage(self.replica, unwatched)

    def merge(self, base):
        merge(self.replica, SECRET, base, self.replica.current, unwatched)
        return self.store.patch(Part(MERGED, HEAD, base))

    def assert_refuses(self, base, fault=None):
        with pytest.raises((BadDataError, OSError), match=fault):
            self.merge(base)
        assert not files_of(self.store.merges.blobs.folder) and not self.store.merges.get(base)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Trainer(tmp_path)


@pytest.mark.parametrize("base", [1, 4, 5, 7])
def test_a_merged_patch_turns_its_base_into_the_head_exactly(tmp_path, trainer, base):
    patch, old = trainer.merge(base), Seed(trainer.folders[base], unwatched)
    replay = Replay(
        old.manifest, lambda s, into: old.supply(old.manifest.hash_of(s), into), [patch]
    )
    Draft(tmp_path / "made", replay.layout).fill(replay.make, unwatched)
    assert files_of(tmp_path / "made") == files_of(trainer.folders[HEAD])

    stated, record = trainer.store.merges.get(base).merge, trainer.store.chain.record
    assert (stated.base_state, stated.state) == (record(base).state, record(HEAD).state)
    assert trainer.replica.holdings.merged == (stated.span,)
    assert stated.patch.size < record(HEAD).dense_bytes / 10


def test_the_patch_from_version_1_needs_no_record_and_alone_encloses_a_manifest(tmp_path, trainer):
    state = trainer.store.chain.record(1).state
    trainer.store.chain.files.remove(1)
    trainer.replica.store = trainer.store = Replica(tmp_path, tmp_path / "weights", CHANNEL).store
    assert trainer.merge(1).base_manifest().state == state
    assert trainer.merge(4).base_manifest() is None


def test_the_first_anchor_is_kept_for_merging_but_not_offered(trainer):
    assert set(trainer.store.whole_anchors()) == {1, 4, 7}
    assert trainer.replica.holdings.anchors == (4, 7)


@pytest.mark.parametrize(("base", "fault"), [(3, "no longer kept"), (HEAD, "backwards")])
def test_nothing_is_signed_for_a_base_that_is_gone_or_is_the_head(trainer, base, fault):
    trainer.assert_refuses(base, fault)


@pytest.mark.parametrize(
    "damage",
    [flip_byte, lambda path: flip_byte(path, 12), lambda path: os.truncate(path, 999), os.unlink],
    ids=["weights", "header", "cut", "deleted"],
)
def test_nothing_is_signed_when_the_copy_is_damaged(trainer, damage):
    damage(trainer.replica.current.folder.path / SHARD)
    trainer.assert_refuses(1)
    trainer.assert_refuses(5)


@pytest.mark.parametrize(("folder", "base"), [("segments", 1), ("segments", 5), ("patches", 5)])
def test_nothing_is_signed_when_the_store_is_damaged(tmp_path, trainer, folder, base):
    for path in (tmp_path / "store" / folder).iterdir():
        flip_byte(path)
    trainer.assert_refuses(base)


def test_nothing_is_signed_that_does_not_decode_to_the_head(trainer, monkeypatch):
    monkeypatch.setattr(_codec, "encode", lambda old, new, dtype: (b"", 0))
    trainer.assert_refuses(1, "does not give the bytes")


def test_verify_names_a_damaged_merged_patch_but_not_one_evicted_meanwhile(trainer, monkeypatch):
    for base in 4, 5:
        trainer.merge(base)
    blobs = trainer.store.merges.blobs
    evicted, damaged = (blobs.open(*each).path for each in sorted(blobs.roots().items()))
    flip_byte(damaged)
    repair = trainer.store.chain.repair
    monkeypatch.setattr(
        trainer.store.chain, "repair", lambda at: evicted.unlink(missing_ok=True) or repair(at)
    )
    assert verify(trainer.replica, unwatched) == ["the merged patch of version 5"]
