"""The weights folder: the working copies of versions.

A copy is a cache of the store. Its path is never used again, and while it is leased it is never
touched. The newest retired copy is kept, and its files become the next draft.

A copy may lie in the folder's annex in memory, and a link then stands under its name. If the store
cannot rebuild such a copy, it has a hidden twin on disk, which takes its name once it is gone.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.folder import Folder
from pulsenet._format.control import Hold
from pulsenet._format.layout import Layout
from pulsenet._format.limits import SEGMENT_BYTES
from pulsenet._format.record import Record
from pulsenet._os import files, lease, open_files
from pulsenet._store.link import COPY, Link
from pulsenet._store.memory import Annex


class Copies:
    def __init__(self, folder: Path) -> None:
        self.folder, self.link, self.annex = folder, Link(folder), Annex(folder)
        for unfinished in self._named(".pulsenet-*"):
            files.remove(unfinished)
        with suppress(OSError):  # A disk that is read-only must not stop the start.
            self._mend_names()
        for copy in self.paths():
            files.shut_out_others(copy)

    @property
    def places(self) -> list[Path]:
        """The folders in which copies may lie."""
        return [self.folder, self.annex.folder] if self.annex.is_ours else [self.folder]

    @property
    def linked_version(self) -> int:
        return version_of(linked) if (linked := self.link.target) else 0

    def newest(self, version: int) -> Path | None:
        """The copy of a version that was last in use, if any is left."""
        linked = self.link.target
        found = [path for path in self.paths() if version_of(path) == version]
        return linked if linked in found else next(iter(found), None)

    def draft(self, layout: Layout, sparing: Path | None, may_use_memory: bool = False) -> Draft:
        """Start a draft, which `settle` or `abandon` ends. `sparing` is the copy in use."""
        in_memory = may_use_memory and self.annex.admits(self._memory_for(layout, sparing))
        path = files.hidden(self.annex.folder if in_memory else self.folder)
        path.mkdir(files.FOLDER_MODE, parents=True)
        try:
            for copy in self._retired(sparing):
                with self._taken(copy) as spare:
                    if spare:
                        _move_unused(spare, path, layout)
                        break
            return Draft(path, layout)
        except BaseException:
            files.remove(path)
            raise

    def settle(self, draft: Draft, record: Record) -> Folder:
        """Turn a draft into a copy, if it has the record's state."""
        manifest = draft.finish(record.state)
        path = draft.path.with_name(_new_name(record.version))
        return Folder(draft.path.rename(path), manifest)

    def abandon(self, draft: Draft) -> None:
        """Remove a draft, unless it has been settled."""
        files.remove(draft.path)

    def sync(self, copy: Folder) -> None:
        """Have a copy outlast a power cut."""
        with suppress(FileNotFoundError):  # That is damage, which the next look finds.
            replace(copy, path=self._on_disk(copy.path)).sync()

    def sweep(self, sparing: Path | None, spares: int = 1) -> None:
        """Remove the retired copies that nobody holds, but for the newest `spares`."""
        for copy in self.retired(sparing)[1][spares:]:
            with self._taken(copy):
                pass
        for path in self._named("v*-*"):
            if COPY.fullmatch(path.name) and not path.exists():
                files.remove(path)

    def vacate(self) -> None:
        """Move the linked version to the disk, and free the memory of every copy that is not held.

        The version's old path becomes a link to its new one.
        """
        try:
            old = new = self.link.target
            if old and old in self.paths() and self._is_in_memory(old):
                new = self._on_disk(old).rename(self.folder / _new_name(version_of(old)))
                self.link.point_at(new)
            for copy in filter(self._is_in_memory, self.paths()):
                with self._hidden(copy) as is_gone:
                    if is_gone and new and copy == old:
                        copy.symlink_to(new)
            for unfinished in self._named(".pulsenet-*"):
                files.remove(unfinished)
            self._mend_names()
        finally:
            self.annex.release()

    def retired(self, sparing: Path | None) -> tuple[list[Path], list[Path]]:
        """The retired copies that are leased, and those that are not."""
        held = {copy: lease.is_held(copy) for copy in self._retired(sparing)}
        return [copy for copy in held if held[copy]], [copy for copy in held if not held[copy]]

    def holds(self) -> tuple[Hold, ...]:
        with suppress(OSError):
            found = ((copy, lease.holders(copy)) for copy in self.paths())
            return tuple(Hold(version_of(copy), str(copy), by) for copy, by in found if by)
        return ()

    def drafts(self) -> list[Path]:
        return [path for path in self._named(".pulsenet-*") if not path.suffix]

    def paths(self) -> list[Path]:
        """The paths of all copies, newest first."""
        found = (p for p in self._named("v*-*") if COPY.fullmatch(p.name) and not p.is_symlink())
        return sorted(found, key=lambda path: (version_of(path), path.name), reverse=True)

    def spared_bytes(self) -> int:
        """What the disk would have to take, if the copies in memory were there."""
        found = filter(self._is_in_memory, (*self.paths(), *self.drafts()))
        return sum(files.disk_use(path) for path in found if not self._twin(path).exists())

    def _named(self, pattern: str) -> list[Path]:
        return [path for place in self.places for path in sorted(place.glob(pattern))]

    def _retired(self, sparing: Path | None) -> list[Path]:
        return [path for path in self.paths() if path != sparing]

    def _is_in_memory(self, copy: Path) -> bool:
        return copy.parent == self.annex.folder

    def _memory_for(self, layout: Layout, sparing: Path | None) -> int:
        """The bytes of a new copy, and of those that stay or else of the one that will follow."""
        staying = filter(None, (sparing, *self.retired(sparing)[0]))
        used = sum(map(files.disk_use, filter(self._is_in_memory, staying)))
        return layout.dense_bytes + max(used, layout.dense_bytes)

    def _twin(self, copy: Path) -> Path:
        return self.folder / f".{copy.name}"

    def _on_disk(self, copy: Path) -> Path:
        if not self._is_in_memory(copy):
            return copy
        if not (twin := self._twin(copy)).exists():
            unfinished = files.hidden(self.folder)
            try:
                _duplicate(copy, unfinished)
                unfinished.rename(twin)
            finally:
                files.remove(unfinished)
        return twin

    def _mend_names(self) -> None:
        """Remove the links that lead to no copy of ours, and give twins their names."""
        copies = self.paths()
        for path in sorted(self.folder.iterdir()):
            if COPY.fullmatch(path.name) and path.is_symlink() and path.readlink() not in copies:
                path.unlink()
        for twin in sorted(self.folder.glob(".v*-*")):
            if COPY.fullmatch(name := twin.name[1:]) and all(name != p.name for p in copies):
                twin.rename(self.folder / name)

    @contextmanager
    def _taken(self, copy: Path) -> Iterator[Path | None]:
        """As `_hidden`, and its twin goes too."""
        with self._hidden(copy) as hidden:
            if hidden and (twin := self._twin(copy)).exists():
                files.remove(twin.rename(files.hidden(self.folder)))
            yield hidden

    @contextmanager
    def _hidden(self, copy: Path) -> Iterator[Path | None]:
        """Unless it is leased, move a copy out of sight, and afterwards remove it."""
        claim = lease.claim(copy)
        if claim is None:
            yield None
            return
        try:
            hidden = copy.rename(files.hidden(copy.parent))
        finally:
            os.close(claim)
        try:
            yield hidden
        finally:
            files.remove(hidden)


def version_of(copy: Path) -> int:
    return int(copy.name[1:].partition("-")[0])


def _new_name(version: int) -> str:
    return f"v{version}-{secrets.token_hex(4)}"


def _move_unused(spare: Path, draft: Path, layout: Layout) -> None:
    may_reuse = spare.parent == draft.parent and open_files.sees_all_readers(draft)
    # The files move to a new folder, since a process may still have the old one open.
    for file in layout.files if may_reuse else ():
        old, new = spare / file.name, draft / file.name
        if old.resolve() == old and old.is_file():  # No link may lead us out of the folder.
            new.parent.mkdir(parents=True, exist_ok=True)
            old.rename(new)
            if not open_files.is_unused(new):
                new.unlink()


def _duplicate(old: Path, new: Path) -> None:
    new.mkdir(files.FOLDER_MODE)
    for path in sorted(old.iterdir()):
        if path.is_dir() and not path.is_symlink():
            _duplicate(path, new / path.name)
        elif path.is_file():
            with path.open("rb") as source, files.create(new / path.name) as target:
                shutil.copyfileobj(source, target, SEGMENT_BYTES)
