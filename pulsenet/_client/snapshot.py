"""Save torch tensors as a safetensors file in memory, for the node to read."""

import os
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pulsenet._client.torch_names import DTYPE_NAMES, identity, named_tensors
from pulsenet._disk import files
from pulsenet._errors import UsageError
from pulsenet._format import limits, safetensors

FILE_NAME = "model.safetensors"
_CASTS = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "float32": torch.float32,
}


@contextmanager
def snapshot(weights: Any, dtype: object) -> Iterator[dict[str, int]]:
    cast = None if dtype is None else _CASTS.get(str(dtype).lower().removeprefix("torch."))
    if dtype is not None and cast is None:
        raise UsageError(f"The dtype is 'bf16', 'fp16', 'fp32' or None, not {dtype!r}.")
    tensors, ties = _collect(weights, cast)
    descriptor = os.memfd_create("pulsenet-snapshot")
    try:
        _write(descriptor, tensors, ties, cast)
        yield {FILE_NAME: descriptor}
    finally:
        os.close(descriptor)


def _collect(
    weights: Any, cast: torch.dtype | None
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors to save, and for each tied one that is left out, the name that it has."""
    tensors: dict[str, torch.Tensor] = {}
    ties: dict[str, str] = {}
    first_names: dict[Hashable, str] = {}
    stays_alive = isinstance(weights, torch.nn.Module | Collection)
    for name, tensor in named_tensors(weights):
        if name in tensors or name == safetensors.METADATA:
            raise UsageError(f"The name {name!r} is taken. Give each tensor its own.")
        if not stays_alive:  # A generator may use its buffer again for the next tensor.
            tensors[name] = tensor.to("cpu", _saved_as(tensor, cast), copy=True)
        elif (first := first_names.setdefault(identity(name, tensor), name)) == name:
            tensors[name] = tensor
        else:
            ties[name] = first
    if not tensors:
        raise UsageError("There are no tensors to publish. A generator can be read only once.")
    return tensors, ties


def _write(
    descriptor: int,
    tensors: dict[str, torch.Tensor],
    ties: dict[str, str],
    cast: torch.dtype | None,
) -> None:
    dtypes = {name: _saved_as(tensor, cast) for name, tensor in tensors.items()}
    entries, offset = [], 0
    for name in sorted(tensors, key=lambda name: (-dtypes[name].itemsize, name)):  # All aligned.
        shape, size = tuple(tensors[name].shape), tensors[name].numel() * dtypes[name].itemsize
        entries.append(safetensors.Tensor(name, DTYPE_NAMES[dtypes[name]], shape, offset, size))
        offset += size
    header = safetensors.build_header(entries, ties)
    prefix = safetensors.HEADER_LENGTH.pack(len(header)) + header
    files.write_at(descriptor, 0, prefix)

    for entry in entries:
        dtype, at = dtypes[entry.name], len(prefix) + entry.offset
        flat = tensors.pop(entry.name).contiguous().view(-1)
        # In pieces, so that a cast is still in cache when it is written, and needs little memory.
        for piece in (
            torch.split(flat, limits.SEGMENT_BYTES // dtype.itemsize) if entry.size else ()
        ):
            data = piece.to(dtype).cpu().as_strided((len(piece),), (1,)).view(torch.uint8).numpy()
            files.write_at(descriptor, at, data.data)
            at += data.size


def _saved_as(tensor: torch.Tensor, cast: torch.dtype | None) -> torch.dtype:
    is_wide_float = tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return cast if cast and is_wide_float else tensor.dtype
