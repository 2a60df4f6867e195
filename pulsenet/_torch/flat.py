"""A tensor of any strides as a flat run of bit patterns, on any device."""

from collections.abc import Iterator

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as integers. Floats hide a flip from 0.0 to -0.0, and call every NaN changed."""
    return tensor.view(_INTEGERS[tensor.element_size()])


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
