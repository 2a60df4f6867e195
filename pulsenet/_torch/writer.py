"""Give tensors new values, by writing only the weights that differ.

The differences are found on the host. For tensors on a device, it remembers the values that it
gave them last. It believes that they still hold those only if a hash made on the device says so,
and otherwise moves all.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulsenet._torch.flat import bits, is_sparse, put

_WORDS = 1 << 20  # Of 32 bits, hashed at a time.

Pieces = list[torch.Tensor]  # Of one device and dtype. Flattened and joined, they take the values.
Touch = Callable[[], None]  # Called before anything is written.


class _Given(NamedTuple):
    values: torch.Tensor
    kind: object
    hash: list[int]  # Of the pieces, once they had the values.


class Writer:
    """Writes values into tensors. Several threads may use it at once, each with its own `slot`."""

    def __init__(self) -> None:
        self._given: dict[int, _Given] = {}
        self._keys: dict[torch.device, torch.Tensor] = {}

    def write(self, pieces: Pieces, new: torch.Tensor, slot: int, touch: Touch) -> None:
        """Give the pieces the flat host tensor `new`. The same pieces must keep one `slot`."""
        if pieces[0].is_cpu:
            write_afresh(pieces, new, touch)
            return
        kind, last = (pieces[0].device, pieces[0].dtype, new.dtype, len(new)), None
        if (known := self._given.pop(slot, None)) and known.kind == kind:
            last = known.values if known.hash == self._hash(pieces) else None
        if last is not None and is_sparse(len(indices := _differences(last, new)), new):
            _write_changes(pieces, indices, new, touch)
        else:
            _write_all(pieces, new, touch)
        values = new.clone() if last is None else last.copy_(new)
        self._given[slot] = _Given(values, kind, self._hash(pieces))

    def _hash(self, pieces: Pieces) -> list[int]:
        """A multilinear hash of the pieces: 32-bit words times random keys, summed modulo 2**64.

        Whatever the difference, at most one choice of keys in 2**33 misses it.
        """
        joined = _joined(pieces)
        padding = joined.new_zeros(-joined.nbytes % 4 // joined.element_size())
        data = torch.cat([joined, padding])  # A copy, and so aligned.
        if data.device not in self._keys:  # torch's own generator is the trainer's.
            keys = torch.frombuffer(bytearray(os.urandom(8 * _WORDS)), dtype=torch.int64)
            self._keys.setdefault(data.device, _beside(data, keys))
        keys, words = self._keys[data.device], data.view(torch.int32)
        parts = (words[at : at + _WORDS] for at in range(0, len(words), _WORDS))
        return torch.stack([(part * keys[: len(part)]).sum() for part in parts]).cpu().tolist()


def write_afresh(pieces: Pieces, new: torch.Tensor, touch: Touch) -> None:
    """Give the pieces `new`, with nothing remembered. On the host, only changes are written."""
    if not pieces[0].is_cpu:
        _write_all(pieces, new, touch)
        return
    new = new.to(pieces[0].dtype)
    _write_changes(pieces, _differences(_joined(pieces), new), new, touch)


def _joined(pieces: Pieces) -> torch.Tensor:
    flat = [bits(piece).flatten() for piece in pieces]
    return torch.cat(flat) if flat[1:] else flat[0]


def _differences(old: torch.Tensor, new: torch.Tensor) -> NDArray[Any]:
    return np.flatnonzero(bits(old).numpy() != bits(new).numpy())  # Several times torch's speed.


def _write_changes(pieces: Pieces, indices: NDArray[Any], new: torch.Tensor, touch: Touch) -> None:
    if not len(indices):
        return
    starts = np.cumsum([0, *(piece.numel() for piece in pieces)])
    counts = np.diff(indices.searchsorted(starts))
    within = torch.from_numpy(indices - starts[:-1].repeat(counts))
    if not pieces[0].is_cpu:
        within = _beside(pieces[0], within.int()).long()
    values = _as(pieces[0], torch.from_numpy(bits(new).numpy()[indices]).view(new.dtype))
    touch()
    shares = (each.split_with_sizes(counts.tolist()) for each in (within, values))
    for piece, count, own_indices, own_values in zip(pieces, counts, *shares, strict=True):
        if count:
            put(bits(piece), own_indices, own_values)


def _write_all(pieces: Pieces, new: torch.Tensor, touch: Touch) -> None:
    shares = _as(pieces[0], new).split_with_sizes([piece.numel() for piece in pieces])
    touch()
    for piece, values in zip(pieces, shares, strict=True):
        bits(piece).copy_(values.view(piece.shape))


def _as(piece: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The bits that the piece takes. They are widened only after they have crossed."""
    return bits(_beside(piece, values).to(piece.dtype))


def _beside(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        return values
    return tensor.new_empty(values.shape, dtype=values.dtype).copy_(values)
