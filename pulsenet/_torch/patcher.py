"""Patch a live model: first stage and check the changes while it runs, then only write them."""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format.delta import Delta, decode_deltas
from pulsenet._format.hashing import digest
from pulsenet._format.safetensors import SUFFIX
from pulsenet._os import files
from pulsenet._torch.flat import bits
from pulsenet._torch.names import DTYPES
from pulsenet._torch.placement import Loader, Placement, address, addresses, place


class _Write(NamedTuple):
    storage: torch.Tensor  # All of it, flat, as integers.
    indices: torch.Tensor
    values: torch.Tensor


class Staged(NamedTuple):
    writes: list[_Write]
    target: str
    untaken: list[str]  # The changed tensors that have no place on this rank.


class Patcher:
    """The patcher of one model. It takes one call at a time, and `stage` changes nothing."""

    def __init__(self, model: torch.nn.Module, load: Loader) -> None:
        self._model, self._load = model, load
        self._placements: dict[str, list[Placement]] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._state: str | None = None  # The hash of the version that the model is known to hold.

    @torch.inference_mode()
    def stage(self, changes: Path, checksum: str, folder: Path, base: str, target: str) -> Staged:
        """Return the checked writes. `folder` holds `base`, and is read only if that is new."""
        data = _mapped(changes)
        if digest(data).hex() != checksum:
            raise PulsenetError(f"{changes} is damaged.")
        known, self._state = self._state, None
        placed = {address(each.view) for group in self._placements.values() for each in group}
        if known != base or not placed <= addresses(self._model):
            self._placements = {}  # It may be all that keeps replaced weights alive.
            self._learn(folder)
        writes, changed = defaultdict(list), set()
        for each in decode_deltas(data):
            changed.add(each.tensor)
            for write in self._writes(each):
                writes[address(write.storage), write.storage.dtype].append(write)
        self._state = base
        untaken = sorted(changed - self._placements.keys())
        return Staged([_joined(group) for group in writes.values()], target, untaken)

    @torch.inference_mode()
    def apply(self, staged: Staged) -> None:
        self._state = None
        for storage, indices, values in staged.writes:
            storage.index_copy_(0, indices.to(storage.device), values.to(storage.device))
        for device in {write.storage.device for write in staged.writes if write.storage.is_cuda}:
            torch.cuda.synchronize(device)
        self._state = staged.target

    def _learn(self, folder: Path) -> None:
        checkpoint = dict(_tensors(folder))
        self._dtypes = {name: tensor.dtype for name, tensor in checkpoint.items()}
        self._placements = place(self._model, self._load, checkpoint)

    def _writes(self, changes: Delta) -> Iterator[_Write]:
        indices = changes.indices.astype(np.int64) + changes.start
        for placement in self._placements.get(changes.tensor, ()):  # Or it is another rank's.
            inside, found = placement.locate(indices)
            view, dtype = placement.view, self._dtypes[changes.tensor]
            old, new = (
                bits(torch.from_numpy(values[inside]).view(dtype).to(view.dtype))
                for values in (changes.old, changes.new)
            )
            write = _Write(_storage(view), torch.from_numpy(found), new)
            if not torch.equal(write.storage[write.indices.to(view.device)].cpu(), old):
                raise PulsenetError(f"Something else has changed the engine's {changes.tensor}.")
            if len(found):
                yield write


def _joined(writes: list[_Write]) -> _Write:
    indices, values = [write.indices for write in writes], [write.values for write in writes]
    return _Write(writes[0].storage, torch.cat(indices), torch.cat(values))


def _storage(view: torch.Tensor) -> torch.Tensor:
    length = view.untyped_storage().nbytes() // view.element_size()
    return bits(view.as_strided((length,), (1,), 0))


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if not (paths := {path.name: path for path in folder.glob(f"*{SUFFIX}")}):
        raise PulsenetError(f"There are no weights in {folder}.")
    with open_all(paths) as descriptors:
        layout = Source(descriptors).layout
    data = {name: _mapped(path) for name, path in paths.items()}
    for _, file, offset, _, tensor, part in layout.segments:
        if tensor and not part:
            flat = torch.frombuffer(data[file][offset:][: tensor.size], dtype=DTYPES[tensor.dtype])
            yield tensor.name, flat.view(tensor.shape)


def _mapped(path: Path) -> memoryview:
    """Map a file, so that a host's ranks share its pages. The node keeps it whole meanwhile."""
    with files.opened(path) as descriptor:
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
