"""The files beside a released store are read. A system test runs nodes on the same folders."""

import shutil
from pathlib import Path

import pytest

from pulsenet._store import home, invitations
from pulsenet._store.replica import Replica
from pulsenet_daemon.trainer import keyfile

RELEASED = Path(__file__).parents[2] / "released"


@pytest.mark.parametrize(("node", "other"), [("trainer", "peer"), ("peer", "trainer")])
def test_a_stored_node_keeps_its_contacts_revocations_and_merged_patch(tmp_path, node, other):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "copy")
    channel = home.trainer_identity(folder / "trainer").ticket.credential.channel
    assert "departed" in invitations.invited_names(folder / "trainer")
    assert [known.contact.id for known in home.read_contacts(folder / node)] == [other]
    assert invitations.Revocations(folder / node, channel).next_generation("departed") == 1

    replica = Replica(folder / node, tmp_path, channel)
    replica.take_stock()
    (span,), record = replica.holdings.merged, replica.store.chain.record
    patch = replica.store.patch(span.part)
    assert (patch.base_manifest().state, patch.target) == (record(1).state, record(4).state)


def test_a_stored_record_keeps_what_its_budget_held_back(tmp_path):
    folder = shutil.copytree(RELEASED / "format-1-budget/trainer", tmp_path / "copy")
    channel = home.trainer_identity(folder).ticket.credential.channel
    record = Replica(folder, tmp_path, channel).store.chain.record(4)
    assert (record.exact, record.residual, record.residual_max) == (False, 934, 2**-13)
    assert record.sweep == 4_194_715


def test_a_stored_key_file_takes_its_channel_and_members_to_a_new_folder(tmp_path):
    stored, key_file = RELEASED / "format-1-recovered", RELEASED / "format-1-recovered/channel.key"
    identity = keyfile.trainer_identity(tmp_path, key_file)
    keyfile.save_identity(tmp_path, key_file, identity)
    assert home.trainer_identity(tmp_path) == home.trainer_identity(stored / "trainer")
    assert [known.contact.id for known in home.read_contacts(tmp_path)] == ["peer"]
    assert "departed" in invitations.invited_names(tmp_path)
    channel = identity.ticket.credential.channel
    assert invitations.Revocations(tmp_path, channel).next_generation("departed") == 1
    assert home.is_unrecovered(tmp_path)
