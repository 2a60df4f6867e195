import pytest

from checkpoints import files_of, flip_byte
from pulsenet import PulsenetError
from pulsenet._store import home
from pulsenet_daemon.trainer import keyfile


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "channel.key"


@pytest.fixture
def start(tmp_path, key_file):
    def started(name, key_file=key_file):
        identity = keyfile.trainer_identity(tmp_path / name, key_file)
        (tmp_path / name).mkdir(exist_ok=True)
        keyfile.save_identity(tmp_path / name, key_file, identity)
        return identity, home.is_unrecovered(tmp_path / name)

    return started


def test_only_a_folder_that_takes_a_key_over_must_recover(start, key_file):
    identity, must_recover = start("first")
    assert (must_recover, key_file.stat().st_mode & 0o777) == (False, 0o600)
    assert (start("first"), start("second")) == ((identity, False), (identity, True))


def test_a_channel_that_began_without_a_key_file_gets_one(start):
    identity, _ = start("first", key_file=None)
    assert (start("first"), start("second")) == ((identity, False), (identity, True))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.strip().encode(),
        lambda text: f'"{text[:99]}\r\n{text[99:]}"'.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["no line end", "pasted on Windows", "PowerShell"],
)
def test_a_key_file_survives_the_way_to_a_secret_store(start, key_file, resave):
    identity, _ = start("first")
    key_file.write_bytes(resave(key_file.read_text()))
    assert start("second")[0] == identity


def test_a_damaged_key_file_is_refused_and_left_alone(start, key_file, tmp_path):
    start("first")
    key_file.write_text(key_file.read_text()[:-9])
    before = files_of(tmp_path)
    with pytest.raises(PulsenetError, match="damaged or cut short"):
        start("second")
    assert files_of(tmp_path) == before


def test_a_link_to_storage_that_is_not_mounted_starts_no_new_channel(start, key_file, tmp_path):
    key_file.symlink_to(tmp_path / "unmounted/channel.key")
    with pytest.raises(PulsenetError, match="links to nothing"):
        start("first")


def test_the_key_file_of_another_channel_is_refused(start):
    start("first")
    start("other", key_file=None)
    with pytest.raises(PulsenetError, match="another channel"):
        start("other")


def test_the_key_file_replaces_a_damaged_identity(start, tmp_path):
    identity, _ = start("first")
    flip_byte(tmp_path / "first/identity", 0)
    assert start("first") == (identity, True)


def test_a_damaged_list_of_members_does_not_stop_a_takeover(start, key_file):
    identity, _ = start("first")
    key_file.with_name("channel.key.members").write_bytes(b"\x82")
    assert start("second") == (identity, True)
