"""Which part of a tensor this rank has, under FSDP2 and other uses of `DTensor`."""

from typing import Any, NamedTuple

import torch

from pulsenet._torch.boxes import Box

_PLAIN = torch.Tensor, torch.nn.Parameter


class Shard(NamedTuple):
    box: Box
    is_replica: bool  # Another rank has the same, and gives it.


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) not in _PLAIN and hasattr(tensor, "full_tensor")


def local(tensor: Any) -> torch.Tensor:
    own: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return own


def whole(tensor: Any) -> torch.Tensor:
    """The full tensor. If it is sharded, every rank must call this, in the same order."""
    gathered: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def shard_of(tensor: Any) -> Shard | None:
    """This rank's block, or None if the ranks' parts are interleaved or still to be summed."""
    box, is_replica = Box.around(tensor.shape), False
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return Shard(box, is_replica=True)
    for placement, count, which in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_replicate():
            is_replica |= which > 0
        elif type(placement).__name__ == "Shard":
            box = box.chunk(placement.dim, count, which)
        else:
            return None
    return Shard(box, is_replica)
