"""The weights folder: the working copies of versions.

A copy is a cache of the store. Its path is never used again, and while it is leased it is never
touched. The newest retired copy is kept, and its files become the next draft.

A copy may lie in the folder's annex in memory, and a link then stands under its name.
"""

import os
import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.folder import Folder
from pulsenet._format.control import Hold
from pulsenet._format.layout import Layout
from pulsenet._format.record import Record
from pulsenet._os import files, lease, open_files
from pulsenet._os.pool import unwatched
from pulsenet._store.link import COPY, Link
from pulsenet._store.memory import Annex


class Copies:
    def __init__(self, folder: Path) -> None:
        self.folder, self.link, self.annex = folder, Link(folder), Annex(folder)
        self._remove_leftovers()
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
                with lease.taken(copy) as spare:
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
        path = draft.path.with_name(f"v{record.version}-{secrets.token_hex(4)}")
        return Folder(draft.path.rename(path), manifest)

    def abandon(self, draft: Draft) -> None:
        """Remove a draft, unless it has been settled."""
        files.remove(draft.path)

    def is_in_memory(self, copy: Path) -> bool:
        return copy.parent == self.annex.folder

    def duplicate_on_disk(self, copy: Folder, record: Record) -> Folder:
        """A new copy of the same version. Raises `BadDataError` if the old one is damaged."""
        path = files.hidden(self.folder)
        try:
            draft = Draft(path, copy.manifest.layout)
            draft.fill(copy.make, unwatched, only_try=True)
            return replace(copy, path=self.settle(draft, record).path)
        finally:
            files.remove(path)

    def sweep(self, sparing: Path | None, spares: int = 1) -> None:
        """Remove the retired copies that nobody holds, but for the newest `spares`."""
        for copy in self.retired(sparing)[1][spares:]:
            lease.remove_unless_held(copy)
        self._remove_stray_links()

    def empty_annex(self, sparing: Path | None) -> None:
        """Free all of its memory, but for that copy and those that are held."""
        for copy in filter(self.is_in_memory, self._retired(sparing)):
            lease.remove_unless_held(copy)
        self._remove_leftovers()

    def forward(self, old: Path, new: Path) -> None:
        """Unless it is held, replace a copy in memory by links to its duplicate."""
        with lease.taken(old) as is_gone:
            if is_gone:
                old.symlink_to(new)
                files.replace_link(self.folder / old.name, new.name)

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
        return sum(map(files.disk_use, filter(self.is_in_memory, (*self.paths(), *self.drafts()))))

    def _named(self, pattern: str) -> list[Path]:
        return [path for place in self.places for path in sorted(place.glob(pattern))]

    def _retired(self, sparing: Path | None) -> list[Path]:
        return [path for path in self.paths() if path != sparing]

    def _memory_for(self, layout: Layout, sparing: Path | None) -> int:
        """The bytes of a new copy, and of those that stay or else of the one that will follow."""
        staying = filter(None, (sparing, *self.retired(sparing)[0]))
        used = sum(map(files.disk_use, filter(self.is_in_memory, staying)))
        return layout.dense_bytes + max(used, layout.dense_bytes)

    def _remove_leftovers(self) -> None:
        for unfinished in self._named(".pulsenet-*"):
            files.remove(unfinished)
        self._remove_stray_links()

    def _remove_stray_links(self) -> None:
        """Remove each link of a copy's name that leads to no copy, or to another node's."""
        copies = {os.path.realpath(path) for path in self.paths()}
        for path in self._named("v*-*"):
            if COPY.fullmatch(path.name) and os.path.realpath(path) not in copies:
                with suppress(OSError):  # A disk that is read-only must not stop the start.
                    path.unlink()


def version_of(copy: Path) -> int:
    return int(copy.name[1:].partition("-")[0])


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
