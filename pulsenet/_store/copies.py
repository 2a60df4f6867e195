"""The weights folder: the working copies of versions.

A copy is a cache of the store. Its path is never used again, and while it is leased it is never
touched. The newest retired copy is kept, and its files become the next draft.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.folder import Folder
from pulsenet._format.control import Hold
from pulsenet._format.layout import Layout
from pulsenet._format.record import Record
from pulsenet._os import files, lease, open_files
from pulsenet._store.link import COPY, Link


class Copies:
    def __init__(self, folder: Path) -> None:
        self.folder, self.link = folder, Link(folder)
        self._may_reuse = open_files.sees_all_readers(folder)
        for unfinished in folder.glob(".pulsenet-*"):
            _remove(unfinished)
        for copy in self.paths():
            files.shut_out_others(copy)

    @property
    def linked_version(self) -> int:
        return version_of(linked) if (linked := self.link.target) else 0

    def newest(self, version: int) -> Path | None:
        """The copy of a version that was last in use, if any is left."""
        linked = self.link.target
        found = [path for path in self.paths() if version_of(path) == version]
        return linked if linked in found else next(iter(found), None)

    def draft(self, layout: Layout, sparing: Path | None) -> Draft:
        """Start a draft, which `settle` or `abandon` ends. `sparing` is the copy in use."""
        path = files.hidden(self.folder)
        path.mkdir(files.FOLDER_MODE, parents=True)
        try:
            for copy in self._retired(sparing):
                with self._taken(copy) as spare:
                    if spare:
                        self._move_unused(spare, path, layout)
                        break
            return Draft(path, layout)
        except BaseException:
            _remove(path)
            raise

    def settle(self, draft: Draft, record: Record) -> Folder:
        """Turn a draft into a copy, if it has the record's state."""
        manifest = draft.finish(record.state)
        name = f"v{record.version}-{secrets.token_hex(4)}"
        return Folder(draft.path.rename(self.folder / name), manifest)

    def abandon(self, draft: Draft) -> None:
        """Remove a draft, unless it has been settled."""
        _remove(draft.path)

    def sweep(self, sparing: Path | None, spares: int = 1) -> None:
        """Remove the retired copies that nobody holds, but for the newest `spares`."""
        for copy in self.retired(sparing)[1][spares:]:
            with self._taken(copy):
                pass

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
        return [path for path in self.folder.glob(".pulsenet-*") if not path.suffix]

    def paths(self) -> list[Path]:
        """The paths of all copies, newest first."""
        found = (path for path in self.folder.iterdir() if COPY.fullmatch(path.name))
        return sorted(found, key=lambda path: (version_of(path), path), reverse=True)

    def _retired(self, sparing: Path | None) -> list[Path]:
        return [path for path in self.paths() if path != sparing]

    @contextmanager
    def _taken(self, copy: Path) -> Iterator[Path | None]:
        """Unless it is leased, move a copy out of sight, and afterwards remove it."""
        claim = lease.claim(copy)
        if claim is None:
            yield None
            return
        try:
            hidden = copy.rename(files.hidden(self.folder))
        finally:
            os.close(claim)
        try:
            yield hidden
        finally:
            _remove(hidden)

    def _move_unused(self, spare: Path, draft: Path, layout: Layout) -> None:
        # The files move to a new folder, since a process may still have the old one open.
        for file in layout.files if self._may_reuse else ():
            old, new = spare / file.name, draft / file.name
            if old.resolve() == old and old.is_file():  # No link may lead us out of the folder.
                new.parent.mkdir(parents=True, exist_ok=True)
                old.rename(new)
                if not open_files.is_unused(new):
                    new.unlink()


def version_of(copy: Path) -> int:
    return int(copy.name[1:].partition("-")[0])


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
