import pytest

from checkpoints import Run
from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.seed import Seed
from pulsenet._os import open_files
from pulsenet._os.pool import unwatched
from pulsenet._store import link


def test_the_link_waits_for_a_loader_that_is_between_two_shards(tmp_path, monkeypatch):
    path = Run(tmp_path).step()
    if not open_files.sees_all_readers(path):
        pytest.skip("this file system does not show who has a file open")
    folder, naps = Folder(path, Seed(path, unwatched).manifest), []
    first, last = sorted(path.glob("*.safetensors"))
    opened = []

    def nap(seconds):
        naps.append(seconds)
        if len(naps) == 500:
            opened.append(last.open())

    monkeypatch.setattr(link, "sleep", nap)
    link.Link(tmp_path).let_loads_finish(folder, folder)
    assert not naps
    with first.open():
        link.Link(tmp_path).let_loads_finish(folder, folder)
    assert len(naps) == 500
    opened[0].close()


def test_the_link_waits_longer_for_a_loader_that_has_read_a_config_which_changes(
    tmp_path, monkeypatch
):
    run, naps = Run(tmp_path / "run"), []
    paths = run.step(), run.step(), run.step()
    (paths[2] / "config.json").write_text("{}")
    old, alike, other = (Folder(path, Seed(path, unwatched).manifest) for path in paths)
    monkeypatch.setattr(link, "sleep", naps.append)
    for new, seconds in (alike, 0.1), (other, 1):
        naps.clear()
        monkeypatch.setattr(link, "_forget_use", lambda path: not naps)
        link.Link(tmp_path).let_loads_finish(old, new)
        assert sum(naps) == pytest.approx(seconds, rel=0.1)
