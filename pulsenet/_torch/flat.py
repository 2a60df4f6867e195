"""A tensor of any strides as a flat run of bit patterns, on any device."""

from collections.abc import Iterator

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INDEX_BYTES = 4  # Indices cross to or from a device as int32.


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as integers. Floats hide a flip from 0.0 to -0.0, and call every NaN changed."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def is_sparse(changes: int, values: torch.Tensor) -> bool:
    """Whether that many of the values, with their indices, weigh less than all of them."""
    return changes * (_INDEX_BYTES + values.element_size()) < values.nbytes


def stretch(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that together are `tensor.flatten()[start:stop]`."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        flat = tensor.flatten()
        yield flat if stop - start == flat.numel() else flat[start:stop]
        return
    row = tensor[0].numel()
    while start < stop:
        first, offset = divmod(start, row)
        if offset or stop - start < row:
            length = min(row - offset, stop - start)
            yield from stretch(tensor[first], offset, offset + length)
        else:
            length = (stop - start) // row * row
            yield tensor[first : first + length // row]
        start += length


def put(tensor: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    """Write values at flat indices. torch refuses `put_` under deterministic algorithms."""
    inner: list[torch.Tensor] = []
    for length in reversed(tensor.shape[1:]):
        inner.insert(0, indices % length)
        indices = indices // length
    tensor.index_put_((indices, *inner), values)
