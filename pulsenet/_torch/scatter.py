"""Move changes to where a tensor is, and write them into it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pulsenet._torch.flat import bits

_ALIGNMENT = 8


def upload(like: torch.Tensor, *groups: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
    """Each group of arrays joined, as signed integers on a tensor's device. They cross as one."""
    sizes = [sum(each.nbytes for each in group) for group in groups]
    starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
    spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    packed = np.empty(spans[-1].stop, np.uint8)
    for group, span in zip(groups, spans, strict=True):
        np.concatenate(group, out=packed[span].view(group[0].dtype))
    there = beside(like, torch.from_numpy(packed))
    kinds = (getattr(torch, f"int{8 * group[0].itemsize}") for group in groups)
    return [there[span].view(kind) for span, kind in zip(spans, kinds, strict=True)]


def beside(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Values on a tensor's device, from the host unless they are there already."""
    if like.is_cpu or not values.is_cpu:
        return values
    return like.new_empty(values.shape, dtype=values.dtype).copy_(values)


def cast(values: torch.Tensor, dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """The bits that a tensor takes for bits of `dtype`. Widen them only after they have crossed."""
    return values if dtype == like.dtype else bits(values.view(dtype).to(like.dtype))


def put(tensor: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    """Write bits at flat indices, into a tensor of bits with any strides."""
    inner: list[torch.Tensor] = []
    for length in tensor.shape[:0:-1]:
        inner.insert(0, indices % length)
        indices = indices // length
    if tensor.is_cpu and not inner:  # Nearly twice torch's speed.
        tensor.numpy()[indices.numpy()] = values.numpy()
    else:
        tensor.index_put_((indices, *inner), values)  # Deterministic algorithms refuse `put_`.
