"""Fingerprint live tensors where they are, as the node does a version's segments."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from pulsenet._format import fingerprint
from pulsenet._torch.flat import bits
from pulsenet._torch.scatter import upload

Pieces = list[torch.Tensor]  # Of one device and dtype. Flattened and joined, they are segments.
Prints = list[int | None]  # None is for values that the version's dtype cannot hold.
Taken = Prints | torch.Tensor  # A device's stay there until `fetched`.


def kind_of(tensor: torch.Tensor) -> str:
    return fingerprint.HOST if tensor.is_cpu else fingerprint.DEVICE


class Fingerprinter:
    def __init__(self) -> None:
        self._keys: dict[torch.device, torch.Tensor] = {}

    def take(self, pieces: Pieces, dtype: torch.dtype, length: int) -> Taken:
        """The fingerprint of each `length` weights, as they would be in `dtype`."""
        first = pieces[0]
        is_in_place = first.is_cpu and first.dtype == dtype
        if is_in_place and all(each.numel() == length and each.is_contiguous() for each in pieces):
            return [xxh3_64_intdigest(bits(each).numpy().data) for each in pieces]
        held = torch.cat([bits(each).flatten() for each in pieces]).view(-1, length)
        rows, is_inexact = held, held.new_zeros(len(held), dtype=torch.bool)
        if first.dtype != dtype:
            values = held.view(first.dtype).to(dtype)
            rows, is_inexact = bits(values), (bits(values.to(first.dtype)) != held).any(1)
        if not first.is_cpu:
            return torch.stack([self._multilinear(rows), is_inexact.long()], 1)
        both = zip(rows.numpy(), is_inexact.tolist(), strict=True)
        return [None if inexact else xxh3_64_intdigest(row) for row, inexact in both]

    def _multilinear(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.device not in self._keys:
            self._keys[rows.device] = upload(rows, [fingerprint.keys()])[0].long()
        data = rows.flatten().view(torch.int8).view(len(rows), -1)
        if padding := -data.shape[1] % 4:
            data = torch.cat([data, data.new_zeros(len(data), padding)], 1)
        words = data.view(torch.int32)
        return (words * self._keys[rows.device][: words.shape[1]]).sum(1)


def fetched(taken: Sequence[Taken]) -> list[Prints]:
    """The fingerprints on the host, at one wait for each device."""
    found = [each if isinstance(each, list) else [] for each in taken]
    by_device: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for number, each in enumerate(taken):
        if isinstance(each, torch.Tensor):
            by_device[each.device][number] = each
    for group in by_device.values():
        rows = iter(torch.cat([*group.values()]).cpu().numpy().view(np.uint64).tolist())
        for number, each in group.items():
            own = (next(rows) for _ in range(len(each)))
            found[number] = [None if is_inexact else value for value, is_inexact in own]
    return found
