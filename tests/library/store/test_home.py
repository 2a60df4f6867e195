import msgpack
import pytest

from checkpoints import files_of, flip_byte
from library.format import golden
from library.format.samples import CHANNEL, MEMBER_SECRET, OTHER_SECRET, SECRET, TICKET, membership
from pulsenet._errors import NewerFormatError, PulsenetError, UsageError
from pulsenet._format.invitation import invite
from pulsenet._format.ticket import Ticket
from pulsenet._format.wire import Contact
from pulsenet._store import home

TRAINER, PEER = home.Identity(OTHER_SECRET, TICKET, SECRET), home.Identity(OTHER_SECRET, TICKET)


def test_the_golden_identity_and_position_are_written_and_read(tmp_path, monkeypatch):
    monkeypatch.setattr(home, "boot_id", lambda: "b")
    home.save_identity(tmp_path, TRAINER)
    home.save_position(tmp_path, 7)
    fields = b"\xa6format\x01\xa7version\x07\xa4boot\xa1b"
    position = b"\x84" + fields + b"\xa5again\x07"
    assert files_of(tmp_path) == {"identity": golden.IDENTITY, "position": position}
    assert home.trainer_identity(tmp_path) == TRAINER
    assert home.read_position(tmp_path) == home.Position(7, "b", 7)
    (tmp_path / "position").write_bytes(b"\x83" + fields)  # As 0.1.0 writes it.
    assert home.read_position(tmp_path) == home.Position(7, "b")


def test_a_new_trainer_has_a_new_channel_whose_keys_only_its_owner_can_read(tmp_path):
    identity, other = home.trainer_identity(tmp_path), home.trainer_identity(tmp_path)
    assert identity.ticket.credential.channel != other.ticket.credential.channel
    assert not files_of(tmp_path)
    home.save_identity(tmp_path, identity)
    assert home.trainer_identity(tmp_path) == identity
    assert (tmp_path / "identity").stat().st_mode & 0o077 == 0


def test_a_peer_needs_a_ticket_once_and_keeps_its_id_with_a_new_one(tmp_path):
    with pytest.raises(UsageError, match="first join needs a ticket"):
        home.peer_identity(tmp_path, None)
    home.save_identity(tmp_path, first := home.peer_identity(tmp_path, TICKET))
    assert home.peer_identity(tmp_path, None) == first

    newer = Ticket(invite(SECRET, "again"), ())
    home.save_identity(tmp_path, home.peer_identity(tmp_path, newer))
    assert home.peer_identity(tmp_path, None) == home.Identity(first.peer_secret, newer)


@pytest.mark.parametrize(
    ("stored", "start", "fault"),
    [
        (PEER, home.trainer_identity, "belongs to a peer"),
        (TRAINER, lambda folder: home.peer_identity(folder, TICKET), "belongs to a trainer"),
        (
            PEER,
            lambda folder: home.peer_identity(folder, Ticket(membership(OTHER_SECRET), ())),
            "another channel",
        ),
    ],
    ids=["peer", "trainer", "channel"],
)
def test_a_data_folder_keeps_its_role_and_its_channel(tmp_path, stored, start, fault):
    home.save_identity(tmp_path, stored)
    with pytest.raises(PulsenetError, match=fault):
        start(tmp_path)


@pytest.mark.parametrize(
    "part", [b"ticket", SECRET, CHANNEL, MEMBER_SECRET, b"guest"], ids=lambda part: part[:4].hex()
)
def test_damaged_keys_are_refused(tmp_path, part):
    (tmp_path / "identity").write_bytes(golden.IDENTITY.replace(part, part[:-1] + b"?"))
    with pytest.raises(PulsenetError, match="keys, is damaged or gone"):
        home.trainer_identity(tmp_path)


def test_a_store_whose_keys_are_gone_never_becomes_a_new_channel(tmp_path):
    (tmp_path / "store" / "records").mkdir(parents=True)
    with pytest.raises(PulsenetError, match="keys, is damaged or gone"):
        home.trainer_identity(tmp_path)


@pytest.mark.parametrize(
    ("name", "read"), [("identity", home.trainer_identity), ("position", home.read_position)]
)
def test_a_folder_from_a_later_release_asks_for_an_upgrade(tmp_path, name, read):
    (tmp_path / name).write_bytes(msgpack.packb({"format": 2}))
    with pytest.raises(NewerFormatError):
        read(tmp_path)


def test_a_position_that_is_absent_or_damaged_does_not_stop_a_node(tmp_path):
    assert home.read_position(tmp_path).version == 0
    (tmp_path / "position").write_bytes(b"\x82")
    assert home.read_position(tmp_path).version == 0


def test_the_golden_contacts_are_written_and_read(tmp_path):
    address = "/dns/a/tcp/1/p2p/a"
    reached = home.Known(Contact("a", "relay", (address,)), address)
    home.save_contacts(tmp_path, known := (reached, home.Known(Contact("b", "inference", ()))))
    assert files_of(tmp_path) == {"contacts": golden.CONTACTS}
    assert home.read_contacts(tmp_path) == known


def test_contacts_that_are_absent_or_cut_short_do_not_stop_a_node(tmp_path):
    assert home.read_contacts(tmp_path) == ()
    for length in range(len(golden.CONTACTS)):
        (tmp_path / "contacts").write_bytes(golden.CONTACTS[:length])
        assert home.read_contacts(tmp_path) == ()


def test_contacts_that_seem_to_be_of_a_later_release_do_not_stop_a_node(tmp_path):
    (tmp_path / "contacts").write_bytes(golden.CONTACTS.replace(b"format\x01", b"format\x03"))
    assert home.read_contacts(tmp_path) == ()


def test_only_one_node_at_a_time_has_a_folder(tmp_path):
    folder = tmp_path / "new/data"
    refused = pytest.raises(PulsenetError, match=r"already running.*--data-dir")
    with home.occupy(folder, "data"), refused:
        home.check_free(folder, "data")
    home.check_free(folder, "data")


@pytest.mark.parametrize("weights", [".", "data", "data/store/weights"])
def test_the_weights_folder_holds_no_secret_and_is_not_in_the_store(tmp_path, weights):
    home.check_weights_folder(tmp_path / "data/weights", tmp_path / "data")
    with pytest.raises(UsageError, match="folder of its own"):
        home.check_weights_folder(tmp_path / weights, tmp_path / "data")


def test_a_folder_called_current_is_never_replaced(tmp_path):
    (tmp_path / "weights/current").mkdir(parents=True)
    with pytest.raises(PulsenetError, match="in the way"):
        home.check_weights_folder(tmp_path / "weights", tmp_path / "data")


def test_no_flipped_byte_turns_a_position_into_another(tmp_path):
    home.save_position(tmp_path, version := 32_774_402)
    for offset in range((tmp_path / "position").stat().st_size):
        flip_byte(tmp_path / "position", offset)
        assert home.read_position(tmp_path).version in (0, version)
        flip_byte(tmp_path / "position", offset)
