import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from checkpoints import files_of, flip_byte
from library.format.samples import HEADER, WEIGHTS, hash_of, manifest_of, record
from pulsenet._checkpoint.draft import Made
from pulsenet._errors import BadDataError
from pulsenet._format.layout import File
from pulsenet._os import files, lease, open_files
from pulsenet._os.pool import unwatched
from pulsenet._store.copies import Copies

MODEL, CONFIG = WEIGHTS.name, "sub/config.json"


def contents(version):
    return [b"weights%d" % version, b"{}"]


def expected(version):
    weights, config = contents(version)
    return {MODEL: len(HEADER).to_bytes(8, "little") + HEADER + weights, CONFIG: config}


def manifest(version):
    return manifest_of([WEIGHTS, File(CONFIG, 2, b"")], contents(version))


def maker(version):
    def make(segment, buffer):
        buffer[:] = contents(version)[segment.number]
        return Made(hash_of(buffer), patched=False)

    return make


def advance(copies, version):
    current = copies.folder / "current"
    draft = copies.draft(manifest(version).layout, current.resolve())
    draft.fill(maker(version), unwatched)
    folder = copies.settle(draft, record(version, state=manifest(version).state))
    copies.link.point_at(folder.path)
    copies.sweep(folder.path)
    assert files_of(current) == expected(version)
    return folder


def listed(copies):
    return sorted(path.name.partition("-")[0] for path in copies.folder.iterdir())


@pytest.fixture
def copies(tmp_path):
    (tmp_path / "weights").mkdir()
    return Copies(tmp_path / "weights")


@pytest.fixture
def retired(copies):
    """Version 1, which the next draft would be made from."""
    if not open_files.sees_all_readers(copies.folder):
        pytest.skip("Files are never reused on this file system.")
    first = advance(copies, 1)
    advance(copies, 2)
    return first.path


def test_current_is_a_relative_link_and_one_spare_copy_is_kept(copies):
    *_, last = (advance(copies, version) for version in range(1, 6))
    assert str((copies.folder / "current").readlink()) == last.path.name
    assert listed(copies) == ["current", "v4", "v5"]
    copies.link.point_at(None)
    assert listed(copies) == ["v4", "v5"]


def test_a_rebuilt_version_has_a_new_path_and_is_the_one_found(copies):
    paths = []
    for _ in range(8):
        paths.append(advance(copies, 1).path)
        assert Copies(copies.folder).newest(1) == paths[-1]
    assert (len(set(paths)), copies.newest(2)) == (8, None)


def test_a_draft_is_named_only_when_whole_and_goes_on_where_it_stopped(copies):
    def without_config(segment, buffer):
        if segment.file == CONFIG:
            raise BadDataError
        return maker(1)(segment, buffer)

    draft, signed = copies.draft(manifest(1).layout, None), record(1, state=manifest(1).state)
    draft.fill(without_config, unwatched)
    with pytest.raises(BadDataError):
        copies.settle(draft, signed)
    assert listed(copies) == [".pulsenet"]
    draft.fill(maker(2), unwatched)  # Its weights are wrong, but only the config is still wanted.
    assert files_of(copies.settle(draft, signed).path) == expected(1)


@pytest.mark.parametrize("end", [Copies.abandon, lambda copies, _: Copies(copies.folder)])
def test_an_abandoned_or_interrupted_draft_is_removed(copies, end):
    (copies.folder / "notes").touch()
    end(copies, copies.draft(manifest(1).layout, None))
    assert listed(copies) == ["notes"]


def test_a_leased_copy_is_untouched_until_its_last_holder_lets_go(copies):
    first = advance(copies, 1).path
    holders = [lease.hold(first), lease.hold(first)]
    for version, holder in zip((2, 4), holders, strict=True):
        advance(copies, version), advance(copies, version + 1)
        assert files_of(first) == expected(1)
        os.close(holder)
    advance(copies, 6)
    assert (listed(copies), lease.hold(first)) == (["current", "v5", "v6"], None)


def test_a_lease_ends_with_its_holder(tmp_path):
    code = (
        "import pathlib, sys; from pulsenet._os import lease;"
        "print(lease.hold(pathlib.Path(sys.argv[1])), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        assert lease.claim(tmp_path) is None
        holder.kill()
    claim = lease.claim(tmp_path)
    assert lease.hold(tmp_path) is None
    os.close(claim)


def test_the_files_of_an_unused_copy_become_the_next_version(copies, retired):
    # This keeps the inode's number from being given to a new file, and is no reader.
    with files.opened(retired / MODEL, os.O_PATH) as old:
        assert os.path.samestat(os.fstat(old), (advance(copies, 3).path / MODEL).stat())


@contextmanager
def opened(path):
    with files.opened(path) as descriptor:
        yield lambda: os.pread(descriptor, 1000, 0)


@contextmanager
def mapped(path):
    """By another process, which has closed the file, as a loaded model has."""
    code = (
        "import mmap, os, sys; data = mmap.mmap(os.open(sys.argv[1], 0), 0, prot=mmap.PROT_READ);"
        "os.closerange(3, 99); print(flush=True); sys.stdin.read(); os.write(1, data[:])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as reader:
        reader.stdout.readline()
        yield lambda: reader.communicate()[0]


@contextmanager
def hard_linked(path):
    (link := path.parents[2] / "link").hardlink_to(path)
    yield link.read_bytes


@contextmanager
def moved_out_and_linked(path):
    path.symlink_to(moved := path.rename(path.parents[2] / "moved"))
    yield moved.read_bytes


@pytest.mark.parametrize("use", [opened, mapped, hard_linked, moved_out_and_linked])
def test_a_file_in_use_never_changes_even_without_a_lease(copies, retired, use):
    with use(retired / MODEL) as read:
        advance(copies, 3)
        assert read() == expected(1)[MODEL]


def test_no_file_is_taken_through_a_linked_folder(tmp_path, copies, retired):
    (retired / "sub").symlink_to((retired / "sub").rename(tmp_path / "mine"))
    advance(copies, 3)
    assert files_of(tmp_path / "mine") == {"config.json": b"{}"}


def test_no_file_is_reused_where_readers_cannot_be_seen(copies, retired, monkeypatch):
    monkeypatch.setattr(open_files, "_LOCAL", set())
    with files.opened(retired / MODEL, os.O_PATH) as old:
        advance(Copies(copies.folder), 3)
        assert os.fstat(old).st_nlink == 0


DAMAGE = {
    "header": (MODEL, lambda path: flip_byte(path, 12)),
    "weights": (MODEL, lambda path: flip_byte(path, 70)),
    "cut": (MODEL, lambda path: os.truncate(path, 68)),
    "grown": (CONFIG, lambda path: os.truncate(path, 100)),
    "edited": (CONFIG, lambda path: path.write_text("[]")),
    "deleted": (CONFIG, os.unlink),
    "added": ("extra.safetensors", lambda path: path.touch()),
    "added link": ("extra", lambda path: path.symlink_to("sub")),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_a_copy_is_found_and_never_reaches_a_later_version(copies, kind):
    name, damage = DAMAGE[kind]
    folder = advance(copies, 1)
    assert folder.damaged_files(unwatched) == []
    damage(folder.path / name)
    assert folder.damaged_files(unwatched) == [name]
    advance(copies, 2)
    assert advance(copies, 3).damaged_files(unwatched) == []
