"""All of a node's local state: its store, and the one working copy that it hands out.

One caller at a time may change it. Any thread may read its attributes meanwhile.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pulsenet._checkpoint.draft import Draft
from pulsenet._checkpoint.folder import Folder, Stamps
from pulsenet._checkpoint.parallel import OnProgress
from pulsenet._errors import BadDataError
from pulsenet._format.holdings import Holdings, holdings_of
from pulsenet._format.layout import Layout
from pulsenet._format.merge import BASE_VERSION
from pulsenet._format.record import Record
from pulsenet._rules.anchoring import ANCHORS_KEPT, needs_anchor, offered
from pulsenet._store import home
from pulsenet._store.copies import Copies, linked_copy
from pulsenet._store.store import Store

log = logging.getLogger("pulsenet.store")


@dataclass(frozen=True)
class Copy:
    record: Record
    folder: Folder
    stamps: Stamps  # From before it was last hashed.
    damaged_files: tuple[str, ...] = ()


class Replica:
    def __init__(
        self, data_dir: Path, weights_dir: Path, channel: bytes, keeps_base: bool = False
    ) -> None:
        """With `keeps_base`, version 1's anchor stays for good, to make merged patches from."""
        self._data_dir, self._kept_for_good = data_dir, {BASE_VERSION} if keeps_base else set()
        self.in_demand = frozenset[
            int
        ]()  # Versions that neighbours are downloading. Set at any time.
        self.store = Store(data_dir / "store", channel)
        self.copies = Copies(weights_dir)
        # If the position is lost, the link still shows how far the node had got.
        linked = min(self.copies.linked_version, self.store.chain.highest)
        self.position = home.read_position(data_dir) or linked
        self.copy: Copy | None = None  # A damaged one stays, as a source of its good segments.
        self._stock = Holdings()
        self._resumed = False
        self._doubted: Copy | None = None
        self._tidied: tuple[Path, int] | None = None
        self._replaced = 0

    @property
    def current(self) -> Copy | None:
        copy = self.copy
        return copy if copy and not copy.damaged_files else None

    @property
    def holdings(self) -> Holdings:
        return msgspec.structs.replace(self._stock, merged=self.store.merges.spans)

    @property
    def repairs(self) -> int:
        return self._replaced + self.store.losses

    @property
    def is_tidy(self) -> bool:
        return not self.current or self._tidied == (self.current.folder.path, self.store.losses)

    @property
    def is_doubted(self) -> bool:
        return self.copy is not None and self._doubted is self.copy

    def doubt(self, copy: Copy | None = None) -> None:
        """Have the next `inspect` hash the copy in use, unless that is no longer `copy`."""
        self._doubted = copy or self.copy

    def inspect(self, on_progress: OnProgress) -> None:
        """Hash the copy if it may have changed, and withdraw it if it has."""
        self.store.restore_folders()
        if not self._resumed:
            self._resume(on_progress)
        elif (copy := self.copy) and (self.is_doubted or copy.stamps != copy.folder.stamps()):
            self._check(copy.record, copy.folder, on_progress)
        elif self.current and linked_copy(self.copies.folder) != self.current.folder.path:
            self.copies.point_at(self.current.folder.path)

    def draft(self, layout: Layout) -> Draft:
        return self.copies.draft(layout, self.copy.folder.path if self.copy else None)

    def switch(self, record: Record, folder: Folder) -> None:
        """Hand out a verified folder from now on."""
        stamps = folder.stamps()
        self.store.keep_manifest(record, folder.manifest)
        home.save_position(self._data_dir, record.version)
        self.position = record.version
        self.copies.point_at(folder.path)
        self._replaced += bool(self.copy and self.copy.damaged_files)
        self.copy = Copy(record, folder, stamps)
        self.take_stock()

    def tidy(self, on_progress: OnProgress) -> None:
        """Make sure that the store can rebuild the current version, then drop what is spare."""
        if not (current := self.current):
            return
        store, record, folder = self.store, current.record, current.folder
        losses = store.losses
        history = store.chain.history(record.version)
        if needs_anchor(history, store.whole_anchors(), store.patches.roots().keys()):
            try:
                store.pack(folder.manifest.layout, folder.read_checked, on_progress)
            except BadDataError:
                self.doubt()
                return
            except OSError:
                store.collect(record, 1, set())  # Make room for the next try.
                self.take_stock()
                raise
            store.add_anchor(record.version, folder.manifest, record.manifest.chunk_size)
        store.keep_manifest(record, folder.manifest)
        others = {*offered(store.whole_anchors(), self.in_demand), *self._kept_for_good}
        store.collect(record, ANCHORS_KEPT, others)
        self.copies.sweep(folder.path)
        self.take_stock()
        self._tidied = folder.path, losses

    def take_stock(self) -> None:
        copies = [self.current.record.version] if self.current else []
        anchors = offered(self.store.whole_anchors(), self.in_demand)
        self._stock = holdings_of(copies, anchors, self.store.patches.roots())
        self.store.merges.take_stock()

    def damage(self, on_progress: OnProgress) -> list[str]:
        """Hash everything on disk again, and name what is damaged."""
        found = self.store.damage(self.holdings, on_progress)
        if found:
            self._tidied = None
        self.doubt()
        self.inspect(on_progress)
        self.take_stock()
        if copy := self.copy:
            found += (f"{name} of version {copy.record.version}" for name in copy.damaged_files)
        elif self.position:
            found.append(f"the working copy of version {self.position}")
        return found

    def _resume(self, on_progress: OnProgress) -> None:
        self.take_stock()
        signed, path = self.store.chain.get(self.position), self.copies.newest(self.position)
        if signed and path and (manifest := self.store.manifest(signed.record)):
            self._check(signed.record, Folder(path, manifest), on_progress)
        else:
            self.copies.point_at(None)
        self._resumed = True

    def _check(self, record: Record, folder: Folder, on_progress: OnProgress) -> None:
        self._doubted, stamps = None, folder.stamps()
        damaged = tuple(folder.damaged_files(on_progress))
        self.copy = Copy(record, folder, stamps, damaged)
        if damaged:
            log.warning("%s is damaged, so it is withdrawn.", folder.path / damaged[0])
        self.copies.point_at(None if damaged else folder.path)
        self.take_stock()
