import shutil
from itertools import permutations

import pytest

from checkpoints import flip_byte
from library.format.samples import CHANNEL, OTHER_SECRET, revocation
from pulsenet._errors import BadDataError
from pulsenet._format.invitation import Invitation
from pulsenet._store.invitations import Revocations, invited_names, note_invited


@pytest.fixture
def revocations(tmp_path):
    return Revocations(tmp_path, CHANNEL)


def test_invited_names_are_remembered_even_after_a_torn_line(tmp_path):
    assert invited_names(tmp_path) == set()
    (tmp_path / "invited").write_bytes("café".encode()[:-1])
    for name in "lab", " a b ", "lab":
        note_invited(tmp_path, name)
    assert invited_names(tmp_path) == {"caf\ufffd", "lab", " a b "}


@pytest.mark.parametrize(
    ("name", "generation", "is_ended"),
    [("lab", 0, True), ("lab", 1, True), ("lab", 2, False), ("other", 0, False)],
)
def test_a_revocation_ends_the_invitations_of_its_name_that_were_made_before_it(
    revocations, name, generation, is_ended
):
    revocations.add([signed := revocation("lab", 1)])
    invitation = Invitation(bytes(32), name, generation=generation)
    assert revocations.ending(invitation) == (signed if is_ended else None)
    assert (revocations.next_generation("lab"), revocations.next_generation("other")) == (2, 0)


def test_only_a_later_generation_is_news(revocations):
    news = [revocations.add([revocation("lab", generation)]) for generation in (1, 1, 0, 2)]
    assert news == [["lab"], [], [], ["lab"]]


def test_nodes_agree_on_a_summary_just_when_they_hold_the_same_revocations(tmp_path):
    def summary(statements):
        revocations = Revocations(tmp_path, CHANNEL)
        for statement in statements:
            revocations.add([statement])
        return revocations.summary

    statements = revocation("a"), revocation("b"), revocation("a", 1)
    assert len(set(map(summary, permutations(statements)))) == 1
    assert len({summary(statements[:count]) for count in range(4)}) == 4


def test_a_batch_with_a_forgery_changes_nothing(revocations):
    with pytest.raises(BadDataError):
        revocations.add([revocation("a"), revocation("b", secret=OTHER_SECRET)])
    assert (revocations.signed, revocations.summary) == ({}, None)
    assert revocations.add([revocation("a")]) == ["a"]


def test_revocations_of_any_name_outlive_a_restart_and_a_deleted_folder(tmp_path, revocations):
    shutil.rmtree(tmp_path / "revocations")
    for statement in revocation("../identity"), revocation("a"), revocation("a", 1):
        revocations.save(revocations.add([statement]))
    assert Revocations(tmp_path, CHANNEL).signed == revocations.signed
    assert [path.name for path in tmp_path.iterdir()] == ["revocations"]


def test_a_damaged_revocation_is_named_and_can_be_learnt_again(tmp_path, revocations, caplog):
    revocations.save(revocations.add([revocation("a")]))
    flip_byte(path := next((tmp_path / "revocations").iterdir()))
    revocations.save(revocations.add([revocation("b")]))
    restarted = Revocations(tmp_path, CHANNEL)
    assert list(restarted.signed) == ["b"] and f"{path} is damaged" in caplog.text
    restarted.save(restarted.add([revocation("a")]))
    assert Revocations(tmp_path, CHANNEL).summary == revocations.summary
