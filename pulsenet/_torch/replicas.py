"""Check that the ranks agree on each tensor that only one of them gives.

Megatron's ranks hold different halves of a tensor under one name, and nothing marks them as halves.
Each rank sums its copy on the device that has it, and only the sums are exchanged.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from pulsenet._errors import UsageError
from pulsenet._format.hashing import digest
from pulsenet._torch import shards
from pulsenet._torch.ranks import Ranks

K = TypeVar("K")

# Under DDP each rank has its own, until the next forward pass takes the first rank's.
_STATISTICS = re.compile(r"(.*\.)?(running_mean|running_var|num_batches_tracked)")
_WORD_BYTES = 8


class Replicas:
    """The checksums of this rank's tensors that another rank may have too."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.is_first = ranks, ranks.is_first
        self._sums: dict[torch.device, dict[tuple[Hashable, str], torch.Tensor]] = defaultdict(dict)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._ranks.count == 1 or _STATISTICS.fullmatch(name):
            return
        if (share := _share(tensor, self._ranks.count)) is not None:
            own = shards.local(tensor)
            self._sums[own.device][share, name] = _checksum(own)

    def add_all(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors if self._ranks.count > 1 else ():
            self.add(name, tensor)

    def digests(self) -> dict[Hashable, bytes]:
        """One digest for all the tensors of each share, which keeps the exchange small."""
        grouped = defaultdict(list)
        for (share, name), total in self._totals().items():
            grouped[share].append((name, total))
        return {share: digest(repr(sorted(each)).encode()) for share, each in grouped.items()}

    def check(self, digests: Sequence[Mapping[Hashable, bytes]]) -> None:
        """Raise if a tensor differs. Every rank must call this, with every rank's digests."""
        if _difference(digests) and (found := _difference(self._ranks.on_each(self._totals))):
            (_, name), first, second = found
            raise UsageError(
                f"Ranks {first} and {second} have different values for {name!r}, so nothing is "
                "published. If each holds a part, as under Megatron, gather the parts or give "
                "DTensors. If one rank has the whole model, let it alone publish, with "
                "`collective=False`."
            )

    def _totals(self) -> dict[tuple[Hashable, str], int]:
        totals: dict[tuple[Hashable, str], int] = {}
        for sums in self._sums.values():  # Each device is waited for once.
            totals.update(zip(sums, torch.stack([*sums.values()]).cpu().tolist(), strict=True))
        return totals


def _share(tensor: Any, ranks: int) -> Hashable | None:
    """A key that is equal on the ranks that should have equal values. None if no other should."""
    if not shards.is_sharded(tensor):
        return ()
    mesh, is_split = tensor.device_mesh, [not each.is_replicate() for each in tensor.placements]
    if (coordinate := mesh.get_coordinate()) is None or (mesh.size() == ranks and all(is_split)):
        return None
    return tuple(at if split else None for at, split in zip(coordinate, is_split, strict=True))


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of the tensor's 64-bit words, which takes one pass at memory speed."""
    data = tensor.detach().contiguous().view(-1)
    size = data.element_size()
    if data.storage_offset() * size % _WORD_BYTES or data.stride() != (1,):
        data = data.clone(memory_format=torch.contiguous_format)
    data = data.view(torch.uint8)
    if not (rest := len(data) % _WORD_BYTES):
        return data.view(torch.int64).sum()
    return data[:-rest].view(torch.int64).sum() + data[-rest:].sum()


def _difference(by_rank: Sequence[Mapping[K, object]]) -> tuple[K, int, int] | None:
    """The first key that has different values on two ranks, and those ranks."""
    first: dict[K, int] = {}
    for rank, values in enumerate(by_rank):
        for key, value in values.items():
            if by_rank[first.setdefault(key, rank)][key] != value:
                return key, first[key], rank
    return None
